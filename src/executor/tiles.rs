//! Finds or makes the encoding of each tile in a step.

use std::sync::Arc;
use std::time::Instant;

use candle_core::{Result, Tensor};
use image::RgbImage;

use super::Chunk;
use super::images::{ImageCache, SharedImageCache};
use crate::model::{Model, TowerHook};
use crate::prompt::Tile;

/// The tower takes up to this many pixels at once, or one larger tile. More would take memory,
/// and gain no speed.
const BATCH_PIXELS: u64 = 1 << 22;

pub struct Tiles {
    /// How many the tower has encoded.
    pub encoded: u64,
    pub cache: SharedImageCache,
}

/// Where a tile's encoding is to come from.
pub enum Source {
    /// The image cache had it.
    Known(Tensor),
    /// The tower, after which it goes into the image cache under this key.
    Plain(blake3::Hash),
    /// The tower under a decoding method's hook. The result is altered, so it is never cached.
    Hooked(Arc<dyn TowerHook>),
}

enum Encoding {
    Known(Tensor),
    /// An index among the step's new tiles.
    New(usize),
}

/// A tile that is not in the cache, with its key there.
type NewTile<'a> = (blake3::Hash, &'a RgbImage);

impl Tiles {
    pub fn new(cache_bytes: usize) -> Self {
        Self { encoded: 0, cache: SharedImageCache::new(cache_bytes) }
    }

    pub fn has(&self, tile: &Tile, cache_salt: &str) -> bool {
        self.cache.lock().contains(&ImageCache::key(&tile.hash, cache_salt))
    }

    pub fn source(
        &self,
        tile: &Tile,
        hook: Option<&Arc<dyn TowerHook>>,
        cache_salt: &str,
    ) -> Source {
        if let Some(hook) = hook {
            return Source::Hooked(hook.clone());
        }
        let key = ImageCache::key(&tile.hash, cache_salt);
        self.cache.lock().get(&key).map_or(Source::Plain(key), Source::Known)
    }

    /// For each chunk, the encodings of the tiles that it has a position in.
    pub fn encode(&mut self, model: &Model, chunks: &[Chunk]) -> Result<Vec<Vec<Tensor>>> {
        let mut new_tiles = Vec::new();
        let mut by_chunk = Vec::new();
        for chunk in chunks {
            let tiles = chunk.prompt.tiles_in(&chunk.positions);
            let found = tiles.map(|tile| self.find(model, chunk, tile, &mut new_tiles));
            by_chunk.push(found.collect::<Result<Vec<_>>>()?);
        }
        let (keys, pictures): (Vec<_>, Vec<_>) = new_tiles.into_iter().unzip();
        let encoded = self.run_tower(model, &pictures, &())?;
        for (key, encoding) in keys.into_iter().zip(&encoded) {
            self.cache.lock().insert(key, encoding.clone());
        }
        let tensor = |encoding| match encoding {
            Encoding::Known(tensor) => tensor,
            Encoding::New(index) => encoded[index].clone(),
        };
        Ok(by_chunk
            .into_iter()
            .map(|of_chunk| of_chunk.into_iter().map(tensor).collect())
            .collect())
    }

    /// A tile with a hook is encoded at once. Any other new one waits in `new_tiles`, for one batch.
    fn find<'a>(
        &mut self,
        model: &Model,
        chunk: &Chunk,
        tile: &'a Tile,
        new_tiles: &mut Vec<NewTile<'a>>,
    ) -> Result<Encoding> {
        let start = tile.positions.start;
        if let Some(held) = chunk.held_tile.filter(|held| held.first_position == start) {
            return Ok(Encoding::Known(held.encoded.clone()));
        }
        let index = chunk.prompt.tiles.partition_point(|other| other.positions.start < start);
        let key = match self.source(tile, chunk.tower_hooks.get(index), chunk.cache_salt) {
            Source::Known(known) => return Ok(Encoding::Known(known)),
            Source::Hooked(hook) => {
                let mut encoded = self.run_tower(model, &[&tile.pixels], &*hook)?;
                return Ok(Encoding::Known(encoded.remove(0)));
            }
            Source::Plain(key) => key,
        };
        if let Some(index) = new_tiles.iter().position(|(other, _)| *other == key) {
            return Ok(Encoding::New(index));
        }
        new_tiles.push((key, &tile.pixels));
        Ok(Encoding::New(new_tiles.len() - 1))
    }

    pub fn run_tower(
        &mut self,
        model: &Model,
        pictures: &[&RgbImage],
        hook: &dyn TowerHook,
    ) -> Result<Vec<Tensor>> {
        let mut encoded = Vec::new();
        while encoded.len() < pictures.len() {
            let batch = first_batch(&pictures[encoded.len()..]);
            let start = Instant::now();
            encoded.extend(model.encode(batch, hook)?);
            tracing::debug!(tiles = batch.len(), took = ?start.elapsed(), "encoded");
        }
        self.encoded += encoded.len() as u64;
        Ok(encoded)
    }
}

fn first_batch<'a, 'b>(pictures: &'a [&'b RgbImage]) -> &'a [&'b RgbImage] {
    let mut pixels = 0;
    let fitting = pictures.iter().take_while(|picture| {
        pixels += u64::from(picture.width()) * u64::from(picture.height());
        pixels <= BATCH_PIXELS
    });
    &pictures[..fitting.count().max(1)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_keeps_to_its_pixels_but_is_never_empty() {
        let [small, large] = [1024, 3000].map(|side| RgbImage::new(side, side));
        assert_eq!(first_batch(&[&small; 9]).len(), 4);
        assert_eq!(first_batch(&[&small, &large]).len(), 1);
        assert_eq!(first_batch(&[&large, &small]).len(), 1);
    }
}
