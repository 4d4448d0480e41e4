//! An answer as it grows, in the form that every front end reads.

use std::sync::Arc;
use std::time::Instant;

use futures_util::stream::{self, BoxStream, StreamExt};
use tokio::sync::mpsc::Receiver;

use super::Service;
use super::calls::CallPart;
use super::check::{CheckWork, Checker, Marker, Treatment};
use crate::engine::{Event, FinishReason, Logprobs, Request, Token};
use crate::verify::Verification;

pub(super) type Updates = BoxStream<'static, Result<Update, Failure>>;

/// Dropping it cancels all its work.
pub struct Answer {
    choices: usize,
    updates: Updates,
    checker: Option<Arc<Checker>>,
}

/// What is added to one choice, with that choice's counts so far.
pub struct Update {
    pub choice: usize,
    pub said: Said,
    pub cached_tokens: usize,
    pub preemptions: usize,
    /// When the engine began on that choice.
    pub began: Instant,
    pub at: Instant,
}

/// A choice, or a stretch of one.
#[derive(Default)]
pub struct Said {
    pub thought: String,
    pub text: String,
    pub calls: Vec<CallPart>,
    /// The raw text of calls. `read_calls` turns it into `calls`, so a front end never sees any.
    pub call_text: String,
    pub tokens: usize,
    /// These are counted in `tokens` too.
    pub thought_tokens: usize,
    pub logprobs: Vec<Logprobs>,
    pub verification: Option<Verification>,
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
        self.thought += &next.thought;
        self.text += &next.text;
        self.call_text += &next.call_text;
        next.calls.into_iter().for_each(|part| part.add_to(&mut self.calls));
        self.tokens += next.tokens;
        self.thought_tokens += next.thought_tokens;
        self.logprobs.extend(next.logprobs);
        if let Some(verification) = next.verification {
            self.verification.get_or_insert_default().add(verification);
        }
        self.finish = next.finish;
    }
}

impl From<Token> for Said {
    fn from(Token { text, call_text, thought, logprobs, finish, .. }: Token) -> Self {
        Self {
            thought_tokens: thought.is_some().into(),
            thought: thought.unwrap_or_default(),
            text,
            call_text,
            tokens: 1,
            logprobs: Vec::from_iter(logprobs),
            finish,
            ..Self::default()
        }
    }
}

impl From<Event> for Update {
    fn from(Event { choice, token, cached_tokens, preemptions, began, at, .. }: Event) -> Self {
        Self { choice, said: token.into(), cached_tokens, preemptions, began, at }
    }
}

impl Answer {
    pub(super) fn new(
        updates: Updates,
        choices: usize,
        check: Option<(Arc<Checker>, Treatment)>,
    ) -> Self {
        let Some((checker, treatment)) = check else {
            return Self { choices, updates, checker: None };
        };
        let updates = Marker::start(updates, choices, checker.clone(), treatment);
        Self { choices, updates, checker: Some(checker) }
    }

    /// What the check has cost so far, if the answer has one.
    pub fn check_work(&self) -> Option<CheckWork> {
        self.checker.as_ref().map(|checker| *checker.asker.work())
    }

    /// `None` once every choice has finished. It is cancel-safe: dropping the future loses nothing.
    pub async fn next(&mut self) -> Result<Option<Update>, Failure> {
        self.updates.next().await.transpose()
    }

    /// Waits for the end, and returns each choice whole.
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

    /// Must be called only while some choice is unfinished.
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

    /// How many tokens have been made and not taken yet.
    pub fn unread(&self) -> usize {
        self.events.len()
    }

    /// A stream with one update for each token.
    pub fn updates(self) -> Updates {
        let next = async |mut running: Self| match running.unfinished_choices {
            0 => Ok(None),
            _ => Ok(Some((running.next().await?.into(), running))),
        };
        stream::try_unfold(self, next).boxed()
    }
}
