//! Runs steps on one device, ahead of their results where it can. It knows nothing of requests.

mod ahead;
mod device;
mod images;
mod paused;
mod rehearsal;
mod sizing;
mod step;
mod tiles;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use candle_core::{DType, Result, Tensor};

use crate::kernels::{Draw, Pick, Sampler, Segment};
use crate::model::{Batch, Cache, Hooked, Model};
use crate::prompt::Tile;
pub use ahead::DrawId;
use ahead::RunAhead;
pub use device::{DeviceChoice, Placement, Profile};
pub use images::SharedImageCache;
pub use paused::TileJob;
pub use sizing::{Limits, RequestedLimits, weights_must_fit};
pub use step::{Chunk, HeldTile, Outcome, ShiftedStem, Step, Tokens};
use tiles::Tiles;

pub struct Executor {
    pub limits: Limits,
    model: Arc<Model>,
    cache: Cache,
    sampler: Box<dyn Sampler>,
    tiles: Tiles,
    /// The last step's logits, if any of its chunks wanted them.
    logits: Option<Tensor>,
    ahead: RunAhead,
}

impl Executor {
    pub fn new(model: Model, limits: Limits) -> Result<Self> {
        let mut cache = model.cache(limits.blocks, limits.states.unwrap_or(0))?;
        let sampler = model.sampler()?;
        let rows = limits.decode_rows().min(limits.blocks).min(limits.states.unwrap_or(usize::MAX));
        rehearsal::prepare_replay(&model, &mut cache, rows);
        // A GPU fault in one of the checks at start spoils the device, so wait and report it now.
        model.kernels().device().synchronize()?;
        Ok(Self {
            limits,
            model: Arc::new(model),
            cache,
            sampler,
            tiles: Tiles::new(limits.image_bytes),
            logits: None,
            ahead: RunAhead::default(),
        })
    }

    /// The total since the executor was made.
    pub fn tiles_encoded(&self) -> u64 {
        self.tiles.encoded
    }

    pub fn image_cache(&self) -> SharedImageCache {
        self.tiles.cache.clone()
    }

    /// Whether the next step would find the tile in the image cache.
    pub fn has_encoded(&self, tile: &Tile, cache_salt: &str) -> bool {
        self.tiles.has(tile, cache_salt)
    }

    /// Gives an outcome for each chunk. On a GPU it only queues the work.
    pub fn compute(&mut self, step: &Step) -> Result<Vec<Outcome>> {
        self.logits = None;
        self.copy_and_shift(step)?;
        if step.chunks.is_empty() {
            return Ok(Vec::new());
        }
        let encodings = self.tiles.encode(&self.model, &step.chunks)?;
        let tokens = Vec::from_iter(step.chunks.iter().flat_map(|chunk| {
            let drafts = (!chunk.drafts.is_empty()).then_some(Tokens::Known(chunk.drafts));
            std::iter::once(chunk.tokens).chain(drafts)
        }));
        let mut batch = Batch::new(self.ahead.join(&tokens, &self.model)?);
        let chunks = step.chunks.iter().zip(encodings);
        let outcomes = chunks.map(|(chunk, encodings)| add_chunk(&mut batch, chunk, encodings));
        let mut outcomes = outcomes.collect::<Result<Vec<_>>>()?;
        self.logits = self.model.forward(&batch, &mut self.cache)?;
        let of_hooked =
            outcomes.iter_mut().zip(&step.chunks).filter(|(_, chunk)| chunk.hook.is_some());
        for ((outcome, _), hooked) in of_hooked.zip(batch.hooked) {
            outcome.notes = hooked.notes.take();
        }
        Ok(outcomes)
    }

    /// Draws from the last step's logits. Earlier draws must have been collected.
    pub fn draw(&mut self, ids: Vec<DrawId>, draws: &[Draw]) -> Result<()> {
        if let Some(logits) = self.logits.as_ref().filter(|_| !draws.is_empty()) {
            self.ahead = RunAhead::new(self.sampler.draw(logits, draws)?, ids);
        }
        Ok(())
    }

    /// Whether the next step may name tokens that have not been collected.
    pub fn runs_ahead(&self) -> bool {
        self.ahead.is_on_device()
    }

    /// Waits for the draws that have not been collected yet.
    pub fn collect(&mut self) -> Result<HashMap<DrawId, Vec<Pick>>> {
        std::mem::take(&mut self.ahead).collect()
    }

    /// Downloads these rows of the last step's logits, and waits for them. `rows` is ascending.
    pub fn read_logits(&self, rows: &[usize]) -> Result<Vec<Vec<f32>>> {
        let Some(logits) = &self.logits else { return Ok(Vec::new()) };
        let download =
            |run: &[usize]| self.model.kernels().download(&logits.narrow(0, run[0], run.len())?);
        let runs = rows.chunk_by(|row, next| row + 1 == *next);
        let downloads = runs.map(download).collect::<Result<Vec<_>>>()?;
        let mut all = Vec::new();
        for download in downloads {
            all.extend(download()?.to_dtype(DType::F32)?.to_vec2()?);
        }
        Ok(all)
    }

    fn copy_and_shift(&mut self, step: &Step) -> Result<()> {
        let start = Instant::now();
        if !step.copies.is_empty() {
            self.cache.kv.copy_blocks(step.copies)?;
        }
        self.cache.states.copy(step.state_copies)?;
        for ShiftedStem { shift, prompt, blocks } in &step.shifts {
            shift.apply(&mut *self.cache.kv, prompt, blocks)?;
        }
        if !step.shifts.is_empty() {
            tracing::debug!(sequences = step.shifts.len(), took = ?start.elapsed(), "shifted");
        }
        Ok(())
    }
}

/// `encodings` are those of the tiles that the chunk has a position in.
fn add_chunk<'a>(
    batch: &mut Batch<'a>,
    chunk: &Chunk<'a>,
    encodings: Vec<Tensor>,
) -> Result<Outcome> {
    let Chunk { prompt, blocks, positions, .. } = chunk;
    let segment = batch.segments.len();
    let state = chunk.state.unwrap_or_default();
    let rows = batch.add(prompt, Segment { tokens: positions.clone(), blocks, state });
    let mut outcome = Outcome::default();
    for (tile, encoded) in prompt.tiles_in(positions).zip(encodings) {
        let start = tile.positions.start.max(positions.start);
        let end = tile.positions.end.min(positions.end);
        let part = encoded.narrow(0, start - tile.positions.start, end - start)?;
        batch.images.push((rows.start + start - positions.start, part));
        if end < tile.positions.end {
            outcome.held_tile = Some(HeldTile { first_position: tile.positions.start, encoded });
        }
    }
    // Each draft is a segment of its own, so that the step is one of decoding, and replays a graph.
    for position in (positions.end..).take(chunk.drafts.len()) {
        batch.add(prompt, Segment { tokens: position..position + 1, blocks, state });
    }
    let wanted = rows.end - chunk.logit_rows..rows.end + chunk.drafts.len();
    outcome.rows = batch.logit_rows.len()..batch.logit_rows.len() + wanted.len();
    batch.logit_rows.extend(wanted.map(|row| row as u32));
    if let Some(hook) = chunk.hook {
        batch.hooked.push(Hooked { hook: hook.clone(), segment, rows, notes: Default::default() });
    }
    Ok(outcome)
}
