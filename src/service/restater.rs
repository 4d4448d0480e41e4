//! Brings the dates, times and numbers that the model wrote as they are printed into their schema's
//! form. Such a value is held back until it is whole.

use futures_util::{StreamExt, TryStreamExt};

use super::answer::Updates;
use super::{CallPart, Said};
use crate::grammar::{Grammar, Typed};
use crate::values::{Scalar, Scanner};

/// Restates one JSON text.
#[derive(Default)]
pub struct Restater {
    scanner: Scanner,
    held: String,
}

#[derive(Default)]
struct Choice {
    text: Restater,
    /// The latest call's index and tool, with its arguments.
    call: Option<(usize, String, Restater)>,
}

pub fn restate(updates: Updates, choices: usize, grammar: Grammar) -> Updates {
    let mut choices = Vec::from_iter((0..choices).map(|_| Choice::default()));
    let restated = updates.map_ok(move |mut update| {
        choices[update.choice].restate(&grammar, &mut update.said);
        update
    });
    restated.boxed()
}

impl Choice {
    fn restate(&mut self, grammar: &Grammar, Said { text, calls, finish, .. }: &mut Said) {
        if let Some(json) = grammar.json() {
            *text = self.text.push(&json.typed, text, finish.is_some());
        }
        for CallPart { index, name, arguments } in calls.iter_mut() {
            if let Some(name) = name {
                self.call = Some((*index, name.clone(), Restater::default()));
            }
            if let Some((_, tool, restater)) = &mut self.call
                && let Some(typed) = grammar.typed_arguments(tool)
            {
                *arguments = restater.push(typed, arguments, false);
            }
        }
        if let Some((index, _, Restater { held, .. })) = self.call.take_if(|_| finish.is_some()) {
            CallPart { index, name: None, arguments: held }.add_to(calls);
        }
        calls.retain(|part| part.name.is_some() || !part.arguments.is_empty());
    }
}

impl Restater {
    /// Returns the text that is now settled.
    pub fn push(&mut self, typed: &Typed, text: &str, is_last: bool) -> String {
        let mut settled = String::new();
        for letter in text.chars() {
            self.held.push(letter);
            self.scanner.push(letter, |Scalar { path, value, .. }| {
                let restated =
                    value.as_str().and_then(|printed| typed.kind_at(path)?.restate(printed));
                if let Some(restated) = restated {
                    self.held = restated;
                }
            });
            if self.scanner.open_string().and_then(|path| typed.kind_at(path)).is_none() {
                settled.extend(self.held.drain(..));
            }
        }
        if is_last {
            settled.extend(self.held.drain(..));
        }
        settled
    }
}
