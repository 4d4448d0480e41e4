//! Encodes one tile, with pauses in which the executor is free to run steps.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use candle_core::{Result, Tensor};

use super::images::SharedImageCache;
use super::tiles::Source;
use super::{Executor, HeldTile};
use crate::model::{LayerOutput, Model, TowerHook};
use crate::prompt::Prompt;

/// More pauses would split the running answers' tokens over more steps, which lowers the total
/// speed. The step that reads the tile's tokens takes about as long as this many layers anyway.
const LAYERS_BETWEEN_PAUSES: usize = 2;

/// The work of encoding one tile. It borrows nothing, so the executor can run steps meanwhile.
pub struct TileJob {
    model: Arc<Model>,
    cache: SharedImageCache,
    prompt: Arc<Prompt>,
    /// The tile's index among the prompt's tiles.
    index: usize,
    source: Source,
}

impl Executor {
    /// The job for the tile at `position`. The last two arguments are as in a [`super::Chunk`].
    pub fn tile_job(
        &mut self,
        prompt: Arc<Prompt>,
        position: usize,
        tower_hooks: &[Arc<dyn TowerHook>],
        cache_salt: &str,
    ) -> TileJob {
        let index = prompt.tiles.partition_point(|tile| tile.positions.end <= position);
        let source = self.tiles.source(&prompt.tiles[index], tower_hooks.get(index), cache_salt);
        if !matches!(source, Source::Known(_)) {
            self.tiles.encoded += 1;
        }
        TileJob { model: self.model.clone(), cache: self.image_cache(), prompt, index, source }
    }
}

impl TileJob {
    /// The steps that `pause` runs must encode no tile.
    pub fn run(self, pause: impl FnMut() -> Result<()> + Send) -> Result<HeldTile> {
        let tile = &self.prompt.tiles[self.index];
        let encode = |inner: &dyn TowerHook| {
            let hook =
                Pausing { inner, pause: Mutex::new(pause), layers_done: AtomicUsize::new(0) };
            Result::Ok(self.model.encode(&[&tile.pixels], &hook)?.remove(0))
        };
        let encoded = match &self.source {
            Source::Known(encoded) => encoded.clone(),
            Source::Hooked(hook) => encode(&**hook)?,
            Source::Plain(key) => {
                let encoded = encode(&())?;
                self.cache.lock().insert(*key, encoded.clone());
                encoded
            }
        };
        Ok(HeldTile { first_position: tile.positions.start, encoded })
    }
}

struct Pausing<'a, F> {
    inner: &'a dyn TowerHook,
    pause: Mutex<F>,
    layers_done: AtomicUsize,
}

impl<F: FnMut() -> Result<()> + Send> TowerHook for Pausing<'_, F> {
    fn patches(&self, patches: Tensor) -> Result<Tensor> {
        self.inner.patches(patches)
    }

    fn layer(&self, layer: &LayerOutput) -> Result<Option<Tensor>> {
        self.inner.layer(layer)
    }

    fn pause(&self) -> Result<()> {
        let layers_done = self.layers_done.fetch_add(1, Ordering::Relaxed) + 1;
        if layers_done.is_multiple_of(LAYERS_BETWEEN_PAUSES) {
            self.pause.lock().expect("a panic in a pause ends the job")()?;
        }
        Ok(())
    }
}
