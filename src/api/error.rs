//! OpenAI's error body, for every failure.

use std::time::Duration;

use axum::http::header::RETRY_AFTER;
use axum::http::{HeaderName, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::service::{OutOfRange, Refusal};
use crate::support::wording;

/// Messages are cut to this many bytes, since one may quote megabytes of the request.
const LONGEST_TEXT: usize = 2000;

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    status: StatusCode,
    message: String,
    param: Option<String>,
    code: Option<&'static str>,
    reason: Reason,
}

/// Why a request failed, for the log. Unlike the message, it quotes nothing that the client sent.
#[derive(Clone, Debug)]
pub struct Reason(pub String);

impl ApiError {
    /// If the message quotes the request, [`ApiError::logged_as`] must follow.
    pub fn new(status: StatusCode, message: impl AsRef<str>) -> Self {
        let message = shorten(message.as_ref());
        Self { status, reason: Reason(message.clone()), message, param: None, code: None }
    }

    /// A 400 that starts with the name of the field at fault.
    pub fn invalid(param: &str, cause: impl std::fmt::Display) -> Self {
        Self::past_limit(param, cause).logged_as(format!("`{}` is invalid", top_field(param)))
    }

    /// As `invalid`, for a cause that is fixed text, and so can be logged.
    pub fn against_rule(param: &str, rule: &'static str) -> Self {
        Self::past_limit(param, rule).logged_as(format!("`{}`: {rule}", top_field(param)))
    }

    /// As `invalid`, where neither `param` nor `cause` quotes the request.
    pub fn past_limit(param: &str, cause: impl std::fmt::Display) -> Self {
        let message = shorten(&format!("`{param}`: {cause}"));
        Self::new(StatusCode::BAD_REQUEST, message).about(param)
    }

    pub fn out_of_time(limit: Duration) -> Self {
        let message = format!("the request has run for {limit:?}, which is this server's limit");
        Self::new(StatusCode::GATEWAY_TIMEOUT, message).with_code("time_limit_exceeded")
    }

    pub fn internal(message: &str) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    pub fn stopping() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "the server is shutting down")
    }

    /// Gateways recognise an overflow by the message's opening words, so those must not change.
    pub fn context_overflow(param: &str, context_length: usize, cause: String) -> Self {
        let message =
            format!("This model's maximum context length is {context_length} tokens, but {cause}.");
        Self::new(StatusCode::BAD_REQUEST, message)
            .about(param)
            .with_code("context_length_exceeded")
    }

    pub fn about(self, param: &str) -> Self {
        Self { param: Some(shorten(param)), ..self }
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn logged_as(self, reason: impl Into<String>) -> Self {
        Self { reason: Reason(reason.into()), ..self }
    }

    pub fn reason(&self) -> Reason {
        self.reason.clone()
    }

    pub fn body(&self) -> Value {
        let Self { status, message, param, code, .. } = self;
        let kind = match *status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            _ if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": message, "type": kind, "param": param, "code": code}})
    }
}

impl From<OutOfRange> for ApiError {
    fn from(OutOfRange { name, rule }: OutOfRange) -> Self {
        Self::invalid(name, rule)
    }
}

impl From<Refusal> for ApiError {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Prompt(_) => Self::invalid("messages", refusal),
            Refusal::Option { name, .. } => Self::invalid(name, refusal),
        }
    }
}

/// The first field of a path. Only that is logged, since a deeper key may be the client's own text.
fn top_field(param: &str) -> &str {
    param.split(['.', '[']).next().unwrap_or_default()
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let advice = match self.status {
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                Some((RETRY_AFTER, "1"))
            }
            // OpenAI's clients would otherwise retry twice, and run out of time again.
            StatusCode::GATEWAY_TIMEOUT => {
                Some((HeaderName::from_static("x-should-retry"), "false"))
            }
            _ => None,
        };
        let headers = advice.map(|header| [header]);
        let reason = Extension(self.reason());
        (self.status, headers, reason, Json(self.body())).into_response()
    }
}

fn shorten(text: &str) -> String {
    match text.len() <= LONGEST_TEXT {
        true => text.into(),
        false => format!("{}…", &text[..text.floor_char_boundary(LONGEST_TEXT)]),
    }
}

/// Reads the part of a request that is at `path`, naming the field at fault if it cannot.
pub fn parse<T: DeserializeOwned>(value: Value, path: &str) -> Result<T, ApiError> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let param = format!("{path}.{}", error.path()).replace(".[", "[");
        ApiError::invalid(param.trim_matches('.'), wording::plain_cause(error.inner()))
    })
}
