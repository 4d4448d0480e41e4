//! `rewrite`: a sentence is sent once its objects are supported. If one is not, the model goes on
//! from the text before that sentence, with the object's word ruled out.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use futures_util::StreamExt;
use futures_util::stream::{self, select_all};

use super::answer::{Running, Updates};
use super::checker::{Checker, Judged};
use super::{Failure, Said, Service, Update};
use crate::engine::{Request, Token};
use crate::kernels::Bias;
use crate::verify::{Verification, ends_sentence};

/// For one choice. After these, an unsupported sentence is left out, and the answer just goes on.
const MOST_RETRIES: usize = 8;

/// The `logit_bias` that rules a token out.
const RULED_OUT: f32 = -100.0;

/// One choice.
pub struct Rewriter {
    service: Arc<Service>,
    checker: Arc<Checker>,
    choice: usize,
    /// For what remains: its start has all that was sent, and its biases all that is ruled out.
    rest: Request,
    running: Running,
    /// The first token of the next sentence, which showed where the last one ended.
    read_ahead: Option<Token>,
    retries: usize,
    code_points_sent: usize,
    removed: BTreeSet<String>,
    /// Of the first request. Later ones find its work in the cache.
    cached_tokens: Option<usize>,
    preemptions: usize,
}

impl Rewriter {
    /// The request has no beams, method or grammar.
    pub fn start(service: &Arc<Service>, request: Request, checker: Arc<Checker>) -> Updates {
        let choice = |choice: usize| {
            let mut rest = Request { choices: 1, ..request.clone() };
            // Far apart, so that neighbouring seeds share no choice.
            rest.sampling.seed ^= (choice as u64) << 48;
            let rewriter = Self {
                running: Running::new(service, rest.clone()),
                service: service.clone(),
                checker: checker.clone(),
                choice,
                rest,
                read_ahead: None,
                retries: 0,
                code_points_sent: 0,
                removed: BTreeSet::new(),
                cached_tokens: None,
                preemptions: 0,
            };
            let next = async |unfinished: Option<Self>| {
                let Some(mut rewriter) = unfinished else { return Ok(None) };
                let update = rewriter.next().await?;
                let goes_on = update.said.finish.is_none();
                Ok(Some((update, goes_on.then_some(rewriter))))
            };
            stream::try_unfold(Some(rewriter), next).boxed()
        };
        select_all((0..request.choices).map(choice)).boxed()
    }

    /// The next supported sentence, or else the answer's end.
    async fn next(&mut self) -> Result<Update, Failure> {
        let mut removed = Vec::new();
        loop {
            let sentence = self.read_sentence().await?;
            let text: String = sentence.iter().map(|token| &*token.text).collect();
            // The engine writes on meanwhile, since most sentences pass.
            let judged =
                self.checker.check(&text, self.code_points_sent, &self.rest.ticket).await?;
            let doubted = Vec::from_iter(judged.iter().filter(|own| !own.checked.supported));
            if doubted.is_empty() {
                let objects = judged.into_iter().map(|own| own.checked).collect();
                let said = self.keep(sentence);
                return Ok(self.update(said, Verification { objects, removed }));
            }
            let names = doubted.iter().map(|own| own.mention.name.singular.clone());
            removed.extend(names.filter(|name| self.removed.insert(name.clone())));
            self.checker.work().discarded_tokens += sentence.len();
            if self.retries < MOST_RETRIES {
                doubted.into_iter().for_each(|own| self.rule_out(own, &sentence));
                self.retry();
            } else if let Some(finish) = sentence.last().and_then(|token| token.finish) {
                let said = Said { finish: Some(finish), ..Said::default() };
                return Ok(self.update(said, Verification { objects: Vec::new(), removed }));
            }
        }
    }

    async fn read_sentence(&mut self) -> Result<Vec<Token>, Failure> {
        let mut sentence = Vec::from_iter(self.read_ahead.take());
        let mut text: String = sentence.iter().map(|token| &*token.text).collect();
        while sentence.last().is_none_or(|token| token.finish.is_none()) {
            let event = self.running.next().await?;
            self.cached_tokens.get_or_insert(event.cached_tokens);
            self.preemptions = self.preemptions.max(event.preemptions);
            let can_cut = sentence.last().is_some_and(|token| token.is_settled);
            if can_cut && ends_sentence(&text, &event.token.text) {
                self.read_ahead = Some(event.token);
                break;
            }
            text += &event.token.text;
            sentence.push(event.token);
        }
        Ok(sentence)
    }

    fn keep(&mut self, sentence: Vec<Token>) -> Said {
        let Request { answer_start, stopping, .. } = &mut self.rest;
        answer_start.extend(sentence.iter().map(|token| token.id));
        stopping.max_tokens -= sentence.len();
        stopping.min_tokens = stopping.min_tokens.saturating_sub(sentence.len());
        let mut said = Said::default();
        sentence.into_iter().for_each(|token| said.add(token.into()));
        self.code_points_sent += said.text.chars().count();
        said
    }

    /// The token that began the mention, and each that spells the whole name.
    fn rule_out(&mut self, Judged { mention, .. }: &Judged, sentence: &[Token]) {
        let mut length = 0;
        let first = sentence.iter().find(|token| {
            length += token.text.len();
            length > mention.span.start
        });
        let vocabulary = &self.service.prompter.vocabulary;
        let spell = |form: String| vocabulary.encode_text(&format!(" {form}")).ok();
        let spellings = mention.name.forms().into_iter().filter_map(spell);
        let whole = spellings.filter(|tokens| tokens.len() == 1).flatten();
        let biases = &mut self.rest.sampling.logit_bias;
        for token in first.map(|token| token.id).into_iter().chain(whole) {
            biases.retain(|bias| bias.token != token);
            biases.push(Bias { token, added: RULED_OUT });
        }
    }

    fn retry(&mut self) {
        let unread = usize::from(self.read_ahead.take().is_some()) + self.running.unread();
        self.checker.work().discarded_tokens += unread;
        self.retries += 1;
        // With the same seed, its draws would repeat those of the text that was kept.
        self.rest.sampling.seed = self.rest.sampling.seed.wrapping_add(1 << 56);
        self.rest.is_follow_up = true;
        self.running = Running::new(&self.service, self.rest.clone());
    }

    fn update(&self, said: Said, verification: Verification) -> Update {
        Update {
            choice: self.choice,
            said: Said { verification: Some(verification), ..said },
            cached_tokens: self.cached_tokens.unwrap_or(0),
            preemptions: self.preemptions,
            at: Instant::now(),
        }
    }
}
