//! Text to tokens, and tokens to bytes.

mod stand_in;
mod tiktoken;
mod tokenizer;

use std::borrow::Cow;

use aho_corasick::{AhoCorasick, MatchKind};
use anyhow::{Context, Result};

use super::template::Piece;

/// The special tokens that we give a meaning, by name.
#[derive(Clone, Copy)]
pub struct SpecialTokens<'a> {
    /// Stands for a picture.
    pub placeholder: &'a str,
    pub start: Option<&'a str>,
    /// The tokens that end a turn. There is at least one, and templates get the first as
    /// `eos_token`.
    pub turn_ends: &'a [&'a str],
}

/// Tokenises text in which nothing is special.
trait PlainEncoder: Send + Sync {
    /// `is_first` says that nothing, not even a special token, comes before `text`.
    fn encode(&self, text: &str, is_first: bool) -> Result<Vec<u32>>;
}

/// What each kind of vocabulary file is read into.
struct Table {
    encoder: Box<dyn PlainEncoder>,
    /// What each token spells.
    bytes: Vec<Vec<u8>>,
    special_ids: Vec<u32>,
    /// Tokens such as `<tool_call>`, which give a conversation its structure, and yet are not special.
    tag_ids: Vec<u32>,
    /// Whether every prompt begins with the start token.
    adds_start: bool,
}

pub struct Vocabulary {
    pub turn_ends: Vec<u32>,
    pub placeholder: u32,
    start: Option<u32>,
    table: Table,
    /// Finds special tokens and tags in markup. A pattern's index is its index in `markup_ids`.
    markup: AhoCorasick,
    markup_ids: Vec<u32>,
    tags: AhoCorasick,
    longest_token: usize,
}

impl Vocabulary {
    fn new(mut table: Table, names: SpecialTokens) -> Result<Self> {
        table.special_ids.sort_unstable();
        let spelling = |&id: &u32| &table.bytes[id as usize];
        let id = |name: &str| {
            let found = table.special_ids.iter().find(|id| spelling(id) == name.as_bytes());
            found.copied().with_context(|| format!("its tokenizer has no special token `{name}`"))
        };
        let finder = |ids: &[u32]| {
            AhoCorasick::builder()
                .match_kind(MatchKind::LeftmostLongest)
                .build(ids.iter().map(spelling))
        };
        let markup_ids = [&table.special_ids[..], &table.tag_ids].concat();
        Ok(Self {
            turn_ends: names.turn_ends.iter().copied().map(id).collect::<Result<_>>()?,
            placeholder: id(names.placeholder)?,
            start: names.start.map(id).transpose()?,
            markup: finder(&markup_ids)?,
            tags: finder(&table.tag_ids)?,
            markup_ids,
            longest_token: table.bytes.iter().map(Vec::len).max().unwrap_or(1),
            table,
        })
    }

    pub fn len(&self) -> usize {
        self.table.bytes.len()
    }

    /// What a token spells. It may be part of a character, or a special token's name.
    pub fn bytes(&self, token: u32) -> &[u8] {
        self.table.bytes.get(token as usize).map_or(&[], Vec::as_slice)
    }

    pub fn text(&self, token: u32) -> Cow<'_, str> {
        String::from_utf8_lossy(self.bytes(token))
    }

    pub fn start_text(&self) -> Cow<'_, str> {
        self.start.map(|token| self.text(token)).unwrap_or_default()
    }

    pub fn end_text(&self) -> Cow<'_, str> {
        self.text(self.turn_ends[0])
    }

    pub fn is_special(&self, token: u32) -> bool {
        self.table.special_ids.binary_search(&token).is_ok()
    }

    /// Tokenises text from the middle of a conversation, in which nothing is special.
    pub fn encode_text(&self, text: &str) -> Result<Vec<u32>> {
        self.table.encoder.encode(text, false)
    }

    /// The token that spells this text alone, if there is one.
    pub(super) fn single_token(&self, text: &str) -> Option<u32> {
        match self.encode_text(text).as_deref() {
            Ok(&[token]) => Some(token),
            _ => None,
        }
    }

    /// Tokenises text that is a whole prompt, in which nothing is special. Its author has written the
    /// template too, so its tags count.
    pub(super) fn encode_alone(&self, text: String, with_start: bool) -> Result<Vec<u32>> {
        let tokens =
            if text.is_empty() { Vec::new() } else { self.table.encoder.encode(&text, true)? };
        Ok(if with_start { self.started(tokens) } else { tokens })
    }

    /// Adds tokens that end a turn.
    pub fn with_turn_ends(mut self, ids: impl Iterator<Item = u32>) -> Self {
        for id in ids {
            if (id as usize) < self.len() && !self.turn_ends.contains(&id) {
                self.turn_ends.push(id);
            }
        }
        self
    }

    /// A lower bound on the tokens in this many bytes of text.
    pub(super) fn fewest_tokens(&self, bytes: usize) -> usize {
        bytes / self.longest_token
    }

    /// Text and the markup beside it are tokenised together, as they would be in one string.
    pub(super) fn encode(&self, pieces: &[Piece]) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        let mut plain = String::new();
        let mut flush = |plain: &mut String, special: Option<u32>| {
            // A tag that is left was typed. Cut in two, it becomes the tokens of its letters.
            let cuts = self.tags.find_iter(plain.as_str()).map(|tag| tag.start() + 1);
            let mut done = 0;
            for cut in cuts.chain((!plain.is_empty()).then_some(plain.len())) {
                tokens.extend(self.table.encoder.encode(&plain[done..cut], tokens.is_empty())?);
                done = cut;
            }
            plain.clear();
            tokens.extend(special);
            anyhow::Ok(())
        };
        for piece in pieces {
            match piece {
                Piece::Text(text) => plain += text,
                Piece::Markup(markup) => {
                    let mut done = 0;
                    for special in self.markup.find_iter(markup) {
                        plain += &markup[done..special.start()];
                        flush(&mut plain, Some(self.markup_ids[special.pattern().as_usize()]))?;
                        done = special.end();
                    }
                    plain += &markup[done..];
                }
            }
        }
        flush(&mut plain, None)?;
        Ok(self.started(tokens))
    }

    fn started(&self, mut tokens: Vec<u32>) -> Vec<u32> {
        // Some templates write the start token themselves.
        if let Some(start) =
            self.start.filter(|start| self.table.adds_start && tokens.first() != Some(start))
        {
            tokens.insert(0, start);
        }
        tokens
    }
}
