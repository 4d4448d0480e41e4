//! An answer as it grows, in the form that every front end reads.

use std::sync::Arc;
use std::time::Instant;

use futures_util::stream::{self, BoxStream, StreamExt};
use tokio::sync::mpsc::Receiver;

use super::{Job, Service};
use crate::engine::{Event, FinishReason, Logprobs, Request, Token};

/// Dropping it cancels all its work.
pub struct Answer {
    choices: usize,
    updates: BoxStream<'static, Result<Update, Failure>>,
}

/// What is added to one choice, with that choice's counts so far.
pub struct Update {
    pub choice: usize,
    pub said: Said,
    pub cached_tokens: usize,
    pub preemptions: usize,
    pub at: Instant,
}

/// A choice, or a stretch of one.
#[derive(Default)]
pub struct Said {
    pub text: String,
    pub tokens: usize,
    pub logprobs: Vec<Logprobs>,
    pub finish: Option<FinishReason>,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Engine(String),
    #[error("the schema became too complex to follow partway through the answer")]
    TooComplex,
}

impl Said {
    pub fn add(&mut self, next: Self) {
        self.text += &next.text;
        self.tokens += next.tokens;
        self.logprobs.extend(next.logprobs);
        self.finish = next.finish;
    }
}

impl From<Token> for Said {
    fn from(Token { text, logprobs, finish, .. }: Token) -> Self {
        Self { text, tokens: 1, logprobs: Vec::from_iter(logprobs), finish }
    }
}

impl From<Event> for Update {
    fn from(Event { choice, token, cached_tokens, preemptions, at }: Event) -> Self {
        Self { choice, said: token.into(), cached_tokens, preemptions, at }
    }
}

impl Answer {
    pub(super) fn new(job: &Job, request: Request) -> Self {
        Self { choices: request.choices, updates: Running::new(&job.service, request).updates() }
    }

    /// `None` once every choice has finished. Nothing is lost if the wait is given up.
    pub async fn next(&mut self) -> Result<Option<Update>, Failure> {
        self.updates.next().await.transpose()
    }

    /// Each choice, whole.
    pub async fn gather(mut self) -> Result<Vec<Said>, Failure> {
        let mut choices = Vec::from_iter((0..self.choices).map(|_| Said::default()));
        while let Some(update) = self.next().await? {
            choices[update.choice].add(update.said);
        }
        Ok(choices)
    }
}

/// One request in the engine. Dropping it cancels the request.
pub(super) struct Running {
    service: Arc<Service>,
    events: Receiver<Event>,
    unfinished_choices: usize,
}

impl Running {
    pub fn new(service: &Arc<Service>, request: Request) -> Self {
        let unfinished_choices = request.choices;
        Self {
            events: service.engine.submit(request),
            service: service.clone(),
            unfinished_choices,
        }
    }

    /// Some choice must be unfinished.
    pub async fn next(&mut self) -> Result<Event, Failure> {
        let event = self.events.recv().await;
        let event =
            event.ok_or_else(|| Failure::Engine(self.service.engine.failure().to_string()))?;
        match event.token.finish {
            Some(FinishReason::TooComplex) => return Err(Failure::TooComplex),
            Some(_) => self.unfinished_choices -= 1,
            None => {}
        }
        Ok(event)
    }

    /// One for each token.
    pub fn updates(self) -> BoxStream<'static, Result<Update, Failure>> {
        let next = async |mut running: Self| match running.unfinished_choices {
            0 => Ok(None),
            _ => Ok(Some((running.next().await?.into(), running))),
        };
        stream::try_unfold(self, next).boxed()
    }
}
