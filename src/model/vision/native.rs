//! The tower of Qwen2.5-VL and Qwen3-VL, which reads a picture at its own size.

use anyhow::ensure;
use candle_core::{Result, Tensor};
use serde::Deserialize;

use super::patches::Patches;
use super::vit::square_side;
use super::{Filter, Grid, interpolate};
use crate::kernels::{Activation, Norm, Rotation, WindowAttention};
use crate::model::files::Weights;
use crate::model::layers::{Layer, LayerShape, Mlp, norm, place};
use crate::model::rope::frequencies;
use crate::model::{TowerHook, TowerShape};

const EPS: f32 = 1e-6;
const ROPE_THETA: f32 = 1e4;

#[derive(Deserialize)]
pub struct NativeConfig {
    num_heads: usize,
    /// Each square of this many patches a side becomes one token.
    spatial_merge_size: usize,
    /// In pixels. With none, every block sees the whole picture.
    window_size: Option<usize>,
    #[serde(default)]
    fullatt_block_indexes: Vec<usize>,
    #[serde(default)]
    deepstack_visual_indexes: Vec<usize>,
}

pub struct NativeTower {
    config: NativeConfig,
    patches: Patches,
    /// A square table of position embeddings, and its side. It is stretched over each picture.
    positions: Option<(Tensor, usize)>,
    frequencies: Vec<f32>,
    layers: Vec<Layer>,
    merger: Merger,
    deepstack: Vec<Merger>,
    attention: Box<dyn WindowAttention>,
}

impl NativeTower {
    pub fn load(config: NativeConfig, weights: &Weights, outputs: usize) -> anyhow::Result<Self> {
        let patches = Patches::load(weights.at("patch_embed.proj"))?;
        let kernels = weights.kernels().clone();
        let shape = LayerShape::tower(patches.width, config.num_heads, EPS, Activation::GeluTanh)?;
        let layers = weights.list("blocks").map(|layer| Layer::load(&layer, shape));
        let merger = |weights| {
            Merger::load(weights, patches.width * config.spatial_merge_size.pow(2), outputs)
        };
        let positions = weights.has("pos_embed").then(|| {
            let table = place(weights.table("pos_embed.weight", patches.width)?, &*kernels)?;
            anyhow::Ok((table.clone(), square_side(&table)?))
        });
        let tower = Self {
            positions: positions.transpose()?,
            frequencies: frequencies(ROPE_THETA, shape.head_dim / 4),
            layers: layers.collect::<anyhow::Result<_>>()?,
            merger: merger(weights.at("merger"))?,
            deepstack: weights
                .list("deepstack_merger_list")
                .map(merger)
                .collect::<anyhow::Result<_>>()?,
            attention: kernels.window_attention(shape.heads, shape.head_dim)?,
            config,
            patches,
        };
        ensure!(
            shape.head_dim.is_multiple_of(4)
                && tower.config.window_size.is_none_or(|size| size >= tower.token_side())
                && tower.deepstack.len() == tower.config.deepstack_visual_indexes.len(),
            "its tower's config does not fit its weights"
        );
        Ok(tower)
    }

    pub fn shape(&self) -> TowerShape {
        (self.layers.len(), 1, self.patches.width)
    }

    /// The side of the square of pixels that one token covers.
    pub fn token_side(&self) -> usize {
        self.patches.side * self.config.spatial_merge_size
    }

    /// For each normalised picture, one row for each token of its grid: the token's embedding, then
    /// its DeepStack features.
    pub fn forward(
        &self,
        pictures: &[Tensor],
        grids: &[Grid],
        hook: &dyn TowerHook,
    ) -> Result<Vec<Tensor>> {
        let orders = Vec::from_iter(grids.iter().map(|&tokens| self.order(tokens)));
        let inputs =
            pictures.iter().zip(&orders).map(|(pixels, order)| self.embed(pixels, order, hook));
        let mut x = Tensor::cat(&inputs.collect::<Result<Vec<_>>>()?, 0)?;

        let angles =
            |at: usize| self.frequencies.iter().map(move |frequency| at as f32 * frequency);
        let places = orders.iter().flat_map(|order| &order.places);
        let by_patch = places.flat_map(|&(row, column)| angles(row).chain(angles(column)));
        let rotation = Rotation::new(2 * self.frequencies.len(), by_patch);
        let windows = Vec::from_iter(orders.iter().flat_map(|order| order.windows.clone()));
        let wholes = Vec::from_iter(orders.iter().map(|order| order.places.len()));
        let in_windows = self.attention.over(&windows, Some(&rotation))?;
        let in_wholes = self.attention.over(&wholes, Some(&rotation))?;

        let mut outputs = Vec::new();
        for (index, layer) in self.layers.iter().enumerate() {
            let is_global = self.config.fullatt_block_indexes.contains(&index);
            x = layer.forward(&x, if is_global { &in_wholes } else { &in_windows }, index, hook)?;
            if let Some(which) =
                self.config.deepstack_visual_indexes.iter().position(|&at| at == index)
            {
                outputs.push(self.deepstack[which].forward(&x)?);
            }
        }
        outputs.insert(0, self.merger.forward(&x)?);
        in_reading_order(&Tensor::cat(&outputs, 1)?, &orders)
    }

    fn order(&self, grid: Grid) -> Order {
        let merge = self.config.spatial_merge_size;
        let windows = self.windows(grid);
        let tokens = windows.concat();
        let patches_of = |&token: &usize| {
            (0..merge * merge).map(move |at| {
                (token / grid.1 * merge + at / merge, token % grid.1 * merge + at % merge)
            })
        };
        Order {
            patches: (grid.0 * merge, grid.1 * merge),
            places: tokens.iter().flat_map(patches_of).collect(),
            windows: windows.iter().map(|window| window.len() * merge * merge).collect(),
            tokens,
        }
    }

    /// One row for each patch, in `order`.
    fn embed(&self, pixels: &Tensor, order: &Order, hook: &dyn TowerHook) -> Result<Tensor> {
        let stretch = |(table, side): &(Tensor, usize)| {
            interpolate(table, (*side, *side), order.patches, Filter::BilinearAligned)
        };
        let positions = self.positions.as_ref().map(stretch).transpose()?;
        let (_, columns) = order.patches;
        let x = self.patches.forward(pixels, columns, positions.as_ref(), hook)?;
        let rows = order.places.iter().map(|(row, column)| (row * columns + column) as u32);
        x.index_select(&Tensor::from_iter(rows, x.device())?, 0)
    }

    /// The tokens of each window. Those at the far edges may be smaller.
    fn windows(&self, (rows, columns): Grid) -> Vec<Vec<usize>> {
        let side =
            self.config.window_size.map_or(rows.max(columns), |size| size / self.token_side());
        let mut windows = vec![Vec::new(); rows.div_ceil(side) * columns.div_ceil(side)];
        for token in 0..rows * columns {
            windows[token / columns / side * columns.div_ceil(side) + token % columns / side]
                .push(token);
        }
        windows
    }
}

/// The order of one picture's patches in the tower: by window, then by token, so that each window
/// and each token is a run of rows.
struct Order {
    patches: Grid,
    /// Each patch's row and column.
    places: Vec<Grid>,
    /// How many patches each window has.
    windows: Vec<usize>,
    /// Each token's index in reading order.
    tokens: Vec<usize>,
}

/// Splits the batch's token rows by picture, and puts each picture's back in reading order.
fn in_reading_order(rows: &Tensor, orders: &[Order]) -> Result<Vec<Tensor>> {
    let mut pictures = Vec::new();
    let mut start = 0;
    for Order { tokens, .. } in orders {
        let mut back = Vec::from_iter(0..tokens.len() as u32);
        back.sort_by_key(|&row| tokens[row as usize]);
        let of_picture = rows.narrow(0, start, tokens.len())?;
        pictures.push(of_picture.index_select(&Tensor::new(back, rows.device())?, 0)?);
        start += tokens.len();
    }
    Ok(pictures)
}

/// Joins a token's patches into one row, and projects it.
struct Merger {
    /// Normalises each patch or the whole joined row, depending on `norm_width`.
    norm: Box<dyn Norm>,
    norm_width: usize,
    joined_width: usize,
    mlp: Mlp,
}

impl Merger {
    fn load(weights: Weights, joined_width: usize, outputs: usize) -> anyhow::Result<Self> {
        let [norm_width] = weights.dims("norm.weight")?;
        let norm = norm(weights.at("norm"), norm_width, EPS)?;
        Ok(Self {
            norm,
            norm_width,
            joined_width,
            mlp: Mlp::load(weights, joined_width, outputs, Activation::Gelu)?,
        })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let normed = self.norm.forward(&x.reshape(((), self.norm_width))?)?;
        self.mlp.forward(&normed.reshape(((), self.joined_width))?, None)
    }
}
