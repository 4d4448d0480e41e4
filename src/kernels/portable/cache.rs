//! The paged cache as one tensor. CUDA's kernels share its layout, so either can stand in.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor, bail};

use super::{Push, Rotor, attention, causal_mask, nudge, query_chunks};
use crate::kernels::{
    BLOCK_TOKENS, BlockId, CacheShape, KvCache, Nudge, Part, Pass, Rotation, Segment, Span, slot,
};

pub struct Cache {
    pub shape: CacheShape,
    /// `[layers, 2, slots, kv_heads, head_dim]`, with keys before values.
    pub stored: Tensor,
    /// Views of `stored`, by layer and then by [`Part`].
    pub layers: Vec<[Tensor; 2]>,
}

impl Cache {
    pub fn new(shape: CacheShape, blocks: usize, dtype: DType, device: &Device) -> Result<Self> {
        let dims = (shape.layers, 2, blocks * BLOCK_TOKENS, shape.kv_heads, shape.head_dim);
        let stored = Tensor::zeros(dims, dtype, device)?;
        let layer = |index| Ok([stored.get(index)?.get(0)?, stored.get(index)?.get(1)?]);
        let layers = (0..shape.layers).map(layer).collect::<Result<_>>()?;
        Ok(Self { shape, stored, layers })
    }

    fn nudge(
        &self,
        &Nudge { part, slots, directions, strength, is_weighted }: &Nudge,
    ) -> Result<()> {
        let directions =
            Tensor::from_slice(&directions[..], &self.shape.dims(), self.stored.device())?;
        let push = if is_weighted { Push::Weighted(strength) } else { Push::Opposing(strength) };
        let shifted = nudge(&self.read(part, slots)?, &directions.unsqueeze(1)?, push)?;
        for (index, layer) in self.layers.iter().enumerate() {
            scatter(&layer[part as usize], slots, &shifted.get(index)?)?;
        }
        Ok(())
    }

    fn view(&self, segment: &Segment) -> Result<View> {
        let slots = (0..segment.tokens.end).map(|index| slot(segment.blocks, index));
        let slots = Tensor::from_iter(slots, self.stored.device())?;
        Ok(View { slots, tokens: segment.tokens.clone() })
    }
}

impl KvCache for Cache {
    fn begin<'a>(
        &'a mut self,
        segments: &'a [Segment<'a>],
        rotation: &'a Rotation,
    ) -> Result<Box<dyn Pass + 'a>> {
        let new_slots: Vec<u32> = (segments.iter())
            .flat_map(|segment| segment.tokens.clone().map(|index| slot(segment.blocks, index)))
            .collect();
        Ok(Box::new(GatheringPass {
            rotor: Rotor::new(rotation, self.stored.device())?,
            views: segments.iter().map(|segment| self.view(segment)).collect::<Result<_>>()?,
            new_slots,
            segments,
            cache: self,
        }))
    }

    fn copy_blocks(&mut self, copies: &[(BlockId, BlockId)]) -> Result<()> {
        for stored in self.layers.iter().flatten() {
            for &(from, to) in copies {
                let block = stored.narrow(0, from as usize * BLOCK_TOKENS, BLOCK_TOKENS)?;
                stored.slice_set(&block.force_contiguous()?, 0, to as usize * BLOCK_TOKENS)?;
            }
        }
        Ok(())
    }

    fn shift(&mut self, nudges: &[Nudge]) -> Result<()> {
        nudges
            .iter()
            .filter(|nudge| !nudge.slots.is_empty())
            .try_for_each(|nudge| self.nudge(nudge))
    }

    fn read(&self, part: Part, slots: &[u32]) -> Result<Tensor> {
        let layers = self.layers.iter().map(|layer| gather(&layer[part as usize], slots));
        Tensor::stack(&layers.collect::<Result<Vec<_>>>()?, 0)
    }
}

/// What one sequence's new tokens can see.
struct View {
    slots: Tensor,
    tokens: Range<usize>,
}

impl View {
    /// The causal mask for these `rows` of the new tokens.
    fn mask(&self, rows: Range<usize>) -> Result<Tensor> {
        let Range { start, end } = self.tokens;
        causal_mask(start + rows.start..start + rows.end, end, self.slots.device())
    }
}

struct GatheringPass<'a> {
    cache: &'a Cache,
    segments: &'a [Segment<'a>],
    rotor: Rotor,
    new_slots: Vec<u32>,
    views: Vec<View>,
}

impl Pass for GatheringPass<'_> {
    fn attend(&mut self, layer: usize, qkv: &Tensor) -> Result<Tensor> {
        let CacheShape { kv_heads, head_dim, .. } = self.cache.shape;
        let qkv = qkv.reshape((self.new_slots.len(), (), head_dim))?;
        let heads = qkv.dim(1)? - 2 * kv_heads;
        let rotate = |x: Tensor| self.rotor.rotate(&x);
        let [keys, values] = &self.cache.layers[layer];
        scatter(keys, &self.new_slots, &rotate(qkv.narrow(1, heads, kv_heads)?)?)?;
        scatter(values, &self.new_slots, &qkv.narrow(1, heads + kv_heads, kv_heads)?)?;

        let queries = rotate(qkv.narrow(1, 0, heads)?)?;
        let mut outputs = Vec::with_capacity(self.views.len());
        let mut row = 0;
        for view in &self.views {
            let seen = |stored: &Tensor| stored.index_select(&view.slots, 0)?.to_dtype(qkv.dtype());
            let k = seen(keys)?;
            let v = seen(values)?;
            for rows in query_chunks(view.tokens.len(), heads, view.tokens.end) {
                let q = queries.narrow(0, row + rows.start, rows.len())?;
                outputs.push(attention(&q, &k, &v, Some(&view.mask(rows)?))?);
            }
            row += view.tokens.len();
        }
        Tensor::cat(&outputs, 0)
    }

    fn recall(&self, layer: usize, part: Part, slots: &[u32]) -> Result<Tensor> {
        gather(&self.cache.layers[layer][part as usize], slots)
    }

    fn spans(&self) -> Result<Tensor> {
        Span::to_words(&Span::of(self.segments), self.cache.stored.device())
    }
}

/// Some slots of one layer's keys or values, in f32.
pub fn gather(stored: &Tensor, slots: &[u32]) -> Result<Tensor> {
    // With no slots, candle fails only on CUDA. Failing everywhere lets tests on a CPU catch it.
    if slots.is_empty() {
        bail!("there are no slots to read");
    }
    stored.index_select(&Tensor::new(slots, stored.device())?, 0)?.to_dtype(DType::F32)
}

/// Writes `rows` to `slots`, with one copy for each run of neighbouring slots.
fn scatter(stored: &Tensor, slots: &[u32], rows: &Tensor) -> Result<()> {
    let rows = rows.to_dtype(stored.dtype())?.contiguous()?;
    let mut row = 0;
    for run in slots.chunk_by(|slot, next| slot + 1 == *next) {
        stored.slice_set(&rows.narrow(0, row, run.len())?, 0, run[0] as usize)?;
        row += run.len();
    }
    Ok(())
}
