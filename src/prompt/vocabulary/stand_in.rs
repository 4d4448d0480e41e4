//! The vocabulary of a model with random weights. A word or a tag is one token, so that prompts
//! are about as long as real ones. It has every byte and many words, so that following a schema
//! takes about as much work as with a real one.

use anyhow::Result;

use super::{PlainEncoder, SpecialTokens, Table, Vocabulary};

const END: &str = "<end>";

struct Words;

impl PlainEncoder for Words {
    fn encode(&self, text: &str, _: bool) -> Result<Vec<u32>> {
        let words = text.split([' ', '<']).filter(|word| !word.is_empty());
        Ok(words.map(|word| blake3::hash(word.as_bytes()).as_bytes()[0].into()).collect())
    }
}

impl Vocabulary {
    pub fn stand_in(placeholder: &str, size: usize) -> Result<Self> {
        let mut bytes = Vec::from_iter((0..=u8::MAX).map(|byte| vec![byte]));
        bytes.extend([placeholder.into(), END.into()]);
        bytes.extend((bytes.len()..size).map(made_up_word));
        let table = Table {
            encoder: Box::new(Words),
            bytes,
            special_ids: vec![256, 257],
            tag_ids: Vec::new(),
            adds_start: false,
        };
        Self::new(table, SpecialTokens { placeholder, start: None, turn_ends: &[END] })
    }
}

/// A space, then three to eight letters.
fn made_up_word(id: usize) -> Vec<u8> {
    let noise = blake3::hash(&id.to_le_bytes());
    let letters = noise.as_bytes().iter().map(|byte| b'a' + byte % 26);
    std::iter::once(b' ').chain(letters.take(3 + id % 6)).collect()
}
