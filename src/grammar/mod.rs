//! Keeps an answer to a JSON schema, a pattern or the form of tool calls, token by token.

mod compiler;
mod digits;
mod matcher;
mod openings;
mod optional;
mod outline;
mod schema;
mod spelling;
mod strings;
mod typed;
mod unions;
mod xml;

use std::sync::Arc;

use anyhow::Result;

pub use compiler::{Grammars, Values};
pub use matcher::{JsonText, Matcher};
pub use outline::{Outline, Thought};
pub use typed::Typed;
pub use xml::Signatures;

/// What an answer may go on with. An answer is text, or calls, or text and then calls.
#[derive(Clone)]
pub struct Grammar {
    /// `None` while the text is free.
    matcher: Option<Matcher>,
    /// The token that begins tool calls, and their grammar, while calls may still begin.
    offer: Option<(u32, Matcher)>,
    is_calling: bool,
}

impl Grammar {
    pub fn of_text(text: Matcher) -> Self {
        Self { matcher: Some(text), offer: None, is_calling: false }
    }

    pub fn of_calls(calls: Matcher) -> Self {
        Self { is_calling: true, ..Self::of_text(calls) }
    }

    /// Lets the model turn to calls by writing `opener`. It may do so anywhere in free text, but
    /// only as its first token if `text` has a grammar.
    pub fn offering(calls: Matcher, opener: u32, mut text: Option<Matcher>) -> Self {
        if let Some(text) = &mut text {
            text.allowed.allow_token(opener);
        }
        Self { matcher: text, offer: Some((opener, calls)), is_calling: false }
    }

    /// An estimate of the memory that it takes before the first token.
    pub fn bytes(&self) -> usize {
        self.matchers().map(|matcher| matcher.bytes).sum()
    }

    /// If its calls are in XML, what is needed to read them.
    pub fn signatures(&self) -> Option<Arc<Signatures>> {
        self.matchers().find_map(|matcher| matcher.signatures.clone())
    }

    /// `None` unless its text is JSON.
    pub fn json(&self) -> Option<&JsonText> {
        self.matcher.as_ref()?.json.as_deref()
    }

    pub fn typed_arguments(&self, tool: &str) -> Option<&Typed> {
        self.matchers().find_map(|matcher| matcher.arguments.get(tool))
    }

    /// Whether the text could have been the whole answer.
    pub fn accepts(&self, text: &str) -> bool {
        self.matcher.as_ref().is_none_or(|matcher| matcher.accepts(text).unwrap_or(false))
    }

    fn matchers(&self) -> impl Iterator<Item = &Matcher> {
        self.matcher.iter().chain(self.offer.iter().map(|(_, calls)| calls))
    }

    /// A mask with a bit set for each token that may come next. `None` if any may.
    pub fn allowed(&self) -> Option<&[u32]> {
        self.matcher.as_ref().map(|matcher| matcher.allowed.as_slice())
    }

    /// Whether this token, if it came next, would be part of the calls.
    fn is_of_calls(&self, token: u32) -> bool {
        self.is_calling || self.offer.as_ref().is_some_and(|&(opener, _)| opener == token)
    }

    fn advance(&mut self, token: u32, spelling: &[u8]) -> Result<()> {
        if let Some((_, calls)) = self.offer.take_if(|(opener, _)| *opener == token) {
            *self = Self::of_calls(calls);
        }
        let Some(matcher) = &mut self.matcher else { return Ok(()) };
        self.offer = None;
        matcher.advance(token, spelling)
    }
}
