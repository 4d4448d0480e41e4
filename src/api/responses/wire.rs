//! The JSON of a response, and of the events that build it up.

use axum::response::sse;
use serde_json::{Value, json};

use crate::api::delivery::{Events, Narrator};
use crate::api::error::ApiError;
use crate::api::log::Generation;
use crate::api::prepare::Reply;
use crate::api::{logprobs, unix_time};
use crate::engine::{FinishReason, Logprobs};
use crate::service::{Said, Update};

/// A response has one message, with one part.
pub struct Document {
    reply: Reply,
    /// An object of the request's own fields.
    repeated: Value,
    said: Said,
    events_sent: usize,
}

impl Document {
    pub fn new(reply: Reply, repeated: Value) -> Self {
        Self { reply, repeated, said: Said::default(), events_sent: 0 }
    }

    pub fn whole(self, said: Said, totals: &Generation) -> Value {
        Self { said, ..self }.response(Some(totals))
    }

    fn status(&self) -> &'static str {
        match self.said.finish {
            None => "in_progress",
            Some(FinishReason::Stop) => "completed",
            Some(_) => "incomplete",
        }
    }

    /// With no totals, it has not begun.
    fn response(&self, totals: Option<&Generation>) -> Value {
        let (Reply { id, created, model, shift, .. }, status) = (&self.reply, self.status());
        let own = json!({
            "id": format!("resp_{id}"),
            "object": "response",
            "created_at": created,
            "completed_at": (status == "completed").then(unix_time),
            "status": status,
            "error": null,
            "incomplete_details": (status == "incomplete").then(|| json!({"reason": "max_output_tokens"})),
            "model": model,
            "output": Vec::from_iter(totals.map(|_| self.message(vec![self.part()]))),
            "parallel_tool_calls": false,
            "store": false,
            "tools": [],
            "pti": shift,
        });
        let usage = totals.map_or(Value::Null, |totals| json!({"usage": usage(totals)}));
        merge([own, self.repeated.clone(), usage, verification(&self.said)])
    }

    fn message(&self, content: Vec<Value>) -> Value {
        json!({
            "id": self.message_id(),
            "type": "message",
            "status": self.status(),
            "role": "assistant",
            "content": content,
        })
    }

    fn message_id(&self) -> String {
        format!("msg_{}", self.reply.id)
    }

    fn part(&self) -> Value {
        let (text, logprobs) = (&self.said.text, self.logprobs(&self.said.logprobs));
        json!({"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs})
    }

    fn logprobs(&self, tokens: &[Logprobs]) -> Vec<logprobs::Entry<'_>> {
        logprobs::entries(&self.reply.vocabulary, tokens)
    }

    /// The fields of an event about the part.
    fn in_part(&self, fields: Value) -> Value {
        merge([
            json!({"item_id": self.message_id(), "output_index": 0, "content_index": 0}),
            fields,
        ])
    }

    fn events<const N: usize>(&mut self, events: [(&str, Value); N]) -> Events {
        let number = |(kind, fields)| {
            let head = json!({"type": kind, "sequence_number": self.events_sent});
            self.events_sent += 1;
            sse::Event::default().event(kind).json_data(merge([fields, head]))
        };
        events.map(number).into()
    }
}

impl Narrator for Document {
    fn opening(&mut self) -> Events {
        let response = json!({"response": self.response(None)});
        self.events([
            ("response.created", response.clone()),
            ("response.in_progress", response),
            (
                "response.output_item.added",
                json!({"output_index": 0, "item": self.message(Vec::new())}),
            ),
            ("response.content_part.added", self.in_part(json!({"part": self.part()}))),
        ])
    }

    fn update(&mut self, Update { said, .. }: Update) -> Events {
        let delta = json!({"delta": said.text, "logprobs": self.logprobs(&said.logprobs)});
        let delta = merge([delta, verification(&said)]);
        let is_silent =
            said.text.is_empty() && said.logprobs.is_empty() && said.verification.is_none();
        self.said.add(said);
        match is_silent {
            true => Events::new(),
            false => self.events([("response.output_text.delta", self.in_part(delta))]),
        }
    }

    fn closing(&mut self, outcome: Result<&Generation, ApiError>) -> Events {
        let totals = match outcome.map_err(|error| error.body()) {
            Ok(totals) => totals,
            // The specification has the error's fields at the top. The SDKs raise on `error`.
            Err(body) => return self.events([("error", merge([body["error"].clone(), body]))]),
        };
        let part = self.part();
        let text = json!({"text": part["text"], "logprobs": part["logprobs"]});
        self.events([
            ("response.output_text.done", self.in_part(text)),
            ("response.content_part.done", self.in_part(json!({"part": part}))),
            (
                "response.output_item.done",
                json!({"output_index": 0, "item": self.message(vec![part])}),
            ),
            (
                &format!("response.{}", self.status()),
                json!({"response": self.response(Some(totals))}),
            ),
        ])
    }
}

/// As an object with that one field, if it has one.
fn verification(said: &Said) -> Value {
    said.verification.as_ref().map_or(Value::Null, |own| json!({"verification": own}))
}

/// The fields of several objects. Later ones win.
fn merge<const N: usize>(objects: [Value; N]) -> Value {
    let fields =
        |object| if let Value::Object(fields) = object { fields } else { Default::default() };
    objects.into_iter().flat_map(fields).collect()
}

fn usage(totals: &Generation) -> Value {
    totals.with_check_work(json!({
        "input_tokens": totals.prompt_tokens,
        "input_tokens_details": {"cached_tokens": totals.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": totals.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": totals.prompt_tokens + totals.completion_tokens,
    }))
}
