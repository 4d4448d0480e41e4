//! Reads a chat's `messages`, or a response's `input`. Each route takes both APIs' spellings.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{Messages, Part, Turn};
use crate::api::error::{ApiError, parse};
use crate::api::images::Image;
use crate::api::request::unsupported::OLD_FUNCTIONS;
use crate::api::{Settings, body};
use crate::prompt::{Call, Content, Detail, Role};
use crate::service::{CallPart, Said};
use crate::values::spelling;

#[derive(Deserialize)]
#[serde(expecting = "a message")]
struct WireMessage {
    #[serde(default)]
    role: Value,
    #[serde(default)]
    content: Value,
    /// Clients send a thought here or in `reasoning`. Some send objects, which are ignored.
    #[serde(default)]
    reasoning_content: Value,
    #[serde(default)]
    reasoning: Value,
    tool_calls: Option<Vec<ChatCall>>,
    tool_call_id: Option<String>,
    function_call: Option<Value>,
}

#[derive(Deserialize)]
#[serde(expecting = "a tool call")]
struct ChatCall {
    id: Option<String>,
    function: WireCall,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `name` and `arguments`")]
struct WireCall {
    call_id: Option<String>,
    name: String,
    #[serde(default)]
    arguments: Value,
}

#[derive(Deserialize)]
struct CallOutput {
    call_id: Option<String>,
    #[serde(default)]
    output: Value,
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
    #[serde(default)]
    file: Value,
    file_id: Option<String>,
    file_data: Option<String>,
    file_url: Option<String>,
    detail: Option<Detail>,
    min_pixels: Option<u64>,
    max_pixels: Option<u64>,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "a URL, or an object with `url`")]
struct ImageUrl {
    url: String,
    detail: Option<Detail>,
    min_pixels: Option<u64>,
    max_pixels: Option<u64>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `file_data`")]
struct File {
    file_id: Option<String>,
    file_data: Option<String>,
    file_url: Option<String>,
}

/// Reads an assistant's message that is to be checked. Its text and arguments stay just as they are.
pub fn read_answer(message: Value, path: &str) -> Result<Said, ApiError> {
    let WireMessage { content, tool_calls, .. } = parse(message, path)?;
    let mut read = Messages::default();
    let path = format!("{path}.content");
    read.add_turn(Role::Assistant, content, None, &path)?;
    let text = |part| match part {
        Part::Ready(Content::Text(text)) => Ok(text),
        _ => Err(ApiError::against_rule(&path, "the message that is checked must have no image")),
    };
    let call = |(index, ChatCall { function, .. })| CallPart {
        index,
        name: Some(function.name),
        arguments: spelling(&function.arguments),
    };
    Ok(Said {
        text: read.turns.remove(0).parts.into_iter().map(text).collect::<Result<_, _>>()?,
        calls: tool_calls.into_iter().flatten().enumerate().map(call).collect(),
        ..Said::default()
    })
}

impl Messages {
    pub fn read(list: Value, param: &'static str, limits: &Settings) -> Result<Self, ApiError> {
        let list: Option<Vec<Value>> = parse(list, param)?;
        let mut messages = Self { param, values_left: limits.max_json_values, ..Self::default() };
        for (index, item) in list.into_iter().flatten().enumerate() {
            messages.add(item, &format!("{param}[{index}]"))?;
        }
        // A prompt has no ids, so only their order tells which call each result answers.
        let are_results =
            |one: &Turn, next: &Turn| one.role == Role::Tool && next.role == Role::Tool;
        for results in messages.turns.chunk_by_mut(are_results) {
            results.sort_by_key(|result| result.answers.unwrap_or(usize::MAX));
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

    fn add(&mut self, item: Value, path: &str) -> Result<(), ApiError> {
        match item["type"].as_str() {
            Some("function_call") => {
                // The Responses API gives each call apart from the message that it belongs to.
                if self.turns.last().is_none_or(|turn| turn.role != Role::Assistant) {
                    self.turns.push(Turn::of(Role::Assistant, Vec::new()));
                }
                self.add_call(parse(item, path)?)?;
            }
            Some("function_call_output") => {
                let CallOutput { call_id, output } = parse(item, path)?;
                self.add_turn(Role::Tool, output, call_id, &format!("{path}.output"))?;
            }
            Some("reasoning") => {
                // Another server's reasoning item may have only a summary, which is left out.
                let parts = item["content"].as_array().into_iter().flatten();
                self.thought = Some(parts.filter_map(|part| part["text"].as_str()).collect());
                return Ok(());
            }
            _ => self.add_message(parse(item, path)?, path)?,
        }
        let is_assistant = self.turns.last().is_some_and(|turn| turn.role == Role::Assistant);
        if let Some(thought) =
            self.thought.take().filter(|thought| is_assistant && !thought.is_empty())
        {
            self.show(Content::Thought(thought));
        }
        Ok(())
    }

    fn add_message(&mut self, wire: WireMessage, path: &str) -> Result<(), ApiError> {
        if wire.role == "function" || wire.function_call.is_some() {
            return Err(ApiError::against_rule(path, OLD_FUNCTIONS));
        }
        if wire.role.is_null() {
            return Err(ApiError::against_rule(path, "it must be a message with a `role`"));
        }
        let role = parse(wire.role, &format!("{path}.role"))?;
        self.add_turn(role, wire.content, wire.tool_call_id, &format!("{path}.content"))?;
        if let Some(thought) = wire.reasoning_content.as_str().or(wire.reasoning.as_str()) {
            self.thought = Some(thought.into());
        }
        for ChatCall { id, function } in wire.tool_calls.into_iter().flatten() {
            if role != Role::Assistant {
                return Err(ApiError::against_rule(path, "only the assistant has `tool_calls`"));
            }
            self.add_call(WireCall { call_id: id, ..function })?;
        }
        Ok(())
    }

    /// For a tool's result, `call_id` names the call that it answers.
    fn add_turn(
        &mut self,
        role: Role,
        content: Value,
        call_id: Option<String>,
        path: &str,
    ) -> Result<(), ApiError> {
        let parts = match content {
            Value::Null => Vec::new(),
            Value::String(text) => vec![Part::text(text)],
            Value::Array(parts) => (parts.into_iter().enumerate())
                .map(|(index, wire)| self.part(wire, &format!("{path}[{index}]")))
                .collect::<Result<_, _>>()?,
            _ => {
                return Err(ApiError::against_rule(path, "it must be a string or a list of parts"));
            }
        };
        let answers = call_id.and_then(|id| self.call_numbers.get(&id)).copied();
        self.turns.push(Turn { role, parts, answers });
        Ok(())
    }

    /// Adds a call to the last turn.
    fn add_call(
        &mut self,
        WireCall { call_id, name, arguments }: WireCall,
    ) -> Result<(), ApiError> {
        let values = arguments.as_str().map_or(0, |text| body::measure(text.as_bytes()).values);
        let too_many = || ApiError::against_rule(self.param, "its calls have too many JSON values");
        self.values_left = self.values_left.checked_sub(values).ok_or_else(too_many)?;
        self.grown_bytes += values * body::VALUE_BYTES;
        let arguments = match arguments {
            Value::Null => json!({}),
            Value::String(text) if text.trim().is_empty() => json!({}),
            // Arguments that are not JSON, as in a call that was cut short, are kept as text.
            Value::String(text) => serde_json::from_str(&text).unwrap_or(text.into()),
            parsed => parsed,
        };
        self.call_numbers.extend(call_id.map(|id| (id, self.calls_made)));
        self.calls_made += 1;
        self.show(Content::Call(Call { name, arguments }));
        Ok(())
    }

    fn part(&mut self, wire: Value, path: &str) -> Result<Part, ApiError> {
        let part: WirePart = parse(wire, path)?;
        let field = |name| format!("{path}.{name}");
        let bare = |url| ImageUrl { url, ..ImageUrl::default() };
        let (image, param) = match (part.kind.as_str(), part.image_url) {
            ("text" | "input_text" | "output_text", _) => {
                return parse(part.text, &field("text")).map(Part::text);
            }
            ("refusal", _) => return parse(part.refusal, &field("refusal")).map(Part::text),
            ("input_image", _) if part.file_id.is_some() => {
                return Err(ApiError::against_rule(
                    &field("file_id"),
                    "this server stores no files. Use `image_url`",
                ));
            }
            ("image_url" | "input_image", Value::String(url)) => (bare(url), field("image_url")),
            ("image_url" | "input_image", object) => {
                (parse(object, &field("image_url"))?, field("image_url"))
            }
            ("file", _) => (
                bare(parse::<File>(part.file, &field("file"))?.url(&field("file"))?),
                field("file"),
            ),
            ("input_file", _) => {
                let file = File {
                    file_id: part.file_id,
                    file_data: part.file_data,
                    file_url: part.file_url,
                };
                (bare(file.url(path)?), path.into())
            }
            (kind, _) => {
                return Err(ApiError::invalid(
                    &field("type"),
                    format!("a part must be text, an image or a file, not `{kind}`"),
                ));
            }
        };
        let bound = |pixels: u64| pixels.clamp(1, u32::MAX.into()) as u32;
        let [fewest, most] =
            [image.min_pixels.or(part.min_pixels), image.max_pixels.or(part.max_pixels)];
        let detail = match image.detail.or(part.detail).unwrap_or_default() {
            detail if detail == Detail::Low || fewest.or(most).is_none() => detail,
            _ => Detail::Pixels {
                fewest: fewest.map_or(0, bound),
                most: most.map_or(u32::MAX, bound),
            },
        };
        self.images.push(Image::new(&image.url, param)?);
        Ok(Part::Image(self.images.len() - 1, detail))
    }
}

impl File {
    /// Clients send `file_data` as a data URL, or as bare base64.
    fn url(self, param: &str) -> Result<String, ApiError> {
        match (self.file_data.or(self.file_url), self.file_id) {
            (Some(url), _) if url.contains(':') => Ok(url),
            (Some(data), _) => Ok(format!("data:;base64,{data}")),
            (None, Some(_)) => {
                Err(ApiError::against_rule(param, "this server stores no files. Use `file_data`"))
            }
            (None, None) => {
                Err(ApiError::against_rule(param, "it needs `file_data` or `file_url`"))
            }
        }
    }
}
