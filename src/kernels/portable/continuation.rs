//! A cache for one pass over one sequence, whose earlier keys and values are given as tensors.

use candle_core::{DType, Result, Tensor, bail};

use super::{Rotor, attention, causal_mask};
use crate::kernels::{BlockId, KvCache, Nudge, Part, Pass, Rotation, Segment, Span};

/// The earlier keys and values, by layer and then by [`Part`], each `[tokens, kv_heads, head_dim]`
/// in f32. Nothing is written in place, so a gradient reaches them.
pub struct Continuation(pub Vec<[Tensor; 2]>);

impl KvCache for Continuation {
    fn begin<'a>(
        &'a mut self,
        segments: &'a [Segment<'a>],
        rotation: &'a Rotation,
    ) -> Result<Box<dyn Pass + 'a>> {
        let [Segment { tokens, .. }] = segments else { bail!("a continuation has one sequence") };
        let keys = &self.0[0][Part::Key as usize];
        Ok(Box::new(ContinuingPass {
            rotor: Rotor::new(rotation, keys.device())?,
            mask: causal_mask(tokens.clone(), tokens.end, keys.device())?,
            earlier: self,
            segments,
        }))
    }

    fn copy_blocks(&mut self, _: &[(BlockId, BlockId)]) -> Result<()> {
        bail!("a continuation has no blocks")
    }

    fn shift(&mut self, _: &[Nudge]) -> Result<()> {
        bail!("a continuation has no slots")
    }

    fn read(&self, _: Part, _: &[u32]) -> Result<Tensor> {
        bail!("a continuation has no slots")
    }
}

struct ContinuingPass<'a> {
    earlier: &'a Continuation,
    segments: &'a [Segment<'a>],
    rotor: Rotor,
    mask: Tensor,
}

impl Pass for ContinuingPass<'_> {
    fn attend(&mut self, layer: usize, qkv: &Tensor) -> Result<Tensor> {
        let [earlier_keys, earlier_values] = &self.earlier.0[layer];
        let (_, kv_heads, head_dim) = earlier_keys.dims3()?;
        let new = qkv.to_dtype(DType::F32)?.reshape((qkv.dim(0)?, (), head_dim))?;
        let heads = new.dim(1)? - 2 * kv_heads;
        let queries = self.rotor.rotate(&new.narrow(1, 0, heads)?)?;
        let new_keys = self.rotor.rotate(&new.narrow(1, heads, kv_heads)?)?;
        let new_values = new.narrow(1, heads + kv_heads, kv_heads)?;
        let keys = Tensor::cat(&[earlier_keys, &new_keys], 0)?;
        let values = Tensor::cat(&[earlier_values, &new_values], 0)?;
        attention(&queries, &keys, &values, Some(&self.mask))?.to_dtype(qkv.dtype())
    }

    fn spans(&self) -> Result<Tensor> {
        Span::to_words(&Span::of(self.segments), self.mask.device())
    }

    fn recall(&self, _: usize, _: Part, _: &[u32]) -> Result<Tensor> {
        bail!("a continuation has no slots")
    }
}
