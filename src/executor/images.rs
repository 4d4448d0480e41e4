//! Tiles that the tower has encoded, so that a known photo under another prompt skips it.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard};

use candle_core::Tensor;

use crate::prompt::Tile;

/// The executor fills it, and other threads may read it.
#[derive(Clone)]
pub struct SharedImageCache(Arc<Mutex<ImageCache>>);

impl SharedImageCache {
    pub fn new(most_bytes: usize) -> Self {
        Self(Arc::new(Mutex::new(ImageCache::new(most_bytes))))
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, ImageCache> {
        self.0.lock().expect("nothing panics while it is held")
    }

    /// The tile's encoding, on the executor's device, if a request with no salt has cached it.
    pub fn encoding(&self, tile: &Tile) -> Option<Tensor> {
        self.lock().get(&ImageCache::key(&tile.hash, ""))
    }
}

/// Drops what was used longest ago, to stay within its bytes.
#[derive(Default)]
pub struct ImageCache {
    most_bytes: usize,
    bytes: usize,
    /// Each encoding, with when it was last used.
    tiles: HashMap<blake3::Hash, (Tensor, u64)>,
    by_use: BTreeMap<u64, blake3::Hash>,
    clock: u64,
}

impl ImageCache {
    pub fn new(most_bytes: usize) -> Self {
        Self { most_bytes, ..Self::default() }
    }

    /// The salt keeps tenants apart, since a quick answer would reveal what another has sent.
    pub fn key(tile: &blake3::Hash, salt: &str) -> blake3::Hash {
        blake3::keyed_hash(tile.as_bytes(), salt.as_bytes())
    }

    pub fn contains(&self, key: &blake3::Hash) -> bool {
        self.tiles.contains_key(key)
    }

    /// Counts as a use.
    pub fn get(&mut self, key: &blake3::Hash) -> Option<Tensor> {
        let encoded = self.remove(key)?;
        self.insert(*key, encoded.clone());
        Some(encoded)
    }

    /// The key must not be in the cache already.
    pub fn insert(&mut self, key: blake3::Hash, encoded: Tensor) {
        let Some(room) = self.most_bytes.checked_sub(bytes_of(&encoded)) else { return };
        while self.bytes > room
            && let Some((_, oldest)) = self.by_use.pop_first()
        {
            self.remove(&oldest);
        }
        self.bytes += bytes_of(&encoded);
        self.clock += 1;
        self.by_use.insert(self.clock, key);
        self.tiles.insert(key, (encoded, self.clock));
    }

    fn remove(&mut self, key: &blake3::Hash) -> Option<Tensor> {
        let (encoded, used) = self.tiles.remove(key)?;
        self.by_use.remove(&used);
        self.bytes -= bytes_of(&encoded);
        Some(encoded)
    }
}

fn bytes_of(tensor: &Tensor) -> usize {
    tensor.elem_count() * tensor.dtype().size_in_bytes()
}

#[cfg(test)]
mod tests {
    use candle_core::Device;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases(500))]

        #[test]
        fn it_holds_the_latest_that_fit(
            most in 0..40usize,
            uses in prop::collection::vec((1..12u8, "[ab]?"), 0..60),
        ) {
            let mut cache = ImageCache::new(most);
            let mut expected = Vec::new();
            for used @ (tile, salt) in &uses {
                let encoding = vec![*tile; (*tile).into()];
                let key = ImageCache::key(&blake3::hash(&[*tile]), salt);
                let found = cache.get(&key);
                prop_assert_eq!(found.is_some(), expected.contains(&used));
                match found {
                    Some(found) => prop_assert_eq!(found.to_vec1::<u8>()?, encoding),
                    None => cache.insert(key, Tensor::new(encoding, &Device::Cpu)?),
                }

                expected.retain(|&other| other != used);
                expected.extend((usize::from(*tile) <= most).then_some(used));
                while expected.iter().map(|(tile, _)| usize::from(*tile)).sum::<usize>() > most {
                    expected.remove(0);
                }
            }
        }
    }
}
