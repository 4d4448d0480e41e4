//! SAM's image encoder, with the convolutions that DeepSeek-VL puts after it.

use anyhow::{Context, ensure};
use candle_core::{DType, Device, Result, Tensor};

use super::patches::Patches;
use super::vit::square_side;
use super::{Filter, interpolate};
use crate::kernels::{Activation, Affine, Linear, Norm, Projection, WindowAttention};
use crate::model::TowerHook;
use crate::model::files::Weights;
use crate::model::layers::{Layer, LayerShape, norm, place};

const EPS: f32 = 1e-6;

pub struct Sam {
    /// The side of its pictures, in pixels.
    pub side: usize,
    /// The width of its output.
    pub width: usize,
    grid: usize,
    output_grid: usize,
    patches: Patches,
    positions: Tensor,
    blocks: Vec<Block>,
    /// The first block that sees the whole picture. Its output is mixed into the result.
    early_block: usize,
    early_weight: f64,
    neck: Neck,
    early_neck: Neck,
    downsamples: [Convolution; 2],
}

impl Sam {
    /// The output has `output_grid` rows a side.
    pub fn load(weights: &Weights, output_grid: usize) -> anyhow::Result<Self> {
        let patches = Patches::load(weights.at("patch_embed.proj"))?;
        let positions = place(weights.table("pos_embed", patches.width)?, &**weights.kernels())?;
        let grid = square_side(&positions)?;
        let blocks = weights.list("blocks").map(|block| Block::load(&block, patches.width, grid));
        let blocks = blocks.collect::<anyhow::Result<Vec<_>>>()?;
        let downsample = |index| Convolution::load(weights.at("downsamples").at(index), 2);
        let early_weight = weights.get("hd_alpha_downsamples", &[1])?.to_dtype(DType::F64)?;
        Ok(Self {
            side: grid * patches.side,
            width: weights.dims::<4>("downsamples.1.weight")?[0],
            early_block: blocks
                .iter()
                .position(|block| block.window == grid)
                .context("its SAM has no global block")?,
            early_weight: early_weight.get(0)?.to_scalar()?,
            neck: Neck::load(weights.at("neck"))?,
            early_neck: Neck::load(weights.at("neck_hd"))?,
            downsamples: [downsample(0)?, downsample(1)?],
            grid,
            output_grid,
            patches,
            positions,
            blocks,
        })
    }

    /// The hook sees SAM's patches but not its layers, since the hook's layer numbers are SigLIP's.
    pub fn forward(&self, pixels: &Tensor, hook: &dyn TowerHook) -> Result<Tensor> {
        let run = |x: Tensor, blocks: &[Block]| {
            blocks.iter().try_fold(x, |x, block| {
                let output = block.forward(&x, self.grid)?;
                hook.pause()?;
                Result::Ok(output)
            })
        };
        let (first, rest) = self.blocks.split_at(self.early_block + 1);
        let early =
            run(self.patches.forward(pixels, self.grid, Some(&self.positions), hook)?, first)?;
        let late = self.neck.forward(&run(early.clone(), rest)?, self.grid)?;
        // All that follows is linear, so the early and late outputs can be added here and go
        // through it once.
        let x = (late + (self.early_neck.forward(&early, self.grid)? * self.early_weight)?)?;
        let side = 4 * self.output_grid;
        let x = interpolate(&x, (self.grid, self.grid), (side, side), Filter::Bilinear)?;
        self.downsamples[1].forward(&self.downsamples[0].forward(&x, side)?, side / 2)
    }
}

struct Block {
    layer: Layer,
    heads: usize,
    /// The side of its windows, in patches.
    window: usize,
    /// The relative position embeddings, for rows and for columns. Each is
    /// `[query's place, head_dim, key's place]`.
    offsets: [Tensor; 2],
    attention: Box<dyn WindowAttention>,
}

impl Block {
    fn load(weights: &Weights, width: usize, grid: usize) -> anyhow::Result<Self> {
        let [distances, head_dim] = weights.dims("attn.rel_pos_h")?;
        let window = distances.div_ceil(2);
        let kernels = weights.kernels().clone();
        ensure!(window <= grid, "its SAM has a window larger than its picture");
        let pairs =
            (0..window * window).map(|pair| (pair / window + window - 1 - pair % window) as u32);
        let pairs = Tensor::from_iter(pairs, &Device::Cpu)?;
        let offsets = |name| {
            let table = weights.get(name, &[2 * window - 1, head_dim])?.index_select(&pairs, 0)?;
            anyhow::Ok(place(
                table.reshape((window, window, head_dim))?.transpose(1, 2)?.contiguous()?,
                &*kernels,
            )?)
        };
        let shape = LayerShape::tower(width, width / head_dim, EPS, Activation::Gelu)?;
        let offsets = [offsets("attn.rel_pos_h")?, offsets("attn.rel_pos_w")?];
        Ok(Self {
            layer: Layer::load(weights, shape)?,
            heads: shape.heads,
            window,
            offsets,
            attention: kernels.window_attention(shape.heads, head_dim + 2 * window)?,
        })
    }

    fn forward(&self, x: &Tensor, grid: usize) -> Result<Tensor> {
        let window = self.window;
        let across = grid.div_ceil(self.window);
        let padded = across * window;
        // Windows may overhang the picture. SAM pads them with zeros after the norm, and does not
        // mask the padding.
        let outside = self.layer.project(&x.narrow(0, 0, 1)?.zeros_like()?)?;
        let sources = (0..padded * padded).map(|at| match (at / padded, at % padded) {
            (row, column) if row < grid && column < grid => (row * grid + column) as u32,
            _ => (grid * grid) as u32,
        });
        let sources =
            Tensor::from_iter(sources, x.device())?.reshape((across, window, across, window))?;
        let sources = sources.transpose(1, 2)?.flatten_all()?;
        let attend = |qkv: &Tensor| {
            let attended =
                self.attend(&Tensor::cat(&[qkv, &outside], 0)?.index_select(&sources, 0)?)?;
            let picture = attended.reshape((across, across, window, ()))?.transpose(1, 2)?;
            let picture =
                picture.reshape((padded, padded, ()))?.narrow(0, 0, grid)?.narrow(1, 0, grid)?;
            picture.reshape((grid * grid, ()))
        };
        self.layer.forward(x, attend, 0, &())
    }

    /// A score gains the query's products with two vectors, chosen by how far away the key's row
    /// and column are. To get that from plain attention, each query is extended with those
    /// products for every row and column, and each key with ones at its own row and column.
    fn attend(&self, qkv: &Tensor) -> Result<Tensor> {
        let window = self.window;
        let heads = self.heads;
        let qkv = qkv.reshape((qkv.dim(0)?, 3 * heads, ()))?;
        let (rows, _, head_dim) = qkv.dims3()?;
        let windows = rows / (window * window);
        let extended = head_dim + 2 * window;
        let part = |index: usize| qkv.narrow(1, index * heads, heads)?.contiguous();
        let q = part(0)?;

        // Along `axis` of [window, row, column, head].
        let products = |axis: usize| {
            let by_place =
                q.reshape((windows, window, window, heads, head_dim))?.transpose(0, axis)?;
            let products =
                by_place.reshape((window, (), head_dim))?.matmul(&self.offsets[axis - 1])?;
            let dims = [&by_place.dims()[..4], &[window]].concat();
            products.reshape(dims)?.transpose(0, axis)?.reshape((rows, heads, window))
        };
        // The kernel divides scores by the root of `extended`, so that is undone here, and the root
        // of `head_dim` is used in its place.
        let queries =
            Tensor::cat(&[(&q / (head_dim as f64).sqrt())?, products(1)?, products(2)?], 2)?;
        let queries = (queries * (extended as f64).sqrt())?;

        let marks = (0..window * window).flat_map(|at| {
            (0..2 * window)
                .map(move |mark| f32::from(mark == at / window || mark == window + at % window))
        });
        let marks = Tensor::from_iter(marks, q.device())?.to_dtype(q.dtype())?;
        let marks = marks.reshape((1, (), 1, 2 * window))?;
        let marks = marks
            .broadcast_as((windows, window * window, heads, 2 * window))?
            .reshape((rows, heads, ()))?;
        let keys = Tensor::cat(&[part(1)?, marks], 2)?;

        let qkv = Tensor::cat(&[queries, keys, part(2)?.pad_with_zeros(2, 0, 2 * window)?], 1)?;
        let lengths = vec![window * window; windows];
        let attended = self.attention.forward(&qkv.reshape((rows, ()))?, &lengths, None)?;
        attended.reshape((rows, heads, extended))?.narrow(2, 0, head_dim)?.reshape((rows, ()))
    }
}

struct Neck([(Convolution, Box<dyn Norm>); 2]);

impl Neck {
    fn load(weights: Weights) -> anyhow::Result<Self> {
        let [width, ..] = weights.dims::<4>("0.weight")?;
        let stage = |index: usize| {
            anyhow::Ok((
                Convolution::load(weights.at(index), 1)?,
                norm(weights.at(index + 1), width, EPS)?,
            ))
        };
        Ok(Self([stage(0)?, stage(2)?]))
    }

    fn forward(&self, x: &Tensor, grid: usize) -> Result<Tensor> {
        self.0.iter().try_fold(x.clone(), |x, (convolution, norm)| {
            norm.forward(&convolution.forward(&x, grid)?)
        })
    }
}

/// A product over each place's neighbours, with zeros past the edge, and no bias.
struct Convolution {
    linear: Box<dyn Linear>,
    size: usize,
    stride: usize,
}

impl Convolution {
    fn load(weights: Weights, stride: usize) -> anyhow::Result<Self> {
        let [outputs, inputs, size, _] = weights.dims("weight")?;
        let filters = weights.get("weight", &[outputs, inputs, size, size])?;
        let affine = Affine {
            weight: filters.permute((0, 2, 3, 1))?.reshape((outputs, ()))?.into(),
            bias: None,
        };
        Ok(Self {
            linear: weights.kernels().linear(Projection::Dense(affine, Activation::Identity))?,
            size,
            stride,
        })
    }

    fn forward(&self, x: &Tensor, grid: usize) -> Result<Tensor> {
        let Self { size, stride, .. } = *self;
        let margin = size / 2;
        let places = grid.div_ceil(stride);
        let x = x
            .reshape((grid, grid, ()))?
            .pad_with_zeros(0, margin, margin)?
            .pad_with_zeros(1, margin, margin)?;
        let neighbours = (0..places * places).flat_map(|place| {
            let top = place / places * stride;
            let left = place % places * stride;
            (0..size * size)
                .map(move |at| ((top + at / size) * (grid + 2 * margin) + left + at % size) as u32)
        });
        let gathered =
            x.flatten_to(1)?.index_select(&Tensor::from_iter(neighbours, x.device())?, 0)?;
        self.linear.forward(&gathered.reshape((places * places, ()))?, None)
    }
}
