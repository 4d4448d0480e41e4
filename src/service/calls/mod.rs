//! Reads tool calls out of the text that spells them. A grammar has kept that text to its form.

mod json;
mod xml;

use std::sync::Arc;

use futures_util::future::try_join_all;
use futures_util::stream::{self, StreamExt, TryStreamExt};

use super::answer::Updates;
use super::checker::Checker;
use super::{Failure, Update};
use crate::engine::{Signatures, Ticket};
use crate::verify::Checked;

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

pub struct CallReader {
    updates: Updates,
    /// One for each choice.
    parsers: Vec<Parser>,
    checker: Option<Arc<Checker>>,
    ticket: Ticket,
}

impl CallReader {
    pub fn start(
        updates: Updates,
        choices: usize,
        signatures: Option<Arc<Signatures>>,
        checker: Option<Arc<Checker>>,
        ticket: Ticket,
    ) -> Updates {
        let parsers = (0..choices).map(|_| Parser::new(signatures.clone())).collect();
        let reader = Self { updates, parsers, checker, ticket };
        let next = async |mut reader: Self| {
            let Some(mut update) = reader.updates.try_next().await? else { return Ok(None) };
            reader.read(&mut update).await?;
            Ok(Some((update, reader)))
        };
        stream::try_unfold(reader, next).boxed()
    }

    async fn read(&mut self, Update { choice, said, .. }: &mut Update) -> Result<(), Failure> {
        let parser = &mut self.parsers[*choice];
        said.calls = parser.push(&std::mem::take(&mut said.call_text));
        let Some(checker) = self.checker.as_ref().filter(|_| said.finish.is_some()) else {
            return Ok(());
        };
        let checks =
            parser.calls.iter().map(|call| checker.check(&call.arguments, 0, &self.ticket));
        for (index, judged) in try_join_all(Vec::from_iter(checks)).await?.into_iter().enumerate() {
            let objects =
                judged.into_iter().map(|own| Checked { tool_call: Some(index), ..own.checked });
            said.verification.get_or_insert_default().objects.extend(objects);
        }
        Ok(())
    }
}

/// Reads one choice's calls.
struct Parser {
    calls: Vec<CallPart>,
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
        Self { calls: Vec::new(), notation }
    }

    /// Returns what the text adds.
    fn push(&mut self, text: &str) -> Vec<CallPart> {
        let mut added = Vec::new();
        for letter in text.chars() {
            if let Some(part) = self.notation.read(letter, self.calls.len()) {
                part.clone().add_to(&mut self.calls);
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
