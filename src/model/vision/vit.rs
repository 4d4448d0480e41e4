//! A plain vision transformer over a fixed square, such as CLIP or SigLIP.

use anyhow::ensure;
use candle_core::{Result, Tensor};
use image::RgbImage;

use super::patches::Patches;
use super::{Filter, PixelStatistics, interpolate};
use crate::kernels::{Activation, Kernels, Norm, WindowAttention};
use crate::model::files::Weights;
use crate::model::layers::{Layer, LayerShape, Mlp, optional_norm, place};
use crate::model::{ImageEncoder, TowerHook, TowerShape};

/// What the weights' shapes do not tell.
#[derive(Clone, Copy, serde::Deserialize)]
pub struct VitConfig {
    pub image_size: usize,
    pub num_attention_heads: usize,
    pub layer_norm_eps: f32,
    pub hidden_act: Activation,
    /// Takes the output of this many layers, with no final norm.
    #[serde(skip)]
    pub stop_after: Option<usize>,
}

impl VitConfig {
    /// From transformers' names for CLIP and SigLIP, with or without their inner `vision_model`.
    pub const RENAMES: [(&str, &str); 7] = [
        (".vision.vision_model.", ".vision."),
        (".vision.encoder.layers.", ".vision.blocks."),
        (".embeddings.patch_embedding.", ".patch_embed.proj."),
        (".embeddings.position_embedding.weight", ".pos_embed"),
        (".embeddings.class_embedding", ".class_embedding"),
        (".pre_layrnorm.", ".pre_norm."),
        (".vision.post_layernorm.", ".vision.norm."),
    ];
}

pub struct Vit {
    /// Patches along each side.
    pub grid: usize,
    pub width: usize,
    /// Pixels along each side of a picture.
    side: usize,
    patches: Patches,
    positions: Tensor,
    /// CLIP's class token, with its position added. It attends with the patches, and is left out of
    /// the output.
    class_token: Option<Tensor>,
    pre_norm: Option<Box<dyn Norm>>,
    layers: Vec<Layer>,
    norm: Option<Box<dyn Norm>>,
    attention: Box<dyn WindowAttention>,
}

impl Vit {
    pub fn load(config: VitConfig, weights: &Weights) -> anyhow::Result<Self> {
        let VitConfig {
            image_size,
            num_attention_heads: heads,
            layer_norm_eps: eps,
            stop_after,
            ..
        } = config;
        let patches = Patches::load(weights.at("patch_embed.proj"))?;
        let kernels = weights.kernels().clone();
        let width = patches.width;
        let grid = image_size / patches.side;
        ensure!(grid > 0, "its pictures are smaller than a patch");

        let table = |name| anyhow::Ok(place(weights.table(name, width)?, &*kernels)?);
        let mut positions = table("pos_embed")?;
        let mut class_token = None;
        if weights.has("class_embedding") {
            class_token = Some((table("class_embedding")? + positions.narrow(0, 0, 1)?)?);
            positions = positions.narrow(0, 1, positions.dim(0)? - 1)?;
        }
        let shape = LayerShape::tower(width, heads, eps, config.hidden_act)?;
        let layers = weights.list("blocks").take(stop_after.unwrap_or(usize::MAX));
        Ok(Self {
            positions: fit_square(&positions, grid)?,
            pre_norm: optional_norm(weights, "pre_norm", width, eps)?,
            layers: layers
                .map(|layer| Layer::load(&layer, shape))
                .collect::<anyhow::Result<_>>()?,
            norm: optional_norm(weights, "norm", width, eps)?.filter(|_| stop_after.is_none()),
            side: image_size,
            grid,
            width,
            patches,
            class_token,
            attention: kernels.window_attention(heads, shape.head_dim)?,
        })
    }

    pub fn shape(&self) -> TowerShape {
        (
            self.layers.len(),
            self.grid * self.grid + usize::from(self.class_token.is_some()),
            self.width,
        )
    }

    /// As in a convolution, pixels past the last whole patch are left out.
    fn whole_patches(&self, pixels: &Tensor) -> Result<Tensor> {
        let kept = self.grid * self.patches.side;
        let square = pixels.reshape((self.side, self.side, 3))?;
        square.narrow(0, 0, kept)?.narrow(1, 0, kept)?.reshape(((), 3))
    }

    /// For each normalised picture, which is `image_size` pixels square, one row for each patch.
    pub fn forward(&self, pictures: &[Tensor], hook: &dyn TowerHook) -> Result<Vec<Tensor>> {
        let mut inputs = Vec::new();
        for pixels in pictures {
            inputs.extend(self.class_token.clone());
            let pixels = self.whole_patches(pixels)?;
            inputs.push(self.patches.forward(&pixels, self.grid, Some(&self.positions), hook)?);
        }
        let mut x = Tensor::cat(&inputs, 0)?;
        if let Some(norm) = &self.pre_norm {
            x = norm.forward(&x)?;
        }
        let (_, rows, _) = self.shape();
        let windows = vec![rows; pictures.len()];
        let attend = self.attention.over(&windows, None)?;
        for (index, layer) in self.layers.iter().enumerate() {
            x = layer.forward(&x, &attend, index, hook)?;
        }
        if let Some(norm) = &self.norm {
            x = norm.forward(&x)?;
        }
        let patches = self.grid * self.grid;
        (1..=pictures.len()).map(|count| x.narrow(0, count * rows - patches, patches)).collect()
    }
}

/// A tower whose patches each become a token, through two layers.
pub struct ProjectedVit {
    statistics: PixelStatistics,
    tower: Vit,
    projector: Mlp,
}

impl ProjectedVit {
    pub fn load(
        statistics: PixelStatistics,
        tower: Vit,
        projector: Weights,
        outputs: usize,
        activation: Activation,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            projector: Mlp::load(projector, tower.width, outputs, activation)?,
            statistics,
            tower,
        })
    }
}

impl ImageEncoder for ProjectedVit {
    fn shape(&self) -> TowerShape {
        self.tower.shape()
    }

    fn encode(
        &self,
        tiles: &[&RgbImage],
        kernels: &dyn Kernels,
        hook: &dyn TowerHook,
    ) -> Result<Vec<Tensor>> {
        let outputs = self.tower.forward(&self.statistics.normalize(tiles, kernels)?, hook)?;
        outputs.iter().map(|patches| self.projector.forward(patches, None)).collect()
    }
}

/// A square table of positions, stretched to a side of `grid`.
pub fn fit_square(table: &Tensor, grid: usize) -> anyhow::Result<Tensor> {
    let side = square_side(table)?;
    Ok(if side == grid {
        table.clone()
    } else {
        interpolate(table, (side, side), (grid, grid), Filter::Bicubic)?
    })
}

pub fn square_side(table: &Tensor) -> anyhow::Result<usize> {
    let rows = table.dim(0)?;
    ensure!(rows > 0 && rows.isqrt().pow(2) == rows, "its table of {rows} positions is not square");
    Ok(rows.isqrt())
}
