//! A request's conversation, from when it is read until its pictures are at hand.

mod wire;

use std::collections::HashMap;

use serde_json::{Map, Value};

use crate::api::body;
use crate::api::error::ApiError;
use crate::api::images::Image;
use crate::prompt::{Content, Detail, ImageFile, Message, Picture, Role};
pub use wire::read_answer;

/// A conversation whose pictures may have yet to be fetched.
#[derive(Default)]
pub struct Messages {
    /// The request's field that the messages came in.
    pub param: &'static str,
    pub images: Vec<Image>,
    /// Roughly how much more memory the messages take than the body that they came in.
    pub grown_bytes: usize,
    turns: Vec<Turn>,
    /// The place of each call among all that were made, by its id.
    call_numbers: HashMap<String, usize>,
    calls_made: usize,
    /// How many more JSON values are allowed in calls' arguments. Those come as strings, so the
    /// limit on the body did not count them.
    values_left: usize,
    /// A thought that waits until the message or call that it belongs to has been read.
    thought: Option<String>,
}

struct Turn {
    role: Role,
    parts: Vec<Part>,
    /// For a tool's result, the number of the call that it answers.
    answers: Option<usize>,
}

enum Part {
    Ready(Content),
    /// An image, by its index in `Messages::images`.
    Image(usize, Detail),
}

impl Messages {
    pub fn instruct(&mut self, instructions: String) {
        self.turns.insert(0, Turn::of(Role::System, vec![Part::text(instructions)]));
    }

    /// Adds to the last turn something that is neither text nor a picture.
    pub fn show(&mut self, content: Content) {
        self.turns.last_mut().expect("there is at least one").parts.push(Part::Ready(content));
    }

    pub fn set_variables(&mut self, variables: Map<String, Value>) {
        let text = serde_json::to_vec(&variables).unwrap_or_default();
        self.grown_bytes += body::measure(&text).values * body::VALUE_BYTES;
        self.show(Content::Variables(variables));
    }

    /// Removes the last message, which is to be continued, and returns its text.
    pub fn take_answer_start(&mut self) -> Result<String, ApiError> {
        let refuse = |cause| ApiError::invalid("continue_final_message", cause);
        let last = self.turns.pop().filter(|_| !self.turns.is_empty());
        let Some(Turn { role: Role::Assistant, parts, .. }) = last else {
            return Err(refuse("the last message must be the assistant's, and follow another"));
        };
        let text = |part| match part {
            Part::Ready(Content::Text(text)) => Ok(text),
            Part::Ready(Content::Thought(_)) => Ok(String::new()),
            _ => Err(refuse("the last message must have no image or tool call")),
        };
        parts.into_iter().map(text).collect()
    }

    /// `files` has the pages of each image.
    pub fn with(self, mut files: Vec<Vec<ImageFile>>) -> Vec<Message> {
        let mut contents = |part| match part {
            Part::Ready(content) => vec![content],
            Part::Image(index, detail) => {
                let pages = std::mem::take(&mut files[index]).into_iter();
                pages.map(|page| Content::Image(Picture::Encoded(page), detail)).collect()
            }
        };
        let message = |Turn { role, parts, .. }| Message {
            role,
            content: parts.into_iter().flat_map(&mut contents).collect(),
        };
        self.turns.into_iter().map(message).collect()
    }
}

impl Turn {
    fn of(role: Role, parts: Vec<Part>) -> Self {
        Self { role, parts, answers: None }
    }
}

impl Part {
    fn text(text: String) -> Self {
        Self::Ready(Content::Text(text))
    }
}
