//! Computes one sequence's attention again with its scores exposed, for hooks that read or change
//! them.

use std::ops::Range;

use candle_core::{DType, Result, Tensor};

use super::{Rotor, causal_mask, mix, query_chunks, scores};
use crate::kernels::{Part, Pass, Rotation, Segment, slot};

/// The attention of a layer that `pass` has just run. Nothing is computed until it is asked for.
pub struct OpenAttention<'a> {
    pub layer: usize,
    pub pass: &'a dyn Pass,
    pub heads: usize,
    /// This and `rotation` cover the whole batch.
    pub qkv: &'a Tensor,
    pub rotation: &'a Rotation,
    pub segment: &'a Segment<'a>,
    /// The segment's rows of the batch.
    pub rows: Range<usize>,
}

impl OpenAttention<'_> {
    /// The last row's scores, as `[heads, context]` in f32, before the softmax.
    pub fn last_scores(&self) -> Result<Tensor> {
        self.scores(&self.recall(Part::Key)?, self.rows.len() - 1..self.rows.len())?.squeeze(1)
    }

    /// What the layer would have given with other scores. `change` gets some rows at a time, as
    /// `[heads, rows, context]` in f32, before the causal mask.
    pub fn rescored(&self, change: impl Fn(Tensor) -> Result<Tensor>) -> Result<Tensor> {
        let keys = self.recall(Part::Key)?;
        let values = self.recall(Part::Value)?;
        let tokens = &self.segment.tokens;
        let output = |rows: Range<usize>| {
            let mask = causal_mask(
                tokens.start + rows.start..tokens.start + rows.end,
                tokens.end,
                keys.device(),
            )?;
            mix(&change(self.scores(&keys, rows)?)?, &values, Some(&mask))
        };
        Tensor::cat(
            &query_chunks(tokens.len(), self.heads, tokens.end)
                .map(output)
                .collect::<Result<Vec<_>>>()?,
            0,
        )
    }

    /// The scores of `rows`, which count from the segment's first row.
    fn scores(&self, keys: &Tensor, rows: Range<usize>) -> Result<Tensor> {
        let first = self.rows.start + rows.start;
        let count = rows.len();
        let head_dim = keys.dim(2)?;
        let Rotation { pairs, cos, sin } = self.rotation;
        let of_rows = |all: &[f32]| all[first * pairs..][..count * pairs].to_vec();
        let rotation = Rotation { pairs: *pairs, cos: of_rows(cos), sin: of_rows(sin) };
        let qkv = self.qkv.narrow(0, first, count)?.reshape((count, (), head_dim))?;
        let queries = qkv.narrow(1, 0, self.heads)?.to_dtype(DType::F32)?;
        scores(&Rotor::new(&rotation, keys.device())?.rotate(&queries)?, keys)
    }

    fn recall(&self, part: Part) -> Result<Tensor> {
        let Segment { tokens, blocks, .. } = self.segment;
        self.pass.recall(
            self.layer,
            part,
            &Vec::from_iter((0..tokens.end).map(|index| slot(blocks, index))),
        )
    }
}
