//! Asks the model whether the objects that an answer names are in its pictures.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared, try_join_all};
use serde::Serialize;

use super::answer::Running;
use super::{Catalog, Failure, Service};
use crate::engine::{Request, Sampling, Stopping, Ticket};
use crate::prompt::{Arrangement, Detail, Message, Picture, Prompt, PromptError};
use crate::verify::{Checked, Finder, Mention, Name, Names, Verify, log_odds_of_yes};

/// As many as a client can ask for, so that it can work out the same confidence.
const ALTERNATIVES: usize = 20;

/// One for a request, shared by its choices.
pub struct Checker {
    service: Arc<Service>,
    catalog: Arc<Catalog>,
    pictures: Vec<Arc<Arrangement>>,
    own_names: Names,
    threshold: f64,
    cache_salt: Option<String>,
    /// By question, so that each is asked once.
    confidences: Mutex<HashMap<String, Confidence>>,
    work: Arc<Mutex<CheckWork>>,
}

type Confidence = Shared<BoxFuture<'static, Result<f64, Failure>>>;

/// What a check has cost, beyond the answer that was sent.
#[derive(Clone, Copy, Default, Serialize)]
pub struct CheckWork {
    pub questions: usize,
    /// Those that were computed, and so not those that the prefix cache had.
    pub question_tokens: usize,
    /// Generated, and never sent.
    pub discarded_tokens: usize,
}

/// A mention, with what the model says of it.
pub struct Judged {
    pub mention: Mention,
    pub checked: Checked,
}

impl Checker {
    pub fn new(
        service: &Arc<Service>,
        catalog: &Arc<Catalog>,
        pictures: &[Arc<Arrangement>],
        verify: &Verify,
        cache_salt: Option<String>,
    ) -> Result<Self, PromptError> {
        // Any question must fit the context, and a byte is at most a token.
        for picture in pictures {
            let name = Name::parse("a").expect("it is a name");
            let tokens = question_about(service, picture, &name.question())?.tokens.len();
            service.prompter.check_length(tokens + Name::LONGEST)?;
        }
        Ok(Self {
            service: service.clone(),
            catalog: catalog.clone(),
            pictures: pictures.into(),
            own_names: verify.names().expect("they were checked"),
            threshold: verify.threshold,
            cache_salt,
            confidences: Mutex::default(),
            work: Arc::default(),
        })
    }

    pub fn work(&self) -> MutexGuard<'_, CheckWork> {
        lock(&self.work)
    }

    /// The questions are asked at once, whenever the result is awaited. `start` is how many code
    /// points of its choice come before the sentence.
    pub fn check(
        &self,
        sentence: &str,
        start: usize,
        ticket: &Ticket,
    ) -> impl Future<Output = Result<Vec<Judged>, Failure>> + use<> {
        let lists = [&self.own_names, &self.catalog.checks.names, Names::built_in()];
        let threshold = self.threshold;
        let judge = |mention: Mention| {
            let confidence = self.confidence(&mention.name, ticket);
            let text = sentence[mention.span.clone()].to_owned();
            let start = start + sentence[..mention.span.start].chars().count();
            let end = start + text.chars().count();
            async move {
                let confidence = confidence.await?;
                let supported = confidence >= threshold;
                Ok(Judged { mention, checked: Checked { text, start, end, confidence, supported } })
            }
        };
        try_join_all(Vec::from_iter(Finder(&lists).find(sentence).into_iter().map(judge)))
    }

    /// The highest that any picture gives.
    fn confidence(&self, name: &Name, ticket: &Ticket) -> Confidence {
        let calibration = self.catalog.checks.calibration;
        let ask_all = |question: &String| {
            let ask = |picture| self.ask(picture, question, ticket);
            let answers = try_join_all(Vec::from_iter(self.pictures.iter().map(ask)));
            let highest = async move { Ok(answers.await?.into_iter().fold(f64::MIN, f64::max)) };
            highest.map(move |own| own.map(|own| calibration.confidence(own))).boxed().shared()
        };
        lock(&self.confidences).entry(name.question()).or_insert_with_key(ask_all).clone()
    }

    /// Gives the log-odds of yes. A question is never steered, so it shares the picture's blocks.
    fn ask(
        &self,
        picture: &Arc<Arrangement>,
        question: &str,
        ticket: &Ticket,
    ) -> impl Future<Output = Result<f64, Failure>> + use<> {
        let submit = |prompt: Prompt| {
            let tokens = prompt.tokens.len();
            let request = Request {
                sampling: Sampling { top_logprobs: Some(ALTERNATIVES), ..Sampling::GREEDY },
                cache_salt: self.cache_salt.clone(),
                ticket: ticket.clone(),
                is_follow_up: true,
                ..Request::greedy(prompt, None, Stopping::after(1))
            };
            (Running::new(&self.service, request), tokens)
        };
        let submitted = question_about(&self.service, picture, question).map(submit);
        let (vocabulary, work) = (self.service.prompter.vocabulary.clone(), self.work.clone());
        async move {
            let (mut running, tokens) = submitted.map_err(|error| {
                Failure::Engine(format!("a check's question cannot be asked: {error}"))
            })?;
            let event = running.next().await?;
            let mut work = lock(&work);
            work.questions += 1;
            work.question_tokens += tokens - event.cached_tokens;
            let likeliest = event.token.logprobs.expect("they were asked for").top;
            let spell = |(token, logprob)| (vocabulary.text(token).into_owned(), logprob);
            Ok(log_odds_of_yes(&Vec::from_iter(likeliest.into_iter().map(spell))))
        }
    }
}

fn question_about(
    service: &Service,
    picture: &Arc<Arrangement>,
    question: &str,
) -> Result<Prompt, PromptError> {
    let picture = Picture::Arranged(picture.clone());
    service.prompter.prepare(&[Message::about(picture, Detail::default(), question)])
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("nothing panics while it is held")
}
