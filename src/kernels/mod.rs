//! The few operations that decide speed.
//!
//! [`portable`] writes each one in plain candle operations. It runs on any device, and is the
//! oracle that the tuned forms are tested against.

pub mod check;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[allow(unsafe_code)]
mod cpu;
#[cfg(any(feature = "cuda", test))]
#[allow(unsafe_code)]
pub mod cuda;
mod devices;
mod differentiable;
mod portable;
mod precision;
mod recurrence;
mod sampling;
mod transfer;
mod weight;

use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor};

pub use devices::{Memory, memory, open_cuda, portable, portable_int8, tuned};
pub use differentiable::differentiable;
pub use portable::{Continuation, OpenAttention, Push, nudge};
pub use precision::{Arithmetic, Bits, Precision};
pub use recurrence::{Recurrence, RecurrenceShape, RecurrenceWeights, Span, StateId, States};
pub use sampling::{
    Adjustments, Bias, Draw, Drawn, Filters, Logprobs, Penalty, Pick, Sampler, Scored, best,
    is_in_mask, likeliest, log_softmax,
};
pub use transfer::{Pending, moved};
pub use weight::{Form, GROUP, Grid, Quantized, Weight};

/// Tokens in one block of the KV cache.
pub const BLOCK_TOKENS: usize = 32;

pub type BlockId = u32;

/// For red, green and blue, the number that each value of a byte stands for.
pub type PixelValues = [[f32; 256]; 3];

/// One device's implementation of every operation. Each is made for its shape while a model
/// loads, which is when [`check`] tries it. Activations are `[rows, width]` tensors.
pub trait Kernels: Send + Sync {
    fn name(&self) -> &'static str;

    fn device(&self) -> &Device;

    /// The type of the KV cache, and of the weights that are not quantised.
    fn storage_dtype(&self) -> DType;

    fn arithmetic(&self) -> Arithmetic {
        Arithmetic::Float(self.storage_dtype())
    }

    /// The type of the tensors that pass between operations.
    fn activation_dtype(&self) -> DType;

    /// About how many further rows would double the time of a step of one row.
    fn spare_rows(&self) -> usize {
        1
    }

    /// Puts a tensor from host memory on the device, behind the work that is queued there.
    fn upload(&self, tensor: &Tensor) -> Result<Tensor> {
        moved(tensor, self.device())
    }

    /// The tensor in host memory. Nothing may write to it until the result has been waited for.
    fn download(&self, tensor: &Tensor) -> Result<Pending<Tensor>> {
        let host = moved(tensor, &Device::Cpu)?;
        Ok(Box::new(|| Ok(host)))
    }

    /// Replaces each byte of RGB pixels by its value, as f32 `[pixels, 3]` on the device.
    fn normalize_pixels(&self, pixels: &[u8], table: &PixelValues) -> Result<Tensor> {
        let look_up = |pixel: &[u8; 3]| [0, 1, 2].map(|c| table[c][usize::from(pixel[c])]);
        let values = Vec::from_iter(pixels.as_chunks().0.iter().map(look_up));
        self.upload(&Tensor::from_vec(values.into_flattened(), ((), 3), &Device::Cpu)?)
    }

    /// Takes weights into the layout that multiplies fastest. Quantised ones that it has no product
    /// for are taken as floats.
    fn linear(&self, weights: Projection) -> Result<Box<dyn Linear>>;

    fn norm(&self, weights: NormWeights) -> Result<Box<dyn Norm>>;

    fn window_attention(&self, heads: usize, head_dim: usize) -> Result<Box<dyn WindowAttention>>;

    fn recurrence(&self, weights: RecurrenceWeights) -> Result<Box<dyn Recurrence>>;

    fn gate(&self) -> Box<dyn Gate> {
        Box::new(portable::Sigmoid)
    }

    fn lookup(&self) -> Box<dyn Lookup> {
        Box::new(portable::IndexSelect)
    }

    /// `heads` counts the query heads.
    fn kv_cache(&self, shape: CacheShape, heads: usize, blocks: usize) -> Result<Box<dyn KvCache>>;

    fn sampler(&self, _vocabulary: usize) -> Result<Box<dyn Sampler>> {
        Ok(Box::new(sampling::OnHost))
    }
}

/// The operations that are checked, and replaced, one by one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Product,
    Norm,
    TowerAttention,
    Recurrence,
    Gate,
    Lookup,
    CacheWrite,
    PrefillAttention,
    DecodeAttention,
    BlockCopy,
    Shift,
    GraphReplay,
    Sampling,
}

impl Operation {
    /// Whether this is an operation of the decoder's layers that does not touch the KV cache.
    pub fn is_of_layers(self) -> bool {
        matches!(self, Self::Product | Self::Norm | Self::Recurrence | Self::Gate)
    }
}

/// `weight·x + bias`
#[derive(Clone)]
pub struct Affine {
    pub weight: Weight,
    pub bias: Option<Tensor>,
}

impl Affine {
    pub fn outputs(&self) -> Result<usize> {
        Ok(self.weight.dims()?.0)
    }

    /// `pick` chooses or reorders outputs, along the first dimension of any tensor.
    pub fn rows(&self, pick: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        Ok(Self {
            bias: self.bias.as_ref().map(&pick).transpose()?,
            weight: self.weight.rows(pick)?,
        })
    }
}

/// A product, and what is fused into it.
#[derive(Clone)]
pub enum Projection {
    Dense(Affine, Activation),
    /// `silu(gate(x)) ⊙ up(x)`
    Gated {
        gate: Affine,
        up: Affine,
    },
}

impl Projection {
    pub fn parts(&self) -> Vec<&Affine> {
        match self {
            Self::Dense(dense, _) => vec![dense],
            Self::Gated { gate, up } => vec![gate, up],
        }
    }

    pub fn map(self, change: impl Fn(Affine) -> Result<Affine>) -> Result<Self> {
        Ok(match self {
            Self::Dense(dense, activation) => Self::Dense(change(dense)?, activation),
            Self::Gated { gate, up } => Self::Gated { gate: change(gate)?, up: change(up)? },
        })
    }

    /// Each part's weights, if all are quantised alike.
    pub fn quantized(&self) -> Option<Vec<&Quantized>> {
        Weight::of_one_form(&Vec::from_iter(self.parts().iter().map(|part| &part.weight)))
    }
}

/// Deserialised from the names that transformers' configs use.
#[derive(Clone, Copy, Debug, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    #[serde(rename = "linear")]
    Identity,
    /// The exact form, with the error function.
    Gelu,
    #[serde(rename = "gelu_pytorch_tanh")]
    GeluTanh,
    /// `x · sigmoid(1.702 x)`
    QuickGelu,
}

pub trait Linear: Send + Sync {
    /// Projects `x`, then adds `residual`.
    fn forward(&self, x: &Tensor, residual: Option<&Tensor>) -> Result<Tensor>;
}

/// LayerNorm if it has a bias, and RMSNorm if not. The tensors are in host memory.
#[derive(Clone)]
pub struct NormWeights {
    pub scale: Tensor,
    pub bias: Option<Tensor>,
    pub eps: f32,
}

pub trait Norm: Send + Sync {
    fn forward(&self, x: &Tensor) -> Result<Tensor>;

    /// `linear(x) + residual`, and its norm.
    fn after(&self, linear: &dyn Linear, x: &Tensor, residual: &Tensor) -> Result<[Tensor; 2]> {
        let sum = linear.forward(x, Some(residual))?;
        Ok([sum.clone(), self.forward(&sum)?])
    }

    /// Normalises some heads of each row, and leaves the rest. It may overwrite `x`.
    fn of_heads(&self, x: &Tensor, heads: Range<usize>, head_dim: usize) -> Result<Tensor> {
        let shape = x.shape();
        let x = x.reshape((x.dim(0)?, (), head_dim))?;
        let chosen = x.narrow(1, heads.start, heads.len())?.force_contiguous()?;
        let normed = self.forward(&chosen.flatten_to(1)?)?.reshape(chosen.shape())?;
        x.slice_set(&normed, 1, heads.start)?;
        x.reshape(shape)
    }
}

pub trait Gate: Send + Sync {
    /// `x ⊙ sigmoid(gates)`. It may overwrite `x`.
    fn forward(&self, x: &Tensor, gates: &Tensor) -> Result<Tensor>;
}

pub trait Lookup: Send + Sync {
    /// The rows of `table` at `indices`, each of which must be below its height.
    fn rows(&self, table: &Tensor, indices: &Tensor) -> Result<Tensor>;
}

/// A tower's attention.
pub trait WindowAttention: Send + Sync {
    /// The rows are cut into runs of the lengths in `windows`, and each row attends to its whole
    /// run. A row of `qkv` holds its queries, keys, then values.
    fn forward(
        &self,
        qkv: &Tensor,
        windows: &[usize],
        rotation: Option<&Rotation>,
    ) -> Result<Tensor>;

    /// `forward` for many layers, so that a GPU is sent the windows and the rotation once.
    fn over<'a>(
        &'a self,
        windows: &'a [usize],
        rotation: Option<&'a Rotation>,
    ) -> Result<Box<Attend<'a>>> {
        Ok(Box::new(move |qkv| self.forward(qkv, windows, rotation)))
    }
}

/// Takes rows of queries, keys and values, and gives attention's output.
pub type Attend<'a> = dyn Fn(&Tensor) -> Result<Tensor> + 'a;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheShape {
    pub layers: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
}

impl CacheShape {
    pub fn dims(self) -> [usize; 3] {
        [self.layers, self.kv_heads, self.head_dim]
    }

    pub fn block_bytes(self, dtype: DType) -> usize {
        2 * self.layers * self.kv_heads * self.head_dim * BLOCK_TOKENS * dtype.size_in_bytes()
    }
}

impl std::fmt::Display for CacheShape {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { layers, kv_heads, head_dim } = self;
        write!(f, "{layers} layers x {kv_heads} KV heads x {head_dim}")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Key,
    Value,
}

/// Keys and values in blocks. A slot is `block * BLOCK_TOKENS + offset`.
pub trait KvCache: Send {
    /// Starts a forward pass over `segments`, whose tokens are the rows of the batch, in order.
    fn begin<'a>(
        &'a mut self,
        segments: &'a [Segment<'a>],
        rotation: &'a Rotation,
    ) -> Result<Box<dyn Pass + 'a>>;

    /// A pass of one token for each segment, which may be recorded and replayed. So `layers` must
    /// do the same on every call, with kernels alone. The next pass may overwrite the result.
    fn decode(
        &mut self,
        segments: &[Segment],
        rotation: &Rotation,
        x: &Tensor,
        layers: &Layers,
    ) -> Result<Tensor> {
        layers(x, &mut *self.begin(segments, rotation)?)
    }

    /// Lets `decode` replay batches of up to `rows`. Returns the sizes that it will pad them to.
    fn allow_replay(&mut self, _rows: usize) -> Vec<usize> {
        Vec::new()
    }

    /// Caps the parts that attention cuts a context into, so that a small check takes every route.
    fn limit_splits(&mut self, _most: usize) {}

    /// Copies each `(from, to)` pair of blocks, in order.
    fn copy_blocks(&mut self, copies: &[(BlockId, BlockId)]) -> Result<()>;

    /// The PTI shift: up to four nudges, in order.
    fn shift(&mut self, nudges: &[Nudge]) -> Result<()>;

    /// Does one operation in its portable form from now on. Returns false if this cache's layout
    /// does not allow that.
    fn use_portable(&mut self, _: Operation) -> bool {
        false
    }

    /// The vectors at `slots`, as f32 `[layers, slots, kv_heads, head_dim]`.
    fn read(&self, part: Part, slots: &[u32]) -> Result<Tensor>;
}

/// Nudges each head's vector at `slots` toward that head's direction, keeping its length.
pub struct Nudge<'a> {
    pub part: Part,
    pub slots: &'a [u32],
    /// `[layers, kv_heads, head_dim]`, flattened. A GPU keeps its uploaded copy while this `Arc`
    /// lives.
    pub directions: &'a Arc<[f32]>,
    pub strength: f32,
    /// Whether each head's strength is multiplied by the length of its direction.
    pub is_weighted: bool,
}

/// A network, from its input rows to its output.
pub type Layers<'a> = dyn Fn(&Tensor, &mut dyn Pass) -> Result<Tensor> + 'a;

/// What one forward pass shares between its layers.
pub trait Pass {
    /// Rotates queries and keys, stores keys and values, and attends causally.
    fn attend(&mut self, layer: usize, qkv: &Tensor) -> Result<Tensor>;

    /// What a layer has stored at `slots`, as f32 `[slots, kv_heads, head_dim]`.
    fn recall(&self, layer: usize, part: Part, slots: &[u32]) -> Result<Tensor>;

    /// The pass's segments on the device, as a [`Recurrence`] takes them.
    fn spans(&self) -> Result<Tensor>;
}

/// One sequence's share of a batch.
pub struct Segment<'a> {
    /// Where its new tokens go in the sequence. Everything before them is in the cache.
    pub tokens: Range<usize>,
    pub blocks: &'a [BlockId],
    /// The sequence's recurrent state. A model with no recurrent layers ignores it.
    pub state: StateId,
}

/// The slot that holds the token at `index` of a sequence.
pub fn slot(blocks: &[BlockId], index: usize) -> u32 {
    blocks[index / BLOCK_TOKENS] * BLOCK_TOKENS as u32 + (index % BLOCK_TOKENS) as u32
}

/// RoPE's angles for each row of a batch: `[rows, pairs]`, flattened.
pub struct Rotation {
    /// Value `i` of a head is paired with value `i + pairs`. Any after those are left as they are.
    pub pairs: usize,
    pub cos: Vec<f32>,
    pub sin: Vec<f32>,
}

impl Rotation {
    pub fn new(pairs: usize, angles: impl Iterator<Item = f32>) -> Self {
        let (sin, cos) = angles.map(f32::sin_cos).unzip();
        Self { pairs, cos, sin }
    }
}
