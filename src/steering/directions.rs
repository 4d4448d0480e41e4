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
use crate::kernels::CacheShape;
use crate::storage::files;

const FORMAT_VERSION: &str = "3";

/// The metadata key that says whether each head's length is its weight.
const WEIGHTED: &str = "weighted";

/// The greatest length of a head's direction, where that is its weight.
pub const MOST_WEIGHT: f32 = 4.0;

const TENSORS: [&str; 4] = ["image.key", "image.value", "text.key", "text.value"];

/// The provenance key that holds the model's fingerprint.
pub const FINGERPRINT: &str = "model_fingerprint";

/// The provenance key that lists the digests of the photos that the directions were made from.
pub const PHOTOS: &str = "photos";

/// The provenance key that lists the digests of the photos that `pti tune` chose on.
pub const TUNING_PHOTOS: &str = "tuning_photos";

/// The provenance key that says how `pti tune` or `pti fit` came to the strengths.
pub const TUNING: &str = "tuning";

/// The provenance key that holds the scores on the photos that were kept apart.
pub const SCORES: &str = "scores";

#[derive(Clone, Debug, PartialEq)]
pub struct Directions {
    pub shape: CacheShape,
    /// In the order of [`TENSORS`], each `[layers, kv_heads, head_dim]`, flattened.
    pub vectors: [Arc<[f32]>; 4],
    /// Whether `pti fit` made them. If so, the length of each head's direction is its weight.
    pub is_fitted: bool,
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
        migrate(&mut provenance)?;
        let mut take = |key: &str| {
            provenance.remove(key).with_context(|| format!("its metadata has no `{key}`"))
        };
        let is_fitted: bool = take(WEIGHTED)?.parse().context("its `weighted` is invalid")?;
        let model = take("model")?;
        let strengths = take("strengths")?
            .parse()
            .map_err(anyhow::Error::msg)
            .context("its `strengths` are invalid")?;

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
            ensure!(
                !is_fitted
                    || vector.chunks(head_dim.max(1)).all(|head| length(head) <= MOST_WEIGHT),
                "`{name}` has a head whose direction is longer than {MOST_WEIGHT}"
            );
        }
        let vectors = vectors.map(Arc::from);
        Ok(Self { shape, vectors, is_fitted, strengths, model, provenance })
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        files::write(path, &self.serialize()?)
    }

    /// The digests under [`PHOTOS`] or [`TUNING_PHOTOS`].
    pub fn photos(&self, key: &str) -> impl Iterator<Item = &str> {
        self.provenance.get(key).into_iter().flat_map(|digests| digests.split(' '))
    }

    /// A digest of the vectors, and of whether they are weighted. The strengths are not part of it.
    pub fn digest(&self) -> String {
        let mut bytes = bytemuck::cast_slice(&self.vectors.concat()).to_vec();
        if self.is_fitted {
            bytes.extend(b"weighted");
        }
        files::digest(&bytes)
    }

    /// Zeroes the directions outside `layers`, since a zero direction shifts nothing.
    pub fn only_layers(&self, layers: &RangeInclusive<usize>) -> Self {
        let layer = self.shape.kv_heads * self.shape.head_dim;
        let mut kept =
            self.with_vectors(|at, x| if layers.contains(&(at / layer)) { x } else { 0.0 });
        kept.provenance.insert("layers".into(), format!("{} to {}", layers.start(), layers.end()));
        kept
    }

    /// Random directions for a control. They are zero where these are, and have the same weights.
    pub fn randomized(&self, seed: u64) -> Self {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let mut random =
            self.with_vectors(|_, x| if x == 0.0 { 0.0 } else { rng.random_range(-1.0..1.0) });
        if self.is_fitted {
            random.take_weights_of(self);
        }
        Self { provenance: [("method".into(), "random".into())].into(), ..random }
    }

    fn take_weights_of(&mut self, other: &Self) {
        let head_dim = self.shape.head_dim.max(1);
        for (ours, other) in self.vectors.iter_mut().zip(&other.vectors) {
            for (ours, other) in
                Arc::make_mut(ours).chunks_mut(head_dim).zip(other.chunks(head_dim))
            {
                let factor = length(other) / length(ours).max(f32::MIN_POSITIVE);
                ours.iter_mut().for_each(|x| *x *= factor);
            }
        }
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
        metadata.insert(WEIGHTED.into(), self.is_fitted.to_string());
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

/// Brings metadata of any format version to the present one's form, and takes the version out.
fn migrate(metadata: &mut BTreeMap<String, String>) -> Result<()> {
    let version =
        metadata.remove("format_version").context("its metadata has no `format_version`")?;
    match &*version {
        "1" | "2" => _ = metadata.insert(WEIGHTED.into(), (version == "2").to_string()),
        FORMAT_VERSION => {}
        _ if version.starts_with("vti") => {
            bail!("it is VTI's file, which only --vti-directions takes")
        }
        _ => {
            bail!("it has format version {version}, and this release reads up to {FORMAT_VERSION}")
        }
    }
    Ok(())
}

pub fn length(vector: &[f32]) -> f32 {
    vector.iter().map(|x| x * x).sum::<f32>().sqrt()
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
            is_fitted: false,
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
    fn a_version_2_file_is_weighted_and_its_control_keeps_the_weights() {
        let bytes = include_bytes!("../../tests/fixtures/formats/directions-2.safetensors");
        let expected = Directions {
            vectors: [[0.3, 0.4], [0.0, 2.0], [0.0, 0.0], [-0.6, 0.8]].map(Arc::from),
            is_fitted: true,
            ..Directions::parse(VERSION_1).unwrap()
        };
        assert_eq!(Directions::parse(bytes).unwrap(), expected);
        assert_eq!(Directions::parse(&expected.serialize().unwrap()).unwrap(), expected);
        assert_ne!(expected.digest(), Directions { is_fitted: false, ..expected.clone() }.digest());

        let random = expected.randomized(0).vectors;
        assert_ne!(random[0], expected.vectors[0]);
        assert_eq!(
            random.map(|vector| (length(&vector) * 1000.0).round()),
            [500.0, 2000.0, 0.0, 1000.0]
        );
    }

    #[test]
    fn a_version_3_file_says_whether_it_is_weighted() {
        let [second, third] = [
            &include_bytes!("../../tests/fixtures/formats/directions-2.safetensors")[..],
            include_bytes!("../../tests/fixtures/formats/directions-3.safetensors"),
        ];
        assert_eq!(Directions::parse(third).unwrap(), Directions::parse(second).unwrap());
    }

    #[test]
    fn a_faulty_file_is_refused_with_the_cause() {
        let cases: [(&[u8], &[u8], &str); 7] = [
            (br#"version":"1""#, br#"version":"4""#, "format version 4"),
            (br#"version":"1""#, br#"version":"2""#, "`image.value` has a head whose direction"),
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
