//! Tiles that are encoded outside any step, so that answers go on between the tower's layers.

use std::ops::Range;

use super::{Scheduler, SequenceIndex};
use crate::engine::sequence::{Sequence, TileEncoding};
use crate::prompt::Tile;

impl<T: 'static> Scheduler<T> {
    /// The sequence whose next tile the tower should begin, if any. Until
    /// [`Scheduler::finish_tile`], no step has a tile to encode.
    pub fn begin_tile(&mut self) -> Option<SequenceIndex> {
        let index = self.awaiting_tile()?;
        self.is_tower_busy = true;
        Some(index)
    }

    /// Frees the tower, and returns the sequence that is to hold the encoding. `None` if that
    /// sequence has left, has been preempted or has gone on without it.
    pub fn finish_tile(&mut self) -> Option<SequenceIndex> {
        self.is_tower_busy = false;
        let index = self.awaiting_tile()?;
        self.running[index.group].sequences[index.strand].encoding = TileEncoding::Held;
        Some(index)
    }

    fn awaiting_tile(&self) -> Option<SequenceIndex> {
        let awaits = |sequence: &Sequence| sequence.encoding == TileEncoding::Awaited;
        self.running.iter().enumerate().find_map(|(group, running)| {
            let strand = running.sequences.iter().position(awaits)?;
            Some(SequenceIndex { group, strand })
        })
    }
}

/// The tiles among `tokens` that the tower has to encode.
pub fn tiles_to_encode<'a>(
    sequence: &'a Sequence,
    tokens: &'a Range<usize>,
    is_new: &'a dyn Fn(&Tile) -> bool,
) -> impl Iterator<Item = &'a Tile> {
    let held = usize::from(sequence.encoding == TileEncoding::Held);
    sequence.prompt.tiles_in(tokens).skip(held).filter(|tile| is_new(tile))
}

/// Whether the sequence's next token is in a tile that the tower has to encode.
pub fn stands_at_new_tile(sequence: &Sequence, is_new: &dyn Fn(&Tile) -> bool) -> bool {
    let next = sequence.trunk().computed;
    tiles_to_encode(sequence, &(next..next + 1), is_new).next().is_some()
}
