//! `POST /v1/chat/completions`, and its older form for text, `POST /v1/completions`.

pub mod text;
mod wire;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::delivery::Delivery;
use super::error::{ApiError, parse};
use super::log::RequestLog;
use super::prepare::prepare;
use super::request::{Asked, Fields, Format, Input, Messages, Tools, take};
use super::start::start;
use super::{App, Settings};
use wire::Completion;
pub use wire::usage;

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct StreamOptions {
    include_usage: Option<bool>,
}

pub async fn complete(
    State(app): State<Arc<App>>,
    Extension(log): Extension<Arc<RequestLog>>,
    request: Request,
) -> Result<Response, ApiError> {
    let ((answer, reply), with_usage) = prepare(&app, request, read, start).await?;
    let delivery = Delivery::new(app, answer, &reply, log);
    let streamed = reply.streamed;
    let completion = Completion::new(reply, with_usage);
    if streamed {
        return Ok(delivery.stream(completion));
    }
    let (choices, totals) = delivery.gather().await?;
    Ok(Json(completion.whole(&choices, &totals)).into_response())
}

/// Also returns whether a stream is to end with the usage.
pub fn read(mut body: Map<String, Value>, limits: &Settings) -> Result<(Asked, bool), ApiError> {
    let [messages, format] = ["messages", "response_format"].map(|name| take(&mut body, name));
    let with_usage = wants_usage(&mut body)?;
    let asked = Asked {
        format: Format::read(&mut body, format, "response_format", limits)?,
        tools: Tools::read(&mut body, limits)?,
        fields: Fields::read(body, "max_completion_tokens")?,
        input: Input::Messages(Messages::read(messages, "messages", limits)?),
    };
    Ok((asked, with_usage))
}

fn wants_usage(body: &mut Map<String, Value>) -> Result<bool, ApiError> {
    let options: Option<StreamOptions> = parse(take(body, "stream_options"), "stream_options")?;
    Ok(options.is_some_and(|options| options.include_usage == Some(true)))
}
