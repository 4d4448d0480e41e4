//! The page at `/`, built into the binary.

use std::sync::Arc;

use axum::Router;
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE};
use axum::routing::get;

use super::App;

/// The page loads nothing from elsewhere, and no text in it can become a script.
const POLICY: &str = "default-src 'self'; img-src data:; frame-src blob:; object-src blob:; base-uri 'none'; frame-ancestors 'none'";

macro_rules! asset {
    ($name:literal, $kind:literal) => {
        (concat!("/playground/", $name), $kind, include_str!($name))
    };
}

/// Each one's path, type and text.
const FILES: [(&str, &str, &str); 13] = [
    ("/", "html", include_str!("index.html")),
    asset!("style.css", "css"),
    asset!("main.js", "javascript"),
    asset!("state.js", "javascript"),
    asset!("asking.js", "javascript"),
    asset!("photo.js", "javascript"),
    asset!("dom.js", "javascript"),
    asset!("form.js", "javascript"),
    asset!("cards.js", "javascript"),
    asset!("server.js", "javascript"),
    asset!("diff.js", "javascript"),
    asset!("marks.js", "javascript"),
    asset!("snippets.js", "javascript"),
];

pub fn has(path: &str) -> bool {
    FILES.iter().any(|&(served, ..)| served == path)
}

pub fn routes() -> Router<Arc<App>> {
    FILES.into_iter().fold(Router::new(), |routes, (path, kind, text)| {
        let headers = [
            (CONTENT_TYPE, format!("text/{kind}; charset=utf-8")),
            (CONTENT_SECURITY_POLICY, POLICY.into()),
            (CACHE_CONTROL, "no-cache".into()),
        ];
        routes.route(path, get((headers, text)))
    })
}
