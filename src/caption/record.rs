//! What is kept beside a file of captions: how they were made, and which photo each row is of.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::photos::spelt;
use super::table::key;
use crate::storage::{Settings, files};

const FORMAT_VERSION: u32 = 1;

#[derive(Deserialize, Serialize)]
pub struct Record {
    format_version: u32,
    pub settings: Settings,
    /// By the [`key`] of a row's `file`, which is as it was typed, in whatever folder.
    photos: BTreeMap<PathBuf, Photo>,
    /// The other way: by [`Photo::place`].
    #[serde(skip)]
    names: HashMap<String, PathBuf>,
}

/// A photo as it was when it was described.
#[derive(Deserialize, Serialize)]
pub struct Photo {
    /// Its real path, from the captions' folder if it is under that, so that the two can be moved.
    pub place: String,
    pub digest: String,
}

impl Record {
    pub fn new(settings: Settings) -> Self {
        Self {
            format_version: FORMAT_VERSION,
            settings,
            photos: BTreeMap::new(),
            names: HashMap::new(),
        }
    }

    /// The record of this file of captions, if it has one.
    pub fn of(captions: &Path) -> Result<Option<Self>> {
        let path = beside(captions);
        if !path.exists() {
            return Ok(None);
        }
        let record: Self = files::read_json(&path)?;
        ensure!(record.format_version == FORMAT_VERSION, "it is from a later release");
        let names = record.photos.iter().map(|(name, photo)| (photo.place.clone(), name.clone()));
        Ok(Some(Self { names: names.collect(), ..record }))
    }

    pub fn write(&self, captions: &Path) -> Result<()> {
        files::write(&beside(captions), &serde_json::to_vec(self)?)
    }

    /// The `file` of a photo's row: the one that it has had, or else its path as typed. If another
    /// photo has that, as when two folders were described from within, it is the whole path.
    pub fn name(&self, path: &Path, place: &str, digest: Option<&str>) -> String {
        let typed = spelt(path);
        match (self.names.get(place), self.digest(&typed)) {
            (Some(name), _) if *name != key(&typed) => name.display().to_string(),
            (None, Some(other)) if Some(other) != digest => spelt(&real_path(path)),
            _ => typed,
        }
    }

    pub fn digest(&self, file: &str) -> Option<&str> {
        self.photos.get(&key(file)).map(|photo| &*photo.digest)
    }

    pub fn add(&mut self, file: &str, photo: Photo) {
        self.photos.insert(key(file), photo);
    }
}

pub fn place(photo: &Path, captions: &Path) -> String {
    let folder = real_path(&files::link_target(captions).with_file_name("."));
    let photo = real_path(photo);
    spelt(photo.strip_prefix(folder).unwrap_or(&photo))
}

/// As near as can be told, if the file is not there.
fn real_path(path: &Path) -> PathBuf {
    path.canonicalize().or_else(|_| std::path::absolute(path)).unwrap_or(path.into())
}

fn beside(captions: &Path) -> PathBuf {
    files::link_target(captions).with_added_extension("record")
}
