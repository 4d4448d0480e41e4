//! Reads calls that are spelt in XML, and gives their arguments in JSON, one whole value at a time.

use std::sync::Arc;

use serde_json::json;

use super::{CallPart, LetterReader};
use crate::grammar::Signatures;

pub struct Reader {
    signatures: Arc<Signatures>,
    /// The line or the value that has begun.
    unread: String,
    tool: String,
    /// The parameter whose value is being read, if any.
    parameter: Option<String>,
    sent: Sent,
}

/// How much of the latest call's object of arguments has been given out.
#[derive(Clone, Copy, PartialEq)]
enum Sent {
    Nothing,
    Part,
    All,
}

impl LetterReader for Reader {
    fn read(&mut self, letter: char, calls: usize) -> Option<CallPart> {
        self.unread.push(letter);
        let arguments = if self.parameter.is_some() {
            self.read_value()?
        } else {
            let line = self.unread.strip_suffix('\n')?.to_owned();
            self.unread.clear();
            if let Some(tool) = name_in(&line, "<function=") {
                self.tool = tool.clone();
                self.sent = Sent::Nothing;
                return Some(CallPart { index: calls, name: Some(tool), arguments: String::new() });
            }
            self.read_line(line)?
        };
        Some(CallPart { index: calls - 1, name: None, arguments })
    }
}

impl Reader {
    pub fn new(signatures: Arc<Signatures>) -> Self {
        Self {
            signatures,
            unread: String::new(),
            tool: String::new(),
            parameter: None,
            sent: Sent::All,
        }
    }

    fn read_value(&mut self) -> Option<String> {
        let has_no_line = self.unread == Signatures::AFTER_VALUE.trim_start();
        let value =
            if has_no_line { "" } else { self.unread.strip_suffix(Signatures::AFTER_VALUE)? };
        let parameter = self.parameter.take()?;
        let value = self.signatures.to_json(&self.tool, &parameter, value);
        let before = if self.sent == Sent::Nothing { "{" } else { ", " };
        self.unread.clear();
        self.sent = Sent::Part;
        Some(format!("{before}{}: {value}", json!(parameter)))
    }

    fn read_line(&mut self, line: String) -> Option<String> {
        self.parameter = name_in(&line, "<parameter=");
        let rest = match (self.sent, &*line) {
            (Sent::Nothing, "</function>") => "{}".into(),
            (Sent::Part, "</function>") => "}".into(),
            _ if line.starts_with('{') => line,
            _ => return None,
        };
        self.sent = Sent::All;
        Some(rest)
    }
}

fn name_in(line: &str, opening: &str) -> Option<String> {
    Some(line.strip_prefix(opening)?.strip_suffix('>')?.into())
}
