//! The paged cache, stored in the packed form that attention multiplies by.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytemuck::Zeroable;
use candle_core::{Device, Result, Tensor};

use super::attention::Attention;
use super::layout::{self, BlockLayout, SIDE, Square};
use super::math;
use super::memory::{Pages, values};
use super::paths::Path;
use super::pool::Pool;
use crate::kernels::{
    BlockId, CacheShape, KvCache, Nudge, Part, Pass, Rotation, Segment, Span, slot,
};

pub struct PackedCache<P: Path> {
    path: P,
    pool: Arc<Pool>,
    layout: BlockLayout,
    squares: Pages<Square<P::Right>>,
}

impl<P: Path> PackedCache<P> {
    pub fn new(path: P, pool: Arc<Pool>, shape: CacheShape, blocks: usize) -> Result<Self> {
        let layout = BlockLayout(shape);
        Ok(Self { path, pool, layout, squares: Pages::zeroed(blocks * layout.block_squares())? })
    }

    /// The first square of one head, in the block that holds `slot`.
    fn first_square(&self, slot: usize, layer: usize, head: usize, part: Part) -> usize {
        slot / SIDE * self.layout.block_squares() + self.layout.offset(layer, head, part)
    }

    #[inline(always)]
    fn append(&mut self, slot: usize, layer: usize, head: usize, part: Part, vector: &[f32]) {
        let first = self.first_square(slot, layer, head, part);
        let squares = &mut self.squares[first..][..self.layout.head_squares()];
        // A block is cleared at its first slot. Attention multiplies unused slots by zero, which
        // would not hide a NaN that an earlier sequence left there.
        if slot.is_multiple_of(SIDE) {
            squares.fill(Square::zeroed());
        }
        layout::store(squares, part, slot, vector);
    }

    fn gather(&self, layer: usize, part: Part, slots: &[u32]) -> Result<Tensor> {
        let CacheShape { kv_heads, head_dim, .. } = self.layout.0;
        let mut values = vec![0.0; slots.len() * kv_heads * head_dim];
        self.path.vectorized(
            #[inline(always)]
            || {
                for (index, vector) in values.chunks_mut(head_dim).enumerate() {
                    let slot = slots[index / kv_heads] as usize;
                    let first = self.first_square(slot, layer, index % kv_heads, part);
                    layout::load(&self.squares[first..], part, slot, vector);
                }
            },
        );
        Tensor::from_vec(values, (slots.len(), kv_heads, head_dim), &Device::Cpu)
    }

    fn nudge(&mut self, &Nudge { part, slots, directions, strength, is_weighted }: &Nudge) {
        let path = self.path;
        let layout = self.layout;
        let CacheShape { kv_heads, head_dim, .. } = layout.0;
        let mut directions = directions.to_vec();
        let mut strengths = Vec::new();
        for direction in directions.chunks_mut(head_dim) {
            let length = math::normalize(direction);
            strengths.push(if is_weighted { strength * length } else { strength });
        }
        let mut by_block = BTreeMap::<usize, Vec<usize>>::new();
        for &slot in slots {
            by_block.entry(slot as usize / SIDE).or_default().push(slot as usize);
        }
        let blocks = self.squares.chunks_mut(layout.block_squares()).enumerate();
        let work: Vec<_> =
            blocks.filter_map(|(id, block)| Some((block, by_block.get(&id)?))).collect();
        self.pool.run_each(work.into_iter(), |(block, slots)| {
            let mut vector = vec![0.0; head_dim];
            path.vectorized(
                #[inline(always)]
                || {
                    for (index, toward) in directions.chunks(head_dim).enumerate() {
                        let first = layout.offset(index / kv_heads, index % kv_heads, part);
                        for &slot in slots {
                            layout::load(&block[first..], part, slot, &mut vector);
                            math::nudge(&mut vector, toward, strengths[index]);
                            layout::store(&mut block[first..], part, slot, &vector);
                        }
                    }
                },
            );
        });
    }
}

impl<P: Path> KvCache for PackedCache<P> {
    fn begin<'a>(
        &'a mut self,
        segments: &'a [Segment<'a>],
        rotation: &'a Rotation,
    ) -> Result<Box<dyn Pass + 'a>> {
        Ok(Box::new(PackedPass { cache: self, segments, rotation }))
    }

    fn copy_blocks(&mut self, copies: &[(BlockId, BlockId)]) -> Result<()> {
        let size = self.layout.block_squares();
        for &(from, to) in copies {
            let (from, to) = (from as usize * size, to as usize * size);
            self.squares.copy_within(from..from + size, to);
        }
        Ok(())
    }

    fn shift(&mut self, nudges: &[Nudge]) -> Result<()> {
        nudges.iter().for_each(|nudge| self.nudge(nudge));
        Ok(())
    }

    fn read(&self, part: Part, slots: &[u32]) -> Result<Tensor> {
        let layers = (0..self.layout.0.layers).map(|layer| self.gather(layer, part, slots));
        Tensor::stack(&layers.collect::<Result<Vec<_>>>()?, 0)
    }
}

struct PackedPass<'a, P: Path> {
    cache: &'a mut PackedCache<P>,
    segments: &'a [Segment<'a>],
    rotation: &'a Rotation,
}

impl<P: Path> Pass for PackedPass<'_, P> {
    fn recall(&self, layer: usize, part: Part, slots: &[u32]) -> Result<Tensor> {
        self.cache.gather(layer, part, slots)
    }

    fn spans(&self) -> Result<Tensor> {
        Span::to_words(&Span::of(self.segments), &Device::Cpu)
    }

    fn attend(&mut self, layer: usize, qkv: &Tensor) -> Result<Tensor> {
        let path = self.cache.path;
        let layout = self.cache.layout;
        let CacheShape { kv_heads, head_dim, .. } = layout.0;
        let width = qkv.dim(1)?;
        let heads = width / head_dim - 2 * kv_heads;
        let qkv = &*values::<f32>(qkv)?;

        let slots = (self.segments.iter())
            .flat_map(|segment| segment.tokens.clone().map(|index| slot(segment.blocks, index)));
        let mut key = vec![0.0; head_dim];
        path.vectorized(
            #[inline(always)]
            || {
                for (index, (row, slot)) in qkv.chunks(width).zip(slots).enumerate() {
                    let vector = |head: usize| &row[(heads + head) * head_dim..][..head_dim];
                    for head in 0..kv_heads {
                        key.copy_from_slice(vector(head));
                        math::rotate(&mut key, self.rotation, index);
                        self.cache.append(slot as usize, layer, head, Part::Key, &key);
                        let value = vector(kv_heads + head);
                        self.cache.append(slot as usize, layer, head, Part::Value, value);
                    }
                }
            },
        );
        let squares = &*self.cache.squares;
        let rotation = Some(self.rotation);
        let attention =
            Attention { path, squares, layout, layer, qkv, heads, rotation, causal: true };
        attention.run(&self.cache.pool, self.segments)
    }
}
