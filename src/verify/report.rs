//! What a check reports.

use std::collections::HashSet;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::Signals;

/// What a check found in a choice, or in a stretch of one.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Verification {
    /// Only a choice's last stretch has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<Status>,
    pub objects: Vec<Checked>,
    /// The names of objects that were not sent.
    pub removed: Vec<String>,
    pub fields: Vec<CheckedField>,
    pub details: Vec<CheckedDetail>,
    pub premises: Vec<CheckedPremise>,
    /// Whether a limit kept some claim out of the lists.
    #[serde(skip)]
    pub has_unlisted: bool,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Doubted,
    Unchecked,
    Supported,
}

/// What is thought of one claim. It has nothing if the claim could not be checked.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Verdict {
    pub confidence: Option<f64>,
    pub supported: Option<bool>,
    /// Of several pictures, the index of the one that it was judged on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<usize>,
    /// Whether a limit kept it from being checked.
    #[serde(skip)]
    pub is_left_out: bool,
}

/// Where a claim stands.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Place {
    /// For one in a tool call's arguments, the index of that call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_call: Option<usize>,
    /// In code points, from the start of the choice's text, or of those arguments.
    pub start: usize,
    pub end: usize,
}

/// Some words of an answer, such as one mention of an object.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Checked {
    pub text: String,
    #[serde(flatten)]
    pub place: Place,
    #[serde(flatten)]
    pub verdict: Verdict,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct CheckedField {
    /// A JSON Pointer.
    pub path: String,
    #[serde(flatten)]
    pub place: Place,
    #[serde(flatten)]
    pub verdict: Verdict,
    /// What the confidence of a value that was read rests on. A calibration is fitted to these.
    #[serde(skip)]
    pub signals: Option<Signals>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct CheckedDetail {
    pub kind: DetailKind,
    #[serde(flatten)]
    pub checked: Checked,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum DetailKind {
    Colour,
    Text,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct CheckedPremise {
    pub text: String,
    #[serde(flatten)]
    pub verdict: Verdict,
}

/// What decides a choice's status, summed over its stretches.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    has_checked: bool,
    has_doubted: bool,
    has_left_out: bool,
}

impl Verification {
    pub fn add(&mut self, next: Self) {
        self.status = next.status;
        self.objects.extend(next.objects);
        self.removed.extend(next.removed);
        self.fields.extend(next.fields);
        self.details.extend(next.details);
        self.premises.extend(next.premises);
        self.has_unlisted |= next.has_unlisted;
    }

    /// Its objects and details.
    pub fn words(&self) -> impl Iterator<Item = &Checked> {
        self.objects.iter().chain(self.details.iter().map(|detail| &detail.checked))
    }

    /// Each claim of the answer, by its words or its path.
    pub fn claims(&self) -> impl Iterator<Item = (&str, Verdict)> {
        let fields = self.fields.iter().map(|field| (&*field.path, field.verdict));
        self.words().map(|checked| (&*checked.text, checked.verdict)).chain(fields)
    }

    /// The claims, and then the premises.
    pub fn verdicts(&self) -> impl Iterator<Item = (&str, Verdict)> {
        self.claims().chain(self.premises.iter().map(|premise| (&*premise.text, premise.verdict)))
    }
}

/// Each checked claim once, with its confidence, as in `dog 0.98, cup 0.21`.
pub fn summary<'a>(claims: impl Iterator<Item = (&'a str, Verdict)>) -> String {
    let mut seen = HashSet::new();
    let entries = claims.filter_map(|(text, verdict)| {
        Some(format!("{} {:.2}", text.to_lowercase(), verdict.confidence?))
    });
    Vec::from_iter(entries.filter(|entry| seen.insert(entry.clone()))).join(", ")
}

impl Status {
    pub fn name(self) -> &'static str {
        match self {
            Self::Doubted => "doubted",
            Self::Unchecked => "unchecked",
            Self::Supported => "supported",
        }
    }
}

impl Verdict {
    pub const LEFT_OUT: Self =
        Self { confidence: None, supported: None, image: None, is_left_out: true };

    pub fn is_doubted(self) -> bool {
        self.supported == Some(false)
    }
}

impl Place {
    /// The range in bytes, given the text that it counts in.
    pub fn bytes_in(self, text: &str) -> Range<usize> {
        let byte = |place| text.char_indices().nth(place).map_or(text.len(), |(at, _)| at);
        byte(self.start)..byte(self.end)
    }
}

impl Tally {
    pub fn add(&mut self, stretch: &Verification) {
        self.has_checked |= stretch.claims().any(|(_, verdict)| verdict.supported.is_some());
        self.has_left_out |=
            stretch.has_unlisted || stretch.verdicts().any(|(_, verdict)| verdict.is_left_out);
        self.has_doubted |= stretch.verdicts().any(|(_, verdict)| verdict.is_doubted());
    }

    pub fn status(self) -> Status {
        match self {
            Self { has_doubted: true, .. } => Status::Doubted,
            Self { has_checked: true, has_left_out: false, .. } => Status::Supported,
            _ => Status::Unchecked,
        }
    }
}
