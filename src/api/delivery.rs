//! Takes an answer to its client, whole or as a stream, and counts it for the log and the metrics.
//! Dropping a delivery cancels the answer.

use std::sync::Arc;
use std::time::Instant;

use axum::http::StatusCode;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};

use super::error::ApiError;
use super::log::{Generation, RequestLog};
use super::metrics::Finished;
use super::start::Reply;
use super::{App, Phase};
use crate::engine::FinishReason;
use crate::service::{Answer, Failure, Said, Update};
use crate::steering::{Layers, Shift};

pub struct Delivery {
    totals: Generation,
    answer: Answer,
    /// When each choice had its last token.
    latest: Vec<Option<Instant>>,
    /// How many tokens each choice has had.
    generated: Vec<usize>,
    /// When the engine began on the choice whose update came first.
    began: Option<Instant>,
    is_paced: bool,
    with_thought: bool,
    app: Arc<App>,
    log: Arc<RequestLog>,
}

pub type Events = Vec<Result<sse::Event, axum::Error>>;

/// How an API spells a stream.
pub trait Narrator: Send + 'static {
    fn opening(&mut self) -> Events;
    fn update(&mut self, update: Update) -> Events;
    fn closing(&mut self, outcome: Result<&Generation, ApiError>) -> Events;
}

impl Delivery {
    pub fn new(app: Arc<App>, answer: Answer, reply: &Reply, log: Arc<RequestLog>) -> Self {
        let shift = reply.shift.as_ref().filter(|shift| shift.has_effect());
        if let Some(Shift { name, strengths, layers, .. }) = shift {
            let layers = layers.map(|Layers(first, last)| format!(", in layers {first} to {last}"));
            let _ =
                log.steering.set(format!("{name} at {strengths}{}", layers.unwrap_or_default()));
        }
        let totals = Generation {
            steered: shift.is_some(),
            prompt_tokens: reply.prompt_tokens,
            unfinished_choices: reply.choices,
            ..Generation::default()
        };
        let latest = vec![None; reply.choices];
        Self {
            totals,
            answer,
            latest,
            generated: vec![0; reply.choices],
            began: None,
            is_paced: reply.is_paced,
            with_thought: reply.with_thought,
            app,
            log,
        }
    }

    pub async fn gather(mut self) -> Result<(Vec<Said>, Generation), ApiError> {
        let mut choices = Vec::from_iter(self.latest.iter().map(|_| Said::default()));
        while let Some(update) = self.next().await? {
            choices[update.choice].add(update.said);
        }
        Ok((choices, self.totals))
    }

    pub fn stream(self, mut narrator: impl Narrator) -> Response {
        let opening = narrator.opening();
        let silence = self.app.settings.stream_keep_alive;
        let rest = stream::unfold(Some((self, narrator)), |state| async {
            let (mut delivery, mut narrator) = state?;
            Some(match delivery.next().await {
                Ok(Some(update)) => (narrator.update(update), Some((delivery, narrator))),
                end => (narrator.closing(end.map(|_| &delivery.totals)), None),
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
    async fn next(&mut self) -> Result<Option<Update>, ApiError> {
        let update =
            self.wait().await.inspect_err(|error| _ = self.log.failure.set(error.reason()))?;
        self.totals.check_work = self.answer.check_work();
        let Some(mut update) = update else { return Ok(None) };
        self.count(&update);
        if !self.with_thought {
            update.said.thought.clear();
        }
        Ok(Some(update))
    }

    async fn wait(&mut self) -> Result<Option<Update>, ApiError> {
        let mut phase = self.app.phase.subscribe();
        let limit =
            self.app.settings.max_request_time.filter(|_| self.totals.unfinished_choices > 0);
        let deadline = self.log.started + limit.unwrap_or_default();
        let update = tokio::select! {
            biased;
            () = tokio::time::sleep_until(deadline.into()), if limit.is_some() => {
                return Err(ApiError::out_of_time(limit.unwrap_or_default()));
            }
            update = self.answer.next() => update,
            _ = phase.wait_for(|&phase| phase == Phase::Closed) => return Err(ApiError::stopping()),
        };
        update.map_err(|failure| match failure {
            Failure::Engine(_) => ApiError::internal("the engine has failed"),
            Failure::TooComplex => ApiError::new(StatusCode::BAD_REQUEST, failure.to_string()),
        })
    }

    fn count(&mut self, update: &Update) {
        let totals = &mut self.totals;
        let metrics = &self.app.metrics;
        let age = update.at - self.log.started;
        if totals.first_token.is_none() {
            totals.first_token = Some(age);
            metrics.first_token.observe(age.as_secs_f64());
            metrics.prompt_tokens.inc_by(totals.prompt_tokens as u64);
            metrics.cache_queries.inc_by(totals.prompt_tokens as u64);
            metrics.steered.inc_by(totals.steered.into());
        }
        if let Some(verification) = &update.said.verification {
            metrics.count_objects(verification);
        }
        let latest = &mut self.latest[update.choice];
        let last = *latest;
        if update.said.tokens > 0 {
            *latest = Some(update.at);
        }
        match last {
            Some(last) if self.is_paced && update.said.tokens > 0 => {
                let gap = (update.at - last).as_secs_f64();
                metrics.between_tokens.observe(gap);
            }
            // Only the first choice counts, since the others find its work in the prefix cache.
            None if update.choice == 0 => {
                totals.cached_tokens = update.cached_tokens;
                metrics.cache_hits.inc_by(update.cached_tokens as u64);
            }
            _ => {}
        }
        let began = *self.began.get_or_insert(update.began);
        self.generated[update.choice] += update.said.tokens;
        totals.completion_tokens += update.said.tokens;
        totals.thought_tokens += update.said.thought_tokens;
        metrics.generation_tokens.inc_by(update.said.tokens as u64);
        if let Some(reason) = update.said.finish {
            totals.unfinished_choices -= 1;
            if matches!(totals.finish, None | Some(FinishReason::Stop | FinishReason::Calls)) {
                totals.finish = Some(reason);
            }
            totals.preemptions += update.preemptions;
            metrics.preemptions.inc_by(update.preemptions as u64);
            metrics.finished.with_label_values(&[reason.name()]).inc();
            if totals.unfinished_choices == 0 {
                let arrived = self.log.started;
                metrics.count_request(&Finished {
                    first_token: totals
                        .first_token
                        .filter(|_| self.is_paced)
                        .map(|age| arrived + age),
                    ended: update.at,
                    prompt_tokens: totals.prompt_tokens,
                    generated: &self.generated,
                    arrived,
                    began,
                });
            }
        }
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        let _ = self.log.generation.set(self.totals);
    }
}
