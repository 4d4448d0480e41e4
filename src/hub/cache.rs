//! One model's part of the cache that Python's `huggingface_hub` keeps, so that both can share it.
//!
//! A *blob* is a file's contents, named by their hash. A *snapshot* is a folder of links to the
//! blobs of one commit.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::path_in;
use crate::storage::files;

pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

/// The folder of Hugging Face's own files, such as the token.
pub fn home() -> PathBuf {
    let usual = || std::env::home_dir().unwrap_or_else(std::env::temp_dir).join(".cache");
    let caches = path_in("XDG_CACHE_HOME").unwrap_or_else(usual);
    path_in("HF_HOME").unwrap_or(caches.join("huggingface"))
}

impl Cache {
    pub fn new(model: &str) -> Self {
        let chosen = path_in("HF_HUB_CACHE").or_else(|| path_in("HUGGINGFACE_HUB_CACHE"));
        let root = chosen.unwrap_or_else(|| home().join("hub"));
        let name = format!("models--{}", model.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    /// A revision that is no known branch or tag is taken to be a commit.
    pub fn commit_of(&self, revision: &str) -> String {
        let known = fs::read_to_string(self.folder.join("refs").join(revision));
        known.as_deref().map_or(revision, str::trim).into()
    }

    pub fn name_commit(&self, revision: &str, commit: &str) -> Result<()> {
        if revision == commit {
            return Ok(());
        }
        files::write(&with_folder(self.folder.join("refs").join(revision))?, commit.as_bytes())
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn is_absent(&self, commit: &str, name: &str) -> bool {
        self.absence(commit, name).exists()
    }

    pub fn mark_absent(&self, commit: &str, name: &str) {
        // A cache that cannot be written to may still have all that is needed.
        let _ = with_folder(self.absence(commit, name)).map(File::create);
    }

    fn absence(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(name)
    }

    pub fn blob(&self, etag: &str) -> Result<PathBuf> {
        with_folder(self.folder.join("blobs").join(etag))
    }

    /// Keeps other processes from writing the blob, until the file is dropped or this process ends.
    pub fn lock(&self, etag: &str, name: &str) -> Result<File> {
        let lock = File::create(with_folder(self.locks.join(format!("{etag}.lock")))?)?;
        if !files::try_lock(&lock) {
            tracing::info!("waiting for another process, which is downloading {name}");
            lock.lock()?;
        }
        Ok(lock)
    }

    pub fn add_to_snapshot(&self, commit: &str, name: &str, etag: &str) -> Result<()> {
        let link = with_folder(self.snapshot(commit).join(name))?;
        match std::os::unix::fs::symlink(Path::new("../../blobs").join(etag), link) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            outcome => Ok(outcome?),
        }
    }
}

fn with_folder(file: PathBuf) -> Result<PathBuf> {
    file.parent().map_or(Ok(()), fs::create_dir_all)?;
    Ok(file)
}
