//! A place in one compiled grammar, and the tokens that may come next.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use llguidance::TokenParser;
use llguidance::toktrie::SimpleVob;

use super::digits::Digits;
use super::openings::Openings;
use super::{Signatures, Typed};

/// llguidance reports only its lexer's memory. A whole grammar was measured to take about
/// `LEXER_SHARE` times that, plus `LEXEME_BYTES` for each distinct key or value.
const LEXER_SHARE: usize = 4;
const LEXEME_BYTES: usize = 2500;

#[derive(Clone)]
pub struct Matcher {
    parser: llguidance::Matcher,
    /// Limits the length of numbers. `None` for a pattern.
    digits: Option<Digits>,
    /// `None` unless it is all JSON.
    openings: Option<Openings>,
    /// The tokens that may come next. They include the end of the turn once the text is complete.
    pub(super) allowed: SimpleVob,
    /// An estimate of the memory that it takes before the first token.
    pub(super) bytes: usize,
    /// Set for calls in XML, whose values cannot be read without it.
    pub(super) signatures: Option<Arc<Signatures>>,
    /// Set for a text in JSON.
    pub(super) json: Option<Arc<JsonText>>,
    /// For calls, by their tool's name.
    pub(super) arguments: Arc<HashMap<String, Typed>>,
}

pub struct JsonText {
    pub typed: Typed,
    pub has_free_list: bool,
}

impl Matcher {
    pub(super) fn new(
        parser: TokenParser,
        digits: Option<Digits>,
        openings: Option<Openings>,
    ) -> Result<Self> {
        let lexemes = parser.parser.grammar().lexer_spec().lexemes.len();
        let bytes = LEXER_SHARE * parser.parser.lexer_stats().num_bytes + LEXEME_BYTES * lexemes;
        let parser = llguidance::Matcher::new(Ok(parser));
        let allowed = SimpleVob::new();
        let mut matcher = Self {
            parser,
            digits,
            openings,
            allowed,
            bytes,
            signatures: None,
            json: None,
            arguments: Arc::default(),
        };
        matcher.find_allowed(&[])?;
        Ok(matcher)
    }

    pub(super) fn advance(&mut self, token: u32, spelling: &[u8]) -> Result<()> {
        self.parser.consume_token(token)?;
        self.find_allowed(spelling)
    }

    /// Whether the text is all that is still to come.
    pub(super) fn accepts(&self, text: &str) -> Result<bool> {
        let mut parser = self.parser.deep_clone();
        let tokens = parser.tok_env()?.tok_trie().greedy_tokenize(text.as_bytes());
        Ok(parser.try_consume_tokens(&tokens)? == tokens.len() && parser.is_accepting()?)
    }

    fn find_allowed(&mut self, latest: &[u8]) -> Result<()> {
        self.allowed = self.parser.compute_mask_or_eos()?;
        if let Some(digits) = &mut self.digits {
            digits.read(latest);
            digits.restrict(&mut self.allowed);
        }
        if let Some(openings) = &self.openings
            && self.digits.as_ref().is_some_and(Digits::is_outside_string)
        {
            openings.restrict(&mut self.parser, &mut self.allowed)?;
        }
        Ok(())
    }
}
