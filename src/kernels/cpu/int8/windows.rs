//! A tower's attention with both of its products in 8 bits.
//!
//! A head's keys and values are packed as a product's weights are. Their means are taken out
//! first, which leaves finer steps. The keys' mean adds the same to all of a query's scores, which
//! softmax ignores. The values' mean is added back at the end.

use std::f32::consts::LOG2_E;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Zeroable;
use candle_core::{Result, Tensor};

use super::super::attention::highest_score;
use super::super::layout::{Line, SIDE};
use super::super::math;
use super::super::memory::{Output, values};
use super::super::multiplier::{Packer, Scale, Scratch};
use super::super::paths::{InstructionSet, MOST_ROWS};
use super::super::pool::Pool;
use super::super::windows::check_shape;
use crate::kernels::{Rotation, WindowAttention};

/// A task's queries all read one head's keys and values while those are in the L2 cache.
const QUERIES_PER_TASK: usize = 192;

pub struct Int8Windows<M: Packer> {
    pub set: M::Set,
    pub pool: Arc<Pool>,
    pub heads: usize,
    pub head_dim: usize,
}

impl<M: Packer> WindowAttention for Int8Windows<M> {
    fn forward(
        &self,
        qkv: &Tensor,
        windows: &[usize],
        rotation: Option<&Rotation>,
    ) -> Result<Tensor> {
        let Self { set, ref pool, heads, head_dim } = *self;
        check_shape(qkv, 3 * heads * head_dim, windows)?;
        let input = Input { qkv: &values::<f32>(qkv)?, rotation, heads, head_dim };

        let mut packed = Vec::new();
        let mut rows = 0;
        for &len in windows.iter().filter(|&&len| len > 0) {
            let empty = |index| Head::<M>::new(index, rows..rows + len, head_dim);
            packed.extend((0..heads).map(empty));
            rows += len;
        }
        pool.run_each(packed.iter_mut(), |head| {
            set.vectorized(
                #[inline(always)]
                || head.pack(set, &input),
            );
        });

        let mut tasks = Vec::new();
        for head in &packed {
            for first in head.window.clone().step_by(QUERIES_PER_TASK) {
                tasks.push((head, first..head.window.end.min(first + QUERIES_PER_TASK)));
            }
        }
        let output = Output::new(rows, heads * head_dim);
        pool.run_each(tasks.into_iter(), |(head, queries)| {
            set.vectorized(
                #[inline(always)]
                // SAFETY: no query is in two tasks.
                || unsafe { head.answer(set, &input, queries, &output) },
            );
        });
        // SAFETY: the tasks cover every head of every row.
        unsafe { output.into_tensor() }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Query,
    Key,
    Value,
}

struct Input<'a> {
    qkv: &'a [f32],
    rotation: Option<&'a Rotation>,
    heads: usize,
    head_dim: usize,
}

impl Input<'_> {
    /// One head's vectors for these rows, one after another.
    #[inline(always)]
    fn gather(&self, role: Role, head: usize, rows: Range<usize>) -> Vec<f32> {
        let Self { qkv, rotation, heads, head_dim } = *self;
        let mut vectors = vec![0.0; rows.len() * head_dim];
        for (row, vector) in rows.zip(vectors.chunks_mut(head_dim)) {
            let index = (3 * row + role as usize) * heads + head;
            vector.copy_from_slice(&qkv[index * head_dim..][..head_dim]);
            if let Some(rotation) = rotation.filter(|_| role != Role::Value) {
                math::rotate(vector, rotation, row);
            }
        }
        vectors
    }
}

/// One head's keys and values in one window.
struct Head<M: Packer> {
    index: usize,
    window: Range<usize>,
    /// A column for each token.
    keys: RightSide<M>,
    /// A column for each of the head's dimensions.
    values: RightSide<M>,
    mean_value: Vec<f32>,
}

impl<M: Packer> Head<M> {
    fn new(index: usize, window: Range<usize>, head_dim: usize) -> Self {
        let keys = RightSide::new(head_dim, window.len());
        let values = RightSide::new(window.len(), head_dim);
        Self { index, window, keys, values, mean_value: Vec::new() }
    }

    #[inline(always)]
    fn pack(&mut self, set: M::Set, input: &Input) {
        let dim = input.head_dim;
        let mut scratch = Scratch::new();
        let mut keys = input.gather(Role::Key, self.index, self.window.clone());
        subtract_mean(&mut keys, dim);
        for (token, key) in keys.chunks(dim).enumerate() {
            self.keys.set_column(set, token, key, &mut scratch);
        }

        let mut values = input.gather(Role::Value, self.index, self.window.clone());
        self.mean_value = subtract_mean(&mut values, dim);
        let mut column = vec![0.0; self.window.len()];
        for dimension in 0..dim {
            for (to, value) in column.iter_mut().zip(values.chunks_exact(dim)) {
                *to = value[dimension];
            }
            self.values.set_column(set, dimension, &column, &mut scratch);
        }
    }

    /// # Safety
    /// No other thread may answer the same queries of this head.
    #[inline(always)]
    unsafe fn answer(&self, set: M::Set, input: &Input, queries: Range<usize>, output: &Output) {
        let dim = input.head_dim;
        let tokens = self.window.len();
        let height = M::Set::ROWS;
        let mut left = vec![M::Inputs::zeroed(); self.keys.depth.max(self.values.depth) * height];
        let mut scales = [Scale::default(); MOST_ROWS];
        let mut scores = vec![Line::zeroed(); tokens.div_ceil(SIDE) * height];
        let mut weights = vec![[0.0; SIDE]; tokens.div_ceil(SIDE)];
        let mut sums = [Line::zeroed(); MOST_ROWS];
        let mut totals = [0.0; MOST_ROWS];
        let mut scratch = Scratch::new();

        let vectors = input.gather(Role::Query, self.index, queries.clone());
        for (first, vectors) in queries.step_by(height).zip(vectors.chunks(height * dim)) {
            let rows = vectors.len() / dim;
            for (row, query) in vectors.chunks(dim).enumerate() {
                scales[row] = M::pack_inputs(set, &mut left, rows, row, query, &mut scratch);
            }
            let scores = &mut scores[..weights.len() * rows];
            for (panel, scores) in scores.chunks_mut(rows).enumerate() {
                M::product(set, (&left, &scales), self.keys.panel(panel), scores);
            }
            for row in 0..rows {
                totals[row] =
                    softmax_numerators(&mut scores[row..], rows, tokens, dim, &mut weights);
                let weights = &weights.as_flattened()[..tokens];
                scales[row] = M::pack_inputs(set, &mut left, rows, row, weights, &mut scratch);
            }
            for (panel, means) in self.mean_value.chunks(SIDE).enumerate() {
                M::product(set, (&left, &scales), self.values.panel(panel), &mut sums[..rows]);
                for (row, Line(sums)) in sums[..rows].iter().enumerate() {
                    let share = totals[row].recip();
                    let mut mixed = sums.map(|sum| sum * share);
                    math::add(&mut mixed, means);
                    let column = self.index * dim + panel * SIDE;
                    // SAFETY: the caller has this query alone.
                    unsafe { output.write(first + row, column, &mixed[..means.len()]) };
                }
            }
        }
    }
}

/// A panel for each [`SIDE`] columns.
struct RightSide<M: Packer> {
    /// The length of a panel.
    depth: usize,
    panels: Vec<M::Weights>,
    scales: Vec<Line<f32>>,
}

impl<M: Packer> RightSide<M> {
    fn new(rows: usize, columns: usize) -> Self {
        let depth = rows.div_ceil(M::DEPTH);
        let scales = vec![Line::zeroed(); columns.div_ceil(SIDE)];
        Self { depth, panels: vec![M::Weights::zeroed(); scales.len() * depth], scales }
    }

    #[inline(always)]
    fn set_column(&mut self, set: M::Set, column: usize, values: &[f32], scratch: &mut Scratch) {
        let panel = &mut self.panels[column / SIDE * self.depth..][..self.depth];
        let scale = M::pack_weights(set, panel, column % SIDE, values, scratch);
        self.scales[column / SIDE].0[column % SIDE] = scale;
    }

    #[inline(always)]
    fn panel(&self, index: usize) -> (&[M::Weights], &Line<f32>) {
        (&self.panels[index * self.depth..][..self.depth], &self.scales[index])
    }
}

/// Returns the mean of the vectors, each of which has `dim` values.
#[inline(always)]
fn subtract_mean(vectors: &mut [f32], dim: usize) -> Vec<f32> {
    let mut mean = vec![0.0; dim];
    for vector in vectors.chunks(dim) {
        math::add(&mut mean, vector);
    }
    let share = dim as f32 / vectors.len() as f32;
    mean.iter_mut().for_each(|sum| *sum *= share);
    for vector in vectors.chunks_mut(dim) {
        vector.iter_mut().zip(&mean).for_each(|(value, mean)| *value -= mean);
    }
    mean
}

/// Turns one query's scores, which are every `stride`th line, into weights, and returns their sum.
#[inline(always)]
fn softmax_numerators(
    scores: &mut [Line<f32>],
    stride: usize,
    tokens: usize,
    head_dim: usize,
    weights: &mut [[f32; SIDE]],
) -> f32 {
    let highest = highest_score(scores, stride, tokens);
    let scale = LOG2_E / (head_dim as f32).sqrt();
    let mut totals = [0.0; SIDE];
    for (line, weights) in weights.iter_mut().enumerate() {
        let Line(scores) = std::hint::black_box(&scores[line * stride]);
        for index in 0..SIDE {
            weights[index] = math::rough_exp2((scores[index] - highest) * scale);
            totals[index] += weights[index];
        }
    }
    math::sum_lanes(totals)
}
