//! The direction file: safetensors with four tensors, their default strengths, and provenance.

use std::collections::{BTreeMap, HashMap};
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::Strengths;
use crate::files;
use crate::kernels::CacheShape;

const FORMAT_VERSION: &str = "1";
const TENSORS: [&str; 4] = ["image.key", "image.value", "text.key", "text.value"];

/// The provenance key that holds the model's fingerprint.
pub const FINGERPRINT: &str = "model_fingerprint";

/// The provenance key that lists the digests of the photos that they were made from.
pub const PHOTOS: &str = "photos";

/// The provenance key that lists the digests of the photos that `pti tune` chose on.
pub const TUNING_PHOTOS: &str = "tuning_photos";

/// The provenance key that says how `pti tune` came to the strengths.
pub const TUNING: &str = "tuning";

#[derive(Clone, Debug, PartialEq)]
pub struct Directions {
    pub shape: CacheShape,
    /// In the order of [`TENSORS`], each `[layers, kv_heads, head_dim]`, flattened.
    pub vectors: [Arc<[f32]>; 4],
    pub strengths: Strengths,
    /// The model that they were made with.
    pub model: String,
    pub provenance: BTreeMap<String, String>,
}

impl Directions {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || Self::parse(&std::fs::read(path)?);
        read().with_context(|| format!("cannot read the directions in {}", path.display()))
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let (_, header) =
            SafeTensors::read_metadata(bytes).context("it is not a safetensors file")?;
        let mut provenance: BTreeMap<_, _> =
            header.metadata().clone().into_iter().flatten().collect();
        let mut take = |key: &str| {
            provenance.remove(key).with_context(|| format!("its metadata has no `{key}`"))
        };
        let version = take("format_version")?;
        ensure!(!version.starts_with("vti"), "it is VTI's file, which only --vti-directions takes");
        ensure!(
            version == FORMAT_VERSION,
            "it has format version {version}, and this release reads version {FORMAT_VERSION}"
        );
        let model = take("model")?;
        let strengths = take("strengths")?.parse().context("its `strengths` are invalid")?;

        let file = SafeTensors::deserialize(bytes)?;
        let tensor = |name: &str| file.tensor(name).with_context(|| format!("it has no `{name}`"));
        let &[layers, kv_heads, head_dim] = tensor(TENSORS[0])?.shape() else {
            bail!("`{}` is not [layers, kv_heads, head_dim]", TENSORS[0]);
        };
        let shape = CacheShape { layers, kv_heads, head_dim };
        let mut vectors: [Vec<f32>; 4] = Default::default();
        for (name, vector) in TENSORS.into_iter().zip(&mut vectors) {
            let view = tensor(name)?;
            ensure!(view.dtype() == Dtype::F32, "`{name}` is {}, not F32", view.dtype());
            ensure!(view.shape() == shape.dims(), "`{name}` is {:?}, not {shape}", view.shape());
            vector.extend(view.data().as_chunks().0.iter().copied().map(f32::from_le_bytes));
            ensure!(vector.iter().all(|x| x.is_finite()), "`{name}` holds a NaN or an infinity");
        }
        Ok(Self { shape, vectors: vectors.map(Arc::from), strengths, model, provenance })
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        files::write(path, &self.serialize()?)
    }

    /// The digests under [`PHOTOS`] or [`TUNING_PHOTOS`].
    pub fn photos(&self, key: &str) -> impl Iterator<Item = &str> {
        self.provenance.get(key).into_iter().flat_map(|digests| digests.split(' '))
    }

    /// Of the vectors alone.
    pub fn digest(&self) -> String {
        files::digest(bytemuck::cast_slice(&self.vectors.concat()))
    }

    /// A zero direction shifts nothing.
    pub fn only_layers(&self, layers: &RangeInclusive<usize>) -> Self {
        let layer = self.shape.kv_heads * self.shape.head_dim;
        let mut kept =
            self.with_vectors(|at, x| if layers.contains(&(at / layer)) { x } else { 0.0 });
        kept.provenance.insert("layers".into(), format!("{} to {}", layers.start(), layers.end()));
        kept
    }

    /// Directions that mean nothing, in the places where these are not zero.
    pub fn randomized(&self, seed: u64) -> Self {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let random =
            self.with_vectors(|_, x| if x == 0.0 { 0.0 } else { rng.random_range(-1.0..1.0) });
        Self { provenance: [("method".into(), "random".into())].into(), ..random }
    }

    fn with_vectors(&self, mut value: impl FnMut(usize, f32) -> f32) -> Self {
        let vectors = self
            .vectors
            .each_ref()
            .map(|vector| vector.iter().enumerate().map(|(at, &x)| value(at, x)).collect());
        Self { vectors, ..self.clone() }
    }

    fn serialize(&self) -> Result<Vec<u8>> {
        let mut metadata: HashMap<_, _> = self.provenance.clone().into_iter().collect();
        metadata.insert("format_version".into(), FORMAT_VERSION.into());
        metadata.insert("model".into(), self.model.clone());
        metadata.insert("strengths".into(), serde_json::to_string(&self.strengths)?);
        let tensors = self.named().map(|(name, vector)| {
            let view =
                TensorView::new(Dtype::F32, self.shape.dims().into(), bytemuck::cast_slice(vector));
            Ok((name, view?))
        });
        Ok(safetensors::serialize(tensors.collect::<Result<Vec<_>>>()?, Some(metadata))?)
    }

    pub fn named(&self) -> impl Iterator<Item = (&'static str, &[f32])> {
        TENSORS.into_iter().zip(self.vectors.iter().map(Arc::as_ref))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const VERSION_1: &[u8] =
        include_bytes!("../../tests/fixtures/formats/directions-1.safetensors");

    #[test]
    fn a_version_1_file_opens_whole_and_survives_saving() {
        let expected = Directions {
            shape: CacheShape { layers: 1, kv_heads: 1, head_dim: 2 },
            vectors: [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0], [7.0, 8.0]].map(Arc::from),
            strengths: Strengths {
                image_key: 0.1,
                image_value: 0.2,
                text_key: 0.3,
                text_value: -0.4,
            },
            model: "owner/model".into(),
            provenance: [("samples".into(), "3".into())].into(),
        };
        assert_eq!(Directions::parse(VERSION_1).unwrap(), expected);
        assert_eq!(Directions::parse(&expected.serialize().unwrap()).unwrap(), expected);
    }

    #[test]
    fn a_faulty_file_is_refused_with_the_cause() {
        let cases: [(&[u8], &[u8], &str); 6] = [
            (br#"version":"1""#, br#"version":"2""#, "format version 2"),
            (b"text.key", b"text.kez", "it has no `text.key`"),
            (b"-0.4", b"-4.4", "from -4 to 4"),
            (b"F32", b"I32", "not F32"),
            (b"[1,1,2]", b"[1,2,1]", "is [1, 1, 2], not"),
            (&8f32.to_le_bytes(), &f32::NAN.to_le_bytes(), "`text.value` holds a NaN"),
        ];
        for (old, new, cause) in cases {
            let mut bytes = VERSION_1.to_vec();
            let at = bytes.windows(old.len()).position(|window| window == old).unwrap();
            bytes[at..at + old.len()].copy_from_slice(new);
            let error = format!("{:#}", Directions::parse(&bytes).unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(5000))]

        #[test]
        fn a_damaged_file_is_refused_or_consistent(at in 0..VERSION_1.len(), byte: u8) {
            let mut bytes = VERSION_1.to_vec();
            bytes[at] = byte;
            if let Ok(Directions { shape, vectors, .. }) = Directions::parse(&bytes) {
                prop_assert!(vectors.iter().all(|vector| vector.len() == shape.dims().iter().product::<usize>()));
            }
            prop_assert!(Directions::parse(&VERSION_1[..at]).is_err());
        }
    }
}
