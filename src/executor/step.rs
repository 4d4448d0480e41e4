//! A step as plain data, and what comes of it.

use std::ops::Range;
use std::sync::Arc;

use candle_core::Tensor;

use super::DrawId;
use crate::kernels::{BlockId, StateId};
use crate::model::{Hook, Notes, TowerHook};
use crate::prompt::Prompt;
use crate::steering::Shift;

/// Work to be done in the order of these fields.
pub struct Step<'a> {
    /// From one block to another, in order.
    pub copies: &'a [(BlockId, BlockId)],
    pub state_copies: &'a [(StateId, StateId)],
    pub shifts: Vec<ShiftedStem<'a>>,
    pub chunks: Vec<Chunk<'a>>,
}

pub struct ShiftedStem<'a> {
    pub shift: &'a Shift,
    pub prompt: &'a Prompt,
    pub blocks: &'a [BlockId],
}

/// Neighbouring tokens of a prompt and its answer. All before them are in `blocks` and `state`.
pub struct Chunk<'a> {
    pub prompt: &'a Prompt,
    pub blocks: &'a [BlockId],
    /// `None` for a model with no recurrent layers.
    pub state: Option<StateId>,
    pub positions: Range<usize>,
    pub tokens: Tokens<'a>,
    /// Guesses of the tokens after `positions`, for which `blocks` have room. Each gets logits.
    pub drafts: &'a [u32],
    /// How many of `tokens` need logits, counted from their end.
    pub logit_rows: usize,
    pub hook: Option<&'a Arc<dyn Hook>>,
    /// None, or one for each of the prompt's tiles.
    pub tower_hooks: &'a [Arc<dyn TowerHook>],
    pub cache_salt: &'a str,
    /// The encoding of the tile that it starts in, from the chunk before it or from a tile job.
    pub held_tile: Option<&'a HeldTile>,
}

#[derive(Clone, Copy)]
pub enum Tokens<'a> {
    Known(&'a [u32]),
    /// One token, from the draws that have not been collected.
    DrawnBy(DrawId),
}

/// The encoding of a tile that a chunk ended in, so that the next need not encode it again.
pub struct HeldTile {
    pub(super) first_position: usize,
    pub(super) encoded: Tensor,
}

/// What one chunk leaves.
#[derive(Default)]
pub struct Outcome {
    /// Its rows in the step's logits.
    pub rows: Range<usize>,
    pub notes: Notes,
    pub held_tile: Option<HeldTile>,
}
