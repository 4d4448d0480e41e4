//! Attention over packed blocks, one strip of query rows at a time.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use bytemuck::Zeroable;
use candle_core::{DType, Result, Tensor, WithDType};

use super::layout::{BlockLayout, Element, Line, SIDE, Square, pack_row};
use super::math;
use super::memory::Output;
use super::paths::{MOST_ROWS, Path};
use super::pool::Pool;
use crate::kernels::{BlockId, Part, Rotation, Segment};

/// Strips in one task, which all read one head's keys and values while those are in the L2 cache.
const STRIPS_PER_TASK: usize = 16;

/// One layer's attention for a batch whose keys and values are already stored.
pub struct Attention<'a, P: Path> {
    pub path: P,
    pub squares: &'a [Square<P::Right>],
    pub layout: BlockLayout,
    pub layer: usize,
    /// Each row starts with its queries.
    pub qkv: &'a [f32],
    pub heads: usize,
    /// For the queries. The keys were rotated as they were stored.
    pub rotation: Option<&'a Rotation>,
    pub causal: bool,
}

/// Some of the queries that one sequence puts to one KV head.
struct Task<'a> {
    segment: &'a Segment<'a>,
    /// The batch row of the segment's first token.
    first_row: usize,
    kv_head: usize,
    /// A query's index is `token * group + head`, where `group` heads share the KV head.
    queries: Range<usize>,
}

struct Query {
    row: usize,
    head: usize,
    visible: usize,
}

impl<P: Path> Attention<'_, P> {
    pub fn run(&self, pool: &Pool, segments: &[Segment]) -> Result<Tensor> {
        let mut tasks = Vec::new();
        let mut rows = 0;
        for segment in segments {
            let count = segment.tokens.len() * self.group();
            for kv_head in 0..self.layout.0.kv_heads {
                for first in (0..count).step_by(STRIPS_PER_TASK * P::ROWS) {
                    let queries = first..count.min(first + STRIPS_PER_TASK * P::ROWS);
                    tasks.push(Task { segment, first_row: rows, kv_head, queries });
                }
            }
            rows += segment.tokens.len();
        }
        let output = Output::new(rows, self.layout.0.kv_heads * self.group() * self.head_dim());
        pool.run(tasks.len(), |index| {
            self.path.vectorized(
                #[inline(always)]
                // SAFETY: no query is in two tasks.
                || unsafe { self.answer(&tasks[index], &output) },
            );
        });
        // SAFETY: the tasks cover every head of every row.
        unsafe { output.into_tensor() }
    }

    fn group(&self) -> usize {
        self.heads / self.layout.0.kv_heads
    }

    fn head_dim(&self) -> usize {
        self.layout.0.head_dim
    }

    #[inline(always)]
    fn query(&self, task: &Task, index: usize) -> Query {
        let token = index / self.group();
        let tokens = &task.segment.tokens;
        Query {
            row: task.first_row + token,
            head: task.kv_head * self.group() + index % self.group(),
            visible: if self.causal { tokens.start + token + 1 } else { tokens.end },
        }
    }

    #[inline(always)]
    fn load_query(&self, query: &Query, vector: &mut [f32]) {
        let dim = self.head_dim();
        let row_heads = self.heads + 2 * self.layout.0.kv_heads;
        vector.copy_from_slice(&self.qkv[(query.row * row_heads + query.head) * dim..][..dim]);
        if let Some(rotation) = self.rotation {
            math::rotate(vector, rotation, query.row);
        }
    }

    /// # Safety
    /// No other thread may answer the same queries.
    #[inline(always)]
    unsafe fn answer(&self, task: &Task, output: &Output) {
        let dim = self.head_dim();
        let depth = self.layout.head_squares();
        let first_square = |block: BlockId, part: Part| {
            block as usize * self.layout.block_squares()
                + self.layout.offset(self.layer, task.kv_head, part)
        };
        let most_lines = task.segment.tokens.end.div_ceil(SIDE) * P::ROWS.min(task.queries.len());
        let mut scores = vec![Line::zeroed(); most_lines];
        let mut weights = vec![Line::zeroed(); most_lines];
        let mut packed = vec![Line::zeroed(); depth * P::ROWS];
        let mut vector = vec![0.0; dim];
        let mut sums = [Line::zeroed(); MOST_ROWS];
        let mut totals = [0.0; MOST_ROWS];

        for first in task.queries.clone().step_by(P::ROWS) {
            let rows = P::ROWS.min(task.queries.end - first);
            let query = |row: usize| self.query(task, first + row);
            let blocks = &task.segment.blocks[..query(rows - 1).visible.div_ceil(SIDE)];
            let scores = &mut scores[..blocks.len() * rows];

            for row in 0..rows {
                self.load_query(&query(row), &mut vector);
                pack_row(&mut packed, rows, row, &vector);
            }
            for (&block, scores) in blocks.iter().zip(scores.chunks_mut(rows)) {
                let keys = &self.squares[first_square(block, Part::Key)..][..depth];
                self.path.multiply(&packed, keys.iter(), scores);
            }
            for (row, total) in totals[..rows].iter_mut().enumerate() {
                let scores = &mut scores[row..];
                let weights = &mut weights[row..];
                *total = softmax_numerators::<P>(scores, weights, rows, query(row).visible, dim);
            }
            for step in 0..depth {
                let square = |&block| &self.squares[first_square(block, Part::Value) + step];
                self.path.multiply(&weights, blocks.iter().map(square), &mut sums[..rows]);
                for (index, Line(sums)) in sums[..rows].iter().enumerate() {
                    let Query { row, head, .. } = query(index);
                    let share = totals[index].recip();
                    let mixed = sums.map(|sum| sum * share);
                    let mixed = &mixed[..SIDE.min(dim - step * SIDE)];
                    // SAFETY: the caller has this query alone.
                    unsafe { output.write(row, head * dim + step * SIDE, mixed) };
                }
            }
        }
    }
}

/// The highest of one query's scores, which are every `stride`th line. First it sets the scores
/// from `visible` on to minus infinity.
#[inline(always)]
pub fn highest_score(scores: &mut [Line<f32>], stride: usize, visible: usize) -> f32 {
    let lines = scores.len().div_ceil(stride);
    for line in visible / SIDE..lines {
        scores[line * stride].0[visible.saturating_sub(line * SIDE)..].fill(f32::NEG_INFINITY);
    }
    let mut highest = [f32::NEG_INFINITY; SIDE];
    for line in 0..lines {
        for (highest, &score) in highest.iter_mut().zip(&scores[line * stride].0) {
            *highest = if score > *highest { score } else { *highest };
        }
    }
    highest.into_iter().fold(f32::NEG_INFINITY, f32::max)
}

/// Turns one query's scores, laid out as for [`highest_score`], into weights, and returns their
/// sum.
#[inline(always)]
fn softmax_numerators<P: Path>(
    scores: &mut [Line<f32>],
    weights: &mut [Line<P::Left>],
    stride: usize,
    visible: usize,
    head_dim: usize,
) -> f32 {
    let highest = highest_score(scores, stride, visible);
    let scale = LOG2_E / (head_dim as f32).sqrt();
    let mut totals = [0.0; SIDE];
    for line in 0..scores.len().div_ceil(stride) {
        let Line(scores) = &scores[line * stride];
        let Line(weights) = &mut weights[line * stride];
        for lane in 0..SIDE {
            let power = (scores[lane] - highest) * scale;
            // The total adds up the weights after truncation, so truncating adds no bias.
            weights[lane] = P::Left::truncate(if P::Right::DTYPE == DType::BF16 {
                math::rough_exp2(power)
            } else {
                math::exp2(power)
            });
            totals[lane] += weights[lane].widen();
        }
    }
    math::sum_lanes(totals)
}
