//! The states of a model with recurrent layers, and the snapshots that others can go on from.
//!
//! A state cannot be cut back to an earlier token, so cached blocks are of use only up to a
//! *snapshot*. That is a published state, with the key of the block that it ends. Like a block, a
//! state that is published or shared is copied before it is written to.

use super::paging::NoRoom;
use super::{Plan, Scheduler, SequenceIndex};
use crate::engine::pool::{CacheKey, CachePool};
use crate::engine::sequence::{Branch, Sequence};
use crate::kernels::BLOCK_TOKENS;

/// A stem may end in this many tokens of an empty thought, which the chat's next turn leaves out.
const EMPTY_THOUGHT_TOKENS: usize = 3;

impl Sequence {
    /// The numbers of tokens after which its state is worth keeping.
    fn snapshot_points(&self) -> impl Iterator<Item = usize> {
        let whole_blocks = |tokens: usize| tokens / BLOCK_TOKENS * BLOCK_TOKENS;
        let stem = self.prompt.stem_len();
        // For other questions about a picture, for a chat's next turn, and for the same prompt.
        let pictures = self.prompt.tiles.iter().map(move |tile| whole_blocks(tile.positions.end));
        let turn = whole_blocks(stem.saturating_sub(EMPTY_THOUGHT_TOKENS));
        let ends = [turn, stem].into_iter().filter(|_| !self.is_one_off);
        pictures.chain(ends).chain(self.unused_prefix).filter(|_| !self.is_private)
    }

    /// The snapshot points that its trunk has yet to reach.
    fn coming_snapshots(&self) -> impl Iterator<Item = usize> {
        self.snapshot_points().filter(|&point| point > self.trunk().computed)
    }

    /// How many tokens it may compute before it must stop for a snapshot.
    pub(super) fn tokens_before_snapshot(&self) -> Option<usize> {
        self.coming_snapshots().min().map(|point| point - self.trunk().computed)
    }

    fn snapshot_key(&self, point: usize) -> Option<&CacheKey> {
        self.keys.get((point - 1) / BLOCK_TOKENS)
    }
}

/// How many more states the sequence needs for each branch to have its own.
pub fn needed(pool: &CachePool, sequence: &Sequence) -> usize {
    let lacks_one = |branch: &&Branch| branch.state.is_none_or(|state| pool.is_shared(state));
    sequence.branches.iter().filter(lacks_one).count()
}

/// Takes the last snapshot among the next `cached` blocks. Returns how many of those blocks lead up
/// to it, and so can be used.
pub fn take_snapshot(pool: &mut CachePool, sequence: &mut Sequence, cached: usize) -> usize {
    let first = sequence.trunk().computed / BLOCK_TOKENS;
    let keys = &sequence.keys[first..][..cached];
    let usable = keys.iter().rposition(|key| pool.has(key)).map_or(0, |last| last + 1);
    if let Some(key) = keys[..usable].last() {
        let old = std::mem::replace(&mut sequence.branches[0].state, pool.acquire(key));
        old.into_iter().for_each(|state| pool.release(state));
    }
    // Two prompts have begun alike up to there, as with a system prompt, so a third may too.
    if usable < cached {
        let end = (first + cached) * BLOCK_TOKENS;
        sequence.unused_prefix = Some(end.min(sequence.prompt.stem_len()));
    }
    usable
}

/// Publishes the trunk's state, if the trunk has just reached a snapshot point.
pub fn publish(pool: &mut CachePool, sequence: &Sequence) {
    let Branch { computed, state: Some(state), .. } = *sequence.trunk() else { return };
    if sequence.snapshot_points().any(|point| point == computed) {
        pool.publish(state, *sequence.snapshot_key(computed).expect("it is in the stem"));
    }
}

/// Gives the state at the stem's end to branches that lost theirs to a preemption.
pub fn share_stem(pool: &mut CachePool, sequence: &mut Sequence) {
    let state = sequence.trunk().state;
    for branch in sequence.branches.iter_mut().filter(|branch| branch.state.is_none()) {
        branch.state = state;
        pool.share(state.as_slice());
    }
}

/// Gives the branch a state of its own to write to.
pub fn make_room(pool: &mut CachePool, branch: &mut Branch, plan: &mut Plan) -> Result<(), NoRoom> {
    let Some(old) = branch.state else {
        branch.state = Some(pool.allocate().ok_or(NoRoom)?);
        return Ok(());
    };
    let private = pool.make_private(old).ok_or(NoRoom)?;
    plan.state_copies.extend((private != old).then_some((old, private)));
    branch.state = Some(private);
    Ok(())
}

impl<T: 'static> Scheduler<T> {
    /// Whether a sequence that is ahead of this one is on its way to a snapshot that both can use.
    pub(super) fn is_snapshot_coming(&self, index: SequenceIndex) -> bool {
        let sequence = &self.running[index.group].sequences[index.strand];
        let computed = sequence.trunk().computed;
        let makes_one = |other: &Sequence| {
            other
                .coming_snapshots()
                .any(|point| other.snapshot_key(point) == sequence.snapshot_key(point))
        };
        self.unstalled_sequences().any(|(other_index, other)| {
            let lead = other.trunk().computed.cmp(&computed);
            lead.then(index.cmp(&other_index)).is_gt() && makes_one(other)
        })
    }
}
