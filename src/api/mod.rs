//! The HTTP interface, as OpenAI's clients expect it.

mod access;
mod admission;
mod app;
mod body;
mod chat;
mod connections;
mod delivery;
mod error;
mod images;
mod log;
mod logprobs;
mod metrics;
mod models;
mod origins;
mod playground;
mod prepare;
mod request;
mod responses;
mod settings;
mod start;
mod tokenize;
mod verify;

use std::sync::Arc;

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, StatusCode, Uri};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use serde_json::{Value, json};

pub use app::{App, Phase};
pub use connections::Connections;
use error::ApiError;
pub use settings::Settings;

const ROUTES: &str = "This server has /v1/chat/completions, /v1/responses, /v1/completions, \
                      /v1/models, /verify, /tokenize, /health, /metrics and /openapi.json";

fn router(app: Arc<App>) -> Router {
    let description = ([(CONTENT_TYPE, "application/json")], include_str!("openapi.json"));
    let front = if app.settings.playground {
        playground::routes()
    } else {
        Router::new().route("/", get(ROUTES))
    };
    let routes = front
        .route("/health", get(health))
        .route("/metrics", get(metrics::report))
        .route("/openapi.json", get(description))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*id}", get(models::retrieve))
        .route("/v1/chat/completions", post(chat::complete))
        .route("/v1/responses", post(responses::create))
        .route("/v1/completions", post(chat::text::complete))
        .route("/verify", post(verify::verify))
        .route("/tokenize", post(tokenize::tokenize))
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn_with_state(app.clone(), access::require_key))
        .layer(middleware::from_fn_with_state(app.clone(), origins::refuse_other_pages));
    origins::allow_origins(routes, &app.settings.cors_origin)
        .layer(middleware::from_fn_with_state(app.clone(), log::record))
        .with_state(app)
}

async fn health(State(app): State<Arc<App>>) -> Result<Json<Value>, ApiError> {
    app.admitting().map(|_| Json(json!({"status": "ok"})))
}

async fn no_route(uri: Uri) -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, format!("{} is not offered. {ROUTES}", uri.path()))
        .logged_as("there is no such route")
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
        .logged_as("the route takes another method")
}

fn unix_time() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
