//! Gated DeltaNet. A task takes one head through all of a sequence's new tokens, so that the head's
//! memory stays in the core's own cache.

use std::sync::Arc;

use candle_core::{Result, Tensor, bail};

use super::layout::SIDE;
use super::math;
use super::memory::{Output, change_values, values};
use super::paths::Path;
use super::pool::Pool;
use crate::kernels::recurrence::LENGTH_EPS;
use crate::kernels::{Recurrence, RecurrenceShape, RecurrenceWeights, Span};

pub struct HeadScan<P> {
    path: P,
    pool: Arc<Pool>,
    shape: RecurrenceShape,
    filters: Vec<f32>,
    decay_rates: Vec<f32>,
    step_biases: Vec<f32>,
    scale: Vec<f32>,
    eps: f32,
}

struct Task<'a> {
    span: Span,
    head: usize,
    state: &'a mut [f32],
}

/// What one token does to one head's memory.
struct Update<'a> {
    query: &'a [f32],
    key: &'a [f32],
    value: &'a [f32],
    decay: f32,
    share: f32,
}

impl<P: Path> HeadScan<P> {
    pub fn new(path: P, pool: Arc<Pool>, weights: RecurrenceWeights) -> Result<Self> {
        Ok(Self {
            path,
            pool,
            shape: weights.shape,
            filters: weights.filters.flatten_all()?.to_vec1()?,
            decay_rates: weights.decay_rates.to_vec1()?,
            step_biases: weights.step_biases.to_vec1()?,
            scale: weights.scale.to_vec1()?,
            eps: weights.eps,
        })
    }

    /// A task for each head of each span. `spans` must be sorted by state.
    fn tasks<'a>(&self, spans: &[Span], states: &'a mut [f32]) -> Result<Vec<Task<'a>>> {
        let mut states = states.chunks_mut(self.shape.state_len());
        let mut passed = 0;
        let mut tasks = Vec::new();
        for &span in spans {
            let gap = span.state.checked_sub(passed);
            let Some(state) = gap.and_then(|gap| states.nth(gap as usize)) else {
                bail!("state {} is used twice, or is outside the cache", span.state)
            };
            passed = span.state + 1;
            let heads = state.chunks_mut(self.shape.head_state_len()).enumerate();
            tasks.extend(heads.map(|(head, state)| Task { span, head, state }));
        }
        Ok(tasks)
    }

    /// # Safety
    /// No other thread may have the same head of the same rows.
    #[inline(always)]
    unsafe fn scan(&self, Task { span, head, state }: Task, x: &[f32], output: &Output) {
        let shape @ RecurrenceShape { heads, key_dim, value_dim, .. } = self.shape;
        if span.seen == 0 {
            state.fill(0.0);
        }
        let (history, memory) = state.split_at_mut(shape.history_len());
        let mut filtered = vec![0.0; shape.head_channels()];
        let mut read = vec![0.0; value_dim];
        for index in (span.first_row as usize..).take(span.rows as usize) {
            let row = &x[index * shape.inputs()..][..shape.inputs()];
            self.filter(head, row, history, &mut filtered);
            let (query, rest) = filtered.split_at_mut(key_dim);
            let (key, value) = rest.split_at_mut(key_dim);
            scale_to(query, (key_dim as f32).sqrt().recip());
            scale_to(key, 1.0);
            let step = row[shape.first_share() + heads + head] + self.step_biases[head];
            let decay = (-self.decay_rates[head] * softplus(step)).exp();
            let share = math::sigmoid(row[shape.first_share() + head]);
            Update { query, key, value, decay, share }.apply(memory, &mut read);

            math::rms_norm(&mut read, &self.scale, self.eps);
            let gates = &row[shape.channels() + head * value_dim..];
            read.iter_mut().zip(gates).for_each(|(y, &gate)| *y *= math::silu(gate));
            // SAFETY: the caller has this head of these rows alone.
            unsafe { output.write(index, head * value_dim, &read) };
        }
    }

    /// Filters one head's query, key and value into `filtered`. The row then joins `history`, and
    /// the oldest one leaves it.
    #[inline(always)]
    fn filter(&self, head: usize, row: &[f32], history: &mut [f32], filtered: &mut [f32]) {
        let width = filtered.len();
        let taps = &self.filters[head * self.shape.taps * width..];
        filtered.fill(0.0);
        for (earlier, tap) in history.chunks(width).zip(taps.chunks(width)) {
            add_products(filtered, earlier, tap);
        }
        history.copy_within(width.., 0);
        let newest = history.len() - width;
        let mut end = newest;
        for columns in self.shape.columns(head) {
            let values = &row[columns];
            history[end..][..values.len()].copy_from_slice(values);
            end += values.len();
        }
        add_products(filtered, &history[newest..], &taps[history.len()..]);
        filtered.iter_mut().for_each(|x| *x = math::silu(*x));
    }
}

impl Update<'_> {
    /// `read` gets what the changed memory gives for the query.
    #[inline(always)]
    fn apply(&self, memory: &mut [f32], read: &mut [f32]) {
        let whole = read.len() / SIDE * SIDE;
        for first in (0..whole).step_by(SIDE) {
            read[first..][..SIDE].copy_from_slice(&self.apply_to_columns::<SIDE>(memory, first));
        }
        for (column, read) in read.iter_mut().enumerate().skip(whole) {
            [*read] = self.apply_to_columns(memory, column);
        }
    }

    /// Updates `COUNT` columns of the memory, which are few enough to be summed in registers.
    #[inline(always)]
    fn apply_to_columns<const COUNT: usize>(
        &self,
        memory: &mut [f32],
        first: usize,
    ) -> [f32; COUNT] {
        let width = self.value.len();
        let mut recalled = [0f32; COUNT];
        for (row, key) in memory.chunks_exact(width).zip(self.key) {
            let row = &row[first..][..COUNT];
            for column in 0..COUNT {
                recalled[column] = key.mul_add(row[column], recalled[column]);
            }
        }
        let value = &self.value[first..][..COUNT];
        let mut change = [0f32; COUNT];
        for column in 0..COUNT {
            change[column] = self.share * (value[column] - self.decay * recalled[column]);
        }
        let mut read = [0f32; COUNT];
        for ((row, key), query) in memory.chunks_exact_mut(width).zip(self.key).zip(self.query) {
            let row = &mut row[first..][..COUNT];
            for column in 0..COUNT {
                row[column] = key.mul_add(change[column], self.decay * row[column]);
                read[column] = query.mul_add(row[column], read[column]);
            }
        }
        read
    }
}

impl<P: Path> Recurrence for HeadScan<P> {
    fn forward(&self, x: &Tensor, states: &Tensor, spans: &Tensor) -> Result<Tensor> {
        let (rows, width) = x.dims2()?;
        let mut spans = Span::from_words(spans)?;
        let follow = |end, span: &Span| (span.first_row == end).then_some(end + span.rows);
        if spans.iter().try_fold(0, follow) != Some(rows as u32) || width != self.shape.inputs() {
            bail!("{x:?} does not fit its spans, or {:?}", self.shape);
        }
        spans.sort_by_key(|span| span.state);
        let x = &*values::<f32>(x)?;
        let output = Output::new(rows, self.shape.outputs());
        change_values(states, |states| {
            self.pool.run_each(self.tasks(&spans, states)?.into_iter(), |task| {
                self.path.vectorized(
                    #[inline(always)]
                    // SAFETY: the spans follow each other, and each has one task for each head.
                    || unsafe { self.scan(task, x, &output) },
                );
            });
            Ok(())
        })?;
        // SAFETY: the tasks cover every head of every row.
        unsafe { output.into_tensor() }
    }
}

#[inline(always)]
fn add_products(sums: &mut [f32], left: &[f32], right: &[f32]) {
    for ((sum, left), right) in sums.iter_mut().zip(left).zip(right) {
        *sum = left.mul_add(*right, *sum);
    }
}

#[inline(always)]
fn scale_to(x: &mut [f32], length: f32) {
    let factor = length / (math::dot(x, x) + LENGTH_EPS).sqrt();
    x.iter_mut().for_each(|x| *x *= factor);
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
