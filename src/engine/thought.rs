//! An answer's thought, while it lasts.

use super::text::TextStream;
use crate::prompt::ThoughtEnd;

#[derive(Clone)]
pub struct Thought {
    pub end: ThoughtEnd,
    text: TextStream,
    /// After the closing tag, a token mask that allows only the blank line. Models always write
    /// that line, and forcing it fixes which token is the answer's first.
    allowed: Option<Vec<u32>>,
}

impl Thought {
    /// The thought as it stands after `answer_start`. `None` if those tokens have ended it.
    pub fn after(end: ThoughtEnd, answer_start: &[u32]) -> Option<Self> {
        let mut thought = Self { end, text: TextStream::default(), allowed: None };
        match answer_start.iter().position(|&token| token == end.tag) {
            None => {}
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
        self.allowed.is_some()
    }

    /// Returns the text that is now settled.
    pub fn push(&mut self, token: u32, bytes: &[u8], is_last: bool) -> String {
        if token == self.end.tag {
            self.close();
        }
        let bytes = if self.is_closed() { &[] } else { bytes };
        self.text.push(bytes, &[], is_last || self.is_closed()).0
    }

    fn close(&mut self) {
        let token = self.end.blank_line;
        let mut mask = vec![0; (token / u32::BITS) as usize];
        mask.push(1 << (token % u32::BITS));
        self.allowed = Some(mask);
    }
}
