//! The JSON of a chat completion and of its chunks.

use axum::response::sse;
use serde::Serialize;
use serde_json::{Value, json};

use crate::api::delivery::{Events, Narrator};
use crate::api::error::ApiError;
use crate::api::log::Generation;
use crate::api::logprobs;
use crate::api::start::Reply;
use crate::engine::{FinishReason, Logprobs};
use crate::service::{CallPart, Said, Update};
use crate::steering::Shift;
use crate::verify::Verification;

/// Clients differ in which of these they read a thought from.
const THOUGHT_KEYS: [&str; 2] = ["reasoning", "reasoning_content"];

pub struct Completion {
    id: String,
    reply: Reply,
    /// Whether a stream ends with a usage chunk.
    with_usage: bool,
}

/// A completion, or a chunk of one.
#[derive(Serialize)]
pub struct Body<'a> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    choices: Vec<Choice<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pti: Option<&'a Option<Shift>>,
}

#[derive(Serialize)]
struct Choice<'a> {
    index: usize,
    #[serde(flatten)]
    content: Content,
    logprobs: Option<ChoiceLogprobs<'a>>,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    verification: Option<Verification>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Content {
    Message(Value),
    Delta(Value),
}

#[derive(Serialize)]
struct ChoiceLogprobs<'a> {
    content: Vec<logprobs::Entry<'a>>,
    refusal: (),
}

impl Completion {
    pub fn new(reply: Reply, with_usage: bool) -> Self {
        Self { id: format!("chatcmpl-{}", reply.id), reply, with_usage }
    }

    pub fn whole(&self, choices: &[Said], totals: &Generation) -> Body<'_> {
        let choice = |(index, choice): (usize, &Said)| Choice {
            index,
            content: Content::Message(self.message(index, choice)),
            logprobs: self.reply.with_logprobs.then(|| self.logprobs(&choice.logprobs)),
            finish_reason: choice.finish.map(FinishReason::name),
            verification: choice.verification.clone(),
        };
        Body {
            object: "chat.completion",
            usage: Some(usage(totals)),
            pti: Some(&self.reply.shift),
            ..self.chunk(choices.iter().enumerate().map(choice).collect())
        }
    }

    fn message(&self, choice: usize, Said { thought, text, calls, .. }: &Said) -> Value {
        let mut message = assistant(text);
        if !thought.is_empty() {
            THOUGHT_KEYS.iter().for_each(|key| message[key] = json!(thought));
        }
        if !calls.is_empty() {
            message["content"] = json!(Some(text).filter(|text| !text.is_empty()));
            message["tool_calls"] = calls.iter().map(|call| self.call(choice, call)).collect();
        }
        message
    }

    /// Only a call's first part has its id and name, since the SDKs join the strings of all parts.
    fn call(&self, choice: usize, CallPart { index, name, arguments }: &CallPart) -> Value {
        match name {
            Some(name) => json!({
                "id": self.reply.call_id(choice, *index),
                "type": "function",
                "function": {"name": name, "arguments": arguments},
            }),
            None => json!({"function": {"arguments": arguments}}),
        }
    }

    fn chunk<'a>(&'a self, choices: Vec<Choice<'a>>) -> Body<'a> {
        Body {
            id: &self.id,
            object: "chat.completion.chunk",
            created: self.reply.created,
            model: &self.reply.model,
            choices,
            usage: self.with_usage.then_some(Value::Null),
            pti: None,
        }
    }

    fn logprobs(&self, tokens: &[Logprobs]) -> ChoiceLogprobs<'_> {
        ChoiceLogprobs { content: logprobs::entries(&self.reply.vocabulary, tokens), refusal: () }
    }
}

impl Narrator for Completion {
    /// Sends each choice's role. The very first chunk also says how the request is steered.
    fn opening(&mut self) -> Events {
        events((0..self.reply.choices).map(|index| Body {
            pti: (index == 0).then_some(&self.reply.shift),
            ..self.chunk(vec![delta(index, assistant(""))])
        }))
    }

    fn update(&mut self, Update { choice: index, said, .. }: Update) -> Events {
        let Said { thought, text, calls, logprobs, verification, finish, .. } = said;
        let thought = (!thought.is_empty())
            .then(|| delta(index, Value::from_iter(THOUGHT_KEYS.map(|key| (key, &*thought)))));
        let logprobs = (!logprobs.is_empty()).then(|| self.logprobs(&logprobs));
        let content = (!text.is_empty() || logprobs.is_some() || verification.is_some())
            .then(|| Choice { logprobs, verification, ..delta(index, json!({"content": text})) });
        let calls = calls.iter().map(|part| {
            let mut call = self.call(index, part);
            call["index"] = part.index.into();
            delta(index, json!({"tool_calls": [call]}))
        });
        let finish = finish
            .map(|reason| Choice { finish_reason: Some(reason.name()), ..delta(index, json!({})) });
        let choices = thought.into_iter().chain(content).chain(calls).chain(finish);
        events(choices.map(|choice| self.chunk(vec![choice])))
    }

    fn closing(&mut self, outcome: Result<&Generation, ApiError>) -> Events {
        closing(outcome, |totals| {
            self.with_usage.then(|| Body { usage: Some(usage(totals)), ..self.chunk(Vec::new()) })
        })
    }
}

/// The last chunks of a stream.
pub fn closing<T: Serialize>(
    outcome: Result<&Generation, ApiError>,
    usage_chunk: impl FnOnce(&Generation) -> Option<T>,
) -> Events {
    let mut last = match outcome {
        Ok(totals) => events(usage_chunk(totals)),
        Err(error) => events([error.body()]),
    };
    last.push(Ok(sse::Event::default().data("[DONE]")));
    last
}

pub fn events(chunks: impl IntoIterator<Item: Serialize>) -> Events {
    chunks.into_iter().map(|chunk| sse::Event::default().json_data(chunk)).collect()
}

fn assistant(content: &str) -> Value {
    json!({"role": "assistant", "content": content, "refusal": null})
}

fn delta<'a>(index: usize, delta: Value) -> Choice<'a> {
    Choice {
        index,
        content: Content::Delta(delta),
        logprobs: None,
        finish_reason: None,
        verification: None,
    }
}

pub fn usage(totals: &Generation) -> Value {
    totals.with_check_work(json!({
        "prompt_tokens": totals.prompt_tokens,
        "completion_tokens": totals.completion_tokens,
        "total_tokens": totals.prompt_tokens + totals.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": totals.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": totals.thought_tokens},
    }))
}
