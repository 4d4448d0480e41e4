//! Where the rows go. They are made in any order, and come out in the order of the photos.

use std::collections::BTreeMap;
use std::sync::Mutex;

use anyhow::{Context, Result, bail};

use super::{CaptionFile, Outcome, terminal};

pub(super) struct Output {
    /// `None` if the rows are printed instead.
    pub file: Option<CaptionFile>,
    outcomes: Mutex<Outcomes>,
}

#[derive(Default)]
struct Outcomes {
    by_index: BTreeMap<usize, Outcome>,
    printed: usize,
}

impl Output {
    pub fn new(file: Option<CaptionFile>) -> Self {
        Self { file, outcomes: Mutex::default() }
    }

    pub fn add(&self, index: usize, outcome: Outcome) -> Result<()> {
        let mut outcomes = self.outcomes.lock().expect("nothing panics while it is held");
        outcomes.by_index.insert(index, outcome);
        while self.file.is_none()
            && let Some(Outcome::Described(row, _) | Outcome::Failed(row)) =
                outcomes.by_index.get(&outcomes.printed)
        {
            terminal::print(row).context("cannot print a caption")?;
            outcomes.printed += 1;
        }
        Ok(())
    }

    /// Returns how many photos failed.
    pub fn finish(self) -> Result<usize> {
        let outcomes =
            self.outcomes.into_inner().expect("nothing panics while it is held").by_index;
        let count = outcomes.len();
        let rows = Vec::from_iter(outcomes.into_values().filter_map(|outcome| match outcome {
            Outcome::Described(row, digest) => Some((row, Some(digest))),
            Outcome::Failed(row) => Some((row, None)),
            Outcome::UpToDate => None,
        }));
        let errors = Vec::from_iter(
            rows.iter().filter_map(|(row, _)| Some((&row.file, row.error.as_ref()?))),
        );
        // A mistyped path is to leave no row behind.
        if let Some((file, error)) = errors.first().filter(|_| errors.len() == count) {
            bail!("no photo could be described. {file}: {error}");
        }
        let failed = errors.len();
        if rows.len() < count {
            tracing::info!("{} photos had their captions already", count - rows.len());
        }
        self.file.map(|file| file.finish(rows.into_iter())).transpose()?;
        Ok(failed)
    }
}
