//! Decides what each step computes. It holds no tensors, and does not wait.
//!
//! A sequence has known tokens and computed tokens. Each step spends one budget on closing those
//! gaps, in the order of [`sharing`]. Chunked prefill, decoding and resuming all follow from that.

mod paging;
mod sharing;
mod states;
#[cfg(test)]
mod tests;
mod tower;

use std::cmp::Ordering;
use std::collections::VecDeque;
use std::ops::Range;

use super::pool::CachePool;
use super::sequence::{ClientId, Group, Sequence, TileEncoding};
use crate::executor::Limits;
use crate::kernels::{BLOCK_TOKENS, BlockId, StateId};
use crate::prompt::{Prompt, Tile};
use paging::{
    NoRoom, Pools, grow, leave_stem, make_room, publish, release, rewind, share_stem,
    take_answer_blocks, take_cached_blocks,
};
use sharing::Waiting;

impl Limits {
    /// The longest answer that fits an otherwise empty cache. After a preemption, branches share
    /// nothing but the stem's full blocks.
    pub fn longest_answer(&self, prompt: &Prompt, strands: usize, branches: usize) -> usize {
        if self.states.is_some_and(|states| states < strands * branches) {
            return 0;
        }
        let shared = prompt.stem_len() / BLOCK_TOKENS;
        let blocks = shared + (self.blocks / strands).saturating_sub(shared) / branches;
        (blocks * BLOCK_TOKENS).saturating_sub(prompt.tokens.len())
    }
}

/// A step's work, to be done in the order of these fields.
#[derive(Debug, Default)]
pub struct Plan {
    /// From one block to another, in order.
    pub copies: Vec<(BlockId, BlockId)>,
    pub state_copies: Vec<(StateId, StateId)>,
    pub shifts: Vec<SequenceIndex>,
    pub pieces: Vec<Piece>,
}

impl Plan {
    pub fn tokens(&self) -> usize {
        self.pieces.iter().map(|piece| piece.tokens.len()).sum()
    }

    /// Drops the work of a group that has left `running`, and renumbers the groups after it.
    fn forget(&mut self, group: usize) {
        self.shifts.retain(|shifted| shifted.group != group);
        self.pieces.retain(|piece| piece.of.group != group);
        let indexes =
            self.shifts.iter_mut().chain(self.pieces.iter_mut().map(|piece| &mut piece.of));
        indexes.filter(|index| index.group > group).for_each(|index| index.group -= 1);
    }
}

/// A sequence, by its group's index in `running` and its own in the group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct SequenceIndex {
    pub group: usize,
    pub strand: usize,
}

/// The tokens of one branch that a step computes. The executor gets it as a chunk.
#[derive(Debug)]
pub struct Piece {
    pub of: SequenceIndex,
    pub branch: usize,
    pub tokens: Range<usize>,
    /// Whether it reaches the branch's last token, whose logits give the next.
    pub samples: bool,
}

#[derive(Clone, Copy)]
struct Budget {
    tokens: usize,
    tiles: usize,
}

/// Whether a tile's encoding is at hand for the group with this state, so that it needs no tower.
pub type IsEncoded<'a, T> = &'a dyn Fn(&T, &Tile) -> bool;

/// A request's groups, made one at a time. Each is its sequences and the worker's record of it.
pub type Choices<T> = Box<dyn Iterator<Item = (Vec<Sequence>, T)> + Send>;

pub struct Scheduler<T> {
    /// In the order in which the last step served them.
    pub running: Vec<Group<T>>,
    waiting: VecDeque<Waiting<T>>,
    pools: Pools,
    limits: Limits,
    groups_added: u64,
    admissions: u64,
    steps: u64,
    is_tower_busy: bool,
    /// How many of the `steps` began with the tower free to take a tile.
    steps_with_tower: u64,
}

impl<T: 'static> Scheduler<T> {
    pub fn new(limits: Limits) -> Self {
        Self {
            running: Vec::new(),
            waiting: VecDeque::new(),
            pools: Pools {
                blocks: CachePool::new(limits.blocks),
                states: limits.states.map(CachePool::new),
            },
            limits,
            groups_added: 0,
            admissions: 0,
            steps: 0,
            is_tower_busy: false,
            steps_with_tower: 0,
        }
    }

    /// Queues a request's groups, whose sequences must never outgrow [`Limits::longest_answer`]. With
    /// `goes_first`, they pass waiting clients whose share is no smaller, and may run beyond the
    /// usual limit on sequences.
    pub fn add(&mut self, client: ClientId, goes_first: bool, mut choices: Choices<T>) {
        let Some((mut sequences, answer)) = choices.next() else { return };
        // With recurrent layers, an answer's blocks are of no use to others, since answers get no
        // snapshots.
        if self.pools.states.is_some() {
            sequences.iter_mut().for_each(|sequence| sequence.answer_id = None);
        }
        self.groups_added += 1;
        let group = Group {
            id: self.groups_added,
            sequences,
            client,
            admitted: 0,
            is_stalled: false,
            preemptions: 0,
            goes_first,
            answer,
        };
        let is_ahead = |waiting: &Waiting<T>| {
            !goes_first || waiting.group.preemptions > 0 || waiting.group.goes_first
        };
        let place = self.waiting.partition_point(is_ahead);
        self.waiting.insert(place, Waiting::new(group, choices));
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    /// The fraction of the blocks that sequences hold, or of the states if that is larger.
    pub fn cache_usage(&self) -> f64 {
        self.pools.blocks.usage().max(self.pools.states.as_ref().map_or(0.0, CachePool::usage))
    }

    /// The groups that run, and those that were preempted.
    pub fn started(&mut self) -> impl Iterator<Item = &mut Group<T>> {
        let waiting = self.waiting.iter_mut().map(|waiting| &mut waiting.group);
        self.running.iter_mut().chain(waiting.take_while(|group| group.preemptions > 0))
    }

    /// A stalled group is not served, and gives way to any other.
    pub fn mark_stalled(&mut self, is_stalled: impl Fn(&T) -> bool) {
        let waiting = self.waiting.iter_mut().map(|waiting| &mut waiting.group);
        for group in self.running.iter_mut().chain(waiting) {
            group.is_stalled = is_stalled(&group.answer);
        }
    }

    /// Forgets the groups that are `done`, and frees their blocks.
    pub fn remove(&mut self, done: impl Fn(&T) -> bool) {
        self.waiting.retain(|waiting| !done(&waiting.group.answer));
        for group in self.running.extract_if(.., |group| done(&group.answer)) {
            for mut sequence in group.sequences {
                release(&mut self.pools, &mut sequence);
            }
        }
        debug_assert!(!self.running.is_empty() || self.cache_usage() == 0.0);
    }

    pub fn schedule(&mut self, is_encoded: IsEncoded<T>) -> Plan {
        self.steps += 1;
        self.steps_with_tower += u64::from(!self.is_tower_busy);
        self.admit();
        self.order_groups();
        let mut plan = Plan::default();
        let tiles = if self.is_tower_busy { 0 } else { self.limits.step_tiles };
        let mut budget = Budget { tokens: self.limits.step_tokens, tiles };
        let mut next = SequenceIndex::default();
        while budget.tokens > 0
            && self.running.get(next.group).is_some_and(|group| !group.is_stalled)
        {
            match self.advance(next, &mut budget, &mut plan, is_encoded) {
                Ok(()) if next.strand + 1 < self.running[next.group].sequences.len() => {
                    next.strand += 1
                }
                Ok(()) => next = SequenceIndex { group: next.group + 1, strand: 0 },
                Err(NoRoom) => {
                    let loser = self.first_to_give_way().expect("one of them found no room");
                    self.preempt(loser);
                    plan.forget(loser);
                    match loser.cmp(&next.group) {
                        Ordering::Less => next.group -= 1,
                        Ordering::Equal => next.strand = 0,
                        Ordering::Greater => {}
                    }
                }
            }
        }
        plan
    }

    /// Records that `plan` has been computed, and publishes the blocks that it completed.
    pub fn complete(&mut self, plan: &Plan) {
        for Piece { of, branch, tokens, .. } in &plan.pieces {
            let sequence = &mut self.running[of.group].sequences[of.strand];
            sequence.branches[*branch].computed = tokens.end;
            publish(&mut self.pools.blocks, sequence, tokens);
            self.pools.states.iter_mut().for_each(|pool| states::publish(pool, sequence));
        }
    }

    /// Replaces the branches of a running group that has caught up. Each new one is an old one's
    /// index and a token to add to it.
    pub fn grow(&mut self, group: usize, next: &[(usize, u32)]) {
        for sequence in &mut self.running[group].sequences {
            grow(&mut self.pools, sequence, next);
        }
    }

    /// Replaces the branches of a running group that has caught up, with one for each answer.
    pub fn rewind(&mut self, group: usize, answers: &[Vec<u32>]) {
        for sequence in &mut self.running[group].sequences {
            rewind(&mut self.pools, sequence, answers);
        }
    }

    /// Gives a running group new sequences, which keep its place in the order.
    pub fn replace(&mut self, group: usize, sequences: Vec<Sequence>) {
        for mut old in std::mem::replace(&mut self.running[group].sequences, sequences) {
            release(&mut self.pools, &mut old);
        }
    }

    fn unstalled_sequences(&self) -> impl Iterator<Item = (SequenceIndex, &Sequence)> {
        let groups = self.running.iter().enumerate().filter(|(_, running)| !running.is_stalled);
        groups.flat_map(|(group, running)| {
            let strands = running.sequences.iter().enumerate();
            strands.map(move |(strand, sequence)| (SequenceIndex { group, strand }, sequence))
        })
    }

    /// By waiting for what another is about to publish, requests that start alike prefill their
    /// common part once.
    fn should_wait(&self, index: SequenceIndex) -> bool {
        let sequence = &self.running[index.group].sequences[index.strand];
        match self.pools.states {
            _ if !sequence.can_take_from_cache() => false,
            Some(_) => self.is_snapshot_coming(index),
            None => self.is_next_block_coming(index),
        }
    }

    /// Whether another sequence has begun the block that this one would compute next, or will
    /// earlier in this step.
    fn is_next_block_coming(&self, index: SequenceIndex) -> bool {
        let key = self.running[index.group].sequences[index.strand].next_key();
        self.unstalled_sequences().any(|(other_index, other)| {
            let has_begun = !other.trunk().computed.is_multiple_of(BLOCK_TOKENS);
            other.next_key() == key && (other_index < index || has_begun)
        })
    }

    /// Plans one running sequence's part of the step, and takes it from the budget.
    fn advance(
        &mut self,
        index: SequenceIndex,
        budget: &mut Budget,
        plan: &mut Plan,
        is_encoded: IsEncoded<T>,
    ) -> Result<(), NoRoom> {
        let group = &mut self.running[index.group];
        let sequence = &mut group.sequences[index.strand];
        let cached_tokens = take_cached_blocks(&mut self.pools, sequence);
        if group.preemptions == 0 {
            sequence.cached_tokens += cached_tokens;
        }
        take_answer_blocks(&mut self.pools.blocks, sequence);
        if self.should_wait(index) {
            return Ok(());
        }
        let Group { sequences, answer, .. } = &mut self.running[index.group];
        let sequence = &mut sequences[index.strand];
        // A private sequence may have a hook in its tower, and then bypasses the image cache.
        let is_private = sequence.is_private;
        let is_new = |tile: &Tile| is_private || !is_encoded(answer, tile);
        let computed = sequence.trunk().computed;
        let stem = sequence.prompt.stem_len();
        if computed >= stem && !sequence.is_past_stem {
            leave_stem(&mut self.pools.blocks, sequence, plan)?;
        }
        if computed > stem {
            share_stem(&mut self.pools.blocks, sequence);
        }
        // The other branches wait until the trunk has a shifted stem to share.
        let active = if computed > stem { sequence.branches.len() } else { 1 };
        if let Some(pool) = self.pools.states.as_mut().filter(|_| computed == stem) {
            states::share_stem(pool, sequence);
        }
        let before_snapshot =
            self.pools.states.as_ref().and_then(|_| sequence.tokens_before_snapshot());

        // A budget of one tile means that tiles are slow. Encoding one within a step would hold up
        // all other tokens, so it is left to run between steps.
        let defers_tiles = self.limits.step_tiles == 1;
        if defers_tiles && budget.tiles > 0 && tower::stands_at_new_tile(sequence, &is_new) {
            sequence.encoding = TileEncoding::Awaited;
            budget.tiles = 0;
            return Ok(());
        }

        // The pieces join the plan only once every branch has room, since running out of room may
        // preempt this sequence.
        let mut pieces = Vec::new();
        let mut left = *budget;
        for branch in 0..active {
            let most = Budget {
                tokens: left.tokens.min(before_snapshot.unwrap_or(usize::MAX)),
                tiles: if defers_tiles { 0 } else { left.tiles },
            };
            let (tokens, new_tiles) = next_tokens(sequence, branch, most, &is_new);
            if !tokens.is_empty() {
                make_room(&mut self.pools.blocks, &mut sequence.branches[branch], &tokens, plan)?;
                if let Some(pool) = &mut self.pools.states {
                    states::make_room(pool, &mut sequence.branches[branch], plan)?;
                }
                left = Budget { tokens: left.tokens - tokens.len(), tiles: left.tiles - new_tiles };
                let samples = tokens.end == sequence.branches[branch].len();
                pieces.push(Piece { of: index, branch, tokens, samples });
            }
        }
        if let Some(Piece { tokens, .. }) = pieces.first() {
            let ends_in_tile = sequence.prompt.tiles_in(&(tokens.end..tokens.end)).next().is_some();
            sequence.encoding =
                if ends_in_tile { TileEncoding::Held } else { TileEncoding::Absent };
            plan.shifts.extend((sequence.steered && computed == stem).then_some(index));
        }
        *budget = left;
        plan.pieces.extend(pieces);
        Ok(())
    }
}

/// The branch's next tokens that the budget allows, and how many tiles they need encoded.
fn next_tokens(
    sequence: &Sequence,
    branch: usize,
    budget: Budget,
    is_new: &dyn Fn(&Tile) -> bool,
) -> (Range<usize>, usize) {
    let start = sequence.branches[branch].computed;
    let wanted = start..sequence.goal(branch).min(start.saturating_add(budget.tokens));
    let mut tiles = tower::tiles_to_encode(sequence, &wanted, is_new);
    let affordable = tiles.by_ref().take(budget.tiles).count();
    let end = tiles.next().map_or(wanted.end, |tile| tile.positions.start.max(start));
    (start..end, affordable)
}
