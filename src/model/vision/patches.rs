//! A tower's first step: pixels become one row for each patch.

use std::sync::Arc;

use candle_core::{DType, Result, Tensor};
use image::RgbImage;
use serde::Deserialize;

use crate::kernels::{Activation, Affine, Kernels, Linear, PixelValues, Projection};
use crate::model::TowerHook;
use crate::model::files::Weights;

/// The statistics of each colour channel, for values from 0 to 1.
#[derive(Clone, Copy, Deserialize)]
pub struct PixelStatistics {
    #[serde(rename = "image_mean")]
    pub mean: [f32; 3],
    #[serde(rename = "image_std")]
    pub std: [f32; 3],
}

impl PixelStatistics {
    pub const NONE: Self = Self { mean: [0.0; 3], std: [1.0; 3] };
    pub const CLIP: Self = Self {
        mean: [0.481_454_66, 0.457_827_5, 0.408_210_73],
        std: [0.268_629_54, 0.261_302_6, 0.275_777_1],
    };

    /// Normalising by `self` and then by `next`, in one step.
    pub fn then(self, next: Self) -> Self {
        Self {
            mean: std::array::from_fn(|c| self.mean[c] + next.mean[c] * self.std[c]),
            std: std::array::from_fn(|c| self.std[c] * next.std[c]),
        }
    }

    /// Each picture as `[pixels, 3]` in f32, on the device.
    pub fn normalize(self, pictures: &[&RgbImage], kernels: &dyn Kernels) -> Result<Vec<Tensor>> {
        let table: PixelValues = std::array::from_fn(|c| {
            std::array::from_fn(|level| (level as f32 / 255.0 - self.mean[c]) / self.std[c])
        });
        pictures.iter().map(|picture| kernels.normalize_pixels(picture, &table)).collect()
    }
}

/// The convolution over patches, as a product.
pub struct Patches {
    pub side: usize,
    pub width: usize,
    linear: Box<dyn Linear>,
    kernels: Arc<dyn Kernels>,
}

impl Patches {
    pub fn load(weights: Weights) -> anyhow::Result<Self> {
        let filters = match weights.dims("weight") {
            // These filters span several video frames. A picture counts as identical frames, so the
            // frames' filters can be added up.
            Ok([width, _, frames, side, _]) => weights
                .get("weight", &[width, 3, frames, side, side])?
                .to_dtype(DType::F32)?
                .sum(2)?,
            Err(_) => {
                let [width, _, side, _] = weights.dims("weight")?;
                weights.get("weight", &[width, 3, side, side])?
            }
        };
        let (width, _, side, _) = filters.dims4()?;
        // Channels go last, as in the pixels.
        let weight = filters.permute((0, 2, 3, 1))?.reshape((width, ()))?.into();
        let bias = weights.bias(width)?;
        let kernels = weights.kernels().clone();
        let linear =
            kernels.linear(Projection::Dense(Affine { weight, bias }, Activation::Identity))?;
        Ok(Self { side, width, linear, kernels })
    }

    /// `pixels` is a normalised picture of whole patches, `columns` of them to a row.
    pub fn forward(
        &self,
        pixels: &Tensor,
        columns: usize,
        positions: Option<&Tensor>,
        hook: &dyn TowerHook,
    ) -> Result<Tensor> {
        let by_patch = pixels.reshape(((), self.side, columns, self.side * 3))?.transpose(1, 2)?;
        let rows = hook.patches(by_patch.reshape(((), self.side * self.side * 3))?)?;
        self.linear.forward(&rows.to_dtype(self.kernels.activation_dtype())?, positions)
    }
}
