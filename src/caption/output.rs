//! Where the rows go. They are made in any order, and come out in the order of the photos.

use std::collections::BTreeMap;
use std::sync::Mutex;

use anyhow::{Context, Result, bail};

use super::sidecars::Captioned;
use super::{CaptionFile, Outcome, Row, Sidecars, Subject, terminal};
use crate::engine::FinishReason;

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
    pub fn finish(self, subjects: &[Subject], sidecars: &Sidecars) -> Result<usize> {
        let outcomes =
            self.outcomes.into_inner().expect("nothing panics while it is held").by_index;
        let failures = Vec::from_iter(outcomes.values().filter_map(|outcome| match outcome {
            Outcome::Failed(Row { file, error, .. }) => Some((file, error.as_ref()?)),
            _ => None,
        }));
        // A mistyped path is to replace nothing, and leave no row behind.
        if let Some((file, error)) = failures.first().filter(|_| failures.len() == subjects.len()) {
            bail!("no photo could be described. {file}: {error}");
        }
        let failed = failures.len();
        let kept =
            outcomes.values().filter(|outcome| matches!(outcome, Outcome::UpToDate(..))).count();
        if kept > 0 {
            tracing::info!("{kept} photos had their captions already");
        }
        let is_cut = |outcome: &&Outcome| matches!(outcome, Outcome::Described(row, _) if row.finish_reason.as_deref() == Some(FinishReason::Length.name()));
        if let cut @ 1.. = outcomes.values().filter(is_cut).count() {
            tracing::warn!("{cut} captions were cut short, by --max-tokens or because they looped");
        }
        let paths = subjects.iter().map(|subject| subject.path);
        let captioned = paths.clone().zip(outcomes.values()).filter_map(|(photo, outcome)| {
            let (Outcome::Described(row, _) | Outcome::UpToDate(row, _)) = outcome else {
                return None;
            };
            let objects = || match (outcome, &self.file) {
                (Outcome::UpToDate(..), Some(file)) => file.supported_objects(&row.file),
                _ => row.supported_objects(),
            };
            let is_wanted = row.page.is_none() && !sidecars.kinds.is_empty();
            is_wanted.then(|| Captioned {
                photo,
                caption: row.caption.trim().into(),
                objects: objects(),
            })
        });
        let captioned = Vec::from_iter(captioned);
        // The file comes first, so that a folder that cannot be written to loses no caption.
        self.file.map(|file| file.finish(paths.zip(outcomes.into_values()))).transpose()?;
        sidecars.write(&captioned)?;
        Ok(failed)
    }
}
