//! Puts a yes-or-no question about an answer's pictures to the model.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use futures_util::future::try_join_all;
use serde::Serialize;
use tokio::sync::Semaphore;

use super::answer::Running;
use super::{Conversation, Failure, Service};
use crate::engine::{Request, Sampling, Stopping, Ticket};
use crate::prompt::{Arrangement, Detail, Message, Picture, Prompt, PromptError};
use crate::verify::{Name, log_odds_of_yes};

/// How many of the likeliest tokens are read. It is the most that `top_logprobs` allows, so a
/// client can work out the same confidence.
const ALTERNATIVES: usize = Sampling::MOST_ALTERNATIVES;

/// Questions go ahead of other clients' requests, so one request has only this many at a time.
const QUESTIONS_AT_ONCE: usize = 16;

pub struct Asker {
    service: Arc<Service>,
    pictures: Vec<Arc<Arrangement>>,
    cache_salt: Option<String>,
    permits: Semaphore,
    work: Mutex<CheckWork>,
}

/// What a check has cost, beyond the answer that was sent.
#[derive(Clone, Copy, Default, Serialize)]
pub struct CheckWork {
    pub questions: usize,
    /// The questions' tokens that were computed, which leaves out those found in the prefix cache.
    pub question_tokens: usize,
    /// Tokens that were generated and never sent.
    pub discarded_tokens: usize,
}

impl Service {
    /// For each question, the confidence that a check of the conversation's pictures would give.
    pub async fn confidences(
        self: &Arc<Self>,
        conversation: &Conversation,
        questions: impl IntoIterator<Item = String>,
    ) -> anyhow::Result<HashMap<String, f64>> {
        let asker = Asker::new(self, &conversation.pictures, None)?;
        let calibration = self.catalog().checks.calibration;
        let ask = async |question: String| {
            let log_odds = asker.ask(&question, Arc::new(())).await?;
            anyhow::Ok((question, calibration.confidence(log_odds)))
        };
        Ok(HashMap::from_iter(try_join_all(questions.into_iter().map(ask)).await?))
    }
}

impl Asker {
    pub fn new(
        service: &Arc<Service>,
        pictures: &[Arc<Arrangement>],
        cache_salt: Option<String>,
    ) -> Result<Self, PromptError> {
        let asker = Self {
            service: service.clone(),
            pictures: pictures.into(),
            cache_salt,
            permits: Semaphore::new(QUESTIONS_AT_ONCE),
            work: Mutex::default(),
        };
        // Every question must fit the context. A name has at most one token for each of its bytes.
        let shortest = Name::parse("a").expect("it is a name").question();
        for picture in pictures {
            let tokens = asker.prompt(picture, &shortest)?.tokens.len();
            service.prompter.check_length(tokens + Name::LONGEST)?;
        }
        Ok(asker)
    }

    pub fn work(&self) -> MutexGuard<'_, CheckWork> {
        self.work.lock().expect("nothing panics while it is held")
    }

    /// The highest log-odds of yes that any picture gives.
    pub async fn ask(&self, question: &str, ticket: Ticket) -> Result<f64, Failure> {
        let _permit = self.permits.acquire().await;
        let mut highest = f64::MIN;
        for picture in &self.pictures {
            highest = highest.max(self.ask_about(picture, question, &ticket).await?);
        }
        Ok(highest)
    }

    /// A question is never steered, so it shares the picture's blocks.
    async fn ask_about(
        &self,
        picture: &Arc<Arrangement>,
        question: &str,
        ticket: &Ticket,
    ) -> Result<f64, Failure> {
        let prompt = self.prompt(picture, question).map_err(|error| {
            Failure::Engine(format!("a check's question cannot be asked: {error}"))
        })?;
        let tokens = prompt.tokens.len();
        let request = Request {
            sampling: Sampling { top_logprobs: Some(ALTERNATIVES), ..Sampling::GREEDY },
            cache_salt: self.cache_salt.clone(),
            ticket: ticket.clone(),
            is_follow_up: true,
            ..Request::greedy(prompt, None, Stopping::after(1))
        };
        let event = Running::new(&self.service, request).next().await?;

        let mut work = self.work();
        work.questions += 1;
        work.question_tokens += tokens - event.cached_tokens;
        let vocabulary = &self.service.prompter.vocabulary;
        let likeliest = event.token.logprobs.expect("they were asked for").top;
        let spell = |(token, logprob)| (vocabulary.text(token).into_owned(), logprob);
        Ok(log_odds_of_yes(&Vec::from_iter(likeliest.into_iter().map(spell))))
    }

    fn prompt(&self, picture: &Arc<Arrangement>, question: &str) -> Result<Prompt, PromptError> {
        let picture = Picture::Arranged(picture.clone());
        self.service.prompter.prepare(&[Message::about(picture, Detail::default(), question)])
    }
}
