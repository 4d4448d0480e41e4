//! Gated DeltaNet (arXiv 2412.06464): a layer that keeps a *state* of fixed size for each sequence,
//! in place of keys and values for each token.
//!
//! Each head has a *memory*, which is a matrix from keys to values. For each token:
//!
//! 1. Its query, key and value each pass through a filter over the last few tokens, and SiLU.
//!    The query and key are then scaled to length one.
//! 2. The memory decays, and its value for this key moves toward the token's own.
//! 3. What the memory then gives for the query is normalised, and multiplied by the SiLU of a gate.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use candle_core::{DType, Device, Result, Tensor};

use super::Segment;

pub type StateId = u32;

/// Added to the squared length of a query or key before it is scaled.
pub const LENGTH_EPS: f32 = 1e-6;

pub trait Recurrence: Send + Sync {
    /// A row of `x` holds its queries, keys, values and gates, then the logit of each head's
    /// *share* (how far step 2 moves, the paper's β), and then each head's time step. `states` is
    /// one layer of [`States`], and is updated in place. `spans` is a list of [`Span`] as words, no
    /// two of which have the same state.
    fn forward(&self, x: &Tensor, states: &Tensor, spans: &Tensor) -> Result<Tensor>;
}

#[derive(Clone, Copy, Debug)]
pub struct RecurrenceShape {
    pub heads: usize,
    /// Neighbouring heads share a query and a key.
    pub key_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// How many tokens a filter sees. At least two.
    pub taps: usize,
}

/// The tensors are f32, in host memory.
#[derive(Clone)]
pub struct RecurrenceWeights {
    pub shape: RecurrenceShape,
    /// `[heads, taps, head_channels]`, with the oldest token's tap first.
    pub filters: Tensor,
    /// This and `step_biases` are `[heads]`. A memory is multiplied by
    /// `exp(-rate · softplus(time step + bias))`.
    pub decay_rates: Tensor,
    pub step_biases: Tensor,
    /// The scale of the output's norm, `[value_dim]`.
    pub scale: Tensor,
    pub eps: f32,
}

impl RecurrenceWeights {
    /// Applies `replace` to each tensor, for example to move it to a device.
    pub fn map(&self, replace: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        Ok(Self {
            filters: replace(&self.filters)?,
            decay_rates: replace(&self.decay_rates)?,
            step_biases: replace(&self.step_biases)?,
            scale: replace(&self.scale)?,
            ..*self
        })
    }
}

impl RecurrenceShape {
    /// The width of a row's queries, keys and values, which are the columns that are filtered.
    pub fn channels(self) -> usize {
        2 * self.key_heads * self.key_dim + self.outputs()
    }

    pub fn inputs(self) -> usize {
        self.first_share() + 2 * self.heads
    }

    pub fn outputs(self) -> usize {
        self.heads * self.value_dim
    }

    /// The column at which the heads' shares start in a row.
    pub fn first_share(self) -> usize {
        self.channels() + self.outputs()
    }

    /// Where a head's query, key and value lie in a row.
    pub fn columns(self, head: usize) -> [Range<usize>; 3] {
        let keys = self.key_heads * self.key_dim;
        let query = head / (self.heads / self.key_heads) * self.key_dim;
        let key = keys + query;
        let value = 2 * keys + head * self.value_dim;
        [query..query + self.key_dim, key..key + self.key_dim, value..value + self.value_dim]
    }

    /// The [`Self::columns`] of every head, one after another.
    pub fn all_columns(self) -> impl Iterator<Item = u32> {
        (0..self.heads).flat_map(move |head| self.columns(head)).flatten().map(|at| at as u32)
    }

    pub fn head_channels(self) -> usize {
        2 * self.key_dim + self.value_dim
    }

    /// A head's state starts with the earlier tokens that its filters see. Each head keeps its own
    /// copy of a shared query and key, so that no head waits for another.
    pub fn history_len(self) -> usize {
        (self.taps - 1) * self.head_channels()
    }

    /// The history, and then the memory as `[key_dim, value_dim]`.
    pub fn head_state_len(self) -> usize {
        self.history_len() + self.key_dim * self.value_dim
    }

    pub fn state_len(self) -> usize {
        self.heads * self.head_state_len()
    }
}

/// One sequence's rows of a batch. CUDA's kernel reads it as it is.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Span {
    pub first_row: u32,
    pub rows: u32,
    pub state: StateId,
    /// How many tokens the state has seen. With none, the state's contents count as zeros.
    pub seen: u32,
}

impl Span {
    #[cfg(any(feature = "cuda", test))]
    pub const WORDS: usize = size_of::<Self>() / size_of::<u32>();

    pub fn of(segments: &[Segment]) -> Vec<Self> {
        let mut first_row = 0;
        let span = |Segment { tokens, state, .. }: &Segment| {
            let rows = tokens.len() as u32;
            let span = Self { first_row, rows, state: *state, seen: tokens.start as u32 };
            first_row += rows;
            span
        };
        segments.iter().map(span).collect()
    }

    pub fn to_words(spans: &[Self], device: &Device) -> Result<Tensor> {
        Tensor::new(bytemuck::cast_slice::<_, u32>(spans), device)
    }

    pub fn from_words(words: &Tensor) -> Result<Vec<Self>> {
        Ok(bytemuck::pod_collect_to_vec(&words.to_vec1::<u32>()?))
    }
}

/// For each recurrent layer, `[states, state_len]` in f32. Every device lays them out alike.
pub struct States(pub Vec<Tensor>);

impl States {
    pub fn new(layers: &[RecurrenceShape], count: usize, device: &Device) -> Result<Self> {
        let layer =
            |shape: &RecurrenceShape| Tensor::zeros((count, shape.state_len()), DType::F32, device);
        layers.iter().map(layer).collect::<Result<_>>().map(Self)
    }

    /// Copies each `(from, to)` pair of states, in order.
    pub fn copy(&mut self, copies: &[(StateId, StateId)]) -> Result<()> {
        for layer in &self.0 {
            for &(from, to) in copies {
                let state = layer.narrow(0, from as usize, 1)?.force_contiguous()?;
                layer.slice_set(&state, 0, to as usize)?;
            }
        }
        Ok(())
    }

    pub fn duplicate(&self) -> Result<Self> {
        self.0.iter().map(Tensor::force_contiguous).collect::<Result<_>>().map(Self)
    }
}
