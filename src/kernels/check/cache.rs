//! The check of a KV cache: three sequences are prefilled, decoded, copied and shifted.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{Result, Tensor};

use super::{ORACLE, Outcome, random, random_rotation, to_host, to_kernels, worst};
use crate::kernels::{
    BLOCK_TOKENS, BlockId, CacheShape, Kernels, KvCache, Nudge, Operation, Part, Pass, Segment,
    slot,
};

const LAYERS: usize = 2;

pub struct CacheCase {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// The length of the longest sequence after its prefill. At least 40.
    pub context: usize,
}

/// Each operation builds on those before it, so the first outcome that fails names the fault. The
/// operations in `portable` are switched to their portable forms before the run.
pub fn cache(kernels: &dyn Kernels, case: &CacheCase, portable: &[Operation]) -> Vec<Outcome> {
    let CacheCase { heads, kv_heads, head_dim, context } = case;
    let shape = format!("{heads} heads of {head_dim} over {kv_heads}, {context} tokens");
    let outcome = |operation, error| Outcome::new(operation, &shape, kernels, error);
    let (mut tuned, mut oracle) = match (Run::new(kernels, case), Run::new(&**ORACLE, case)) {
        (Ok(tuned), Ok(oracle)) => (tuned, oracle),
        (Err(error), _) | (_, Err(error)) => {
            return vec![outcome(Operation::CacheWrite, Err(error))];
        }
    };
    portable.iter().for_each(|&operation| _ = tuned.cache.use_portable(operation));
    let mut stages: Vec<(Operation, Stage)> = vec![
        (Operation::CacheWrite, Run::write),
        (Operation::PrefillAttention, Run::prefill),
        (Operation::DecodeAttention, Run::decode),
        (Operation::BlockCopy, Run::copy),
        (Operation::Shift, Run::shift),
    ];
    if !tuned.cache.allow_replay(4).is_empty() {
        stages.push((Operation::GraphReplay, Run::replay));
    }
    tuned.cache.allow_replay(0);
    let mut outcomes = Vec::new();
    for (operation, stage) in stages {
        let error = stage(&mut tuned).and_then(|actual| worst(&actual, &stage(&mut oracle)?));
        outcomes.push(outcome(operation, error));
    }
    outcomes
}

type Stage<'a> = fn(&mut Run<'a>) -> Result<Vec<Tensor>>;

struct Run<'a> {
    kernels: &'a dyn Kernels,
    case: &'a CacheCase,
    cache: Box<dyn KvCache>,
    /// Each sequence's blocks and length. The block ids are out of order, so that ignoring the
    /// block table shows. Blocks 0 and 1 are spare.
    sequences: [(Vec<BlockId>, usize); 3],
    seed: u64,
}

impl<'a> Run<'a> {
    fn new(kernels: &'a dyn Kernels, case: &'a CacheCase) -> Result<Self> {
        let long = (case.context + 8).div_ceil(BLOCK_TOKENS) as BlockId;
        let first = (4..long + 4).rev().map(|block| if block == 4 { 2 } else { block }).collect();
        let shape = CacheShape { layers: LAYERS, kv_heads: case.kv_heads, head_dim: case.head_dim };
        Ok(Self {
            cache: kernels.kv_cache(shape, case.heads, long as usize + 5)?,
            sequences: [(first, 0), (vec![4, 3], 0), (vec![long + 4], 0)],
            seed: 0,
            kernels,
            case,
        })
    }

    fn write(&mut self) -> Result<Vec<Tensor>> {
        self.step([33, 1, 0], false)?;
        self.contents()
    }

    fn prefill(&mut self) -> Result<Vec<Tensor>> {
        self.whole_and_split([[self.case.context - 38, 26, 0], [3, 2, 1], [2, 2, 0]])
    }

    /// The second sequence crosses into a new block.
    fn decode(&mut self) -> Result<Vec<Tensor>> {
        self.whole_and_split([[1, 1, 1], [1, 1, 0], [1, 0, 0]])
    }

    /// Runs the steps with each context cut into at most one part, two, and any number. With no
    /// such cap, a large GPU would split them all as finely as it can.
    fn whole_and_split(&mut self, steps: [[usize; 3]; 3]) -> Result<Vec<Tensor>> {
        let step = |(counts, most_splits)| {
            self.cache.limit_splits(most_splits);
            self.step(counts, false)
        };
        steps.into_iter().zip([1, 2, usize::MAX]).map(step).collect()
    }

    /// The second copy overwrites what the first reads.
    fn copy(&mut self) -> Result<Vec<Tensor>> {
        let [first, second] = [0, 1].map(|index| self.sequences[index].0[0]);
        self.cache.copy_blocks(&[(first, 1), (second, first)])?;
        self.sequences[0].0[0] = 1;
        self.sequences[1].0[0] = first;
        self.contents()
    }

    /// One slot gets two nudges, one head has no direction, and the values' nudges are weighted. A
    /// second shift has a nudge with no slots, like the image's nudge in a prompt of text alone.
    fn shift(&mut self) -> Result<Vec<Tensor>> {
        let directions = |seed| {
            let count = LAYERS * self.case.kv_heads * self.case.head_dim;
            let mut directions = random(seed, &[count], 1.0)?.to_vec1::<f32>()?;
            directions[..self.case.head_dim].fill(0.0);
            Result::Ok(Arc::from(directions))
        };
        let directions = (1..=4).map(directions).collect::<Result<Vec<_>>>()?;
        let slots = Vec::from_iter([5, 30, 31, 32, 39].map(|at| slot(&self.sequences[0].0, at)));
        let nudges = [
            (Part::Key, 4, 0.5),
            (Part::Value, 4, -0.7),
            (Part::Key, 0, 0.3),
            (Part::Value, 1, -0.4),
        ];
        let nudge = |((part, from, strength), directions)| Nudge {
            part,
            slots: &slots[from..],
            directions,
            strength,
            is_weighted: part == Part::Value,
        };
        self.cache.shift(&Vec::from_iter(nudges.into_iter().zip(&directions).map(nudge)))?;
        self.cache.shift(&[nudge(((Part::Key, slots.len(), 0.5), &directions[0]))])?;
        self.contents()
    }

    /// Three rows are padded to a graph of four, which is replayed again after a graph of one.
    fn replay(&mut self) -> Result<Vec<Tensor>> {
        self.cache.allow_replay(4);
        let steps =
            [[1, 1, 1], [0, 1, 0], [1, 1, 1], [1, 0, 0]].map(|counts| self.step(counts, true));
        steps.into_iter().chain(self.contents()?.into_iter().map(Ok)).collect()
    }

    /// Adds this many tokens to each sequence, in both layers. Returns the last layer's attention.
    fn step(&mut self, counts: [usize; 3], may_replay: bool) -> Result<Tensor> {
        let CacheCase { heads, kv_heads, head_dim, .. } = *self.case;
        let grow = |((blocks, length), count): (&mut (Vec<BlockId>, usize), usize)| {
            *length += count;
            (*length - count..*length, blocks.clone())
        };
        let grown: Vec<(Range<usize>, _)> = self
            .sequences
            .iter_mut()
            .zip(counts)
            .filter(|&(_, count)| count > 0)
            .map(grow)
            .collect();
        let segments = Vec::from_iter(grown.iter().map(|(tokens, blocks)| Segment {
            tokens: tokens.clone(),
            blocks,
            state: 0,
        }));
        let rows = counts.iter().sum();
        self.seed += 1;
        let qkv = to_kernels(
            &random(self.seed, &[rows, (heads + 2 * kv_heads) * head_dim], 2.0)?,
            self.kernels,
        )?;
        // Some steps rotate only part of each head. Steps that may replay do not, since a graph
        // keeps the number of pairs that it was recorded with.
        let is_partial = self.seed.is_multiple_of(2) && !may_replay;
        let pairs = if is_partial { head_dim.div_ceil(8) } else { head_dim / 2 };
        let rotation = random_rotation(self.seed + 100, rows, pairs)?;
        // The first layer is written once, so that reading the wrong layer shows.
        let first_layer = usize::from(self.seed > 1);
        let layers = |qkv: &Tensor, pass: &mut dyn Pass| {
            (first_layer..LAYERS - 1).try_for_each(|layer| pass.attend(layer, qkv).map(drop))?;
            pass.attend(LAYERS - 1, qkv)
        };
        to_host(&match may_replay {
            true => self.cache.decode(&segments, &rotation, &qkv, &layers)?,
            false => layers(&qkv, &mut *self.cache.begin(&segments, &rotation)?)?,
        })
    }

    /// The last layer of every token, and the first layer of those that have it.
    fn contents(&self) -> Result<Vec<Tensor>> {
        let slots = |(blocks, length): &(Vec<BlockId>, usize)| {
            Vec::from_iter((0..*length).map(|at| slot(blocks, at)))
        };
        let slots: Vec<u32> = self.sequences.iter().flat_map(slots).collect();
        let mut contents = Vec::new();
        for part in [Part::Key, Part::Value] {
            let all = self.cache.read(part, &slots)?;
            contents.extend([all.get(LAYERS - 1)?, all.get(0)?.narrow(0, 0, 33)?]);
        }
        Ok(contents)
    }
}
