//! A place in one compiled grammar, and the tokens that may come next.

use std::sync::Arc;

use anyhow::Result;
use llguidance::TokenParser;
use llguidance::toktrie::SimpleVob;

use super::Signatures;
use super::digits::Digits;

/// llguidance reports only its lexer's memory. A whole grammar was measured to take about
/// `LEXER_SHARE` times that, plus `LEXEME_BYTES` for each distinct key or value.
const LEXER_SHARE: usize = 4;
const LEXEME_BYTES: usize = 2500;

#[derive(Clone)]
pub struct Matcher {
    parser: llguidance::Matcher,
    /// Limits the length of numbers. `None` for a pattern.
    digits: Option<Digits>,
    /// The tokens that may come next. They include the end of the turn once the text is complete.
    pub(super) allowed: SimpleVob,
    /// An estimate of the memory that it takes before the first token.
    pub(super) bytes: usize,
    /// Set for calls in XML, whose values cannot be read without it.
    pub(super) signatures: Option<Arc<Signatures>>,
}

impl Matcher {
    pub(super) fn new(parser: TokenParser, digits: Option<Digits>) -> Result<Self> {
        let lexemes = parser.parser.grammar().lexer_spec().lexemes.len();
        let bytes = LEXER_SHARE * parser.parser.lexer_stats().num_bytes + LEXEME_BYTES * lexemes;
        let mut parser = llguidance::Matcher::new(Ok(parser));
        Ok(Self { allowed: parser.compute_mask_or_eos()?, parser, digits, bytes, signatures: None })
    }

    pub(super) fn advance(&mut self, token: u32, spelling: &[u8]) -> Result<()> {
        self.parser.consume_token(token)?;
        self.allowed = self.parser.compute_mask_or_eos()?;
        if let Some(digits) = &mut self.digits {
            digits.read(spelling);
            digits.restrict(&mut self.allowed);
        }
        Ok(())
    }
}
