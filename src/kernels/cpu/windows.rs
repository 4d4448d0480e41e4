//! A tower's attention: each window's keys and values are packed as a sequence in a cache.

use std::sync::{Arc, Mutex};

use bytemuck::Zeroable;
use candle_core::{Result, Tensor, bail};

use super::attention::Attention;
use super::layout::{self, BlockLayout, SIDE, Square};
use super::math;
use super::memory::values;
use super::paths::Path;
use super::pool::Pool;
use crate::kernels::{BlockId, CacheShape, Part, Rotation, Segment, WindowAttention};

pub struct Windows<P: Path> {
    path: P,
    pool: Arc<Pool>,
    layout: BlockLayout,
    /// Packed keys and values, kept to spare an allocation per layer.
    scratch: Mutex<Vec<Square<P::Right>>>,
}

impl<P: Path> Windows<P> {
    pub fn new(path: P, pool: Arc<Pool>, heads: usize, head_dim: usize) -> Self {
        let layout = BlockLayout(CacheShape { layers: 1, kv_heads: heads, head_dim });
        Self { path, pool, layout, scratch: Mutex::default() }
    }
}

pub fn check_shape(qkv: &Tensor, width: usize, windows: &[usize]) -> Result<()> {
    if qkv.dims() != [windows.iter().sum(), width] {
        bail!("{qkv:?} does not fit a width of {width} and the windows {windows:?}");
    }
    Ok(())
}

impl<P: Path> WindowAttention for Windows<P> {
    fn forward(
        &self,
        qkv: &Tensor,
        windows: &[usize],
        rotation: Option<&Rotation>,
    ) -> Result<Tensor> {
        let Self { path, ref pool, layout, .. } = *self;
        let CacheShape { kv_heads: heads, head_dim, .. } = layout.0;
        let width = 3 * heads * head_dim;
        check_shape(qkv, width, windows)?;
        let squares = &mut *self.scratch.lock().expect("no kernel runs after one has panicked");
        let qkv = &*values::<f32>(qkv)?;

        let ids: Vec<BlockId> =
            (0..windows.iter().map(|len| len.div_ceil(SIDE) as BlockId).sum()).collect();
        let mut segments = Vec::new();
        let mut block_rows = Vec::new();
        let mut start = 0;
        for &len in windows {
            segments.push(Segment { tokens: 0..len, blocks: &ids[block_rows.len()..], state: 0 });
            let end = start + len;
            block_rows.extend((start..end).step_by(SIDE).map(|first| first..end.min(first + SIDE)));
            start = end;
        }

        squares.resize(ids.len() * layout.block_squares(), Square::zeroed());
        let blocks_with_rows = squares.chunks_mut(layout.block_squares()).zip(block_rows);
        pool.run_each(blocks_with_rows, |(block, rows)| {
            if rows.len() < SIDE {
                block.fill(Square::zeroed());
            }
            let mut key = vec![0.0; head_dim];
            path.vectorized(
                #[inline(always)]
                || {
                    for (token, row) in rows.enumerate() {
                        let vector =
                            |head: usize| &qkv[row * width + head * head_dim..][..head_dim];
                        for head in 0..heads {
                            key.copy_from_slice(vector(heads + head));
                            if let Some(rotation) = rotation {
                                math::rotate(&mut key, rotation, row);
                            }
                            for (part, vector) in
                                [(Part::Key, &*key), (Part::Value, vector(2 * heads + head))]
                            {
                                layout::store(
                                    &mut block[layout.offset(0, head, part)..],
                                    part,
                                    token,
                                    vector,
                                );
                            }
                        }
                    }
                },
            );
        });
        Attention { path, squares, layout, layer: 0, qkv, heads, rotation, causal: false }
            .run(pool, &segments)
    }
}
