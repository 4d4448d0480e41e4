//! Vocabularies in tiktoken's format: a line for each token, with its bytes in base64 and its id.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use base64::prelude::*;
use tiktoken_rs::CoreBPE;
use tokenizers::NormalizedString;

use super::{PlainEncoder, SpecialTokens, Table, Vocabulary};

/// The `CoreBPE` is given only the added tokens that users may type, so allowing all of its
/// "special" tokens lets no real one through.
impl PlainEncoder for CoreBPE {
    fn encode(&self, text: &str, _: bool) -> Result<Vec<u32>> {
        Ok(CoreBPE::encode(self, NormalizedString::from(text).nfc().get(), &self.special_tokens())?
            .0)
    }
}

impl Vocabulary {
    /// `pieces` is the pattern that text is cut by. `added` tokens follow the file's, each with
    /// whether it is special.
    pub fn from_tiktoken(
        path: &Path,
        pieces: &str,
        added: &[(String, bool)],
        names: SpecialTokens,
    ) -> Result<Self> {
        let mut bytes =
            read_tokens(path).with_context(|| format!("cannot read {}", path.display()))?;
        let numbered = || (bytes.len() as u32..).zip(added);
        let special_ids =
            numbered().filter(|(_, (_, is_special))| *is_special).map(|(id, _)| id).collect();
        let ordinary = numbered().filter(|(_, (_, is_special))| !is_special);
        let ordinary = ordinary.map(|(id, (name, _))| (name.clone(), id)).collect();
        let encoder = CoreBPE::new(bytes.iter().cloned().zip(0..).collect(), ordinary, pieces)?;
        bytes.extend(added.iter().map(|(name, _)| name.clone().into_bytes()));
        Self::new(
            Table {
                encoder: Box::new(encoder),
                bytes,
                special_ids,
                tag_ids: Vec::new(),
                adds_start: false,
            },
            names,
        )
    }
}

fn read_tokens(path: &Path) -> Result<Vec<Vec<u8>>> {
    let token = |(id, line): (usize, &str)| {
        let spelling = line
            .strip_suffix(&format!(" {id}"))
            .with_context(|| format!("line {} is not token {id}", id + 1))?;
        anyhow::Ok(BASE64_STANDARD.decode(spelling)?)
    };
    let tokens: Vec<_> = std::fs::read_to_string(path)?
        .trim_end()
        .lines()
        .enumerate()
        .map(token)
        .collect::<Result<_>>()?;
    let distinct: HashSet<&[u8]> = tokens.iter().map(Vec::as_slice).collect();
    let has_every_byte = (0..=255).all(|byte| distinct.contains(&[byte][..]));
    ensure!(
        distinct.len() == tokens.len() && has_every_byte,
        "it repeats a token, or lacks a single byte"
    );
    Ok(tokens)
}
