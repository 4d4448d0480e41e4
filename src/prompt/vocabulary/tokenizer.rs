//! Vocabularies in a `tokenizer.json`: byte-level, or SentencePiece with byte fallback.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Result, anyhow};
use tokenizers::pre_tokenizers::metaspace::PrependScheme;
use tokenizers::{AddedToken, DecoderWrapper, PreTokenizerWrapper, Tokenizer};

use super::{PlainEncoder, SpecialTokens, Table, Vocabulary};

struct Encoder {
    /// Set to read special tokens as plain text.
    tokenizer: Tokenizer,
    /// Whether a space goes before the start of a prompt, and not after each special token. The
    /// tokenizer cannot tell the two apart, as it sees one stretch of text at a time.
    opens_with_space: bool,
}

impl PlainEncoder for Encoder {
    fn encode(&self, text: &str, is_first: bool) -> Result<Vec<u32>> {
        let space =
            if self.opens_with_space && is_first && !text.starts_with(' ') { " " } else { "" };
        let encoded = self.tokenizer.encode_fast([space, text].concat(), false);
        Ok(encoded.map_err(anyhow::Error::from_boxed)?.get_ids().to_vec())
    }
}

impl Vocabulary {
    /// `adds_start` overrides the file's own rule.
    pub fn from_tokenizer(
        path: &Path,
        names: SpecialTokens,
        adds_start: Option<bool>,
    ) -> Result<Self> {
        let read = || -> tokenizers::Result<Table> {
            let mut tokenizer = Tokenizer::from_file(path)?;
            tokenizer.with_padding(None).with_truncation(None)?.set_encode_special_tokens(true);
            // Some files do not mark these as special, and then a user could type them.
            let meaningful = names.turn_ends.iter().chain(&names.start).chain([&names.placeholder]);
            tokenizer.add_special_tokens(meaningful.map(|&name| AddedToken::from(name, true)))?;
            let opens_with_space = take_opening_space(&mut tokenizer)?;
            let first = tokenizer.encode("", true)?.get_ids().first().copied();
            let added = tokenizer.get_added_tokens_decoder();
            Ok(Table {
                adds_start: adds_start
                    .unwrap_or(first == names.start.and_then(|name| tokenizer.token_to_id(name))),
                special_ids: added
                    .iter()
                    .filter(|(_, token)| token.special)
                    .map(|(&id, _)| id)
                    .collect(),
                tag_ids: added
                    .iter()
                    .filter(|(_, token)| !token.special && is_tag(&token.content))
                    .map(|(&id, _)| id)
                    .collect(),
                bytes: spellings(&tokenizer),
                encoder: Box::new(Encoder { tokenizer, opens_with_space }),
            })
        };
        Self::new(
            read().map_err(|error| anyhow!("cannot read {}: {error}", path.display()))?,
            names,
        )
    }
}

/// Other added tokens, such as runs of spaces, are plain text.
fn is_tag(text: &str) -> bool {
    text.starts_with('<') && text.ends_with('>')
}

/// Whether the tokenizer adds a space only at a prompt's start. If so, this turns that off, and
/// [`Encoder`] adds the space instead.
fn take_opening_space(tokenizer: &mut Tokenizer) -> tokenizers::Result<bool> {
    let Some(PreTokenizerWrapper::Metaspace(mut rule)) = tokenizer.get_pre_tokenizer().cloned()
    else {
        return Ok(false);
    };
    let is_first_only = rule.get_prepend_scheme() == PrependScheme::First;
    if is_first_only {
        rule.set_prepend_scheme(PrependScheme::Never);
        tokenizer.with_pre_tokenizer(Some(rule));
    }
    Ok(is_first_only)
}

fn spellings(tokenizer: &Tokenizer) -> Vec<Vec<u8>> {
    let vocab = tokenizer.get_vocab(true);
    let added = tokenizer.get_added_tokens_decoder();
    let is_byte_level = matches!(tokenizer.get_decoder(), Some(DecoderWrapper::ByteLevel(_)));
    let alphabet = byte_level_alphabet();
    let mut spellings = vec![Vec::new(); vocab.values().max().map_or(0, |&id| id as usize + 1)];
    for (token, id) in vocab {
        let byte = || u8::from_str_radix(token.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok();
        spellings[id as usize] = if let Some(added) = added.get(&id) {
            added.content.clone().into_bytes()
        } else if is_byte_level {
            token.chars().filter_map(|letter| alphabet.get(&letter).copied()).collect()
        } else {
            byte().map_or_else(|| token.replace('▁', " ").into_bytes(), |byte| vec![byte])
        };
    }
    spellings
}

/// GPT-2's spelling of bytes: a visible one stands for itself, and the rest count up from U+0100.
fn byte_level_alphabet() -> HashMap<char, u8> {
    let (visible, hidden): (Vec<u8>, Vec<u8>) =
        (0..=255).partition(|byte| matches!(byte, 0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff));
    let visible = visible.into_iter().map(|byte| (char::from(byte), byte));
    visible.chain(('\u{100}'..).zip(hidden)).collect()
}
