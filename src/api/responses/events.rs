//! The events that build up a streamed response.

use axum::response::sse;
use serde_json::{Value, json};

use super::wire::{Document, Item, merge, verification};
use crate::api::delivery::{Events, Narrator};
use crate::api::error::ApiError;
use crate::api::log::Generation;
use crate::service::{CallPart, Said, Update};

pub struct Narration {
    /// Its last item is open. Each ends before the next begins, since some clients keep only one.
    document: Document,
    events_sent: usize,
}

/// An event's type, less `response.`, and its other fields.
type Event = (&'static str, Value);

impl Narration {
    pub fn new(document: Document) -> Self {
        Self { document, events_sent: 0 }
    }

    fn open_item(&self) -> Option<Item> {
        self.document.items.last().copied()
    }

    /// Ends the open item and begins this one, unless the output has got that far already.
    fn go_to(&mut self, item: Item) -> Vec<Event> {
        if self.open_item() >= Some(item) {
            return Vec::new();
        }
        let mut events = self.ending("completed");
        self.document.items.push(item);
        let mut empty = self.document.item(item, "in_progress");
        let mut part_added = None;
        if let Item::Call(_) = item {
            empty["arguments"] = "".into();
        } else {
            empty["content"] = json!([]);
            let part = json!({"part": self.document.part(item)});
            part_added = Some(("content_part.added", self.within(item, part)));
        }
        events.push(("output_item.added", json!({"output_index": self.place(), "item": empty})));
        events.extend(part_added);
        events
    }

    /// The events that end the open item, if there is one.
    fn ending(&self, status: &str) -> Vec<Event> {
        let Some(item) = self.open_item() else { return Vec::new() };
        let whole = self.document.item(item, status);
        let part = &whole["content"][0];
        let part_done = ("content_part.done", json!({"part": part}));
        let inner = match item {
            Item::Thought => {
                vec![("reasoning_text.done", json!({"text": part["text"]})), part_done]
            }
            Item::Message => {
                let text = json!({"text": part["text"], "logprobs": part["logprobs"]});
                vec![("output_text.done", text), part_done]
            }
            Item::Call(_) => {
                let call = json!({"name": whole["name"], "arguments": whole["arguments"]});
                vec![("function_call_arguments.done", call)]
            }
        };
        let inner = inner.into_iter().map(|(kind, fields)| (kind, self.within(item, fields)));
        let done = ("output_item.done", json!({"output_index": self.place(), "item": whole}));
        inner.chain([done]).collect()
    }

    fn add_thought(&mut self, thought: String) -> Vec<Event> {
        let mut events = self.go_to(Item::Thought);
        let delta = self.within(Item::Thought, json!({"delta": thought}));
        events.push(("reasoning_text.delta", delta));
        self.document.said.thought += &thought;
        events
    }

    /// Adds everything in `said` but its thought and its calls.
    fn add_text(&mut self, said: Said) -> Vec<Event> {
        let has_news =
            !said.text.is_empty() || !said.logprobs.is_empty() || said.verification.is_some();
        let mut events = Vec::new();
        if has_news && self.open_item() == Some(Item::Message) {
            let logprobs = self.document.logprobs(&said.logprobs);
            let delta = json!({"delta": said.text, "logprobs": logprobs});
            let delta = self.within(Item::Message, merge([delta, verification(&said)]));
            events.push(("output_text.delta", delta));
        }
        self.document.said.add(said);
        events
    }

    fn add_call(&mut self, part: CallPart) -> Vec<Event> {
        let item = Item::Call(part.index);
        part.clone().add_to(&mut self.document.said.calls);
        let mut events = self.go_to(item);
        if !part.arguments.is_empty() {
            let delta = self.within(item, json!({"delta": part.arguments}));
            events.push(("function_call_arguments.delta", delta));
        }
        events
    }

    /// Adds to an event's fields where in the output the open item is.
    fn within(&self, item: Item, fields: Value) -> Value {
        let mut address = json!({"item_id": self.document.id(item), "output_index": self.place()});
        if !matches!(item, Item::Call(_)) {
            address["content_index"] = 0.into();
        }
        merge([address, fields])
    }

    /// The index of the open item in the output.
    fn place(&self) -> usize {
        self.document.items.len() - 1
    }

    fn send_all(&mut self, events: Vec<Event>) -> Events {
        events
            .into_iter()
            .map(|(kind, fields)| self.send(&format!("response.{kind}"), fields))
            .collect()
    }

    fn send(&mut self, kind: &str, fields: Value) -> Result<sse::Event, axum::Error> {
        let head = json!({"type": kind, "sequence_number": self.events_sent});
        self.events_sent += 1;
        sse::Event::default().event(kind).json_data(merge([fields, head]))
    }
}

impl Narrator for Narration {
    fn opening(&mut self) -> Events {
        let response = json!({"response": self.document.response(None)});
        self.send_all(vec![("created", response.clone()), ("in_progress", response)])
    }

    fn update(&mut self, Update { mut said, .. }: Update) -> Events {
        let items = self.document.items_in(&said);
        let mut events = Vec::new();
        if items.contains(&Item::Thought) {
            events = self.add_thought(std::mem::take(&mut said.thought));
        }
        if items.contains(&Item::Message) {
            events.extend(self.go_to(Item::Message));
        }
        let calls = std::mem::take(&mut said.calls);
        events.extend(self.add_text(said));
        events.extend(calls.into_iter().flat_map(|part| self.add_call(part)));
        self.send_all(events)
    }

    fn closing(&mut self, outcome: Result<&Generation, ApiError>) -> Events {
        let totals = match outcome.map_err(|error| error.body()) {
            Ok(totals) => totals,
            // The specification has the error's fields at the top. The SDKs raise on `error`.
            Err(body) => return vec![self.send("error", merge([body["error"].clone(), body]))],
        };
        let status = self.document.status();
        let mut events = self.ending(status);
        events.push((status, json!({"response": self.document.finish(totals)})));
        self.send_all(events)
    }
}
