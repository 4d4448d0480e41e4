//! `mark`: the answer goes out as it is made, and each sentence's verification follows it.

use std::sync::Arc;
use std::time::Instant;

use futures_util::future::BoxFuture;
use futures_util::stream::{self, FuturesOrdered};
use futures_util::{FutureExt, StreamExt};

use super::answer::{Running, Updates};
use super::checker::Checker;
use super::{Failure, Said, Service, Update};
use crate::engine::{FinishReason, Request, Ticket};
use crate::verify::{Verification, ends_sentence};

pub struct Marker {
    tokens: Updates,
    checker: Arc<Checker>,
    ticket: Ticket,
    /// One for each choice.
    unchecked: Vec<Unchecked>,
    checks: FuturesOrdered<BoxFuture<'static, Result<Update, Failure>>>,
}

/// A choice's latest sentence.
#[derive(Clone, Default)]
struct Unchecked {
    text: String,
    /// Where the sentence starts in its choice, in code points.
    start: usize,
}

impl Marker {
    pub fn start(service: &Arc<Service>, request: Request, checker: Arc<Checker>) -> Updates {
        let marker = Self {
            ticket: request.ticket.clone(),
            unchecked: vec![Unchecked::default(); request.choices],
            tokens: Running::new(service, request).updates().fuse().boxed(),
            checks: FuturesOrdered::new(),
            checker,
        };
        let next = async |mut marker: Self| Some((marker.next().await?, marker));
        stream::unfold(marker, next).boxed()
    }

    async fn next(&mut self) -> Option<Result<Update, Failure>> {
        tokio::select! {
            biased;
            Some(checked) = self.checks.next() => Some(checked),
            Some(token) = self.tokens.next() => Some(token.map(|update| self.read(update))),
            else => None,
        }
    }

    /// Holds a choice's finish back until its last verification, since clients stop reading there.
    fn read(&mut self, mut update: Update) -> Update {
        if ends_sentence(&self.unchecked[update.choice].text, &update.said.text) {
            self.check_sentence(&update, None);
        }
        self.unchecked[update.choice].text += &update.said.text;
        if let Some(finish) = update.said.finish.take() {
            self.check_sentence(&update, Some(finish));
        }
        update
    }

    fn check_sentence(&mut self, latest: &Update, finish: Option<FinishReason>) {
        let Update { choice, cached_tokens, preemptions, began, .. } = *latest;
        let Unchecked { text, start } = &mut self.unchecked[choice];
        let judged = self.checker.check(text, *start, &self.ticket);
        *start += std::mem::take(text).chars().count();
        let report = async move {
            let objects = judged.await?.into_iter().map(|own| own.checked).collect();
            let verification = Some(Verification { objects, removed: Vec::new() });
            let said = Said { verification, finish, ..Said::default() };
            Ok(Update { choice, said, cached_tokens, preemptions, began, at: Instant::now() })
        };
        self.checks.push_back(report.boxed());
    }
}
