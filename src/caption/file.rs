//! The file that captions are added to. It is written at the end of a run, and until then they are
//! kept in a journal beside it.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};

use super::record::{self, Photo, Record};
use super::table::{Table, key};
use super::{Outcome, Row};
use crate::storage::journal::Journal;
use crate::storage::{Settings, check_settings, files};
use crate::support::wording::plain_error;

pub struct CaptionFile {
    path: PathBuf,
    table: Table,
    record: Record,
    journal: Journal,
    /// The rows of the journal, by their files' digests and any page.
    saved: Saved,
    /// Whether what the file holds is to be given up.
    overwrites: bool,
}

type Saved = HashMap<(String, Option<usize>), Row>;

/// A journal has its settings, and then rows.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
enum Entry {
    Settings(Settings),
    Caption { digest: String, row: Box<Row> },
}

impl CaptionFile {
    /// Refuses a file that captions cannot be added to. Called before the model loads.
    pub fn check(path: &Path, overwrites: bool) -> Result<()> {
        files::check_writable(path)?;
        read(path, overwrites).map(drop)
    }

    pub fn open(path: PathBuf, settings: Settings, overwrites: bool) -> Result<Self> {
        let (table, record) = read(&path, overwrites)?;
        let advise = |change| anyhow!("{change}, or start again with --overwrite");
        match &record {
            Some(record) => {
                check_settings(&path, record.settings.clone(), &settings).map_err(advise)?
            }
            None if !overwrites && files::has_contents(&path) => {
                tracing::warn!(
                    "the captions in {} are kept, though nothing says how they were made",
                    path.display()
                )
            }
            None => {}
        }
        let journal_path = journal_path(&path);
        let journal = Journal::lock(&journal_path)?;
        let saved = match resume(&journal, &journal_path, &settings) {
            Err(_) if overwrites => HashMap::new(),
            saved => saved.map_err(advise)?,
        };
        match saved.len() {
            0 => journal.restart_with(&Entry::Settings(settings.clone()))?,
            count => tracing::info!("{count} captions are saved from a run that was cut off"),
        }
        let record = record.unwrap_or_else(|| Record::new(settings));
        Ok(Self { path, table, record, journal, saved, overwrites })
    }

    /// The `file` of the photo's row. It has no digest if it cannot be read.
    pub fn name(&self, photo: &Path, digest: Option<&str>) -> String {
        self.record.name(photo, &record::place(photo, &self.path), digest)
    }

    /// The caption that the file has of the photo as it is now. With no digest on record, the photo
    /// is taken to be unchanged.
    pub fn current(&self, file: &str, page: Option<usize>, digest: &str) -> Option<&str> {
        self.table
            .caption(file, page)
            .filter(|_| self.record.digest(file).is_none_or(|known| known == digest))
    }

    /// The objects that the check supported when the photo's row was made.
    pub fn supported_objects(&self, file: &str) -> Vec<String> {
        self.table.supported_objects(file).unwrap_or_default()
    }

    pub fn saved(&self, digest: &str, page: Option<usize>) -> Option<&Row> {
        self.saved.get(&(digest.into(), page))
    }

    pub fn save(&self, digest: &str, row: &Row) -> Result<()> {
        self.journal.add(&Entry::Caption { digest: digest.into(), row: row.clone().into() })
    }

    pub(super) fn finish<'a>(
        mut self,
        outcomes: impl Iterator<Item = (&'a Path, Outcome)>,
    ) -> Result<()> {
        // The user may have edited it meanwhile.
        let mut table = if self.overwrites { self.table } else { Table::read(&self.path, true)? };
        let mut outdated = HashSet::new();
        let mut described = Vec::new();
        let mut last_pages = HashMap::new();
        for (photo, outcome) in outcomes {
            let (Outcome::Described(row, _) | Outcome::UpToDate(row, _) | Outcome::Failed(row)) =
                &outcome;
            last_pages.extend(row.page.map(|page| (key(&row.file), page)));
            let (file, digest) = match outcome {
                Outcome::Failed(Row { file, page, error: Some(cause), .. })
                    if table.caption(&file, page).is_some() =>
                {
                    tracing::warn!("{file} keeps its earlier caption: {cause}");
                    outdated.insert(file);
                    continue;
                }
                Outcome::Failed(row) => {
                    table.put(&row)?;
                    continue;
                }
                Outcome::Described(row, digest) => {
                    table.put(&row)?;
                    (row.file, digest)
                }
                Outcome::UpToDate(row, digest) => (row.file, digest),
            };
            described.push((file, Photo { place: record::place(photo, &self.path), digest }));
        }
        // Under its new digest, a PDF's outdated page would never be tried again.
        for (file, photo) in described.into_iter().filter(|(file, _)| !outdated.contains(file)) {
            self.record.add(&file, photo);
        }
        files::write(&self.path, &table.without_lost_pages(&last_pages).bytes()?)?;
        self.record.write(&self.path)?;
        let journal = journal_path(&self.path);
        std::fs::remove_file(&journal)
            .with_context(|| format!("cannot remove {}", journal.display()))?;
        tracing::info!("wrote {}", self.path.display());
        Ok(())
    }
}

fn journal_path(path: &Path) -> PathBuf {
    path.with_added_extension("partial")
}

fn resume(journal: &Journal, path: &Path, settings: &Settings) -> Result<Saved> {
    let mut begun = Settings::new();
    let mut saved = HashMap::new();
    for entry in
        journal.read().map_err(|cause| anyhow!("{}. Choose another --out", plain_error(&cause)))?
    {
        match entry {
            Entry::Settings(settings) => begun = settings,
            Entry::Caption { digest, row } => _ = saved.insert((digest, row.page), *row),
        }
    }
    if !saved.is_empty() {
        check_settings(path, begun, settings)?;
    }
    Ok(saved)
}

fn read(path: &Path, overwrites: bool) -> Result<(Table, Option<Record>)> {
    let empty = Table::empty(path)?;
    if overwrites || !files::has_contents(path) {
        return Ok((empty, None));
    }
    let read =
        Record::of(path).and_then(|record| Ok((Table::read(path, record.is_some())?, record)));
    read.map_err(|cause| {
        let cause = plain_error(&cause);
        anyhow!("cannot add captions to {}: {cause}. Choose another --out, or replace it with --overwrite", path.display())
    })
}
