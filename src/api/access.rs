//! API keys, and which web pages may call the server.

use std::str::FromStr;
use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};
use url::Url;

use super::error::ApiError;
use super::log::REQUEST_ID;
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

/// Parses a `--cors-origin` into the spelling that a browser sends.
pub fn origin(text: &str) -> Result<HeaderValue, &'static str> {
    let spelt = match Url::parse(text) {
        Ok(url) if url.origin().is_tuple() => Some(url.origin().ascii_serialization()),
        // A browser extension or a desktop app has a URL scheme of its own.
        Ok(url) if url.has_host() => Some(text.into()),
        _ => (text == "*").then(|| text.into()),
    };
    spelt.and_then(|origin| origin.parse().ok()).ok_or("it must be like https://app.example, or *")
}

pub fn allow_origins(routes: Router<Arc<App>>, origins: &[HeaderValue]) -> Router<Arc<App>> {
    let allowed = match origins {
        [] => return routes,
        _ if origins.iter().any(|origin| origin == "*") => AllowOrigin::any(),
        _ => AllowOrigin::list(origins.to_vec()),
    };
    let cors = CorsLayer::new()
        .allow_origin(allowed)
        .allow_methods([Method::GET, Method::POST])
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers([REQUEST_ID, RETRY_AFTER]);
    routes.layer(cors)
}
