//! VTI's direction file.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use safetensors::SafeTensors;

use crate::model::Identity;
use crate::steering::{FINGERPRINT, PHOTOS};
use crate::storage::files;

const FORMAT: &str = "vti 1";

/// Both tensors are f32, in host memory.
pub struct Directions {
    /// `[layers, rows, width]` of the tower. If `rows` is 1, that direction serves every row.
    pub image: Tensor,
    /// `[layers, width]` of the decoder.
    pub text: Tensor,
    /// The digests of the photos that they were made from.
    pub photos: Vec<String>,
}

impl Directions {
    pub fn read(path: &Path, model: &Identity) -> Result<Self> {
        let read = || {
            let bytes = std::fs::read(path)?;
            let (_, header) =
                SafeTensors::read_metadata(&bytes).context("it is not a safetensors file")?;
            let metadata = |key: &str| {
                header.metadata().as_ref().and_then(|all| all.get(key)).map_or("", String::as_str)
            };
            ensure!(
                metadata("format_version") == FORMAT,
                "it is not from `pti extract --method vti`, or is from a later release"
            );
            let mut tensors = candle_core::safetensors::load_buffer(&bytes, &Device::Cpu)?;
            let mut tensor = |name: &str, needed: &[usize]| {
                let tensor = tensors
                    .remove(name)
                    .with_context(|| format!("it has no `{name}`"))?
                    .to_dtype(DType::F32)?;
                let found = tensor.dims();
                ensure!(
                    found == needed,
                    "`{name}` has the shape {found:?}, and this model needs {needed:?}"
                );
                ensure!(
                    tensor.flatten_all()?.to_vec1::<f32>()?.iter().all(|x| x.is_finite()),
                    "`{name}` holds a NaN or an infinity"
                );
                Ok(tensor)
            };
            let (layers, rows, width) = model.tower;
            let image = tensor("image", &[layers, rows, width])?;
            let text = tensor("text", &[model.depth, model.width])?;
            if !model.fingerprint.matches(metadata(FINGERPRINT)) {
                tracing::warn!(
                    "{} was made with another model, {:?}",
                    path.display(),
                    metadata("model")
                );
            }
            Ok(Self {
                image,
                text,
                photos: metadata(PHOTOS).split_whitespace().map(String::from).collect(),
            })
        };
        read().with_context(|| format!("cannot read the VTI directions in {}", path.display()))
    }

    pub fn write(&self, path: &Path, model: &Identity) -> Result<()> {
        let metadata = [
            ("format_version", FORMAT),
            ("model", &model.name),
            (FINGERPRINT, &model.fingerprint.to_string()),
            (PHOTOS, &self.photos.join(" ")),
        ];
        let metadata = HashMap::from(metadata.map(|(key, value)| (key.into(), value.into())));
        files::write(
            path,
            &safetensors::serialize(
                [("image", &self.image), ("text", &self.text)],
                Some(metadata),
            )?,
        )
    }
}
