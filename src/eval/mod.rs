//! Whether steering helps: benchmarks, the runs that answer them, and what their scores show.

pub mod answering;
pub mod benchmarks;
mod comparison;
mod conclusion;
mod field_marks;
mod marks;
pub mod photos;
mod ranking;
mod report;
mod run;
pub mod saved;
mod verdict;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub use comparison::Comparison;
pub use conclusion::{Conclusion, USUAL_F1_LOSS};
pub use field_marks::FieldMarks;
pub use marks::Marks;
pub use report::Report;
pub use run::{Begun, Run};
pub use verdict::{FEWEST_PHOTOS, Finding};

use crate::verify::{Signals, Verification};

/// One question about one photo.
#[derive(Clone)]
pub struct Item {
    pub id: String,
    pub photo: PathBuf,
    pub question: String,
    /// Set if the answer is to be JSON.
    pub schema: Option<Arc<Map<String, Value>>>,
    /// The index of its right answer among the benchmark's truths.
    pub truth: usize,
    /// A digest of the photo's bytes. It is empty until [`photos::check`] has read them.
    pub digest: String,
}

impl Item {
    pub fn new(id: impl ToString, photo: PathBuf, question: &str, truth: usize) -> Self {
        Self {
            id: id.to_string(),
            photo,
            question: question.into(),
            schema: None,
            truth,
            digest: String::new(),
        }
    }
}

/// One arm's answers, in the order of the items. Of several arms, the first is the baseline.
pub struct Answers {
    pub arm: String,
    /// Its directions, strengths, method and check, unless the answers were made elsewhere.
    pub steering: Option<Value>,
    pub texts: Vec<String>,
    /// One for each text, if they were checked.
    pub verifications: Option<Vec<Verification>>,
    /// Whether the arm itself asks for `mark`, so that its confidences are to be scored.
    pub is_marking: bool,
}

/// One arm's answer to one item.
#[derive(Clone, Deserialize, Serialize)]
pub struct Reply {
    #[serde(rename = "answer")]
    pub text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    verification: Option<Verification>,
    /// One for each field, since a verification is written without them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    signals: Vec<Option<Signals>>,
}

impl Reply {
    pub fn new(text: String, verification: Option<Verification>) -> Self {
        let fields = verification.iter().flat_map(|verification| &verification.fields);
        Self { text, signals: fields.map(|field| field.signals).collect(), verification }
    }

    fn into_verification(self) -> Option<Verification> {
        let mut verification = self.verification?;
        let fields = verification.fields.iter_mut().zip(self.signals);
        fields.for_each(|(field, signals)| field.signals = signals);
        Some(verification)
    }
}

/// The name of the arm that is another's control, with random directions.
pub fn random_twin(arm: &str) -> String {
    format!("{arm}/random")
}

/// The indexes of each photo's items, in order of first appearance.
pub fn by_photo(items: &[Item]) -> Vec<Vec<usize>> {
    let mut groups = Vec::<Vec<usize>>::new();
    let mut places = HashMap::new();
    for (index, item) in items.iter().enumerate() {
        let place = *places.entry(&item.photo).or_insert(groups.len());
        groups.resize(groups.len().max(place + 1), Vec::new());
        groups[place].push(index);
    }
    groups
}

pub fn check_unique<'a>(what: &str, mut names: impl Iterator<Item = &'a String>) -> Result<()> {
    let mut seen = HashSet::new();
    match names.find(|name| !seen.insert(*name)) {
        Some(name) => bail!("two {what} are named `{name}`"),
        None => Ok(()),
    }
}
