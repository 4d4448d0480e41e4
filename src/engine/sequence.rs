//! What the scheduler knows about one answer in progress.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::pool::CacheKey;
use crate::kernels::{BLOCK_TOKENS, BlockId, StateId};
use crate::prompt::{Prompt, Tile};

/// The sequences of one answer: one for each strand of its method, and most often just one. They are
/// given the same tokens, and are admitted, preempted and cancelled together.
pub struct Group<T> {
    pub id: u64,
    pub sequences: Vec<Sequence>,
    pub client: ClientId,
    /// When it last started to run, as a count of all that have.
    pub admitted: u64,
    /// Whether its client has yet to read what it was sent, so that it must not go on.
    pub is_stalled: bool,
    pub preemptions: usize,
    /// Whether it was put ahead of others that were waiting.
    pub goes_first: bool,
    /// The worker's own state.
    pub state: T,
}

/// Groups that have the same one share a client's part of the engine.
pub type ClientId = usize;

impl<T> Group<T> {
    fn branches(&self) -> impl Iterator<Item = &Branch> {
        self.sequences.iter().flat_map(|sequence| &sequence.branches)
    }

    /// Of all its branches, computed or not.
    pub fn tokens(&self) -> usize {
        self.branches().map(Branch::len).sum()
    }

    pub fn needs_one_token(&self) -> bool {
        self.branches().map(|branch| branch.len() - branch.computed).sum::<usize>() == 1
    }
}

/// Stands for an answer that several requests write, one after another.
#[derive(Clone, Copy, Debug)]
pub struct AnswerId(u64);

impl AnswerId {
    pub fn unique() -> Self {
        static ISSUED: AtomicU64 = AtomicU64::new(0);
        Self(ISSUED.fetch_add(1, Ordering::Relaxed))
    }
}

/// A sequence goes through three stages. Its stem is prefilled into blocks that anyone may share.
/// Then it leaves the stem: the blocks that the shift changes become private, and it is applied. Last, its
/// remaining tokens are computed. Preemption sends it back to the start.
pub struct Sequence {
    pub prompt: Arc<Prompt>,
    /// One, or one for each beam. The first is the trunk, which alone computes and shifts the stem.
    pub branches: Vec<Branch>,
    /// One for each block of the stem, the partly filled last one included.
    pub keys: Vec<CacheKey>,
    pub steered: bool,
    /// Whether the last prompt token must wait for a later step than the stem's, as after a shift.
    pub pauses_after_stem: bool,
    /// It neither reads the prefix cache nor adds to it.
    pub is_private: bool,
    /// If it has one, the full blocks of its answer are published for others with the same.
    pub answer_id: Option<AnswerId>,
    /// Whether its prompt is unlikely to come again, as with a check's question.
    pub is_one_off: bool,
    /// Where the cached blocks that it could not use, for want of a snapshot, came to an end.
    pub unused_prefix: Option<usize>,
    pub is_past_stem: bool,
    /// Of the tile that its next token is in.
    pub encoding: TileEncoding,
    /// Prompt tokens that came from the prefix cache, before any preemption.
    pub cached_tokens: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum TileEncoding {
    Absent,
    /// The tower makes it, while other sequences take their steps.
    Awaited,
    /// The worker has it, from the tower or from a chunk that ended inside the tile.
    Held,
}

#[derive(Clone)]
pub struct Branch {
    /// The prompt, then what has been generated.
    pub tokens: Vec<u32>,
    /// One more token follows them, which the device is drawing.
    pub awaits_token: bool,
    /// How many tokens are in the cache.
    pub computed: usize,
    pub blocks: Vec<BlockId>,
    /// Of the recurrent layers, after the computed tokens.
    pub state: Option<StateId>,
}

impl Branch {
    pub fn new(tokens: Vec<u32>) -> Self {
        Self { tokens, awaits_token: false, computed: 0, blocks: Vec::new(), state: None }
    }

    /// With the token that it awaits.
    pub fn len(&self) -> usize {
        self.tokens.len() + usize::from(self.awaits_token)
    }

    pub fn push(&mut self, token: u32) {
        self.tokens.push(token);
        self.awaits_token = false;
    }
}

impl Sequence {
    pub fn new(prompt: Arc<Prompt>, steered: bool, cache_salt: Option<&str>) -> Self {
        Self {
            branches: vec![Branch::new(prompt.tokens.clone())],
            keys: block_keys(&prompt, cache_salt.unwrap_or_default()),
            pauses_after_stem: steered,
            is_private: false,
            answer_id: None,
            is_one_off: false,
            unused_prefix: None,
            is_past_stem: false,
            encoding: TileEncoding::Absent,
            cached_tokens: 0,
            prompt,
            steered,
        }
    }

    pub fn trunk(&self) -> &Branch {
        &self.branches[0]
    }

    /// Whether every branch has its logits, so that the next tokens can be picked.
    pub fn is_caught_up(&self) -> bool {
        self.branches.iter().all(|branch| branch.computed == branch.len())
    }

    /// Where the stretch of a branch that can be computed without a pause ends.
    pub fn goal(&self, branch: usize) -> usize {
        let length = self.branches[branch].len();
        let computed = self.branches[branch].computed;
        // An answer stays out of the stem's steps, since their blocks are published.
        let has_answer = length > self.prompt.tokens.len();
        let must_pause = !self.is_past_stem && (self.pauses_after_stem || has_answer);
        if must_pause {
            return self.prompt.stem_len();
        }
        // From there on, the cache may have its blocks.
        let edge = self.first_answer_block() * BLOCK_TOKENS;
        if computed < edge && self.answer_key(self.first_answer_block()).is_some() {
            return edge;
        }
        length
    }

    /// The first block that holds nothing of the prompt, and so is not touched by the shift.
    fn first_answer_block(&self) -> usize {
        self.prompt.tokens.len().div_ceil(BLOCK_TOKENS)
    }

    /// The key of a block that its answer fills, if that may be shared. The block must be followed
    /// by a token, since logits come only from a token that is computed.
    pub fn answer_key(&self, block: usize) -> Option<CacheKey> {
        let AnswerId(id) = self.answer_id?;
        let end = (block + 1) * BLOCK_TOKENS;
        if block < self.first_answer_block() || end >= self.trunk().len() {
            return None;
        }
        let answer = &self.trunk().tokens[self.prompt.tokens.len()..end];
        let mut hasher = blake3::Hasher::new_derive_key("the start of an answer");
        Some(hasher.update(&id.to_le_bytes()).update(bytemuck::cast_slice(answer)).finalize())
    }

    /// The key of the stem block that is to be computed next, if that may be shared.
    pub fn next_key(&self) -> Option<&CacheKey> {
        let computed = self.trunk().computed;
        (!self.is_private && computed < self.prompt.stem_len())
            .then(|| &self.keys[computed / BLOCK_TOKENS])
    }

    /// Whether it is in a stem that may be shared, and has not begun its next block.
    pub fn can_take_from_cache(&self) -> bool {
        self.next_key().is_some() && self.trunk().computed.is_multiple_of(BLOCK_TOKENS)
    }

    pub fn shifts(&self, block: usize) -> bool {
        let has_image = || self.prompt.tiles_in(&stem_block(&self.prompt, block)).next().is_some();
        self.steered && (block + 1 == self.keys.len() || has_image())
    }
}

/// The tokens of the stem that one of its blocks holds.
pub fn stem_block(prompt: &Prompt, block: usize) -> Range<usize> {
    block * BLOCK_TOKENS..prompt.stem_len().min((block + 1) * BLOCK_TOKENS)
}

fn block_keys(prompt: &Prompt, salt: &str) -> Vec<CacheKey> {
    let mut root = blake3::Hasher::new_derive_key("the start of a prompt");
    let mut key = root.update(&prompt.stretch.to_le_bytes()).update(salt.as_bytes()).finalize();
    let chain = |block: usize| {
        let tokens = stem_block(prompt, block);
        let mut hasher = blake3::Hasher::new();
        hasher.update(key.as_bytes()).update(&tokens.len().to_le_bytes());
        hasher.update(bytemuck::cast_slice(&prompt.tokens[tokens.clone()]));
        for Tile { hash, positions, .. } in prompt.tiles_in(&tokens) {
            hasher.update(hash.as_bytes()).update(&positions.start.to_le_bytes());
        }
        key = hasher.finalize();
        key
    };
    (0..prompt.stem_len().div_ceil(BLOCK_TOKENS)).map(chain).collect()
}
