//! Finds a checkpoint's files in a folder, in the Hugging Face cache, or on the hub.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::fmt::Display;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::hub::{Snapshot, is_offline};
use crate::storage::files::read_json;

/// In the order that transformers prefers them.
const WEIGHTS: [&str; 4] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
];

const NO_GGUF: &str = "it is in GGUF, which is not supported. Name the model that it was made from, with --dtype int4";

pub struct Checkpoint {
    /// For a hub model, its snapshot in the cache.
    folder: PathBuf,
    /// Where missing files come from. There is none for a folder.
    snapshot: Option<Snapshot>,
    used: RefCell<BTreeSet<PathBuf>>,
}

impl Checkpoint {
    pub fn open(name: &str, revision: Option<&str>) -> Result<Self> {
        let used = RefCell::default();
        ensure!(!is_gguf(name) || Path::new(name).is_dir(), NO_GGUF);
        if Path::new(name).is_dir() {
            ensure!(revision.is_none(), "it is a folder, and only a hub model has a --revision");
            return Ok(Self { folder: name.into(), snapshot: None, used });
        }
        let snapshot = Snapshot::open(name, revision)?;
        Ok(Self { folder: snapshot.folder(), snapshot: Some(snapshot), used })
    }

    /// Every file whose path has been asked for and found.
    pub fn into_used_files(self) -> Vec<PathBuf> {
        self.used.into_inner().into_iter().collect()
    }

    /// The first of `names` that is on disk, or else the first that can be downloaded.
    pub fn first_of(&self, names: &[&str]) -> Result<Option<PathBuf>> {
        let path = self.first_name(names)?.map(|name| self.folder.join(name));
        self.used.borrow_mut().extend(path.clone());
        Ok(path)
    }

    fn first_name<'a>(&self, names: &[&'a str]) -> Result<Option<&'a str>> {
        let present = names.iter().copied().find(|name| self.folder.join(name).exists());
        let (None, Some(snapshot)) = (present, &self.snapshot) else { return Ok(present) };
        for &name in names {
            if snapshot.fetch(name)? {
                return Ok(Some(name));
            }
        }
        Ok(None)
    }

    pub fn file(&self, name: &str) -> Result<PathBuf> {
        self.first_of(&[name])?.with_context(|| lacks(name))
    }

    pub fn json<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        read_json(&self.file(name)?)
    }

    pub fn config(&self) -> Result<Value> {
        let mut files = self.folder.read_dir().into_iter().flatten().flatten();
        let has_gguf = files.any(|file| is_gguf(&file.file_name().to_string_lossy()));
        let is_usable = || WEIGHTS.iter().any(|name| self.folder.join(name).exists());
        ensure!(!has_gguf || is_usable(), NO_GGUF);
        self.json("config.json")
    }

    pub fn image_config(&self) -> Result<Value> {
        // Transformers 5 nests the image settings in `processor_config.json`. Older releases keep
        // them in `preprocessor_config.json`.
        let nested = |path: &Path| anyhow::Ok(read_json::<Value>(path)?["image_processor"].take());
        let has_nested = nested(&self.folder.join("processor_config.json"))
            .is_ok_and(|settings| !settings.is_null());
        if !has_nested && let Some(path) = self.first_of(&["preprocessor_config.json"])? {
            return read_json(&path);
        }
        nested(&self.file("processor_config.json")?)
    }

    /// Every file of weights. None is downloaded until all are known to exist.
    pub fn weight_files(&self) -> Result<Vec<PathBuf>> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: HashMap<String, String>,
        }

        let first = self.first_of(&WEIGHTS)?;
        let first = first.with_context(|| {
            lacks(format!("weights, which would be one of {}", WEIGHTS.join(", ")))
        })?;
        if first.extension().is_none_or(|extension| extension != "json") {
            return Ok(vec![first]);
        }
        let shards: BTreeSet<String> =
            read_json::<Index>(&first)?.weight_map.into_values().collect();
        for shard in &shards {
            ensure!(
                self.has(shard)?,
                "its shard {shard} is missing. A checkpoint needs one of {}, and every shard that an index lists",
                WEIGHTS.join(", ")
            );
        }
        shards.iter().map(|shard| self.file(shard)).collect()
    }

    fn has(&self, name: &str) -> Result<bool> {
        let is_plain = Path::new(name).file_name().is_some_and(|last| last == name);
        ensure!(is_plain, "its index names a file elsewhere, {name}");
        match (self.folder.join(name).exists(), &self.snapshot) {
            (false, Some(snapshot)) => snapshot.can_fetch(name),
            (is_here, _) => Ok(is_here),
        }
    }
}

/// A file's name, or a hub name such as `owner/model-GGUF:Q4_K_M`.
fn is_gguf(name: &str) -> bool {
    name.rsplit_once(':').map_or(name, |(name, _)| name).to_ascii_lowercase().ends_with("gguf")
}

fn lacks(what: impl Display) -> String {
    let advice =
        if is_offline() { ". If its download is unfinished, unset HF_HUB_OFFLINE" } else { "" };
    format!("it has no {what}{advice}")
}
