//! How one sequence takes, shares and gives back its blocks and states.

use std::ops::Range;

use super::{Plan, states};
use crate::engine::pool::CachePool;
use crate::engine::sequence::{Branch, Sequence, TileEncoding, stem_block};
use crate::kernels::{BLOCK_TOKENS, BlockId};

pub struct NoRoom;

pub struct Pools {
    pub blocks: CachePool,
    /// `None` for a model with no recurrent layers.
    pub states: Option<CachePool>,
}

/// How many more blocks the sequence needs to compute all its known tokens.
pub fn blocks_needed(pool: &CachePool, sequence: &Sequence) -> usize {
    // Leaving the stem may have to copy any block that is shared.
    let settled = |&&id: &&BlockId| sequence.is_past_stem || !pool.is_shared(id);
    let needed = |(index, branch): (usize, &Branch)| {
        let from_trunk = if index == 0 { 0 } else { sequence.prompt.stem_len() / BLOCK_TOKENS };
        branch.len().div_ceil(BLOCK_TOKENS)
            - branch.blocks.iter().filter(settled).count().max(from_trunk)
    };
    sequence.branches.iter().enumerate().map(needed).sum()
}

pub fn grow(pools: &mut Pools, sequence: &mut Sequence, next: &[(usize, u32)]) {
    if let ([branch], [(_, token)]) = (&mut sequence.branches[..], next) {
        return branch.push(*token);
    }
    let child = |&(parent, token): &(usize, u32)| {
        let mut child = sequence.branches[parent].clone();
        pools.blocks.share(&child.blocks);
        pools.states.iter_mut().for_each(|pool| pool.share(child.state.as_slice()));
        child.push(token);
        child
    };
    let children = next.iter().map(child).collect();
    release(pools, sequence);
    sequence.branches = children;
}

/// Replaces the branches with one for each answer. Each keeps the blocks that it has in common with
/// an old branch, and computes at least its last token, to get logits.
pub fn rewind(pools: &mut Pools, sequence: &mut Sequence, answers: &[Vec<u32>]) {
    assert!(pools.states.is_none(), "a state cannot be rewound");
    let branch = |answer: &Vec<u32>| {
        let tokens = [&sequence.prompt.tokens[..], answer].concat();
        let common = |old: &Branch| {
            old.tokens.iter().zip(&tokens[..tokens.len() - 1]).take_while(|(a, b)| a == b).count()
        };
        let nearest =
            sequence.branches.iter().max_by_key(|old| common(old)).expect("it has a branch");
        let computed = common(nearest);
        let blocks = nearest.blocks[..computed.div_ceil(BLOCK_TOKENS)].to_vec();
        pools.blocks.share(&blocks);
        Branch { computed, blocks, ..Branch::new(tokens) }
    };
    let branches = answers.iter().map(branch).collect();
    release(pools, sequence);
    sequence.branches = branches;
}

/// Takes the stem's next blocks from the prefix cache. Returns how many tokens that spares.
pub fn take_cached_blocks(pools: &mut Pools, sequence: &mut Sequence) -> usize {
    if !sequence.can_take_from_cache() {
        return 0;
    }
    let before = sequence.trunk().computed;
    let first = before / BLOCK_TOKENS;
    let mut usable = sequence.keys[first..].iter().take_while(|key| pools.blocks.has(key)).count();
    if let Some(pool) = &mut pools.states {
        usable = states::take_snapshot(pool, sequence, usable);
    }
    for key in &sequence.keys[first..][..usable] {
        let block = pools.blocks.acquire(key).expect("it was found");
        let trunk = &mut sequence.branches[0];
        let tokens = stem_block(&sequence.prompt, trunk.blocks.len());
        trunk.blocks.push(block);
        trunk.computed = tokens.end;
        sequence.encoding = TileEncoding::Absent;
    }
    sequence.trunk().computed - before
}

/// Takes what an earlier request computed of the same answer.
pub fn take_answer_blocks(pool: &mut CachePool, sequence: &mut Sequence) {
    while sequence.trunk().computed.is_multiple_of(BLOCK_TOKENS)
        && let Some(key) = sequence.answer_key(sequence.trunk().computed / BLOCK_TOKENS)
        && let Some(block) = pool.acquire(&key)
    {
        let trunk = &mut sequence.branches[0];
        trunk.blocks.push(block);
        trunk.computed += BLOCK_TOKENS;
    }
}

/// Publishes the blocks that computing `tokens` has completed.
pub fn publish(pool: &mut CachePool, sequence: &Sequence, tokens: &Range<usize>) {
    let blocks = &sequence.trunk().blocks;
    // An answer's block is published only once the token after it is computed. Until then its last
    // token, which its key needs, may still be on the device.
    for followed in tokens.start.div_ceil(BLOCK_TOKENS).max(1)..tokens.end.div_ceil(BLOCK_TOKENS) {
        if let Some(key) = sequence.answer_key(followed - 1) {
            pool.publish(blocks[followed - 1], key);
        }
    }
    if sequence.is_past_stem || sequence.is_private {
        return;
    }
    // The last prompt token may lie in the stem's last block. Its key leaves that token out,
    // and whoever takes the block computes it again in a copy.
    let touched = sequence.keys.iter().enumerate().take(tokens.end.div_ceil(BLOCK_TOKENS));
    for (block, key) in touched.skip(tokens.start / BLOCK_TOKENS) {
        if stem_block(&sequence.prompt, block).end <= tokens.end {
            pool.publish(blocks[block], *key);
        }
    }
}

/// Makes private the blocks that the shift will change. If it runs out of room, a second call takes
/// up where it stopped.
pub fn leave_stem(
    pool: &mut CachePool,
    sequence: &mut Sequence,
    plan: &mut Plan,
) -> Result<(), NoRoom> {
    for index in (0..sequence.keys.len()).rev() {
        if sequence.shifts(index) {
            make_private(pool, &mut sequence.branches[0].blocks[index], plan)?;
        }
    }
    sequence.is_past_stem = true;
    Ok(())
}

/// Gives the trunk's shifted stem to branches that lost theirs to a preemption.
pub fn share_stem(pool: &mut CachePool, sequence: &mut Sequence) {
    let [trunk, others @ ..] = &mut sequence.branches[..] else { unreachable!() };
    for branch in others.iter_mut().filter(|branch| branch.blocks.is_empty()) {
        branch.blocks = trunk.blocks[..sequence.keys.len()].to_vec();
        branch.computed = sequence.prompt.stem_len();
        pool.share(&branch.blocks);
    }
}

/// Gives the branch blocks of its own to write `tokens` to.
pub fn make_room(
    pool: &mut CachePool,
    branch: &mut Branch,
    tokens: &Range<usize>,
    plan: &mut Plan,
) -> Result<(), NoRoom> {
    if let Some(partly_filled) = branch.blocks.get_mut(tokens.start / BLOCK_TOKENS) {
        make_private(pool, partly_filled, plan)?;
    }
    let missing = tokens.end.div_ceil(BLOCK_TOKENS).saturating_sub(branch.blocks.len());
    if missing > pool.available() {
        return Err(NoRoom);
    }
    branch.blocks.extend((0..missing).flat_map(|_| pool.allocate()));
    Ok(())
}

fn make_private(pool: &mut CachePool, block: &mut BlockId, plan: &mut Plan) -> Result<(), NoRoom> {
    let private = pool.make_private(*block).ok_or(NoRoom)?;
    plan.copies.extend((private != *block).then_some((*block, private)));
    *block = private;
    Ok(())
}

/// Last block first, so that a prefix outlives its continuation in the cache.
pub fn release(pools: &mut Pools, sequence: &mut Sequence) {
    for branch in &mut sequence.branches {
        branch.blocks.drain(..).rev().for_each(|block| pools.blocks.release(block));
        if let Some((pool, state)) = pools.states.as_mut().zip(branch.state.take()) {
            pool.release(state);
        }
        branch.computed = 0;
    }
}
