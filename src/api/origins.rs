//! Which web pages may call the server.
//!
//! A browser lets any page send a plain POST to any address, and only hides the answer. And a site
//! can point its own name at 127.0.0.1, after which the browser takes the server for that site. A key
//! stops both, so the rules here are for a server with none. Programs other than browsers pass.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::header::{HOST, ORIGIN, RETRY_AFTER, USER_AGENT};
use axum::http::{HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};
use url::{Host, Url};

use super::App;
use super::error::ApiError;
use super::log::REQUEST_ID;

pub async fn refuse_other_pages(
    State(app): State<Arc<App>>,
    request: Request,
    next: Next,
) -> Response {
    if !app.settings.api_key.is_empty() || is_allowed(&request, &app.settings.cors_origin) {
        return next.run(request).await;
    }
    let message = "this server has no API key, so a browser may use it only from its own page, at \
                   localhost or an IP address. Name any other in --cors-origin, or set --api-key";
    ApiError::new(StatusCode::FORBIDDEN, message).into_response()
}

fn is_allowed(request: &Request, listed: &[HeaderValue]) -> bool {
    let header =
        |name: &str| request.headers().get(name).map(|value| value.to_str().unwrap_or_default());
    let listed = || listed.iter().filter_map(|origin| origin.to_str().ok());
    if listed().any(|origin| origin == "*") {
        return true;
    }
    let Some(server) =
        header(HOST.as_str()).and_then(|host| Url::parse(&format!("http://{host}")).ok())
    else {
        return header(ORIGIN.as_str()).is_none();
    };
    let Some(origin) = header(ORIGIN.as_str()) else {
        // A page's own GET has no origin.
        let is_browser = header(USER_AGENT.as_str())
            .is_some_and(|agent| agent.starts_with("Mozilla/") && !agent.contains("PowerShell"));
        let is_listed = listed()
            .any(|origin| Url::parse(origin).is_ok_and(|page| page.host() == server.host()));
        let is_reading = request.method() == Method::GET && request.uri().path() != "/health";
        return !(is_browser && is_reading) || is_listed || has_fixed_address(&server);
    };
    let Ok(page) = Url::parse(origin) else { return false };
    // A gateway may change the host, or leave out its port. The browser's own word survives that.
    let is_own = match header("sec-fetch-site") {
        Some(site) => site == "same-origin",
        None => {
            page.host() == server.host()
                && server.port().is_none_or(|port| Some(port) == page.port())
        }
    };
    // Extensions and desktop programs have schemes of their own, and the user has installed them.
    let is_installed = !["http", "https"].contains(&page.scheme());
    listed().any(|listed| listed == origin) || is_installed || is_own && has_fixed_address(&page)
}

/// Whether nobody else can make its host stand for this server.
fn has_fixed_address(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost" || name.ends_with(".localhost"),
        address => address.is_some(),
    }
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
