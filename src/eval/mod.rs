//! Whether steering helps: benchmarks, the runs that answer them, and what their scores show.

pub mod answering;
pub mod benchmarks;
mod comparison;
mod conclusion;
mod marks;
pub mod photos;
mod report;
mod run;
pub mod saved;
mod verdict;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use comparison::Comparison;
pub use conclusion::{Conclusion, USUAL_F1_LOSS};
pub use marks::Marks;
pub use report::Report;
pub use run::{Begun, Run};
pub use verdict::{FEWEST_PHOTOS, Finding};

use crate::verify::Verification;

/// One question about one photo.
#[derive(Clone)]
pub struct Item {
    pub id: String,
    pub photo: PathBuf,
    pub question: String,
    /// The index of its right answer among the benchmark's truths.
    pub truth: usize,
    /// A digest of the photo's bytes. It is empty until [`photos::check`] has read them.
    pub digest: String,
}

impl Item {
    pub fn new(id: impl ToString, photo: PathBuf, question: &str, truth: usize) -> Self {
        Self { id: id.to_string(), photo, question: question.into(), truth, digest: String::new() }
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
    pub verification: Option<Verification>,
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
