//! A client of any OpenAI-compatible server.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Method, StatusCode};
use serde_json::Value;
use url::Url;

use crate::support::retry::{BRIEFLY, Setback, with_retries};
use crate::support::wording::network_cause;

/// The timeout of a request. It is long because a full queue on a CPU takes minutes.
const PATIENCE: Duration = Duration::from_secs(1800);

/// Fields that reasoning models refuse, each with the one that takes its place.
const DISPENSABLE: [(&str, Option<&str>); 3] =
    [("max_tokens", Some("max_completion_tokens")), ("temperature", None), ("top_p", None)];

/// How servers say that a field is refused whatever its value.
const NOT_TAKEN: [&str; 3] = ["unsupported", "not support", "deprecated"];

const MORE_TOKENS: &str = "A model that reasons may need a higher --max-tokens";

pub struct Client {
    base: Url,
    key: Option<String>,
    http: reqwest::blocking::Client,
    /// Those of [`DISPENSABLE`] that the server has refused.
    refused: Mutex<BTreeSet<(&'static str, Option<&'static str>)>>,
}

#[derive(Debug, thiserror::Error)]
#[error("{address} answered {status}: {message:.500}")]
struct ErrorReply {
    address: String,
    status: StatusCode,
    message: String,
}

impl Client {
    /// A URL with no path means its `/v1`.
    pub fn new(url: &Url, key: Option<String>) -> Result<Self> {
        let mut base = url.clone();
        base.set_path(&format!(
            "{}/",
            if url.path() == "/" { "/v1" } else { url.path().trim_end_matches('/') }
        ));
        let http = reqwest::blocking::Client::builder().timeout(PATIENCE).build()?;
        Ok(Self { base, key, http, refused: Mutex::default() })
    }

    /// The server's URL without any password, so that it can be shown and saved.
    pub fn address(&self) -> String {
        self.base.origin().ascii_serialization() + self.base.path()
    }

    pub fn models(&self) -> Result<Vec<Value>> {
        serde_json::from_value(self.send(Method::GET, "models", "")?["data"].take())
            .context("the server's list of models has no `data`")
    }

    /// The photos that a pti server's directions have seen.
    pub fn photos(&self) -> Result<Value> {
        Ok(self.send(Method::GET, "models/default?photos=true", "")?["pti_photos"].take())
    }

    /// The text of the answer, and the whole response.
    pub fn chat(&self, request: &Value) -> Result<(String, Value)> {
        loop {
            let request = self.without_refused_fields(request.clone());
            match self.send(Method::POST, "chat/completions", &request.to_string()) {
                Ok(response) => return Ok((answer_text(&response)?, response)),
                Err(error) => self.note_refused_field(&request, error)?,
            }
        }
    }

    fn refused(&self) -> MutexGuard<'_, BTreeSet<(&'static str, Option<&'static str>)>> {
        self.refused.lock().expect("nothing panics while it is held")
    }

    fn without_refused_fields(&self, mut request: Value) -> Value {
        for &(field, successor) in &*self.refused() {
            let value = request.as_object_mut().and_then(|fields| fields.shift_remove(field));
            if let Some((successor, value)) = successor.zip(value) {
                request[successor] = value;
            }
        }
        request
    }

    /// Remembers a field that `error` says is unsupported, so that the request can be sent again
    /// without it. Any other error is returned.
    fn note_refused_field(&self, request: &Value, error: anyhow::Error) -> Result<()> {
        let reply =
            error.downcast_ref::<ErrorReply>().filter(|reply| reply.status.is_client_error());
        let said = reply.map(|reply| reply.message.to_lowercase()).unwrap_or_default();
        let is_refused = |(field, _): &(&str, _)| {
            let is_named = request.get(field).is_some() && said.contains(field);
            is_named && NOT_TAKEN.iter().any(|words| said.contains(words))
        };
        let refused = DISPENSABLE.into_iter().find(is_refused).ok_or(error)?;
        if self.refused().insert(refused)
            && let (field, None) = refused
        {
            tracing::warn!("the model refuses `{field}`, so it samples by its own default");
        }
        Ok(())
    }

    fn send(&self, method: Method, path: &str, body: &str) -> Result<Value> {
        let url = self.base.join(path)?;
        let unreachable = |error: reqwest::Error| {
            let message = anyhow!("cannot reach {}: {}", self.address(), network_cause(error));
            Setback::Passing(message, None)
        };
        let bytes = with_retries(BRIEFLY, || {
            let mut request = self.http.request(method.clone(), url.clone());
            if let Some(key) = &self.key {
                request = request.bearer_auth(key);
            }
            let request = request.header(CONTENT_TYPE, "application/json").body(body.to_owned());
            let response = request.send().map_err(unreachable)?;
            let status = response.status();
            let headers = response.headers().clone();
            let bytes = response.bytes().map_err(unreachable)?;
            if status.is_success() {
                return Ok(bytes);
            }
            let reply = ErrorReply { address: self.address(), status, message: error_text(&bytes) };
            Err(Setback::of_status(status, &headers, reply.into()))
        })?;
        serde_json::from_slice(&bytes)
            .with_context(|| format!("the response is not JSON: {:.500}", error_text(&bytes)))
    }
}

/// A model that declines has answered too, so its refusal is its text.
fn answer_text(response: &Value) -> Result<String> {
    let choice = &response["choices"][0];
    let message = choice["message"].as_object().with_context(|| {
        format!("the response has no answer: {:.500}", error_text(response.to_string().as_bytes()))
    })?;
    let text: Option<String> = match message.get("content") {
        Some(Value::String(text)) => Some(text.clone()),
        Some(Value::Array(parts)) => {
            Some(parts.iter().filter_map(|part| part["text"].as_str()).collect())
        }
        _ => None,
    };
    let refusal = message.get("refusal").and_then(Value::as_str);
    let ending = &choice["finish_reason"];
    match text {
        Some(text) if !text.is_empty() => Ok(text),
        _ if refusal.is_some() || ending == "content_filter" => {
            tracing::warn!("the model refused a question, and that is recorded as its answer");
            Ok(refusal.unwrap_or_default().into())
        }
        Some(empty) => {
            tracing::warn!("the model's answer is empty. {MORE_TOKENS}");
            Ok(empty)
        }
        None => bail!("the response has no text, and its finish reason is {ending}. {MORE_TOKENS}"),
    }
}

/// The message, where it is in a usual place, or else the whole body. It is one line.
fn error_text(body: &[u8]) -> String {
    let json: Value = serde_json::from_slice(body).unwrap_or_default();
    let places = ["/error/message", "/0/error/message", "/message", "/detail", "/error"];
    let message = places.iter().find_map(|place| json.pointer(place)?.as_str());
    let text = message.map_or_else(|| String::from_utf8_lossy(body), Into::into);
    text.trim().replace(char::is_control, " ")
}
