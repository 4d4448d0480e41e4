//! An answer's thought, while it lasts.

use super::text::TextStream;
use crate::prompt::ThoughtEnd;

#[derive(Clone)]
pub struct Thought {
    pub end: ThoughtEnd,
    text: TextStream,
    /// How many more tokens it may have, if they are limited.
    tokens_left: Option<usize>,
    is_closed: bool,
    /// A mask that allows one token: the closing tag once no tokens are left, and after that tag the
    /// blank line. Models always write that line, and forcing it fixes which token is the answer's
    /// first.
    allowed: Option<Vec<u32>>,
}

impl Thought {
    /// The thought as it stands after `answer_start`. `None` if those tokens have ended it.
    pub fn after(end: ThoughtEnd, answer_start: &[u32], budget: Option<usize>) -> Option<Self> {
        let text = TextStream::default();
        let mut thought = Self { end, text, tokens_left: budget, is_closed: false, allowed: None };
        match answer_start.iter().position(|&token| token == end.tag) {
            None => thought.spend(answer_start.len()),
            Some(index) if index + 1 == answer_start.len() => thought.close(),
            Some(_) => return None,
        }
        Some(thought)
    }

    pub fn allowed(&self) -> Option<&[u32]> {
        self.allowed.as_deref()
    }

    /// Whether only the blank line is left.
    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Returns the text that is now settled.
    pub fn push(&mut self, token: u32, bytes: &[u8], is_last: bool) -> String {
        match token == self.end.tag {
            true => self.close(),
            false => self.spend(1),
        }
        let bytes = if self.is_closed { &[] } else { bytes };
        self.text.push(bytes, &[], is_last || self.is_closed).0
    }

    fn spend(&mut self, tokens: usize) {
        self.tokens_left = self.tokens_left.map(|left| left.saturating_sub(tokens));
        if self.tokens_left == Some(0) {
            self.force(self.end.tag);
        }
    }

    fn close(&mut self) {
        self.is_closed = true;
        self.force(self.end.blank_line);
    }

    fn force(&mut self, token: u32) {
        let mut mask = vec![0; (token / u32::BITS) as usize];
        mask.push(1 << (token % u32::BITS));
        self.allowed = Some(mask);
    }
}
