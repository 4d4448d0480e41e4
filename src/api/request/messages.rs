//! Reads a chat's `messages`, or a response's `input`. Either may spell its parts either way.

use serde::Deserialize;
use serde_json::Value;

use super::unsupported::{NO_TOOLS, NOTHING_STORED};
use crate::api::Settings;
use crate::api::error::{ApiError, parse};
use crate::api::images::Image;
use crate::prompt::{Content, Detail, ImageFile, Message, Picture, Role};

/// A conversation whose pictures may have yet to be fetched.
pub struct Messages {
    /// The field that they came in.
    pub param: &'static str,
    /// One for each [`Part::Image`], in order.
    pub images: Vec<Image>,
    turns: Vec<(Role, Vec<Part>)>,
}

enum Part {
    Text(String),
    Image(Detail),
}

#[derive(Deserialize)]
#[serde(expecting = "a message")]
struct WireMessage {
    #[serde(rename = "type")]
    kind: Option<String>,
    #[serde(default)]
    role: Value,
    #[serde(default)]
    content: Value,
    tool_calls: Option<Vec<Value>>,
    function_call: Option<Value>,
}

#[derive(Deserialize)]
#[serde(expecting = "a content part")]
struct WirePart {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    text: Value,
    #[serde(default)]
    refusal: Value,
    #[serde(default)]
    image_url: Value,
    detail: Option<Detail>,
    file_id: Option<String>,
}

#[derive(Deserialize)]
#[serde(expecting = "a URL, or an object with `url`")]
struct ImageUrl {
    url: String,
    detail: Option<Detail>,
}

impl Messages {
    pub fn read(list: Value, param: &'static str, limits: &Settings) -> Result<Self, ApiError> {
        let list: Option<Vec<WireMessage>> = parse(list, param)?;
        let mut messages = Self { param, images: Vec::new(), turns: Vec::new() };
        for (index, wire) in list.into_iter().flatten().enumerate() {
            messages.add(wire, &format!("{param}[{index}]"))?;
        }
        if messages.turns.is_empty() {
            return Err(ApiError::against_rule(param, "there must be at least one message"));
        }
        match (messages.images.len(), limits.max_images) {
            (count, most) if count > most => Err(ApiError::past_limit(
                param,
                format!("it has {count} images, and the limit is {most}"),
            )),
            _ => Ok(messages),
        }
    }

    pub fn instruct(&mut self, instructions: String) {
        self.turns.insert(0, (Role::System, vec![Part::Text(instructions)]));
    }

    /// Removes the last message, which is to be continued, and returns its text.
    pub fn take_answer_start(&mut self) -> Result<String, ApiError> {
        let refuse = |cause| ApiError::invalid("continue_final_message", cause);
        let last = self.turns.pop().filter(|_| !self.turns.is_empty());
        let Some((Role::Assistant, parts)) = last else {
            return Err(refuse("the last message must be the assistant's, and follow another"));
        };
        let text = |part| match part {
            Part::Text(text) => Ok(text),
            Part::Image(_) => Err(refuse("the last message must have no image")),
        };
        parts.into_iter().map(text).collect()
    }

    /// `files` has the pages of each image.
    pub fn with(self, files: Vec<Vec<ImageFile>>) -> Vec<Message> {
        let mut files = files.into_iter();
        let mut contents = |part| match part {
            Part::Text(text) => vec![Content::Text(text)],
            Part::Image(detail) => {
                let pages = files.next().into_iter().flatten();
                pages.map(|page| Content::Image(Picture::Encoded(page), detail)).collect()
            }
        };
        let message = |(role, parts): (Role, Vec<Part>)| Message {
            role,
            content: parts.into_iter().flat_map(&mut contents).collect(),
        };
        self.turns.into_iter().map(message).collect()
    }

    fn add(&mut self, wire: WireMessage, path: &str) -> Result<(), ApiError> {
        let kind = wire.kind.as_deref().unwrap_or("message");
        let uses_tools = wire.role == "tool"
            || wire.role == "function"
            || kind.contains("_call")
            || wire.function_call.is_some()
            || wire.tool_calls.is_some_and(|calls| !calls.is_empty());
        match kind {
            _ if uses_tools => return Err(ApiError::against_rule(path, NO_TOOLS)),
            "item_reference" => return Err(ApiError::against_rule(path, NOTHING_STORED)),
            _ if wire.role.is_null() => {
                return Err(ApiError::against_rule(path, "it must be a message with a `role`"));
            }
            _ => {}
        }
        let role = parse(wire.role, &format!("{path}.role"))?;
        let path = format!("{path}.content");
        let parts = match wire.content {
            Value::Null => Vec::new(),
            Value::String(text) => vec![Part::Text(text)],
            Value::Array(parts) => (parts.into_iter().enumerate())
                .map(|(index, wire)| self.part(wire, &format!("{path}[{index}]")))
                .collect::<Result<_, _>>()?,
            _ => {
                return Err(ApiError::against_rule(
                    &path,
                    "it must be a string or a list of parts",
                ));
            }
        };
        self.turns.push((role, parts));
        Ok(())
    }

    fn part(&mut self, wire: Value, path: &str) -> Result<Part, ApiError> {
        let WirePart { kind, text, refusal, image_url, detail, file_id } = parse(wire, path)?;
        let field = |name| format!("{path}.{name}");
        match kind.as_str() {
            "text" | "input_text" | "output_text" => parse(text, &field("text")).map(Part::Text),
            "refusal" => parse(refusal, &field("refusal")).map(Part::Text),
            "input_image" if file_id.is_some() => Err(ApiError::against_rule(
                &field("file_id"),
                "this server stores no files. Use `image_url`",
            )),
            "image_url" | "input_image" => {
                let param = field("image_url");
                let image = match image_url {
                    Value::String(url) => ImageUrl { url, detail: None },
                    object => parse(object, &param)?,
                };
                self.images.push(Image::new(&image.url, param)?);
                Ok(Part::Image(image.detail.or(detail).unwrap_or_default()))
            }
            _ => Err(ApiError::invalid(
                &field("type"),
                format!("a part must be text or an image, not `{kind}`"),
            )),
        }
    }
}
