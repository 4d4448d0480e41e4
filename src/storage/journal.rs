//! Lines of JSON that are only added to, so that a kill costs at most an unfinished last one.

use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub struct Journal {
    file: Mutex<File>,
    path: PathBuf,
}

impl Journal {
    pub fn open<T: DeserializeOwned>(path: &Path) -> Result<(Self, Vec<T>)> {
        let journal = Self::lock(path)?;
        let entries = journal.read()?;
        Ok((journal, entries))
    }

    /// Either [`Journal::read`] or [`Journal::restart_with`] must follow.
    pub fn lock(path: &Path) -> Result<Self> {
        let open = || {
            let file = File::options().read(true).append(true).create(true).open(path)?;
            anyhow::ensure!(super::files::try_lock(&file), "another run is using it");
            anyhow::Ok(Self { file: Mutex::new(file), path: path.into() })
        };
        open().with_context(|| format!("cannot use {}", path.display()))
    }

    /// Drops an unfinished last line.
    pub fn read<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        let read = || {
            let mut bytes = Vec::new();
            self.file().read_to_end(&mut bytes)?;
            let whole = bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
            let (lines, rest) = bytes.split_at(whole);
            let entries: Vec<T> = serde_json::Deserializer::from_slice(lines)
                .into_iter()
                .collect::<Result<_, _>>()?;
            // Otherwise someone else's file of one line would be taken for an unfinished entry.
            let begins_an_entry = rest.starts_with(b"{")
                && serde_json::from_slice::<T>(rest).err().is_none_or(|fault| fault.is_eof());
            ensure!(
                !entries.is_empty() || rest.is_empty() || begins_an_entry,
                "it is not a file that this command wrote"
            );
            self.file().set_len(whole as u64)?;
            Ok(entries)
        };
        read().with_context(|| format!("cannot use {}", self.path.display()))
    }

    pub fn restart_with(&self, entry: &impl Serialize) -> Result<()> {
        self.file().set_len(0).with_context(|| format!("cannot empty {}", self.path.display()))?;
        self.add(entry)
    }

    pub fn add(&self, entry: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(entry)? + "\n";
        self.file().write_all(line.as_bytes()).context("cannot save an answer")
    }

    fn file(&self) -> MutexGuard<'_, File> {
        self.file.lock().expect("nothing panics while it is held")
    }
}
