//! `POST /v1/responses`.

mod events;
mod store;
mod wire;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::delivery::Delivery;
use super::error::{ApiError, parse};
use super::log::RequestLog;
use super::prepare::prepare;
use super::request::{Asked, Fields, Format, Input, Messages, Tools, take};
use super::start::start;
use super::{App, Settings, access};
use events::Narration;
use store::Shelf;
pub use store::Store;
use wire::Document;

/// The fields of a request that its response repeats, with their defaults.
fn repeated() -> [(&'static str, Value); 4] {
    [
        ("instructions", Value::Null),
        ("max_output_tokens", Value::Null),
        ("metadata", json!({})),
        ("top_logprobs", json!(0)),
    ]
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Text {
    #[serde(default)]
    format: Value,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Reasoning {
    effort: Option<String>,
}

pub async fn create(
    State(app): State<Arc<App>>,
    Extension(log): Extension<Arc<RequestLog>>,
    request: Request,
) -> Result<Response, ApiError> {
    let shelf = Shelf { store: app.store.clone(), key: access::bearer(request.headers()) };
    let read = {
        let shelf = shelf.clone();
        move |body, limits: &Settings| read(body, &shelf, limits)
    };
    let ((answer, reply), repeated) = prepare(&app, request, read, start).await?;
    let delivery = Delivery::new(app, answer, &reply, log);
    let streamed = reply.streamed;
    let document = Document::new(reply, repeated, shelf);
    if streamed {
        return Ok(delivery.stream(Narration::new(document)));
    }
    let (mut choices, totals) = delivery.gather().await?;
    Ok(Json(document.whole(choices.remove(0), &totals)).into_response())
}

fn read(
    mut body: Map<String, Value>,
    shelf: &Shelf,
    limits: &Settings,
) -> Result<(Asked, Value), ApiError> {
    body.retain(|_, value| !value.is_null());
    if body.contains_key("prompt") {
        return Err(ApiError::against_rule("prompt", "this server stores no prompts"));
    }
    if body.contains_key("response_format") {
        return Err(ApiError::against_rule(
            "response_format",
            "this route takes it as `text.format`",
        ));
    }
    if let Some(Value::Object(pairs)) = body.get_mut("metadata") {
        pairs.retain(|_, value| !value.is_null());
    }
    check_metadata(&body)?;
    let given_or_default = |(name, default)| (name, body.get(name).cloned().unwrap_or(default));
    let mut repeated = Value::from_iter(repeated().map(given_or_default));

    let wants_stored = take(&mut body, "store") != false;
    repeated["store"] = json!(wants_stored && limits.max_stored_bytes.0 > 0);

    let [input, instructions, text, include] =
        ["input", "instructions", "text", "include"].map(|name| take(&mut body, name));
    let include: Option<Vec<String>> = parse(include, "include")?;
    let wants_logprobs =
        include.iter().flatten().any(|item| item == "message.output_text.logprobs");
    body.insert("logprobs".into(), (wants_logprobs || repeated["top_logprobs"] != 0).into());
    let format = parse::<Option<Text>>(text, "text")?.map(|text| text.format);
    let format = Format::read(&mut body, format.unwrap_or_default(), "text.format", limits)?;
    repeated["text"] = json!({"format": Format::repeated(format.as_ref())});
    let tools = Tools::read(&mut body, limits)?;
    tools.repeated().into_iter().for_each(|(name, value)| repeated[name] = value);
    let reasoning: Option<Reasoning> = parse(take(&mut body, "reasoning"), "reasoning")?;
    if let Some(effort) = reasoning.and_then(|reasoning| reasoning.effort) {
        body.insert("reasoning_effort".into(), effort.into());
    }
    let fields = Fields::read(body, "max_output_tokens")?;
    if fields.n > Some(1) {
        return Err(ApiError::against_rule("n", "a response has one answer"));
    }

    let mut input = if input.is_string() {
        Value::from([Value::from_iter([("role", "user".into()), ("content", input)])])
    } else {
        input
    };
    let items = input.as_array_mut().map(Vec::as_mut_slice).unwrap_or_default();
    let referred_bytes = shelf.resolve(items, limits.max_body_size)?;
    let mut messages = Messages::read(input, "input", limits)?;
    messages.grown_bytes += referred_bytes;
    if let Some(instructions) = parse(instructions, "instructions")? {
        messages.instruct(instructions);
    }
    Ok((Asked { fields, input: Input::Messages(messages), format, tools }, repeated))
}

/// The limits are OpenAI's. They matter since the server holds the metadata until the answer ends.
fn check_metadata(body: &Map<String, Value>) -> Result<(), ApiError> {
    let fits = |(key, value): (&String, &Value)| {
        key.chars().count() <= 64 && value.as_str().is_some_and(|text| text.chars().count() <= 512)
    };
    match body.get("metadata") {
        None => Ok(()),
        Some(Value::Object(pairs)) if pairs.len() <= 16 && pairs.iter().all(fits) => Ok(()),
        _ => Err(ApiError::against_rule(
            "metadata",
            "it takes up to 16 strings of 512 characters, with keys of 64",
        )),
    }
}
