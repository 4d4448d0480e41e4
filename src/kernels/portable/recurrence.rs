//! Gated DeltaNet, one token at a time.

use candle_core::{D, DType, Device, Result, Tensor};
use candle_nn::ops::sigmoid;

use crate::kernels::recurrence::LENGTH_EPS;
use crate::kernels::{Recurrence, RecurrenceShape, RecurrenceWeights, Span, moved};

pub struct Scan {
    /// On the device.
    weights: RecurrenceWeights,
    columns: Tensor,
}

impl Scan {
    pub fn new(weights: &RecurrenceWeights, device: &Device) -> Result<Self> {
        Ok(Self {
            columns: Tensor::from_iter(weights.shape.all_columns(), device)?,
            weights: weights.map(|tensor| moved(tensor, device))?,
        })
    }

    /// For one sequence, its outputs and its next state. Nothing is written in place.
    pub fn run(&self, x: &Tensor, state: &Tensor) -> Result<[Tensor; 2]> {
        let shape @ RecurrenceShape { heads, key_dim, value_dim, .. } = self.weights.shape;
        let wide = x.to_dtype(DType::F32)?.contiguous()?;
        let state = state.reshape((heads, ()))?;
        let history = state.narrow(1, 0, shape.history_len())?;
        let memory = state.narrow(1, shape.history_len(), key_dim * value_dim)?;

        let [filtered, history] = self.filter(&wide, &history)?;
        let [read, memory] = self.remember(&wide, &filtered, &memory)?;
        let gates = wide.narrow(1, shape.channels(), shape.outputs())?.silu()?;
        let mean_square = (read.sqr()?.mean_keepdim(D::Minus1)? + f64::from(self.weights.eps))?;
        let normed =
            read.broadcast_div(&mean_square.sqrt()?)?.broadcast_mul(&self.weights.scale)?;
        let outputs = (normed.flatten_from(1)? * gates)?.to_dtype(x.dtype())?;
        Ok([outputs, Tensor::cat(&[history, memory], 1)?.reshape((1, ()))?])
    }

    /// Gives `[rows, heads, head_channels]`, and the next history.
    fn filter(&self, x: &Tensor, history: &Tensor) -> Result<[Tensor; 2]> {
        let RecurrenceShape { heads, taps, .. } = self.weights.shape;
        let rows = x.dim(0)?;
        let earlier = history.reshape((heads, taps - 1, ()))?.transpose(0, 1)?;
        let by_head = x.index_select(&self.columns, 1)?.reshape((rows, heads, ()))?;
        let all = Tensor::cat(&[earlier, by_head], 0)?;
        let term = |tap| {
            all.narrow(0, tap, rows)?.broadcast_mul(&self.weights.filters.get_on_dim(1, tap)?)
        };
        let sum = (1..taps).try_fold(term(0)?, |sum, tap| sum + term(tap)?)?;
        Ok([sum.silu()?, all.narrow(0, rows, taps - 1)?.transpose(0, 1)?.flatten_from(1)?])
    }

    /// Gives what each query reads, as `[rows, heads, value_dim]`, and the next memory.
    fn remember(&self, x: &Tensor, filtered: &Tensor, memory: &Tensor) -> Result<[Tensor; 2]> {
        let shape @ RecurrenceShape { heads, key_dim, value_dim, .. } = self.weights.shape;
        let queries = (unit(&filtered.narrow(2, 0, key_dim)?)? / (key_dim as f64).sqrt())?;
        let keys = unit(&filtered.narrow(2, key_dim, key_dim)?)?;
        let values = filtered.narrow(2, 2 * key_dim, value_dim)?;
        let shares = sigmoid(&x.narrow(1, shape.first_share(), heads)?.contiguous()?)?;
        let steps = x.narrow(1, shape.first_share() + heads, heads)?;
        let steps = softplus(&steps.broadcast_add(&self.weights.step_biases)?)?;
        let decays = steps.broadcast_mul(&self.weights.decay_rates)?.neg()?.exp()?;

        let mut memory = memory.reshape((heads, key_dim, value_dim))?;
        let mut read = Vec::new();
        for row in 0..x.dim(0)? {
            let of_row = |all: &Tensor| all.get(row)?.reshape((heads, 1, ()));
            let key = of_row(&keys)?;
            memory = memory.broadcast_mul(&of_row(&decays)?)?;
            let change =
                (of_row(&values)? - key.matmul(&memory)?)?.broadcast_mul(&of_row(&shares)?)?;
            memory = (memory + key.t()?.broadcast_mul(&change)?)?;
            read.push(of_row(&queries)?.matmul(&memory)?.squeeze(1)?);
        }
        Ok([Tensor::stack(&read, 0)?, memory.flatten_from(1)?])
    }
}

impl Recurrence for Scan {
    fn forward(&self, x: &Tensor, states: &Tensor, spans: &Tensor) -> Result<Tensor> {
        let mut outputs = Vec::new();
        for span in Span::from_words(spans)? {
            let stored = states.get(span.state as usize)?;
            let state = if span.seen == 0 { stored.zeros_like()? } else { stored };
            let rows = x.narrow(0, span.first_row as usize, span.rows as usize)?;
            let [output, next] = self.run(&rows, &state)?;
            states.slice_set(&next, 0, span.state as usize)?;
            outputs.push(output);
        }
        Tensor::cat(&outputs, 0)
    }
}

fn unit(x: &Tensor) -> Result<Tensor> {
    x.broadcast_div(&(x.sqr()?.sum_keepdim(D::Minus1)? + f64::from(LENGTH_EPS))?.sqrt()?)
}

/// `ln(1 + eˣ)`, in a form that cannot overflow.
fn softplus(x: &Tensor) -> Result<Tensor> {
    let positive = x.relu()?;
    let tail = ((x - &positive)?.exp()? + positive.neg()?.exp()?)?.log()?;
    positive + tail
}
