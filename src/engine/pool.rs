//! Who holds each entry of the cache, and which entries can be found again by their contents. One
//! pool's entries are blocks, and another's are states.

use std::collections::{BTreeMap, HashMap};

/// A block's id, or a state's.
type EntryId = u32;

/// A hash of everything that an entry's contents depend on.
pub type CacheKey = blake3::Hash;

#[derive(Clone, Default)]
struct Entry {
    holders: usize,
    /// Set while the entry is in the prefix cache, where nobody may write to it.
    key: Option<CacheKey>,
    released_at: u64,
}

pub struct CachePool {
    entries: Vec<Entry>,
    published: HashMap<CacheKey, EntryId>,
    /// A stack, so that memory already touched is used again first.
    empty: Vec<EntryId>,
    /// Published entries that nobody holds, by when they were released.
    evictable: BTreeMap<u64, EntryId>,
    clock: u64,
}

impl CachePool {
    pub fn new(size: usize) -> Self {
        Self {
            entries: vec![Entry::default(); size],
            published: HashMap::new(),
            empty: (0..size as EntryId).rev().collect(),
            evictable: BTreeMap::new(),
            clock: 0,
        }
    }

    /// Entries that nobody holds.
    pub fn available(&self) -> usize {
        self.empty.len() + self.evictable.len()
    }

    /// The fraction of the entries that are held.
    pub fn usage(&self) -> f64 {
        (self.entries.len() - self.available()) as f64 / self.entries.len().max(1) as f64
    }

    pub fn has(&self, key: &CacheKey) -> bool {
        self.published.contains_key(key)
    }

    pub fn is_shared(&self, id: EntryId) -> bool {
        self.entries[id as usize].holders > 1
    }

    pub fn allocate(&mut self) -> Option<EntryId> {
        let id = self.empty.pop().or_else(|| Some(self.evictable.pop_first()?.1))?;
        self.withdraw(id);
        self.entries[id as usize].holders = 1;
        Some(id)
    }

    /// Adds a holder to the published entry with this key.
    pub fn acquire(&mut self, key: &CacheKey) -> Option<EntryId> {
        let id = *self.published.get(key)?;
        let entry = &mut self.entries[id as usize];
        if entry.holders == 0 {
            self.evictable.remove(&entry.released_at);
        }
        entry.holders += 1;
        Some(id)
    }

    /// Adds a holder to each of these entries, which must already have one.
    pub fn share(&mut self, ids: &[EntryId]) {
        ids.iter().for_each(|&id| self.entries[id as usize].holders += 1);
    }

    pub fn release(&mut self, id: EntryId) {
        let entry = &mut self.entries[id as usize];
        entry.holders -= 1;
        match (entry.holders, entry.key) {
            (0, None) => self.empty.push(id),
            (0, Some(_)) => {
                self.clock += 1;
                entry.released_at = self.clock;
                self.evictable.insert(self.clock, id);
            }
            _ => {}
        }
    }

    /// If another entry already has this key, `id` stays private.
    pub fn publish(&mut self, id: EntryId, key: CacheKey) {
        if *self.published.entry(key).or_insert(id) == id {
            self.entries[id as usize].key = Some(key);
        }
    }

    /// Trades a held entry for one that its holder may write to. If that is another entry, the
    /// caller must copy the contents over.
    pub fn make_private(&mut self, id: EntryId) -> Option<EntryId> {
        if self.entries[id as usize].key.is_none() && !self.is_shared(id) {
            return Some(id);
        }
        if let Some(copy) = self.allocate() {
            self.release(id);
            return Some(copy);
        }
        if self.is_shared(id) {
            return None;
        }
        // With no room for a copy, take the entry out of the prefix cache. Otherwise a prompt that
        // fills most of the cache could never run.
        self.withdraw(id);
        Some(id)
    }

    fn withdraw(&mut self, id: EntryId) {
        if let Some(key) = self.entries[id as usize].key.take() {
            self.published.remove(&key);
        }
    }
}
