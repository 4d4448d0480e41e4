//! What the scheduler knows about one answer in progress.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::pool::CacheKey;
use crate::kernels::{BLOCK_TOKENS, BlockId, StateId};
use crate::prompt::{Prompt, Tile};

/// The sequences of one answer: one for each strand of its method, and most often just one. They
/// are given the same tokens, and are admitted, preempted and cancelled together.
pub struct Group<T> {
    pub id: u64,
    pub sequences: Vec<Sequence>,
    pub client: ClientId,
    /// The serial number of its latest admission. The lower it is, the older the group.
    pub admitted: u64,
    /// Whether its client has left too many tokens unread, so that the group must pause.
    pub is_stalled: bool,
    pub preemptions: usize,
    /// Whether it goes ahead of other waiting groups.
    pub goes_first: bool,
    /// What the worker keeps about the answer. The scheduler never looks inside it.
    pub answer: T,
}

/// Groups with the same id count as one client when the scheduler shares out the engine.
pub type ClientId = usize;

impl<T> Group<T> {
    fn branches(&self) -> impl Iterator<Item = &Branch> {
        self.sequences.iter().flat_map(|sequence| &sequence.branches)
    }

    /// The total length of all its branches, computed or not.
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
/// Then it *leaves the stem*: it takes private copies of the blocks that the shift changes, and the
/// shift is applied. Last, its remaining tokens are computed. Preemption sends it back to the
/// start.
pub struct Sequence {
    pub prompt: Arc<Prompt>,
    /// One, or one for each beam. Only the first, the *trunk*, computes and shifts the stem.
    pub branches: Vec<Branch>,
    /// One for each block of the stem, the partly filled last one included.
    pub keys: Vec<CacheKey>,
    pub steered: bool,
    /// Whether the last prompt token must wait for a later step than the stem's, as after a shift.
    pub pauses_after_stem: bool,
    /// Whether it bypasses the prefix cache, neither reading it nor adding to it.
    pub is_private: bool,
    /// If set, the full blocks of its answer are published for requests with the same id.
    pub answer_id: Option<AnswerId>,
    /// Whether its prompt is unlikely to come again.
    pub is_one_off: bool,
    /// The end of a cached prefix that it could not use, because no snapshot was there. It takes a
    /// snapshot at that position, for the next prompt that begins alike.
    pub unused_prefix: Option<usize>,
    pub is_past_stem: bool,
    /// Whether the tile that holds its next token has been encoded.
    pub encoding: TileEncoding,
    /// Prompt tokens that came from the prefix cache, before any preemption.
    pub cached_tokens: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum TileEncoding {
    Absent,
    /// The tower is encoding the tile, or is about to, while other sequences take their steps.
    Awaited,
    /// The worker has the encoding, from the tower or from a chunk that ended inside the tile.
    Held,
}

#[derive(Clone)]
pub struct Branch {
    /// The prompt, then what has been generated.
    pub tokens: Vec<u32>,
    /// Whether the device is still drawing one more token, which will follow `tokens`.
    pub awaits_token: bool,
    /// How many tokens are in the cache.
    pub computed: usize,
    pub blocks: Vec<BlockId>,
    /// The state of the recurrent layers, after the computed tokens.
    pub state: Option<StateId>,
}

impl Branch {
    pub fn new(tokens: Vec<u32>) -> Self {
        Self { tokens, awaits_token: false, computed: 0, blocks: Vec::new(), state: None }
    }

    /// The number of tokens, counting one that is still being drawn.
    pub fn len(&self) -> usize {
        self.tokens.len() + usize::from(self.awaits_token)
    }

    pub fn push(&mut self, token: u32) {
        self.tokens.push(token);
        self.awaits_token = false;
    }

    /// The last token was computed already, as a draft.
    pub fn keep_draft(&mut self) {
        self.computed += 1;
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

    /// The position up to which a branch can be computed without a pause.
    pub fn goal(&self, branch: usize) -> usize {
        let length = self.branches[branch].len();
        let computed = self.branches[branch].computed;
        // Answer tokens never share a step with the stem, whose blocks get published.
        let has_answer = length > self.prompt.tokens.len();
        let must_pause = !self.is_past_stem && (self.pauses_after_stem || has_answer);
        if must_pause {
            return self.prompt.stem_len();
        }
        // Stop at the first block that holds only answer tokens, since it may be in the cache.
        let edge = self.first_answer_block() * BLOCK_TOKENS;
        if computed < edge && self.answer_key(self.first_answer_block()).is_some() {
            return edge;
        }
        length
    }

    /// How many drafts may follow the trunk's last token, in a step that computes that token. They
    /// stay in its block, which is the sequence's own by then. So they never need room in the cache,
    /// and what a wrong one leaves there is overwritten before the block can be shared.
    pub fn room_for_drafts(&self) -> usize {
        let Branch { tokens, awaits_token, .. } = self.trunk();
        let may_draft = self.is_past_stem && !awaits_token;
        if may_draft { tokens.len().next_multiple_of(BLOCK_TOKENS) - tokens.len() } else { 0 }
    }

    /// The first block that holds nothing of the prompt, and so is not touched by the shift.
    fn first_answer_block(&self) -> usize {
        self.prompt.tokens.len().div_ceil(BLOCK_TOKENS)
    }

    /// The key of a block that is full of answer tokens, if the block may be shared. A token must
    /// follow the block, since the last token has to be computed to give logits.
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
