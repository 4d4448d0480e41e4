//! Finds or makes the encoding of each tile in a step.

use std::time::Instant;

use candle_core::{Result, Tensor};

use super::Chunk;
use super::images::ImageCache;
use crate::model::{Model, TowerHook};
use crate::prompt::Tile;

pub struct Tiles {
    /// How many the tower has encoded.
    pub encoded: u64,
    cache: ImageCache,
}

impl Tiles {
    pub fn new(cache_bytes: usize) -> Self {
        Self { encoded: 0, cache: ImageCache::new(cache_bytes) }
    }

    /// For each chunk, the encodings of the tiles that it has a position in.
    pub fn encode(&mut self, model: &Model, chunks: &[Chunk]) -> Result<Vec<Vec<Tensor>>> {
        let of_chunk = |chunk: &Chunk| {
            let tiles = chunk.prompt.tiles_in(&chunk.positions);
            tiles.map(|tile| self.encoding(model, chunk, tile)).collect()
        };
        chunks.iter().map(of_chunk).collect()
    }

    fn encoding(&mut self, model: &Model, chunk: &Chunk, tile: &Tile) -> Result<Tensor> {
        let start = tile.positions.start;
        if let Some(held) = chunk.held_tile.filter(|held| held.first_position == start) {
            return Ok(held.encoded.clone());
        }
        let index = chunk.prompt.tiles.partition_point(|own| own.positions.start < start);
        if let Some(hook) = chunk.tower_hooks.get(index) {
            return self.run_tower(model, tile, &**hook);
        }
        let key = ImageCache::key(&tile.hash, chunk.cache_salt);
        if let Some(known) = self.cache.get(&key) {
            return Ok(known);
        }
        let encoded = self.run_tower(model, tile, &())?;
        self.cache.insert(key, encoded.clone());
        Ok(encoded)
    }

    fn run_tower(&mut self, model: &Model, tile: &Tile, hook: &dyn TowerHook) -> Result<Tensor> {
        let start = Instant::now();
        let encoded = model.encode(&tile.pixels, hook)?;
        self.encoded += 1;
        tracing::debug!(took = ?start.elapsed(), "encoded a tile");
        Ok(encoded)
    }
}
