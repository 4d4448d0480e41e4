//! A thought is what some models write between `<think>` and `</think>`, before their answer.

use super::template::Piece;
use super::{Prompt, Vocabulary};

/// The template variable by which a request asks for a thought, or for none.
pub const ENABLE_THINKING: &str = "enable_thinking";

pub(super) const TAGS: [&str; 2] = ["<think>", "</think>"];

/// How a prompt ends when the model is to think.
const OPENING: &str = "<think>\n";

/// The two tokens between a thought and its answer.
#[derive(Clone, Copy)]
pub struct ThoughtEnd {
    pub tag: u32,
    pub blank_line: u32,
}

impl ThoughtEnd {
    /// `None` unless the prompt ends by opening a thought.
    pub fn after(prompt: &Prompt, vocabulary: &Vocabulary) -> Option<Self> {
        let ending = prompt.tokens.last_chunk::<2>()?.map(|token| vocabulary.text(token));
        if ending.concat() != OPENING {
            return None;
        }
        let tag = vocabulary.single_token(TAGS[1])?;
        let blank_line = vocabulary.single_token("\n\n")?;
        Some(Self { tag, blank_line })
    }
}

/// Closes a thought that the template has opened, as some do even when asked not to. After an empty
/// thought, the model answers at once.
pub(super) fn close(rendered: &mut [Piece]) {
    if let Some(Piece::Markup(ending)) = rendered.last_mut()
        && ending.ends_with(OPENING)
    {
        *ending += "\n</think>\n\n";
    }
}
