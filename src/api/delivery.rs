//! A request's tokens as they come from the engine. Dropping it cancels the request.

use std::sync::Arc;
use std::time::Instant;

use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc::Receiver;

use super::error::ApiError;
use super::log::{Generation, RequestLog};
use super::{App, Phase};
use crate::engine::{Event, FinishReason, Logprobs, Request, Token};
use crate::steering::Shift;

pub struct Answer {
    totals: Generation,
    events: Receiver<Event>,
    /// When each choice had its last token.
    latest: Vec<Option<Instant>>,
    /// Beams send all their tokens at the end.
    is_paced: bool,
    app: Arc<App>,
    log: Arc<RequestLog>,
}

/// One choice, as far as it has got.
#[derive(Default)]
pub struct Gathered {
    pub text: String,
    pub logprobs: Vec<Logprobs>,
    pub reason: Option<FinishReason>,
}

impl Gathered {
    pub fn add(&mut self, token: Token) {
        self.text += &token.text;
        self.logprobs.extend(token.logprobs);
        self.reason = token.finish;
    }
}

pub type Events = Vec<Result<sse::Event, axum::Error>>;

/// How an API spells a stream.
pub trait Narrator: Send + 'static {
    fn opening(&mut self) -> Events;
    fn token(&mut self, event: Event) -> Events;
    fn closing(&mut self, outcome: Result<&Generation, ApiError>) -> Events;
}

impl Answer {
    pub fn start(app: Arc<App>, request: Request, log: Arc<RequestLog>) -> Result<Self, ApiError> {
        let totals = Generation {
            steered: request.shift.as_ref().is_some_and(Shift::has_effect),
            prompt_tokens: request.prompt.tokens.len(),
            unfinished_choices: request.choices,
            ..Generation::default()
        };
        let (latest, is_paced) = (vec![None; request.choices], request.beams.is_none());
        Ok(Self {
            events: app.loaded()?.engine.submit(request),
            totals,
            latest,
            is_paced,
            app,
            log,
        })
    }

    pub async fn gather(mut self) -> Result<(Vec<Gathered>, Generation), ApiError> {
        let mut choices = Vec::from_iter(self.latest.iter().map(|_| Gathered::default()));
        while let Some(event) = self.next().await? {
            choices[event.choice].add(event.token);
        }
        Ok((choices, self.totals))
    }

    pub fn stream(self, mut narrator: impl Narrator) -> Response {
        let (opening, silence) = (narrator.opening(), self.app.settings.stream_keep_alive);
        let rest = stream::unfold(Some((self, narrator)), |state| async {
            let (mut answer, mut narrator) = state?;
            Some(match answer.next().await {
                Ok(Some(event)) => (narrator.token(event), Some((answer, narrator))),
                end => (narrator.closing(end.map(|_| &answer.totals)), None),
            })
        });
        let events = Sse::new(stream::iter(opening).chain(rest.flat_map(stream::iter)));
        let events = match silence.is_zero() {
            true => events.into_response(),
            false => events.keep_alive(KeepAlive::new().interval(silence)).into_response(),
        };
        // Without this header, nginx holds the stream back.
        ([("x-accel-buffering", "no")], events).into_response()
    }

    /// `None` once every choice has finished.
    async fn next(&mut self) -> Result<Option<Event>, ApiError> {
        if self.totals.unfinished_choices == 0 {
            return Ok(None);
        }
        let mut phase = self.app.phase.subscribe();
        let event = tokio::select! {
            biased;
            event = self.events.recv() => event.ok_or_else(|| ApiError::internal("the engine has failed"))?,
            _ = phase.wait_for(|&phase| phase == Phase::Closed) => return Err(ApiError::stopping()),
        };
        if let Some(FinishReason::TooComplex) = event.token.finish {
            let cause = "the schema became too complex to follow partway through the answer";
            return Err(ApiError::invalid("response_format", cause));
        }
        self.count(&event);
        Ok(Some(event))
    }

    fn count(&mut self, event: &Event) {
        let (totals, metrics, age) =
            (&mut self.totals, &self.app.metrics, event.at - self.log.started);
        if totals.first_token.is_none() {
            totals.first_token = Some(age);
            metrics.first_token.observe(age.as_secs_f64());
            metrics.prompt_tokens.inc_by(totals.prompt_tokens as u64);
            metrics.cache_queries.inc_by(totals.prompt_tokens as u64);
            metrics.steered.inc_by(totals.steered.into());
        }
        match self.latest[event.choice].replace(event.at) {
            Some(last) if self.is_paced => {
                metrics.between_tokens.observe((event.at - last).as_secs_f64())
            }
            // The other choices find the first one's work in the cache.
            None if event.choice == 0 => {
                totals.cached_tokens = event.cached_tokens;
                metrics.cache_hits.inc_by(event.cached_tokens as u64);
            }
            _ => {}
        }
        totals.completion_tokens += 1;
        metrics.generation_tokens.inc();
        if let Some(reason) = event.token.finish {
            totals.unfinished_choices -= 1;
            totals.preemptions += event.preemptions;
            metrics.preemptions.inc_by(event.preemptions as u64);
            metrics.finished.with_label_values(&[reason.name()]).inc();
            if totals.unfinished_choices == 0 {
                metrics.whole_request.observe(age.as_secs_f64());
            }
        }
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        let _ = self.log.generation.set(self.totals);
    }
}
