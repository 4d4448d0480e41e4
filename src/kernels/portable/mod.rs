//! Every operation in plain candle operations.

pub mod cache;
mod continuation;
mod linear;
mod nudge;
mod open;
mod recurrence;

use std::ops::Range;

use candle_core::{D, DType, Device, Result, Tensor};
use candle_nn::ops;
use candle_nn::rotary_emb::rope_thd;

use super::differentiable::with_gradient;
use super::{
    Arithmetic, CacheShape, Gate, Kernels, KvCache, Linear, Norm, NormWeights, Projection,
    Recurrence, RecurrenceWeights, Rotation, WindowAttention,
};

pub use continuation::Continuation;
pub use nudge::{Push, nudge};
pub use open::OpenAttention;
pub use recurrence::Scan;

/// Limits the attention scores held at once, which for a large picture or a long context would take
/// gigabytes. It is low in tests, so that they exceed it.
const SCORES_AT_ONCE: usize = if cfg!(test) { 1 << 14 } else { 1 << 26 };

pub struct Portable {
    pub device: Device,
    pub dtype: DType,
    /// The type of the KV cache.
    pub storage_dtype: DType,
    pub quantizes: bool,
}

impl Portable {
    fn place(&self, tensor: Tensor) -> Result<Tensor> {
        self.upload(&tensor.to_dtype(self.dtype)?)
    }
}

impl Kernels for Portable {
    fn name(&self) -> &'static str {
        "portable"
    }

    fn device(&self) -> &Device {
        &self.device
    }

    fn storage_dtype(&self) -> DType {
        self.storage_dtype
    }

    fn activation_dtype(&self) -> DType {
        self.dtype
    }

    fn arithmetic(&self) -> Arithmetic {
        if self.quantizes { Arithmetic::Int8 } else { Arithmetic::Float(self.dtype) }
    }

    fn linear(&self, weights: Projection) -> Result<Box<dyn Linear>> {
        Ok(Box::new(linear::Product::new(self, weights)?))
    }

    fn norm(&self, NormWeights { scale, bias, eps }: NormWeights) -> Result<Box<dyn Norm>> {
        let bias = bias.map(|bias| self.place(bias)).transpose()?;
        Ok(Box::new(NormWeights { scale: self.place(scale)?, bias, eps }))
    }

    fn window_attention(&self, heads: usize, _: usize) -> Result<Box<dyn WindowAttention>> {
        Ok(Box::new(Windows { heads }))
    }

    fn recurrence(&self, weights: RecurrenceWeights) -> Result<Box<dyn Recurrence>> {
        Ok(Box::new(Scan::new(&weights, &self.device)?))
    }

    fn kv_cache(&self, shape: CacheShape, _: usize, blocks: usize) -> Result<Box<dyn KvCache>> {
        Ok(Box::new(cache::Cache::new(shape, blocks, self.storage_dtype, &self.device)?))
    }
}

impl Norm for NormWeights {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match &self.bias {
            Some(bias) => ops::layer_norm(x, &self.scale, bias, self.eps),
            None => ops::rms_norm(x, &self.scale, self.eps),
        }
    }
}

pub struct IndexSelect;

impl super::Lookup for IndexSelect {
    fn rows(&self, table: &Tensor, indices: &Tensor) -> Result<Tensor> {
        table.index_select(indices, 0)
    }
}

pub struct Sigmoid;

impl Gate for Sigmoid {
    fn forward(&self, x: &Tensor, gates: &Tensor) -> Result<Tensor> {
        x * ops::sigmoid(gates)?
    }
}

struct Windows {
    heads: usize,
}

impl WindowAttention for Windows {
    fn forward(
        &self,
        qkv: &Tensor,
        windows: &[usize],
        rotation: Option<&Rotation>,
    ) -> Result<Tensor> {
        let heads = self.heads;
        let qkv = qkv.reshape((qkv.dim(0)?, 3 * heads, ()))?;
        let part = |index: usize| qkv.narrow(1, index * heads, heads);
        let mut q = part(0)?;
        let mut k = part(1)?;
        let v = part(2)?;
        if let Some(rotation) = rotation {
            let rotor = Rotor::new(rotation, qkv.device())?;
            q = rotor.rotate(&q)?;
            k = rotor.rotate(&k)?;
        }
        let mut outputs = Vec::new();
        let mut start = 0;
        for &len in windows {
            let k = k.narrow(0, start, len)?;
            let v = v.narrow(0, start, len)?;
            for rows in query_chunks(len, heads, len) {
                let queries = q.narrow(0, start + rows.start, rows.len())?;
                outputs.push(attention(&queries, &k, &v, None)?);
            }
            start += len;
        }
        Tensor::cat(&outputs, 0)
    }
}

/// A [`Rotation`] on the device.
struct Rotor {
    cos: Tensor,
    sin: Tensor,
}

impl Rotor {
    fn new(rotation: &Rotation, device: &Device) -> Result<Self> {
        let table = |values: &[f32]| Tensor::from_slice(values, ((), rotation.pairs), device);
        Ok(Self { cos: table(&rotation.cos)?, sin: table(&rotation.sin)? })
    }

    /// `x` is `[tokens, heads, head_dim]`.
    fn rotate(&self, x: &Tensor) -> Result<Tensor> {
        let paired = 2 * self.cos.dim(1)?;
        let rotated = self.rotate_whole(&x.narrow(2, 0, paired)?)?;
        match x.dim(2)? - paired {
            0 => Ok(rotated),
            rest => Tensor::cat(&[rotated, x.narrow(2, paired, rest)?], 2)?.contiguous(),
        }
    }

    fn rotate_whole(&self, x: &Tensor) -> Result<Tensor> {
        let (cos, sin) = (self.cos.to_dtype(x.dtype())?, self.sin.to_dtype(x.dtype())?);
        let rotate = move |x: &Tensor, sin: &Tensor| {
            rope_thd(&x.contiguous()?.unsqueeze(0)?, &cos, sin)?.squeeze(0)
        };
        let rotated = rotate(&x.detach(), &sin)?;
        with_gradient(x, rotated, move |gradient| rotate(gradient, &sin.neg()?))
    }
}

fn query_chunks(rows: usize, heads: usize, context: usize) -> impl Iterator<Item = Range<usize>> {
    let most = (SCORES_AT_ONCE / (heads * context)).max(1);
    (0..rows).step_by(most).map(move |start| start..rows.min(start + most))
}

/// Grouped attention over `[tokens, heads, head_dim]` inputs. `mask` is added to the scores.
fn attention(q: &Tensor, k: &Tensor, v: &Tensor, mask: Option<&Tensor>) -> Result<Tensor> {
    mix(&scores(q, k)?, v, mask)
}

/// `[heads, rows, context]`, in f32.
fn scores(q: &Tensor, k: &Tensor) -> Result<Tensor> {
    let (rows, heads, head_dim) = q.dims3()?;
    let (context, kv_heads, _) = k.dims3()?;
    let scores = grouped(q, kv_heads)?.matmul(&grouped(k, kv_heads)?.t()?)?.to_dtype(DType::F32)?;
    scores.reshape((heads, rows, context))? / (head_dim as f64).sqrt()
}

fn mix(scores: &Tensor, v: &Tensor, mask: Option<&Tensor>) -> Result<Tensor> {
    let (heads, rows, context) = scores.dims3()?;
    let (_, kv_heads, head_dim) = v.dims3()?;
    let scores = mask.map_or(Ok(scores.clone()), |mask| scores.broadcast_add(mask))?;
    let weights = softmax(&scores)?.to_dtype(v.dtype())?;
    let mixed = weights.reshape((kv_heads, (), context))?.matmul(&grouped(v, kv_heads)?)?;
    mixed.reshape((heads, rows, head_dim))?.transpose(0, 1)?.reshape((rows, heads * head_dim))
}

fn softmax(scores: &Tensor) -> Result<Tensor> {
    let weights = ops::softmax_last_dim(&scores.detach())?;
    with_gradient(scores, weights.clone(), move |gradient| {
        let weighted = (gradient * &weights)?;
        &weighted - weights.broadcast_mul(&weighted.sum_keepdim(D::Minus1)?)?
    })
}

fn grouped(x: &Tensor, kv_heads: usize) -> Result<Tensor> {
    x.transpose(0, 1)?.contiguous()?.reshape((kv_heads, (), x.dim(2)?))
}

/// The mask to add to the scores of the tokens at `queries`, over the first `context` keys.
fn causal_mask(queries: Range<usize>, context: usize, device: &Device) -> Result<Tensor> {
    let count =
        |Range { start, end }: Range<usize>| Tensor::arange(start as u32, end as u32, device);
    count(0..context)?.broadcast_le(&count(queries)?.unsqueeze(1)?)?.to_dtype(DType::F32)?.log()
}
