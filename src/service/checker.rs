//! Gives each object that a sentence names a confidence.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared, try_join_all};

use super::asker::{Asker, CheckWork};
use super::{Catalog, Failure};
use crate::engine::Ticket;
use crate::verify::{Checked, Finder, Mention, Name, Names, Verify};

/// How many bytes at the end of an answer start are read as context for the first sentence.
const LEAD_IN_BYTES: usize = 256;

/// A request has one checker, which its choices share.
pub struct Checker {
    asker: Arc<Asker>,
    catalog: Arc<Catalog>,
    own_names: Names,
    threshold: f64,
    /// The end of the text that the answer goes on from. After "There is no", "cat" is no object.
    lead_in: String,
    /// Keyed by question, so that each is asked only once.
    confidences: Mutex<HashMap<String, Confidence>>,
}

type Confidence = Shared<BoxFuture<'static, Result<f64, Failure>>>;

/// A mention, with what the model says of it.
pub struct Judged {
    pub mention: Mention,
    pub checked: Checked,
}

impl Checker {
    pub fn new(asker: Asker, catalog: &Arc<Catalog>, verify: &Verify, answer_start: &str) -> Self {
        let cut = answer_start.len().saturating_sub(LEAD_IN_BYTES);
        Self {
            asker: Arc::new(asker),
            catalog: catalog.clone(),
            own_names: verify.names().expect("they were checked"),
            threshold: verify.threshold,
            lead_in: answer_start[answer_start.ceil_char_boundary(cut)..].to_owned(),
            confidences: Mutex::default(),
        }
    }

    pub fn work(&self) -> MutexGuard<'_, CheckWork> {
        self.asker.work()
    }

    /// `start` is how many code points of its choice come before the sentence.
    pub fn check(
        &self,
        sentence: &str,
        start: usize,
        ticket: &Ticket,
    ) -> impl Future<Output = Result<Vec<Judged>, Failure>> + use<> {
        let lists = [&self.own_names, &self.catalog.checks.names, Names::built_in()];
        let lead_in = if start == 0 { &*self.lead_in } else { "" };
        let mentions = Finder(&lists).find_after(lead_in, sentence);
        let threshold = self.threshold;
        let judge = |mention: Mention| {
            let confidence = self.confidence(&mention.name, ticket);
            let text = sentence[mention.span.clone()].to_owned();
            let start = start + sentence[..mention.span.start].chars().count();
            let end = start + text.chars().count();
            async move {
                let confidence = confidence.await?;
                let supported = confidence >= threshold;
                let checked = Checked { text, tool_call: None, start, end, confidence, supported };
                Ok(Judged { mention, checked })
            }
        };
        try_join_all(Vec::from_iter(mentions.into_iter().map(judge)))
    }

    fn confidence(&self, name: &Name, ticket: &Ticket) -> Confidence {
        let calibration = self.catalog.checks.calibration;
        let ask = |question: &String| {
            let asker = self.asker.clone();
            let question = question.clone();
            let ticket = ticket.clone();
            let answer =
                async move { Ok(calibration.confidence(asker.ask(&question, ticket).await?)) };
            answer.boxed().shared()
        };
        let mut confidences = self.confidences.lock().expect("nothing panics while it is held");
        confidences.entry(name.question()).or_insert_with_key(ask).clone()
    }
}
