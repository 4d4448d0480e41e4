//! Reads calls that are spelt in JSON.

use super::{CallPart, LetterReader};
use crate::prompt::CallStyle;
use crate::values::Quoting;

#[derive(Default)]
pub struct Reader {
    /// The text since the last call's arguments, which has the next call's name.
    head: String,
    /// How many braces are open, while arguments are being read.
    depth: Option<usize>,
    quoting: Quoting,
}

impl LetterReader for Reader {
    fn read(&mut self, letter: char, calls: usize) -> Option<CallPart> {
        let Some(depth) = self.depth else {
            let name = self.read_head(letter)?;
            return Some(CallPart { index: calls, name: Some(name), arguments: String::new() });
        };
        let depth = match (self.quoting, letter) {
            (Quoting::Outside, '{') => depth + 1,
            (Quoting::Outside, '}') => depth.saturating_sub(1),
            _ => depth,
        };
        self.depth = (depth > 0).then_some(depth);
        self.quoting = self.quoting.after(letter.try_into().unwrap_or(u8::MAX));
        Some(CallPart { index: calls - 1, name: None, arguments: letter.into() })
    }
}

impl Reader {
    /// Returns the tool's name once its arguments are next.
    fn read_head(&mut self, letter: char) -> Option<String> {
        self.head.push(letter);
        let before = self.head.strip_suffix(CallStyle::BEFORE_ARGUMENTS)?;
        let name = before.split_once(CallStyle::BEFORE_NAME)?.1.to_owned();
        self.head.clear();
        self.depth = Some(0);
        Some(name)
    }
}
