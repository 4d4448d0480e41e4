//! The JSON of a response.

use serde_json::{Value, json};

use super::store::Shelf;
use crate::api::log::Generation;
use crate::api::start::Reply;
use crate::api::{logprobs, unix_time};
use crate::engine::{FinishReason, Logprobs};
use crate::service::Said;

pub struct Document {
    reply: Reply,
    /// The fields of the request that the response repeats, as one object.
    repeated: Value,
    shelf: Shelf,
    pub said: Said,
    /// The output so far.
    pub items: Vec<Item>,
}

/// An output has its items in this order.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Item {
    Thought,
    Message,
    /// With its index among the calls.
    Call(usize),
}

impl Document {
    pub fn new(reply: Reply, repeated: Value, shelf: Shelf) -> Self {
        Self { reply, repeated, shelf, said: Said::default(), items: Vec::new() }
    }

    pub fn whole(self, said: Said, totals: &Generation) -> Value {
        Self { items: self.items_in(&said), said, ..self }.finish(totals)
    }

    /// The items that the next stretch of the answer adds to.
    pub fn items_in(&self, said: &Said) -> Vec<Item> {
        let is_spoken = !said.text.is_empty() || !said.logprobs.is_empty();
        let thought = (!said.thought.is_empty()).then_some(Item::Thought);
        let has_thought = thought.is_some() || self.items.contains(&Item::Thought);
        let ends_in_thought = has_thought && matches!(said.finish, Some(FinishReason::Length));
        // Clients expect a message, even an empty one, unless a call or a cut thought is the end.
        let ends_in_text = said.finish.is_some() && said.calls.is_empty() && !ends_in_thought;
        let message = (is_spoken || ends_in_text).then_some(Item::Message);
        let calls = said.calls.iter().map(|call| Item::Call(call.index));
        thought.into_iter().chain(message).chain(calls).collect()
    }

    pub fn finish(&self, totals: &Generation) -> Value {
        if self.repeated["store"] == true {
            self.output().into_iter().for_each(|item| self.shelf.keep(item));
        }
        self.response(Some(totals))
    }

    pub fn status(&self) -> &'static str {
        match self.said.finish {
            None => "in_progress",
            Some(FinishReason::Stop | FinishReason::Calls) => "completed",
            Some(_) => "incomplete",
        }
    }

    /// `totals` is `None` in the events that open a stream, before there is any usage.
    pub fn response(&self, totals: Option<&Generation>) -> Value {
        let Reply { id, created, model, shift, .. } = &self.reply;
        let status = self.status();
        let fields = json!({
            "id": format!("resp_{id}"),
            "object": "response",
            "created_at": created,
            "completed_at": (status == "completed").then(unix_time),
            "status": status,
            "error": null,
            "incomplete_details": (status == "incomplete").then(|| json!({"reason": "max_output_tokens"})),
            "model": model,
            "output": self.output(),
            "temperature": shortest(self.reply.temperature),
            "top_p": shortest(self.reply.top_p),
            "pti": shift,
        });
        let usage = totals.map_or(Value::Null, |totals| json!({"usage": usage(totals)}));
        merge([fields, self.repeated.clone(), usage, verification(&self.said)])
    }

    /// Only the last item can have been cut short.
    fn output(&self) -> Vec<Value> {
        let status =
            |item| if self.items.last() == Some(&item) { self.status() } else { "completed" };
        self.items.iter().map(|&item| self.item(item, status(item))).collect()
    }

    pub fn item(&self, item: Item, status: &str) -> Value {
        let fields = match item {
            Item::Thought => {
                json!({"type": "reasoning", "summary": [], "content": [self.part(item)]})
            }
            Item::Message => {
                json!({"type": "message", "role": "assistant", "content": [self.part(item)]})
            }
            Item::Call(index) => json!({
                "type": "function_call",
                "call_id": self.reply.call_id(0, index),
                "name": self.said.calls[index].name,
                "arguments": self.said.calls[index].arguments,
            }),
        };
        merge([json!({"id": self.id(item), "status": status}), fields])
    }

    pub fn id(&self, item: Item) -> String {
        match item {
            Item::Thought => format!("rs_{}", self.reply.id),
            Item::Message => format!("msg_{}", self.reply.id),
            Item::Call(index) => format!("fc_{}_{index}", self.reply.id),
        }
    }

    /// The one part of the thought, or of the message.
    pub fn part(&self, item: Item) -> Value {
        let Said { thought, text, logprobs, .. } = &self.said;
        if item == Item::Thought {
            return json!({"type": "reasoning_text", "text": thought});
        }
        let logprobs = self.logprobs(logprobs);
        json!({"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs})
    }

    pub fn logprobs(&self, tokens: &[Logprobs]) -> Vec<logprobs::Entry<'_>> {
        logprobs::entries(&self.reply.vocabulary, tokens)
    }
}

/// Gives 0.7, where a plain conversion to JSON would give 0.699999988079071.
fn shortest(number: f32) -> Value {
    number.to_string().parse().unwrap_or_default()
}

/// An object to [`merge`] into a reply, with the one field `verification`. Null if none was made.
pub fn verification(said: &Said) -> Value {
    said.verification
        .as_ref()
        .map_or(Value::Null, |verification| json!({"verification": verification}))
}

/// The fields of several objects. Later ones win.
pub fn merge<const N: usize>(objects: [Value; N]) -> Value {
    let fields =
        |object| if let Value::Object(fields) = object { fields } else { Default::default() };
    objects.into_iter().flat_map(fields).collect()
}

fn usage(totals: &Generation) -> Value {
    totals.with_check_work(json!({
        "input_tokens": totals.prompt_tokens,
        "input_tokens_details": {"cached_tokens": totals.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": totals.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": totals.thought_tokens},
        "total_tokens": totals.prompt_tokens + totals.completion_tokens,
    }))
}
