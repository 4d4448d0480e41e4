//! Where the rows go. They are made in any order, and come out in the order of the photos.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Mutex;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::table::Format;
use super::{Row, terminal};
use crate::storage::files;
use crate::storage::journal::Journal;

pub struct Output {
    /// `None` if the rows are printed instead.
    file: Option<File>,
    rows: Mutex<Rows>,
}

#[derive(Default)]
struct Rows {
    by_index: BTreeMap<usize, Row>,
    printed: usize,
}

/// The output file, which is written at the end. Until then a journal beside it keeps the captions.
struct File {
    path: PathBuf,
    format: Format,
    journal_path: PathBuf,
    journal: Journal,
    /// The rows that an earlier run finished, by [`Entry::input`].
    saved: HashMap<String, Row>,
}

#[derive(Deserialize, Serialize)]
struct Entry {
    /// A digest of the photo and the settings.
    input: String,
    row: Row,
}

impl File {
    fn open(path: PathBuf) -> Result<Self> {
        let format = Format::of(&path)?;
        files::check_writable(&path)?;
        let journal_path = path.with_added_extension("partial");
        let (journal, entries) = Journal::open::<Entry>(&journal_path)?;
        if !entries.is_empty() {
            tracing::info!(
                "{} has {} captions to resume from",
                journal_path.display(),
                entries.len()
            );
        }
        let saved = entries.into_iter().map(|entry| (entry.input, entry.row)).collect();
        Ok(Self { path, format, journal_path, journal, saved })
    }
}

impl Output {
    pub fn open(path: Option<PathBuf>) -> Result<Self> {
        Ok(Self { file: path.map(File::open).transpose()?, rows: Mutex::default() })
    }

    pub(super) fn saved(&self, input: &str) -> Option<&Row> {
        self.file.as_ref()?.saved.get(input)
    }

    pub(super) fn save(&self, input: String, row: &Row) -> Result<()> {
        match &self.file {
            Some(file) => file.journal.add(&Entry { input, row: row.clone() }),
            None => Ok(()),
        }
    }

    pub(super) fn add(&self, index: usize, row: Row) -> Result<()> {
        let mut rows = self.rows.lock().expect("nothing panics while it is held");
        rows.by_index.insert(index, row);
        while self.file.is_none()
            && let Some(next) = rows.by_index.get(&rows.printed)
        {
            terminal::print(next).context("cannot print a caption")?;
            rows.printed += 1;
        }
        Ok(())
    }

    /// Returns how many rows have an error.
    pub(super) fn finish(self) -> Result<usize> {
        let rows = self.rows.into_inner().expect("nothing panics while it is held");
        let rows = Vec::from_iter(rows.by_index.into_values());
        let errors =
            Vec::from_iter(rows.iter().filter_map(|row| Some((&row.file, row.error.as_ref()?))));
        // If all failed, write nothing, so that a mistyped path cannot wipe earlier captions.
        if let Some((file, error)) = errors.first().filter(|_| errors.len() == rows.len()) {
            bail!("no photo could be described. {file}: {error}");
        }
        if let Some(File { path, format, journal_path, .. }) = self.file {
            files::write(&path, &format.write(&rows)?)?;
            std::fs::remove_file(&journal_path)
                .with_context(|| format!("cannot remove {}", journal_path.display()))?;
            tracing::info!("wrote {}", path.display());
        }
        Ok(errors.len())
    }
}
