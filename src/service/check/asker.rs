//! Puts a check's questions to the model. None is steered, so all share the pictures' blocks.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use futures_util::future::try_join_all;
use serde::Serialize;
use tokio::sync::{OnceCell, Semaphore};

use crate::engine::{Event, FinishReason, Request, Sampling, Stopping, Ticket};
use crate::prompt::{Arrangement, Detail, Message, Picture, Prompt, PromptError, ThoughtEnd};
use crate::service::answer::Running;
use crate::service::{Conversation, Failure, Service};
use crate::verify::claims::Rereading;
use crate::verify::{Name, log_odds_of_yes};

/// How many of the likeliest tokens are read. It is the most that `top_logprobs` allows, so a
/// client can work out the same confidence.
const ALTERNATIVES: usize = Sampling::MOST_ALTERNATIVES;

/// Questions go ahead of other clients' requests, so one request has only this many at a time.
const QUESTIONS_AT_ONCE: usize = 16;

const MOST_TOKENS_IN_A_READING: usize = 96;

pub struct Asker {
    pub service: Arc<Service>,
    pub pictures: Vec<Arc<Arrangement>>,
    pub ticket: Ticket,
    /// Until the engine has begun on the request, its questions wait their turn like any other.
    pub has_begun: AtomicBool,
    prompt: Arc<Prompt>,
    thought_end: Option<ThoughtEnd>,
    cache_salt: Option<String>,
    permits: Semaphore,
    work: Mutex<CheckWork>,
    log_odds: Replies<Option<f64>>,
    readings: Replies<Option<Reading>>,
}

/// By the question and its picture, so that each is asked only once.
type Replies<T> = Mutex<HashMap<(String, usize), Arc<OnceCell<T>>>>;

/// What a check has cost, beyond the answer that was sent.
#[derive(Clone, Copy, Default, Serialize)]
pub struct CheckWork {
    pub questions: usize,
    /// The questions' tokens that were computed, which leaves out those found in the prefix cache.
    pub question_tokens: usize,
    /// Tokens that were generated and never sent.
    pub discarded_tokens: usize,
}

/// The reply to a yes-or-no question.
#[derive(Clone, Copy)]
pub struct Opinion {
    pub log_odds: f64,
    pub picture: usize,
}

/// A value that the model has read when asked for it by name.
#[derive(Clone)]
pub struct Reading {
    pub text: String,
    /// That of its least likely token.
    pub probability: f64,
}

impl Service {
    /// For each question, the confidence that a check of the conversation's pictures would give.
    pub async fn confidences(
        self: &Arc<Self>,
        conversation: &Conversation,
        questions: impl IntoIterator<Item = String>,
    ) -> anyhow::Result<HashMap<String, f64>> {
        let asker = Asker::new(self, conversation, None)?;
        let curve = self.catalog().checks.calibration.objects;
        let ask = async |question: String| {
            let log_odds =
                asker.ask(&question, None).await?.map_or(0.0, |opinion| opinion.log_odds);
            anyhow::Ok((question, curve.confidence(log_odds)))
        };
        Ok(HashMap::from_iter(try_join_all(questions.into_iter().map(ask)).await?))
    }
}

impl Asker {
    pub fn new(
        service: &Arc<Service>,
        conversation: &Conversation,
        cache_salt: Option<String>,
    ) -> Result<Self, PromptError> {
        let asker = Self {
            service: service.clone(),
            pictures: conversation.pictures.clone(),
            ticket: Arc::new(()),
            has_begun: true.into(),
            prompt: conversation.prompt.clone(),
            thought_end: conversation.thought_end,
            cache_salt,
            permits: Semaphore::new(QUESTIONS_AT_ONCE),
            work: Mutex::default(),
            log_odds: Mutex::default(),
            readings: Mutex::default(),
        };
        // Every object's question must fit the context. A name has at most one token for each byte.
        let shortest = Name::parse("a").expect("it is a name").question();
        for picture in 0..asker.pictures.len() {
            let tokens = asker.prompt(picture, &shortest)?.tokens.len();
            service.prompter.check_length(tokens + Name::LONGEST)?;
        }
        Ok(asker)
    }

    pub fn work(&self) -> MutexGuard<'_, CheckWork> {
        self.work.lock().expect("nothing panics while it is held")
    }

    /// Asks about one picture, or else about each, and the highest log-odds of yes count. `None` if
    /// the model says neither yes nor no, or the question does not fit the context.
    pub async fn ask(
        &self,
        question: &str,
        picture: Option<usize>,
    ) -> Result<Option<Opinion>, Failure> {
        let mut best: Option<Opinion> = None;
        for picture in picture.map_or(0..self.pictures.len(), |index| index..index + 1) {
            let reply = once(&self.log_odds, question, picture, self.ask_about(picture, question));
            if let Some(log_odds) = reply.await?
                && best.is_none_or(|best| log_odds > best.log_odds)
            {
                best = Some(Opinion { log_odds, picture });
            }
        }
        Ok(best)
    }

    async fn ask_about(&self, picture: usize, question: &str) -> Result<Option<f64>, Failure> {
        let Ok(prompt) = self.prompt(picture, question) else { return Ok(None) };
        let mut request = Request::greedy(prompt, None, Stopping::after(1));
        request.sampling.top_logprobs = Some(ALTERNATIVES);
        let reply = self.run(request).await?.remove(0).token;
        let vocabulary = &self.service.prompter.vocabulary;
        let likeliest = reply.logprobs.expect("they were asked for").top;
        let spell = |(token, logprob)| (vocabulary.text(token).into_owned(), logprob);
        Ok(log_odds_of_yes(&Vec::from_iter(likeliest.into_iter().map(spell))))
    }

    /// `None` if the model gives no value, or does not come to its end.
    pub async fn read(
        &self,
        rereading: &Rereading,
        picture: usize,
    ) -> Result<Option<Reading>, Failure> {
        once(&self.readings, &rereading.question, picture, self.read_anew(rereading, picture)).await
    }

    async fn read_anew(
        &self,
        rereading: &Rereading,
        picture: usize,
    ) -> Result<Option<Reading>, Failure> {
        let prompter = &self.service.prompter;
        let Ok(prompt) = self.prompt(picture, &rereading.question) else { return Ok(None) };
        let Ok(answer_start) = prompter.answer_start(&prompt, &rereading.reply_start) else {
            return Ok(None);
        };
        let room = prompter.context_length - prompt.tokens.len() - answer_start.len();
        let stopping = Stopping {
            tokens: prompter.vocabulary.turn_ends.iter().copied().collect(),
            strings: vec!["\"".into()],
            ..Stopping::after(room.min(MOST_TOKENS_IN_A_READING))
        };
        let mut request = Request { answer_start, ..Request::greedy(prompt, None, stopping) };
        request.sampling.top_logprobs = Some(0);
        let tokens = Vec::from_iter(self.run(request).await?.into_iter().map(|event| event.token));
        self.work().discarded_tokens += tokens.len();

        let (last, of_value) = tokens.split_last().expect("a reply has a token");
        let text = String::from_iter(tokens.iter().map(|token| &*token.text));
        let text = text.trim().trim_end_matches(['.', ',']).to_owned();
        let logprobs =
            of_value.iter().flat_map(|token| &token.logprobs).map(|logprobs| logprobs.chosen.1);
        let probability = f64::from(logprobs.fold(0.0, f32::min)).exp();
        let is_whole = matches!(last.finish, Some(FinishReason::Stop)) && !text.is_empty();
        Ok(is_whole.then_some(Reading { text, probability }))
    }

    /// The bytes and the log-probability of each token of `text`, as the answer to the request's own
    /// prompt. `None` if it does not fit the context.
    pub async fn score(&self, text: &str) -> Result<Option<Vec<(Range<usize>, f32)>>, Failure> {
        let prompter = &self.service.prompter;
        let Ok(tokens) = prompter.vocabulary.encode_text(text) else { return Ok(None) };
        let empty_thought = self.thought_end.iter().flat_map(|end| [end.tag, end.blank_line]);
        let answer_start = Vec::from_iter(empty_thought.chain(tokens.iter().copied()));
        if prompter.check_length(self.prompt.tokens.len() + answer_start.len()).is_err() {
            return Ok(None);
        }
        let plain = Request::greedy(self.prompt.clone(), None, Stopping::after(1));
        let request = Request { answer_start, scores_start: true, ..plain };
        let logprobs = self.run(request).await?.remove(0).start_logprobs;
        // From the end, since some tokenizers put a space before the text.
        let mut end = text.len();
        let scored =
            tokens.iter().rev().zip(logprobs.into_iter().rev()).map(|(&token, logprob)| {
                let start = end.saturating_sub(prompter.vocabulary.bytes(token).len());
                (start..std::mem::replace(&mut end, start), logprob)
            });
        let mut scored = Vec::from_iter(scored);
        scored.reverse();
        Ok(Some(scored))
    }

    async fn run(&self, request: Request) -> Result<Vec<Event>, Failure> {
        let _permit = self.permits.acquire().await;
        let given = request.prompt.tokens.len() + request.answer_start.len();
        let has_begun = self.has_begun.load(Ordering::Relaxed);
        let request = Request {
            cache_salt: self.cache_salt.clone(),
            ticket: self.ticket.clone(),
            goes_first: has_begun,
            is_one_off: has_begun,
            ..request
        };
        let mut running = Running::new(&self.service, request);
        let mut events = vec![running.next().await?];
        self.has_begun.store(true, Ordering::Relaxed);
        while events.last().is_some_and(|event| event.token.finish.is_none()) {
            events.push(running.next().await?);
        }
        let mut work = self.work();
        work.questions += 1;
        work.question_tokens += given - events[0].cached_tokens;
        Ok(events)
    }

    fn prompt(&self, picture: usize, question: &str) -> Result<Prompt, PromptError> {
        let picture = Picture::Arranged(self.pictures[picture].clone());
        self.service.prompter.prepare(&[Message::about(picture, Detail::default(), question)])
    }
}

async fn once<T: Clone>(
    replies: &Replies<T>,
    question: &str,
    picture: usize,
    ask: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    let key = (question.into(), picture);
    let reply =
        replies.lock().expect("nothing panics while it is held").entry(key).or_default().clone();
    reply.get_or_try_init(|| ask).await.cloned()
}
