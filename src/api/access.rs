//! API keys.

use std::str::FromStr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::error::ApiError;
use super::{App, playground};

/// Paths that need no key, since probes, scrapers and browsers bring none.
const OPEN_PATHS: [&str; 3] = ["/health", "/metrics", "/openapi.json"];

/// An API key. Only its hash is kept, so it cannot be logged by mistake, and it is compared in
/// constant time.
#[derive(Clone, Eq, Hash, PartialEq)]
pub struct Key(blake3::Hash);

impl FromStr for Key {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim() {
            "" => Err("a key cannot be empty"),
            key => Ok(Self(blake3::hash(key.as_bytes()))),
        }
    }
}

/// What keeps a request's cached work from others. Two keys share none, whatever salts they send.
pub fn cache_salt(key: Option<&Key>, salt: Option<&str>) -> String {
    let key = key.map(|Key(hash)| hash.to_hex()).unwrap_or_default();
    format!("{key}:{}", salt.unwrap_or_default())
}

pub async fn require_key(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let keys = &app.settings.api_key;
    let path = request.uri().path();
    let is_open = keys.is_empty() || OPEN_PATHS.contains(&path) || playground::has(path);
    let message = match bearer(request.headers()) {
        _ if is_open => return next.run(request).await,
        Some(key) if keys.contains(&key) => return next.run(request).await,
        Some(_) => "the API key is wrong",
        None => "this server needs an API key, sent as `Authorization: Bearer KEY`",
    };
    let error = ApiError::new(StatusCode::UNAUTHORIZED, message).with_code("invalid_api_key");
    ([(WWW_AUTHENTICATE, "Bearer")], error).into_response()
}

pub fn bearer(headers: &HeaderMap) -> Option<Key> {
    let header = str::from_utf8(headers.get(AUTHORIZATION)?.as_bytes()).ok()?;
    let (scheme, key) = header.split_once(' ')?;
    key.parse().ok().filter(|_| scheme.eq_ignore_ascii_case("bearer"))
}
