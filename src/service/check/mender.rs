//! `rewrite` for JSON. A doubted tag is dropped, a field that the picture does not have becomes
//! null, and any other doubted value gives way to a better second reading. The schema is asked about
//! each change, and what it does not allow is left as it was.

use std::ops::Range;

use futures_util::future::try_join_all;
use serde_json::json;

use super::asker::Reading;
use super::checker::{Checker, Judged, Passage, report};
use crate::service::Failure;
use crate::service::restater::Restater;
use crate::values::spelling;
use crate::verify::claims::{Field, Inquiry, Kind, Rereading};
use crate::verify::{Verification, logit};

/// The most doubted fields of one choice that are looked at again. Each change is a pass over the
/// whole text.
const MOST_CHANGES: usize = 64;

/// A field is absent if the log-odds of its two questions add up to less. It is below even, since a
/// model often denies small print that is there.
const ABSENT_BELOW: f64 = -1.0;

/// A second reading always agrees with itself, so it must win by this much in log-odds. With less,
/// it broke as many values as it mended.
const MARGIN: f64 = 1.5;

/// What the grammar puts between a list's items.
const SEPARATOR: &str = ", ";

#[derive(Clone)]
enum Change {
    Drop,
    Null,
    /// The JSON of a second reading, in each way that the schema might take it.
    Replace(Vec<String>),
}

impl Checker {
    /// Returns the text to send, and its verification. `passage` is a choice's whole text.
    pub async fn mend(&self, passage: Passage) -> Result<(String, Verification), Failure> {
        let first = self.judge(&passage, self.find(&passage)).await?;
        let doubted = fields(&first).filter(|(_, judged)| judged.judgement.verdict.is_doubted());
        let changes =
            doubted.take(MOST_CHANGES).map(|(field, judged)| self.change(&passage, field, judged));
        let changes = try_join_all(Vec::from_iter(changes)).await?;
        let mut changes = Vec::from_iter(changes.into_iter().flatten());

        let is_replacement = |change: &Change| matches!(change, Change::Replace(_));
        let replacements = changes.iter().filter(|(_, change)| is_replacement(change));
        let (trial, _) = self.apply(&passage, &Vec::from_iter(replacements.cloned()));
        let second = match trial.text == passage.text {
            true => Vec::new(),
            false => self.judge(&trial, self.find(&trial)).await?,
        };
        changes.retain(|(field, change)| {
            let margin = if field.value.is_boolean() { 0.0 } else { MARGIN };
            let gain =
                log_odds(&second, field).zip(log_odds(&first, field)).map(|(new, old)| new - old);
            !is_replacement(change) || gain.is_some_and(|gain| gain > margin)
        });

        let (mended, removed) = self.apply(&passage, &changes);
        let judged = match &mended.text {
            text if *text == passage.text => first,
            text if *text == trial.text => second,
            _ => self.judge(&mended, self.find(&mended)).await?,
        };
        let verification = Verification { removed, ..report(&mended, judged) };
        Ok((mended.text, verification))
    }

    async fn change<'a>(
        &self,
        passage: &Passage,
        field: &'a Field,
        Judged { judgement, .. }: &Judged,
    ) -> Result<Option<(&'a Field, Change)>, Failure> {
        let change = match &field.inquiry {
            Inquiry::Tag => Some(Change::Drop),
            Inquiry::Boolean(value) => Some(Change::Replace(vec![(!value).to_string()])),
            Inquiry::Read(Some(rereading)) => {
                let may_be_null =
                    self.apply(passage, &[(field, Change::Null)]).0.text != passage.text;
                match may_be_null && self.is_absent(rereading).await? {
                    true => Some(Change::Null),
                    false => judgement.second_reading.as_ref().map(|Reading { text, .. }| {
                        Change::Replace(vec![json!(text).to_string(), text.clone()])
                    }),
                }
            }
            Inquiry::Read(None) | Inquiry::Empty | Inquiry::TooLong => None,
        };
        Ok(change.map(|change| (field, change)))
    }

    async fn is_absent(&self, rereading: &Rereading) -> Result<bool, Failure> {
        let [seen, written] =
            rereading.is_there.each_ref().map(|question| self.asker.ask(question, None));
        let opinions = <[_; 2]>::from(tokio::try_join!(seen, written)?);
        Ok(opinions.iter().flatten().map(|opinion| opinion.log_odds).sum::<f64>() < ABSENT_BELOW)
    }

    /// Also returns the tags that were dropped, each once.
    fn apply(&self, passage: &Passage, changes: &[(&Field, Change)]) -> (Passage, Vec<String>) {
        let grammar = self.grammar.as_ref().expect("a JSON answer has one");
        let mut text = passage.text.clone();
        let mut removed = Vec::new();
        // From the end, so that the earlier fields keep their places.
        for (field, change) in changes.iter().rev() {
            let (span, spellings) = match change {
                Change::Drop => (with_separator(&text, field.whole.clone()), &[String::new()][..]),
                Change::Null => (field.whole.clone(), &["null".into()][..]),
                Change::Replace(spellings) => (field.whole.clone(), &spellings[..]),
            };
            let changed = |json: &String| [&text[..span.start], json, &text[span.end..]].concat();
            if let Some(changed) = spellings.iter().map(changed).find(|text| grammar.accepts(text))
            {
                text = changed;
                if let Change::Drop = change {
                    let tag = spelling(&field.value).to_lowercase();
                    removed.retain(|other| *other != tag);
                    removed.insert(0, tag);
                }
            }
        }
        let typed = &self.json().expect("the answer is JSON").typed;
        (Passage { text: Restater::default().push(typed, &text, true), ..passage.clone() }, removed)
    }
}

fn fields(judged: &[Judged]) -> impl Iterator<Item = (&Field, &Judged)> {
    judged.iter().filter_map(|judged| match &judged.claim.kind {
        Kind::Field(field) => Some((field, judged)),
        _ => None,
    })
}

fn log_odds(judged: &[Judged], wanted: &Field) -> Option<f64> {
    fields(judged)
        .find(|(field, _)| field.path == wanted.path)?
        .1
        .judgement
        .verdict
        .confidence
        .map(logit)
}

fn with_separator(text: &str, item: Range<usize>) -> Range<usize> {
    match (text[item.end..].starts_with(SEPARATOR), text[..item.start].ends_with(SEPARATOR)) {
        (true, _) => item.start..item.end + SEPARATOR.len(),
        (_, true) => item.start - SEPARATOR.len()..item.end,
        _ => item,
    }
}
