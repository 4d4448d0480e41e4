//! The file that captions are added to, and the two beside it: a record of how its captions were
//! made, and while a run lasts, a journal of those that are not in it yet.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::Row;
use super::table::{Table, key};
use crate::storage::journal::Journal;
use crate::storage::{Settings, check_settings, files};

const RECORD_VERSION: u32 = 1;

pub struct CaptionFile {
    path: PathBuf,
    table: Table,
    record: Record,
    journal: Journal,
    /// The rows of the journal, by their photos' digests.
    saved: HashMap<String, Row>,
}

#[derive(Default, Deserialize, Serialize)]
struct Record {
    format_version: u32,
    settings: Settings,
    /// The digest of each photo when it was described, by its [`key`].
    photos: BTreeMap<PathBuf, String>,
}

#[derive(Deserialize, Serialize)]
struct Entry {
    digest: String,
    row: Row,
}

fn record_path(path: &Path) -> PathBuf {
    path.with_added_extension("record")
}

fn journal_path(path: &Path) -> PathBuf {
    path.with_added_extension("partial")
}

impl CaptionFile {
    /// Refuses a file that captions cannot be added to. Called before the model loads.
    pub fn check(path: &Path, may_overwrite: bool) -> Result<()> {
        Table::empty(path)?;
        files::check_writable(path)?;
        if may_overwrite { Ok(()) } else { read(path).map(drop) }
    }

    pub fn open(path: PathBuf, settings: Settings, may_overwrite: bool) -> Result<Self> {
        let resumed = read(&path).and_then(|(table, record)| {
            let has_work = files::has_contents(&path) || files::has_contents(&journal_path(&path));
            let record = record.filter(|_| has_work);
            if let Some(record) = &record {
                check_settings(&path, record.settings.clone(), &settings).map_err(|change| {
                    anyhow::anyhow!("{change}, or start again with --overwrite")
                })?;
            }
            Ok((table, record.unwrap_or_default()))
        });
        let is_replaced = resumed.is_err() && may_overwrite;
        let (table, record) =
            if is_replaced { (Table::empty(&path)?, Record::default()) } else { resumed? };
        if is_replaced {
            // Otherwise a run that is killed would leave the old rows under the new settings.
            files::write(&path, b"")?;
            files::write(&journal_path(&path), b"")?;
        }
        let (journal, entries) = Journal::open::<Entry>(&journal_path(&path))?;
        if !entries.is_empty() {
            tracing::info!("{} captions are saved from a run that was cut off", entries.len());
        }
        let saved = entries.into_iter().map(|entry| (entry.digest, entry.row)).collect();
        let record = Record { format_version: RECORD_VERSION, settings, photos: record.photos };
        files::write(&record_path(&path), &serde_json::to_vec(&record)?)?;
        Ok(Self { path, table, record, journal, saved })
    }

    /// Whether the file has a caption of the photo as it is now. With no digest on record, it is
    /// taken to be unchanged.
    pub fn is_up_to_date(&self, file: &str, digest: &str) -> bool {
        self.table.has_caption(file)
            && self.record.photos.get(&key(file)).is_none_or(|known| known == digest)
    }

    pub fn saved(&self, digest: &str) -> Option<&Row> {
        self.saved.get(digest)
    }

    pub fn save(&self, digest: &str, row: &Row) -> Result<()> {
        self.journal.add(&Entry { digest: digest.into(), row: row.clone() })
    }

    /// Each row comes with its photo's digest, unless it has an error. An error replaces no caption.
    pub fn finish(mut self, rows: impl Iterator<Item = (Row, Option<String>)>) -> Result<()> {
        // The user may have edited it meanwhile.
        let mut table = Table::read(&self.path, true)?;
        for (row, digest) in rows {
            if digest.is_some() || !table.has_caption(&row.file) {
                table.put(&row)?;
            }
            if let Some(digest) = digest {
                self.record.photos.insert(key(&row.file), digest);
            }
        }
        files::write(&self.path, &table.bytes()?)?;
        files::write(&record_path(&self.path), &serde_json::to_vec(&self.record)?)?;
        let journal = journal_path(&self.path);
        std::fs::remove_file(&journal)
            .with_context(|| format!("cannot remove {}", journal.display()))?;
        tracing::info!("wrote {}", self.path.display());
        Ok(())
    }
}

fn read(path: &Path) -> Result<(Table, Option<Record>)> {
    let read = || {
        let record_path = record_path(path);
        let record: Option<Record> =
            record_path.exists().then(|| files::read_json(&record_path)).transpose()?;
        match &record {
            Some(record) => {
                ensure!(record.format_version == RECORD_VERSION, "it is from a later release")
            }
            None => ensure!(
                !files::has_contents(&journal_path(path)),
                "nothing says how the captions in {} were made",
                journal_path(path).display()
            ),
        }
        Ok((Table::read(path, record.is_some())?, record))
    };
    read().map_err(|cause: anyhow::Error| {
        anyhow::anyhow!("cannot add captions to {}: {cause:#}. Choose another --out, or replace it with --overwrite", path.display())
    })
}
