//! `rewrite`: a sentence is sent once its objects are supported. If one is not, the model goes on
//! from just before the object's word, with that word ruled out.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use futures_util::StreamExt;
use futures_util::stream::{self, select_all};

use super::checker::{Checker, Judged, Passage, report};
use crate::engine::{AnswerId, Request, Token};
use crate::prompt::Vocabulary;
use crate::service::answer::{Running, Updates};
use crate::service::{Failure, Said, Service, Update};
use crate::verify::claims::Kind;
use crate::verify::{Name, Verification, ends_sentence};

/// The most retries in one choice. After these, an unsupported sentence is only left out.
const MOST_RETRIES: usize = 8;

/// Rewrites one choice.
pub struct Rewriter {
    service: Arc<Service>,
    checker: Arc<Checker>,
    choice: usize,
    /// The request for the rest of the answer. Its answer start has every token that was sent.
    rest: Request,
    running: Running,
    /// The start of the next sentence, which `running` goes on from.
    opening: Vec<Token>,
    /// Tokens that spell a doubted name.
    ruled_out: BTreeSet<u32>,
    /// Tokens that only begin a doubted name, such as "tennis" in "tennis racket". They have other
    /// uses, so they are allowed again after one sentence.
    ruled_out_for_now: BTreeSet<u32>,
    retries: usize,
    code_points_sent: usize,
    claims_sent: usize,
    /// The names already reported in `removed`, so that each is reported once.
    reported: BTreeSet<String>,
    /// Only the first request's count, since later ones find its work in the cache.
    cached_tokens: Option<usize>,
    began: Option<Instant>,
    /// Over all of the choice's requests.
    preemptions: usize,
    /// The part of `preemptions` from requests before `running`, since each counts from zero.
    earlier_preemptions: usize,
}

impl Rewriter {
    /// `request` must have no beams or method, and its text must be free of any grammar. Tool calls
    /// are sent with the last sentence.
    pub fn start(service: &Arc<Service>, request: Request, checker: Arc<Checker>) -> Updates {
        let choice = |choice: usize| {
            let answer_id = Some(AnswerId::unique());
            let mut rest = Request { choices: 1, answer_id, ..request.clone() };
            // Choices' seeds are far apart, so that requests with nearby seeds share no choice.
            rest.sampling.seed ^= (choice as u64) << 48;
            let rewriter = Self {
                running: Running::new(service, rest.clone()),
                service: service.clone(),
                checker: checker.clone(),
                choice,
                rest,
                opening: Vec::new(),
                ruled_out: BTreeSet::new(),
                ruled_out_for_now: BTreeSet::new(),
                retries: 0,
                code_points_sent: 0,
                claims_sent: 0,
                reported: BTreeSet::new(),
                cached_tokens: None,
                began: None,
                preemptions: 0,
                earlier_preemptions: 0,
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

    /// The next token of the thought, which is not checked, or else the next sentence.
    async fn next(&mut self) -> Result<Update, Failure> {
        if self.opening.is_empty() {
            let token = self.read_token().await?;
            if token.thought.is_some() {
                let said = self.keep(vec![token]);
                return Ok(self.update(said));
            }
            self.opening.push(token);
        }
        let (said, verification) = self.supported_sentence().await?;
        Ok(self.update(Said { verification: Some(verification), ..said }))
    }

    /// The next sentence whose objects are all supported, or the answer's end if none is left.
    async fn supported_sentence(&mut self) -> Result<(Said, Verification), Failure> {
        let mut removed = Vec::new();
        loop {
            let sentence = self.read_sentence().await?;
            let passage = Passage {
                text: sentence.iter().map(|token| &*token.text).collect(),
                start: self.code_points_sent,
                call: None,
                earlier_claims: self.claims_sent,
            };
            // The engine writes on meanwhile, since most sentences pass.
            let judged = self.checker.judge(&passage, self.checker.find(&passage)).await?;
            let doubted = Vec::from_iter(judged.iter().filter_map(doubted_object));
            if doubted.is_empty() {
                self.claims_sent += judged.len();
                let said = self.keep(sentence);
                if said.finish.is_none() && !self.ruled_out_for_now.is_empty() {
                    self.ruled_out_for_now.clear();
                    self.restart(Vec::new());
                }
                return Ok((said, Verification { removed, ..report(&passage, judged) }));
            }
            for name in doubted.iter().map(|(name, _)| &name.singular) {
                if self.reported.insert(name.clone()) {
                    removed.push(name.clone());
                }
            }
            if self.retries < MOST_RETRIES {
                doubted.into_iter().for_each(|(name, start)| self.rule_out(name, start, &sentence));
                self.retries += 1;
                self.retry(sentence);
                continue;
            }
            self.checker.asker.work().discarded_tokens += sentence.len();
            if let Some(finish) = sentence.last().and_then(|token| token.finish) {
                let call_text = sentence.into_iter().map(|token| token.call_text).collect();
                let said = Said { call_text, finish: Some(finish), ..Said::default() };
                return Ok((said, Verification { removed, ..Verification::default() }));
            }
        }
    }

    async fn read_sentence(&mut self) -> Result<Vec<Token>, Failure> {
        let mut sentence = std::mem::take(&mut self.opening);
        let mut text: String = sentence.iter().map(|token| &*token.text).collect();
        while sentence.last().is_none_or(|token| token.finish.is_none()) {
            let token = self.read_token().await?;
            let can_cut = sentence.last().is_some_and(|token| token.is_settled);
            // Not the token's `text`, which may be held back as the start of a stop string.
            let next = self.service.prompter.vocabulary.text(token.id);
            if can_cut && ends_sentence(&text, &next) {
                self.opening.push(token);
                break;
            }
            text += &token.text;
            sentence.push(token);
        }
        Ok(sentence)
    }

    async fn read_token(&mut self) -> Result<Token, Failure> {
        let event = self.running.next().await?;
        self.cached_tokens.get_or_insert(event.cached_tokens);
        self.began.get_or_insert(event.began);
        self.preemptions = self.earlier_preemptions + event.preemptions;
        Ok(event.token)
    }

    fn keep(&mut self, sentence: Vec<Token>) -> Said {
        advance(&mut self.rest, &sentence, &self.service.prompter.vocabulary);
        let mut said = Said::default();
        sentence.into_iter().for_each(|token| said.add(token.into()));
        self.code_points_sent += said.text.chars().count();
        said
    }

    /// `start` is where the sentence has the name, in bytes.
    fn rule_out(&mut self, name: &Name, start: usize, sentence: &[Token]) {
        let vocabulary = &self.service.prompter.vocabulary;
        let spell = |form: String| vocabulary.encode_text(&format!(" {form}")).ok();
        let spellings = name.forms().into_iter().filter_map(spell);
        self.ruled_out.extend(spellings.filter(|tokens| tokens.len() == 1).flatten());

        let mut length = 0;
        let first = sentence.iter().map(|token| token.id).find(|&token| {
            length += vocabulary.bytes(token).len();
            length > start
        });
        self.ruled_out_for_now.extend(first.filter(|token| !self.ruled_out.contains(token)));
    }

    /// Restarts from just before the sentence's first ruled-out token. The text up to there is
    /// kept, since greedy decoding would only write it again.
    fn retry(&mut self, mut sentence: Vec<Token>) {
        let ruled_out = &self.ruled_out | &self.ruled_out_for_now;
        let first_ruled_out = sentence.iter().position(|token| ruled_out.contains(&token.id));
        let allowed = &sentence[..first_ruled_out.unwrap_or(0)];
        let length = allowed.iter().rposition(|token| token.is_settled).map_or(0, |last| last + 1);
        self.checker.asker.work().discarded_tokens += sentence.len() - length;
        sentence.truncate(length);
        self.restart(sentence);
    }

    /// Gives up all that was generated after the kept text, and goes on from `opening`.
    fn restart(&mut self, opening: Vec<Token>) {
        self.checker.asker.work().discarded_tokens += self.opening.len() + self.running.unread();
        self.opening = opening;
        self.earlier_preemptions = self.preemptions;
        // With the same seed, the new request would repeat the random draws of the kept text.
        self.rest.sampling.seed = self.rest.sampling.seed.wrapping_add(1 << 56);

        let mut request = Request { goes_first: true, ..self.rest.clone() };
        advance(&mut request, &self.opening, &self.service.prompter.vocabulary);
        request.sampling.rule_out(&self.ruled_out | &self.ruled_out_for_now);
        self.running = Running::new(&self.service, request);
    }

    fn update(&self, said: Said) -> Update {
        Update {
            choice: self.choice,
            said,
            cached_tokens: self.cached_tokens.unwrap_or(0),
            preemptions: self.preemptions,
            began: self.began.unwrap_or_else(Instant::now),
            at: Instant::now(),
        }
    }
}

/// Only objects are rewritten. A colour or a quotation could not be ruled out for the rest of the
/// answer.
fn doubted_object(Judged { claim, judgement }: &Judged) -> Option<(&Name, usize)> {
    match &claim.kind {
        Kind::Object(name) if judgement.verdict.is_doubted() => Some((name, claim.span.start)),
        _ => None,
    }
}

/// Makes `request` ask for what follows these tokens.
fn advance(request: &mut Request, tokens: &[Token], vocabulary: &Vocabulary) {
    let Request { answer_start, stopping, guide, .. } = request;
    answer_start.extend(tokens.iter().map(|token| token.id));
    stopping.max_tokens -= tokens.len();
    stopping.min_tokens = stopping.min_tokens.saturating_sub(tokens.len());
    // Calls come last, so nothing goes on from a sentence that has them, or that ends the answer.
    if let Some(guide) =
        guide.as_mut().filter(|_| tokens.iter().all(|token| token.finish.is_none()))
    {
        for token in tokens {
            guide.advance(token.id, vocabulary.bytes(token.id)).expect("the text is free");
        }
    }
}
