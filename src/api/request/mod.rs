//! What a client asks for, in whichever API.

mod constraints;
mod fields;
mod format;
mod messages;
mod tools;
mod unsupported;

use serde_json::{Map, Value};

use crate::prompt::RawPrompt;
pub use constraints::Constraints;
pub use fields::{Fields, known_token};
pub use format::Format;
pub use messages::{Messages, read_answer};
pub use tools::Tools;

pub struct Asked {
    pub fields: Fields,
    pub input: Input,
    pub format: Option<Format>,
    pub tools: Tools,
}

pub enum Input {
    Messages(Messages),
    /// From the field `prompt`.
    Raw(RawPrompt),
}

impl Input {
    /// The request's field that the input came in.
    pub fn param(&self) -> &'static str {
        match self {
            Self::Messages(messages) => messages.param,
            Self::Raw(_) => "prompt",
        }
    }

    pub fn messages(&mut self) -> Option<&mut Messages> {
        match self {
            Self::Messages(messages) => Some(messages),
            Self::Raw(_) => None,
        }
    }
}

/// Removes a field and returns it. An absent field is `null`.
pub fn take(object: &mut Map<String, Value>, name: &str) -> Value {
    object.remove(name).unwrap_or_default()
}
