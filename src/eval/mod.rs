//! Whether steering helps: benchmarks, the runs that answer them, and what their scores show.

pub mod answering;
pub mod benchmarks;
mod comparison;
mod marks;
mod report;
mod run;
pub mod saved;
pub mod tuning;
mod verdict;

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use comparison::Comparison;
pub use marks::Marks;
pub use report::Report;
pub use run::{Begun, MODEL_FILES, Run};
pub use verdict::{FEWEST_PHOTOS, Finding};

use crate::prompt::ImageFile;
use crate::storage::files::digest;
use crate::verify::Verification;

/// One question about one photo.
#[derive(Clone)]
pub struct Item {
    pub id: String,
    pub photo: PathBuf,
    pub question: String,
    /// The index of its right answer among the benchmark's truths.
    pub truth: usize,
    /// A digest of the photo's bytes. It is empty until [`check_photos`] has read them.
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

/// Reads each photo's header and fills in its digest, so that a missing or unreadable photo is
/// named before the long work starts.
pub fn check_photos(items: &mut [Item]) -> Result<()> {
    for group in by_photo(items) {
        let path = &items[group[0]].photo;
        let read = || {
            let bytes = std::fs::read(path)?;
            let digest = digest(&bytes);
            ImageFile::pages(bytes, ImageFile::MOST_PIXELS)?.try_for_each(|page| page.map(drop))?;
            anyhow::Ok(digest)
        };
        let digest = read().with_context(|| format!("cannot use the photo {}", path.display()))?;
        group.into_iter().for_each(|index| items[index].digest.clone_from(&digest));
    }
    Ok(())
}
