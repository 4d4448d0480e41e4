//! One line for each request. It never holds a prompt, an image or an answer.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use axum::extract::{Request, State};
use axum::http::{HeaderName, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use serde_json::{Value, json};

use super::App;
use super::error::Reason;
use crate::engine::FinishReason;
use crate::service::CheckWork;

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

/// The status that nginx logs for a client that left before the response.
const CLIENT_LEFT: u16 = 499;

/// The most that is logged of an id or a path, so that a client cannot fill the log with them.
const LONGEST_TEXT: usize = 256;

/// Writes its line when it is dropped, which for a stream is after the last chunk.
pub struct RequestLog {
    pub started: Instant,
    pub generation: OnceLock<Generation>,
    /// The directions and strengths, if the request is steered.
    pub steering: OnceLock<String>,
    pub failure: OnceLock<Reason>,
    id: String,
    method: Method,
    path: String,
    status: OnceLock<StatusCode>,
}

#[derive(Clone, Copy, Default)]
pub struct Generation {
    pub steered: bool,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    /// These are counted in `completion_tokens` too.
    pub thought_tokens: usize,
    pub preemptions: usize,
    pub first_token: Option<Duration>,
    pub unfinished_choices: usize,
    /// How the choices have finished so far. If one was cut short, its reason wins.
    pub finish: Option<FinishReason>,
    pub check_work: Option<CheckWork>,
}

impl Generation {
    /// Adds what a check has cost, if there was one, to an API's `usage`.
    pub fn with_check_work(&self, mut usage: Value) -> Value {
        if let Some(work) = self.check_work {
            usage["verification"] = json!(work);
        }
        usage
    }
}

pub async fn record(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Response {
    let given = request
        .headers()
        .get(REQUEST_ID)
        .and_then(|id| id.to_str().ok())
        .filter(|id| id.len() <= LONGEST_TEXT);
    let log = Arc::new(RequestLog {
        started: Instant::now(),
        generation: OnceLock::new(),
        steering: OnceLock::new(),
        failure: OnceLock::new(),
        id: given.map_or_else(|| uuid::Uuid::new_v4().simple().to_string(), String::from),
        method: request.method().clone(),
        path: request.uri().path().chars().take(LONGEST_TEXT).collect(),
        status: OnceLock::new(),
    });
    request.extensions_mut().insert(log.clone());
    let mut response = next.run(request).await;
    let _ = log.status.set(response.status());
    if let Some(reason) = response.extensions_mut().remove() {
        let _ = log.failure.set(reason);
    }
    if !log.is_probe() {
        app.metrics.count_response(response.status());
    }
    if let Ok(id) = HeaderValue::from_str(&log.id) {
        response.headers_mut().insert(REQUEST_ID, id);
    }
    response
}

impl RequestLog {
    /// Probes are logged only at debug level, and not counted, since they would drown the rest.
    fn is_probe(&self) -> bool {
        ["/health", "/metrics"].contains(&&*self.path)
    }
}

impl Drop for RequestLog {
    fn drop(&mut self) {
        let Self { id, method, path, .. } = &*self;
        let status = self.status.get().map_or(CLIENT_LEFT, StatusCode::as_u16);
        if self.is_probe() {
            return tracing::debug!(id, status, "{method} {path}");
        }
        let generation = self.generation.get();
        tracing::info!(
            id,
            status,
            reason = self.failure.get().map(|Reason(text)| text),
            finish_reason = generation.and_then(|g| g.finish).map(FinishReason::name),
            steered = generation.map(|g| g.steered),
            steering = self.steering.get(),
            prompt_tokens = generation.map(|g| g.prompt_tokens),
            cached_tokens = generation.map(|g| g.cached_tokens),
            completion_tokens = generation.map(|g| g.completion_tokens),
            questions = generation.and_then(|g| g.check_work).map(|work| work.questions),
            preemptions = generation.map(|g| g.preemptions),
            finished = generation.map(|g| g.unfinished_choices == 0),
            first_token_ms =
                generation.and_then(|g| g.first_token).map(|time| time.as_millis() as u64),
            total_ms = self.started.elapsed().as_millis() as u64,
            "{method} {path}"
        );
    }
}
