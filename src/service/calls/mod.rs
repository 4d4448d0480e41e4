//! Reads tool calls out of the text that spells them. A grammar has kept that text to its form.

mod json;
mod xml;

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};

use super::answer::Updates;
use crate::grammar::Signatures;

/// A call, or a stretch of one.
#[derive(Clone, Debug, PartialEq)]
pub struct CallPart {
    /// The call's place among the calls of its choice.
    pub index: usize,
    /// Only a call's first part has the name.
    pub name: Option<String>,
    pub arguments: String,
}

impl CallPart {
    pub fn add_to(self, calls: &mut Vec<Self>) {
        match calls.last_mut() {
            Some(last) if last.index == self.index => last.arguments += &self.arguments,
            _ => calls.push(self),
        }
    }
}

pub fn read_calls(
    updates: Updates,
    choices: usize,
    signatures: Option<Arc<Signatures>>,
) -> Updates {
    let mut parsers = Vec::from_iter((0..choices).map(|_| Parser::new(signatures.clone())));
    let read = updates.map_ok(move |mut update| {
        let call_text = std::mem::take(&mut update.said.call_text);
        update.said.calls = parsers[update.choice].push(&call_text);
        update
    });
    read.boxed()
}

/// Reads one choice's calls.
struct Parser {
    calls_begun: usize,
    notation: Box<dyn LetterReader>,
}

trait LetterReader: Send {
    /// What the letter adds to a call, if anything. `calls` is how many calls have begun.
    fn read(&mut self, letter: char, calls: usize) -> Option<CallPart>;
}

impl Parser {
    fn new(signatures: Option<Arc<Signatures>>) -> Self {
        let notation: Box<dyn LetterReader> = match signatures {
            Some(signatures) => Box::new(xml::Reader::new(signatures)),
            None => Box::new(json::Reader::default()),
        };
        Self { calls_begun: 0, notation }
    }

    /// Returns what the text adds.
    fn push(&mut self, text: &str) -> Vec<CallPart> {
        let mut added = Vec::new();
        for letter in text.chars() {
            if let Some(part) = self.notation.read(letter, self.calls_begun) {
                self.calls_begun = part.index + 1;
                part.add_to(&mut added);
            }
        }
        added
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases(1000))]

        #[test]
        fn calls_come_out_whole_wherever_their_text_is_cut(
            calls in prop::collection::vec(("[a-z_]{1,5}", r#"([{}"\\é]|", "arguments": ){0,6}"#), 1..4),
            tags in prop::sample::select(vec![["<tool_call>\n", "\n</tool_call>"], ["", ""]]),
            step in 1..9usize,
        ) {
            let call = |(index, (name, text)): (usize, &(String, String))| {
                let arguments = json!({text: {"name": text}}).to_string();
                CallPart { index, name: Some(name.clone()), arguments }
            };
            let expected = Vec::from_iter(calls.iter().enumerate().map(call));
            let spelt = expected.iter().map(|CallPart { name, arguments, .. }| {
                format!(r#"{}{{"name": {}, "arguments": {arguments}}}{}"#, tags[0], json!(name), tags[1])
            });
            let letters = Vec::from_iter(Vec::from_iter(spelt).join("\n").chars());
            let mut parser = Parser::new(None);
            let mut read = Vec::new();
            for piece in letters.chunks(step) {
                parser.push(&String::from_iter(piece)).into_iter().for_each(|part| part.add_to(&mut read));
            }
            prop_assert_eq!(read, expected);
        }
    }
}
