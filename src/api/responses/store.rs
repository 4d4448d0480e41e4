//! The output of recent responses, which a later request may name by an `item_reference`.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};

use bytesize::ByteSize;
use serde_json::Value;

use crate::api::access::Key;
use crate::api::error::ApiError;

/// About what an item takes besides its JSON: its address, twice, and its place in the map.
const ENTRY_BYTES: usize = 400;

pub struct Store {
    most_bytes: ByteSize,
    items: Mutex<Items>,
}

/// The key that asked for an item, and its id.
type Address = (Option<Key>, String);

#[derive(Default)]
struct Items {
    texts: HashMap<Address, Arc<str>>,
    oldest_first: VecDeque<Address>,
    bytes: usize,
}

/// One key's view of the store. It sees nothing of another's.
#[derive(Clone)]
pub struct Shelf {
    pub store: Arc<Store>,
    pub key: Option<Key>,
}

impl Store {
    pub fn new(most_bytes: ByteSize) -> Self {
        Self { most_bytes, items: Mutex::default() }
    }

    fn items(&self) -> MutexGuard<'_, Items> {
        self.items.lock().expect("nothing panics while it is held")
    }
}

impl Shelf {
    pub fn keep(&self, mut item: Value) {
        // They are large, and no later prompt needs them.
        item.pointer_mut("/content/0/logprobs").map(Value::take);
        let address = self.address(&item);
        let text = Arc::<str>::from(item.to_string());
        let mut items = self.store.items();
        items.bytes += text.len() + ENTRY_BYTES;
        items.texts.insert(address.clone(), text);
        items.oldest_first.push_back(address);
        while items.bytes as u64 > self.store.most_bytes.0 {
            let oldest = items.oldest_first.pop_front().expect("they have bytes");
            items.bytes -= items.texts.remove(&oldest).expect("it is listed").len() + ENTRY_BYTES;
        }
    }

    /// Replaces each reference by its item. Those may add up to `most`, as if they had been sent.
    /// Returns their bytes.
    pub fn resolve(&self, input: &mut [Value], most: ByteSize) -> Result<usize, ApiError> {
        const GONE: &str = "this server does not have that item, or no longer. Send `store: false`, \
                            so that the client sends whole items in place of references";
        let mut bytes = 0;
        for (index, item) in input.iter_mut().enumerate().filter(|(_, item)| is_reference(item)) {
            let text = self.store.items().texts.get(&self.address(item)).cloned();
            let text =
                text.ok_or_else(|| ApiError::against_rule(&format!("input[{index}]"), GONE))?;
            bytes += text.len();
            if bytes as u64 > most.0 {
                return Err(ApiError::past_limit(
                    "input",
                    format!("its items are larger than {most}"),
                ));
            }
            *item = text.parse().expect("it was written as JSON");
        }
        Ok(bytes)
    }

    fn address(&self, item: &Value) -> Address {
        (self.key.clone(), item["id"].as_str().unwrap_or_default().into())
    }
}

/// The specification lets a reference leave out its type.
fn is_reference(item: &Value) -> bool {
    let is_bare_id = item["type"].is_null() && item["role"].is_null() && item["id"].is_string();
    is_bare_id || item["type"] == "item_reference"
}
