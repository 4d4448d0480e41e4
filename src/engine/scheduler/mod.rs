//! Decides what each step computes. It holds no tensors, and does not wait.
//!
//! A sequence has known tokens and computed tokens. Each step spends one budget on closing those
//! gaps, oldest sequence first. Chunked prefill, decoding and resuming all follow from that.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::ops::Range;

use super::blocks::BlockPool;
use super::sequence::{Branch, Sequence, stem_block};
use crate::executor::Limits;
use crate::kernels::{BLOCK_TOKENS, BlockId};
use crate::prompt::Prompt;

impl Limits {
    /// The longest answer that fits an otherwise empty cache. After a preemption, branches share
    /// nothing but the stem's full blocks.
    pub fn room(&self, prompt: &Prompt, lanes: usize, branches: usize) -> usize {
        let shared = prompt.stem_len() / BLOCK_TOKENS;
        let blocks = shared + (self.blocks / lanes).saturating_sub(shared) / branches;
        (blocks * BLOCK_TOKENS).saturating_sub(prompt.tokens.len())
    }
}

/// Work to be done in the order of these fields. A sequence is named by its index in `running`.
#[derive(Debug, Default)]
pub struct Step {
    /// From one block to another, in order.
    pub copies: Vec<(BlockId, BlockId)>,
    pub shifts: Vec<usize>,
    pub chunks: Vec<Chunk>,
}

#[derive(Debug)]
pub struct Chunk {
    pub sequence: usize,
    pub branch: usize,
    pub tokens: Range<usize>,
    /// Whether it reaches the last known token, whose logits give the next.
    pub samples: bool,
}

#[derive(Clone, Copy)]
struct Budget {
    tokens: usize,
    tiles: usize,
}

struct NoRoom;

pub struct Scheduler<T> {
    /// Oldest first. All are older than all that wait.
    pub running: Vec<Sequence<T>>,
    waiting: VecDeque<Sequence<T>>,
    pool: BlockPool,
    limits: Limits,
}

impl<T> Scheduler<T> {
    pub fn new(limits: Limits) -> Self {
        Self {
            running: Vec::new(),
            waiting: VecDeque::new(),
            pool: BlockPool::new(limits.blocks),
            limits,
        }
    }

    /// The sequence must never outgrow [`Limits::room`].
    pub fn add(&mut self, sequence: Sequence<T>) {
        self.waiting.push_back(sequence);
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    /// The share of the blocks that sequences hold.
    pub fn cache_usage(&self) -> f64 {
        1.0 - self.pool.available() as f64 / self.limits.blocks as f64
    }

    /// Those that run, and those that were preempted.
    pub fn started(&mut self) -> impl Iterator<Item = &mut Sequence<T>> {
        let preempted = self.waiting.iter_mut().take_while(|sequence| sequence.preemptions > 0);
        self.running.iter_mut().chain(preempted)
    }

    /// Forgets the sequences that are `done`, with their companions, and frees their blocks.
    pub fn remove(&mut self, done: impl Fn(&T) -> bool) {
        let mut owner_goes = false;
        let mut goes = |sequence: &Sequence<T>| {
            if !sequence.is_companion {
                owner_goes = done(&sequence.state);
            }
            owner_goes
        };
        self.waiting.retain(|sequence| !goes(sequence));
        for mut sequence in self.running.extract_if(.., |sequence| goes(sequence)) {
            release_blocks(&mut self.pool, &mut sequence);
        }
        debug_assert!(!self.running.is_empty() || self.pool.available() == self.limits.blocks);
    }

    pub fn schedule(&mut self) -> Step {
        let mut step = Step::default();
        let mut budget = Budget { tokens: self.limits.step_tokens, tiles: self.limits.step_tiles };
        let (mut index, mut admitting) = (0, true);
        while budget.tokens > 0 && (index < self.running.len() || admitting && self.admit()) {
            match self.advance(index, &mut budget, &mut step) {
                Ok(()) => index += 1,
                Err(NoRoom) => {
                    self.preempt_youngest(&mut step);
                    admitting = false;
                }
            }
        }
        step
    }

    /// Records that `step` has been computed, and publishes the stem blocks that it completed.
    pub fn complete(&mut self, step: &Step) {
        for Chunk { sequence, branch, tokens, .. } in &step.chunks {
            let sequence = &mut self.running[*sequence];
            sequence.branches[*branch].computed = tokens.end;
            if sequence.sealed || sequence.is_private {
                continue;
            }
            for block in tokens.start / BLOCK_TOKENS..tokens.end.div_ceil(BLOCK_TOKENS) {
                if stem_block(&sequence.prompt, block).end <= tokens.end {
                    self.pool.publish(sequence.trunk().blocks[block], sequence.keys[block]);
                }
            }
        }
    }

    /// Replaces the branches of a running sequence that has caught up. Each new one is an old
    /// one's index and a token to add to it.
    pub fn grow(&mut self, sequence: usize, next: &[(usize, u32)]) {
        let sequence = &mut self.running[sequence];
        if let ([branch], [(_, token)]) = (&mut sequence.branches[..], next) {
            return branch.tokens.push(*token);
        }
        let child = |&(parent, token): &(usize, u32)| {
            let mut child = sequence.branches[parent].clone();
            self.pool.share(&child.blocks);
            child.tokens.push(token);
            child
        };
        let children = next.iter().map(child).collect();
        release_blocks(&mut self.pool, sequence);
        sequence.branches = children;
    }

    /// Replaces the branches of a running sequence that has caught up, by any answers. Each keeps
    /// what it has in common with an old one, and computes at least its last token.
    pub fn rewind(&mut self, sequence: usize, answers: &[Vec<u32>]) {
        let sequence = &mut self.running[sequence];
        let branch = |answer: &Vec<u32>| {
            let tokens = [&sequence.prompt.tokens[..], answer].concat();
            let common = |old: &Branch| {
                old.tokens
                    .iter()
                    .zip(&tokens[..tokens.len() - 1])
                    .take_while(|(a, b)| a == b)
                    .count()
            };
            let nearest =
                sequence.branches.iter().max_by_key(|old| common(old)).expect("it has a branch");
            let computed = common(nearest);
            let blocks = nearest.blocks[..computed.div_ceil(BLOCK_TOKENS)].to_vec();
            self.pool.share(&blocks);
            Branch { tokens, computed, blocks }
        };
        let branches = answers.iter().map(branch).collect();
        release_blocks(&mut self.pool, sequence);
        sequence.branches = branches;
    }

    /// A running sequence and its companions.
    pub fn group(&self, owner: usize) -> Range<usize> {
        owner..owner + 1 + companions(self.running[owner + 1..].iter())
    }

    /// Gives a group's place in the order to new sequences.
    pub fn replace(&mut self, owner: usize, mut group: Vec<Sequence<T>>) {
        group[0].preemptions = self.running[owner].preemptions;
        let old = self.group(owner);
        for mut sequence in self.running.splice(old, group) {
            release_blocks(&mut self.pool, &mut sequence);
        }
    }

    /// Starts the oldest waiting sequence and its companions, if all known tokens fit. Room for tokens
    /// not yet generated is not reserved, since most answers end long before their limit.
    fn admit(&mut self) -> bool {
        if self.waiting.is_empty() {
            return false;
        }
        let next = ..1 + companions(self.waiting.range(1..));
        let still_needs = |sequence: &Sequence<T>| {
            // Sealing may have to copy any block that is shared.
            let settled = |&&id: &&BlockId| sequence.sealed || !self.pool.is_shared(id);
            let needs = |(index, branch): (usize, &Branch)| {
                let from_trunk =
                    if index == 0 { 0 } else { sequence.prompt.stem_len() / BLOCK_TOKENS };
                branch.tokens.len().div_ceil(BLOCK_TOKENS)
                    - branch.blocks.iter().filter(settled).count().max(from_trunk)
            };
            sequence.branches.iter().enumerate().map(needs).sum::<usize>()
        };
        let fits = self.running.iter().filter(|own| !own.is_companion).count()
            < self.limits.sequences
            && self.running.iter().chain(self.waiting.range(next)).map(still_needs).sum::<usize>()
                <= self.pool.available();
        if fits {
            self.running.extend(self.waiting.drain(next));
        }
        fits
    }

    /// Gives one running sequence its share of the step.
    fn advance(
        &mut self,
        index: usize,
        budget: &mut Budget,
        step: &mut Step,
    ) -> Result<(), NoRoom> {
        let (older, [sequence, ..]) = self.running.split_at_mut(index) else { unreachable!() };
        take_cached_blocks(&mut self.pool, sequence);
        // Several choices of one prompt, or several strengths, prefill it once.
        let is_coming = |key| older.iter().any(|other| other.next_key() == Some(key));
        let (computed, stem) = (sequence.trunk().computed, sequence.prompt.stem_len());
        if computed.is_multiple_of(BLOCK_TOKENS) && sequence.next_key().is_some_and(is_coming) {
            return Ok(());
        }
        if computed == stem && !sequence.sealed {
            seal(&mut self.pool, sequence, step)?;
        }
        let active = if computed > stem { share_stem(&mut self.pool, sequence) } else { 1 };

        // Nothing is promised until every branch has room, since the sequence may be preempted.
        let (mut chunks, mut left) = (Vec::new(), *budget);
        for branch in 0..active {
            let (mut tokens, mut new_tiles) = next_chunk(sequence, branch, left);
            if self.limits.step_tiles == 1
                && !sequence.sealed
                && step.chunks.iter().any(|chunk| chunk.samples)
            {
                (tokens, new_tiles) = (encoding_or_tokens(sequence, tokens), left.tiles);
            }
            if !tokens.is_empty() {
                make_room(&mut self.pool, &mut sequence.branches[branch], &tokens, step)?;
                left = Budget { tokens: left.tokens - tokens.len(), tiles: left.tiles - new_tiles };
                let samples = tokens.end == sequence.branches[branch].tokens.len();
                chunks.push(Chunk { sequence: index, branch, tokens, samples });
            }
        }
        if let Some(Chunk { tokens, .. }) = chunks.first() {
            sequence.holds_tile =
                sequence.prompt.tiles_in(&(tokens.end..tokens.end)).next().is_some();
            step.shifts.extend((sequence.steered && computed == stem).then_some(index));
        }
        *budget = left;
        step.chunks.extend(chunks);
        Ok(())
    }

    fn preempt_youngest(&mut self, step: &mut Step) {
        let owner = self.running.len() - 1 - companions(self.running.iter().rev());
        for mut sequence in self.running.drain(owner..).rev() {
            release_blocks(&mut self.pool, &mut sequence);
            (sequence.sealed, sequence.holds_tile) = (false, false);
            sequence.preemptions += 1;
            self.waiting.push_front(sequence);
        }
        // The owner has had its turn, if it was a companion that found no room.
        step.chunks.retain(|chunk| chunk.sequence < owner);
        step.shifts.retain(|&sequence| sequence < owner);
    }
}

fn companions<'a, T: 'a>(sequences: impl Iterator<Item = &'a Sequence<T>>) -> usize {
    sequences.take_while(|sequence| sequence.is_companion).count()
}

fn take_cached_blocks<T>(pool: &mut BlockPool, sequence: &mut Sequence<T>) {
    while sequence.trunk().computed.is_multiple_of(BLOCK_TOKENS)
        && let Some(block) = sequence.next_key().and_then(|key| pool.acquire(key))
    {
        let trunk = &mut sequence.branches[0];
        let tokens = stem_block(&sequence.prompt, trunk.blocks.len());
        trunk.blocks.push(block);
        (trunk.computed, sequence.holds_tile) = (tokens.end, false);
        if sequence.preemptions == 0 {
            sequence.cached_tokens += tokens.len();
        }
    }
}

/// If it runs out of room, a second call takes up where it stopped.
fn seal<T>(
    pool: &mut BlockPool,
    sequence: &mut Sequence<T>,
    step: &mut Step,
) -> Result<(), NoRoom> {
    for index in (0..sequence.keys.len()).rev() {
        if sequence.shifts(index) {
            make_private(pool, &mut sequence.branches[0].blocks[index], step)?;
        }
    }
    sequence.sealed = true;
    Ok(())
}

/// Gives the trunk's shifted stem to branches that lost it to a preemption. Returns their number.
fn share_stem<T>(pool: &mut BlockPool, sequence: &mut Sequence<T>) -> usize {
    let [trunk, others @ ..] = &mut sequence.branches[..] else { unreachable!() };
    for branch in others.iter_mut().filter(|branch| branch.blocks.is_empty()) {
        branch.blocks = trunk.blocks[..sequence.keys.len()].to_vec();
        branch.computed = sequence.prompt.stem_len();
        pool.share(&branch.blocks);
    }
    sequence.branches.len()
}

/// The branch's next tokens that the budget allows, and how many tiles they need encoded.
fn next_chunk<T>(sequence: &Sequence<T>, branch: usize, budget: Budget) -> (Range<usize>, usize) {
    let Branch { tokens, computed: start, .. } = &sequence.branches[branch];
    let goal = if sequence.sealed { tokens.len() } else { sequence.prompt.stem_len() };
    let wanted = *start..goal.min(start.saturating_add(budget.tokens));
    let mut tiles = sequence.prompt.tiles_in(&wanted).skip(usize::from(sequence.holds_tile));
    let affordable = tiles.by_ref().take(budget.tiles).count();
    let end = tiles.next().map_or(wanted.end, |tile| tile.positions.start.max(*start));
    (*start..end, affordable)
}

/// Beside a running stream, a tile's encoding and its tokens take a step each, to shorten the pause.
fn encoding_or_tokens<T>(sequence: &Sequence<T>, chunk: Range<usize>) -> Range<usize> {
    let next = sequence.prompt.tiles_in(&chunk).nth(sequence.holds_tile.into());
    match next {
        Some(tile) => chunk.start..chunk.end.min(tile.positions.start.max(chunk.start + 1)),
        None => chunk,
    }
}

/// Gives the branch blocks of its own to write `tokens` to.
fn make_room(
    pool: &mut BlockPool,
    branch: &mut Branch,
    tokens: &Range<usize>,
    step: &mut Step,
) -> Result<(), NoRoom> {
    if let Some(partly_filled) = branch.blocks.get_mut(tokens.start / BLOCK_TOKENS) {
        make_private(pool, partly_filled, step)?;
    }
    let missing = tokens.end.div_ceil(BLOCK_TOKENS).saturating_sub(branch.blocks.len());
    if missing > pool.available() {
        return Err(NoRoom);
    }
    branch.blocks.extend((0..missing).flat_map(|_| pool.allocate()));
    Ok(())
}

fn make_private(pool: &mut BlockPool, block: &mut BlockId, step: &mut Step) -> Result<(), NoRoom> {
    let private = pool.make_private(*block).ok_or(NoRoom)?;
    step.copies.extend((private != *block).then_some((*block, private)));
    *block = private;
    Ok(())
}

/// Last block first, so that a prefix outlives its continuation in the cache.
fn release_blocks<T>(pool: &mut BlockPool, sequence: &mut Sequence<T>) {
    for branch in &mut sequence.branches {
        branch.blocks.drain(..).rev().for_each(|block| pool.release(block));
        branch.computed = 0;
    }
}
