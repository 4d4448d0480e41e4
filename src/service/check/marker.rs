//! The last stage of every checked answer. It checks what no earlier stage has, and ends each choice
//! with its premises and its status.

use std::sync::Arc;
use std::time::Instant;

use futures_util::future::{BoxFuture, try_join_all};
use futures_util::stream::{self, FuturesOrdered};
use futures_util::{FutureExt, StreamExt};

use super::checker::{Checker, Passage, report};
use crate::engine::FinishReason;
use crate::service::answer::Updates;
use crate::service::{CallPart, Failure, Said, Update};
use crate::verify::claims::Claim;
use crate::verify::{Tally, Verification, ends_sentence};

/// What is to be done with an answer's text.
#[derive(Clone, Copy, PartialEq)]
pub enum Treatment {
    /// It goes out as it is made. Each sentence's verification follows it, and JSON's comes last.
    Mark,
    /// It is JSON, and is held back until it has been mended.
    Mend,
    /// It comes with its verification, from the rewriter.
    Pass,
}

pub struct Marker {
    updates: Updates,
    checker: Arc<Checker>,
    treatment: Treatment,
    choices: Vec<Choice>,
    checks: FuturesOrdered<BoxFuture<'static, Result<Update, Failure>>>,
}

#[derive(Clone, Default)]
struct Choice {
    unchecked: Passage,
    calls: Vec<CallPart>,
    /// Of the verifications that have gone out.
    tally: Tally,
}

impl Marker {
    pub fn start(
        updates: Updates,
        choices: usize,
        checker: Arc<Checker>,
        treatment: Treatment,
    ) -> Updates {
        let marker = Self {
            updates: updates.fuse().boxed(),
            choices: vec![Choice::default(); choices],
            checks: FuturesOrdered::new(),
            checker,
            treatment,
        };
        let next = async |mut marker: Self| Some((marker.next().await?, marker));
        stream::unfold(marker, next).boxed()
    }

    async fn next(&mut self) -> Option<Result<Update, Failure>> {
        let update = tokio::select! {
            biased;
            Some(checked) = self.checks.next() => checked,
            Some(update) = self.updates.next() => update.map(|update| self.read(update)),
            else => return None,
        };
        Some(update.map(|update| self.count(update)))
    }

    /// Holds a choice's finish back until its last verification, since clients stop reading there.
    fn read(&mut self, mut update: Update) -> Update {
        let Choice { unchecked, calls, .. } = &mut self.choices[update.choice];
        let said = &mut update.said;
        said.calls.iter().for_each(|part| part.clone().add_to(calls));
        unchecked.earlier_claims +=
            said.verification.as_ref().map_or(0, |verification| verification.claims().count());
        match self.treatment {
            Treatment::Pass => {}
            Treatment::Mend => unchecked.text += &std::mem::take(&mut said.text),
            Treatment::Mark if self.checker.json().is_some() => unchecked.text += &said.text,
            Treatment::Mark => {
                if ends_sentence(&unchecked.text, &said.text) {
                    self.check_sentence(&update);
                }
                self.choices[update.choice].unchecked.text += &update.said.text;
            }
        }
        if let Some(finish) = update.said.finish.take() {
            self.check_rest(&update, finish);
        }
        update
    }

    fn count(&mut self, mut update: Update) -> Update {
        let tally = &mut self.choices[update.choice].tally;
        if let Some(verification) = &mut update.said.verification {
            tally.add(verification);
            verification.status = update.said.finish.map(|_| tally.status());
        }
        update
    }

    /// Takes the choice's unchecked text, with its claims.
    fn take_passage(&mut self, choice: usize) -> (Passage, Vec<Claim>) {
        let unchecked = &mut self.choices[choice].unchecked;
        let claims = self.checker.find(unchecked);
        let next = Passage {
            start: unchecked.start + unchecked.text.chars().count(),
            earlier_claims: unchecked.earlier_claims + claims.len(),
            ..Passage::default()
        };
        (std::mem::replace(unchecked, next), claims)
    }

    fn check_sentence(&mut self, latest: &Update) {
        let (passage, claims) = self.take_passage(latest.choice);
        let checker = self.checker.clone();
        self.queue(latest, async move {
            let verification = Some(mark(&checker, passage, claims).await?);
            Ok(Said { verification, ..Said::default() })
        });
    }

    fn check_rest(&mut self, latest: &Update, finish: FinishReason) {
        let (passage, claims) = self.take_passage(latest.choice);
        let mut calls = Vec::new();
        for CallPart { index, name, arguments } in
            std::mem::take(&mut self.choices[latest.choice].calls)
        {
            let unchecked = &mut self.choices[latest.choice].unchecked;
            let call = Some((index, name.unwrap_or_default()));
            *unchecked = Passage { text: arguments, start: 0, call, ..*unchecked };
            calls.push(self.take_passage(latest.choice));
        }
        let (checker, mends) = (self.checker.clone(), self.treatment == Treatment::Mend);
        self.queue(latest, async move {
            let of_text = async {
                match mends {
                    true => checker.mend(passage).await,
                    false => Ok((String::new(), mark(&checker, passage, claims).await?)),
                }
            };
            let of_calls = calls.into_iter().map(|(call, claims)| mark(&checker, call, claims));
            let ((text, mut verification), of_calls, premises) = tokio::try_join!(
                of_text,
                try_join_all(Vec::from_iter(of_calls)),
                checker.judge_premises()
            )?;
            of_calls.into_iter().for_each(|of_call| verification.add(of_call));
            let verification = Some(Verification { premises, ..verification });
            Ok(Said { text, verification, finish: Some(finish), ..Said::default() })
        });
    }

    fn queue(
        &mut self,
        latest: &Update,
        said: impl Future<Output = Result<Said, Failure>> + Send + 'static,
    ) {
        let Update { choice, cached_tokens, preemptions, began, .. } = *latest;
        let update = async move {
            let said = said.await?;
            Ok(Update { choice, said, cached_tokens, preemptions, began, at: Instant::now() })
        };
        self.checks.push_back(update.boxed());
    }
}

async fn mark(
    checker: &Checker,
    passage: Passage,
    claims: Vec<Claim>,
) -> Result<Verification, Failure> {
    Ok(report(&passage, checker.judge(&passage, claims).await?))
}
