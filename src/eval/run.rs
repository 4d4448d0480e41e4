//! A run's folder: its settings, and every answer so far.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::answering::Asking;
use super::{Item, Reply};
use crate::storage::files;
use crate::storage::journal::Journal;

const FORMAT_VERSION: u32 = 1;
const MANIFEST: &str = "run.json";
const ANSWERS: &str = "answers.jsonl";

/// The setting that has a digest of the model's weights, configs, tokenizer and template. A run
/// from an earlier release lacks it, and takes it on when it is resumed.
pub const MODEL_FILES: &str = "model_files";

#[derive(Serialize, Deserialize)]
struct Manifest {
    format_version: u32,
    /// Whether an arm with only a method or a check gets the stored strengths, as a request does.
    #[serde(default)]
    shifts_as_requests: bool,
    settings: Map<String, Value>,
    arms: Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    arm: String,
    id: String,
    /// A digest of the photo and the question.
    input: String,
    #[serde(flatten)]
    reply: Reply,
}

/// The settings of stored work that have defaults. They stand in for those defaults when it is
/// resumed, since a release may have changed them.
#[derive(Deserialize)]
pub struct Begun {
    #[serde(flatten)]
    pub asking: Asking,
    pub dtype: Option<String>,
}

impl Begun {
    /// `None` unless the folder holds a run with some answers.
    pub fn of_run(folder: &Path) -> Option<Self> {
        std::fs::metadata(folder.join(ANSWERS)).ok().filter(|file| file.len() > 0)?;
        Self::read(&folder.join(MANIFEST))
    }

    /// From the `settings` of a JSON file. A fault in it is reported when the work is opened.
    pub fn read(path: &Path) -> Option<Self> {
        Self::deserialize(files::read_json::<Value>(path).ok()?.get("settings")?).ok()
    }
}

pub struct Run {
    folder: PathBuf,
    manifest: Manifest,
    journal: Journal,
    /// By arm and id.
    entries: Mutex<HashMap<(String, String), Entry>>,
}

impl Run {
    /// Starts a run, or resumes the one in `folder` if it has the same settings.
    pub fn open(folder: &Path, settings: Map<String, Value>) -> Result<Self> {
        let (journal, entries) = Journal::open::<Entry>(&folder.join(ANSWERS))?;
        let path = folder.join(MANIFEST);
        let mut manifest = Manifest {
            format_version: FORMAT_VERSION,
            shifts_as_requests: true,
            settings,
            arms: Map::new(),
        };
        if !entries.is_empty() {
            let old: Manifest = files::read_json(&path)?;
            let version = old.format_version;
            ensure!(
                version == FORMAT_VERSION,
                "{} has format version {version}, and this release reads version {FORMAT_VERSION}",
                path.display()
            );
            let added = manifest.settings.keys().filter(|name| *name != MODEL_FILES);
            for name in old.settings.keys().chain(added) {
                let [old, new] =
                    [&old, &manifest].map(|own| own.settings.get(name).unwrap_or(&Value::Null));
                check_same(folder, name, old, new)?;
            }
            manifest.arms = old.arms;
            manifest.shifts_as_requests = old.shifts_as_requests;
        }
        let entries =
            entries.into_iter().map(|entry| ((entry.arm.clone(), entry.id.clone()), entry));
        Ok(Self {
            folder: folder.into(),
            manifest,
            journal,
            entries: Mutex::new(entries.collect()),
        })
    }

    /// Arms may be added to a run, but a name keeps its meaning.
    pub fn declare<'a>(&mut self, arms: impl Iterator<Item = (&'a str, &'a Value)>) -> Result<()> {
        for (name, definition) in arms {
            let old = self.manifest.arms.entry(name).or_insert(definition.clone());
            check_same(&self.folder, &format!("the arm `{name}`"), old, definition)?;
        }
        files::write(&self.folder.join(MANIFEST), &serde_json::to_vec_pretty(&self.manifest)?)
    }

    /// The definition that the run has recorded for this arm, if any.
    pub fn arm(&self, name: &str) -> Option<&Value> {
        self.manifest.arms.get(name)
    }

    pub fn shifts_as_requests(&self) -> bool {
        self.manifest.shifts_as_requests
    }

    pub fn settings(&self) -> &Map<String, Value> {
        &self.manifest.settings
    }

    pub fn answer(&self, arm: &str, item: &Item) -> Result<Option<Reply>> {
        let entries = self.entries.lock().expect("nothing panics while it is held");
        match entries.get(&(arm.into(), item.id.clone())) {
            Some(entry) if entry.input != input(item) => {
                bail!(
                    "{} holds a run with another photo or question for `{}`. Choose another --out",
                    self.folder.display(),
                    item.id
                )
            }
            entry => Ok(entry.map(|entry| entry.reply.clone())),
        }
    }

    pub fn save(&self, arm: &str, item: &Item, reply: Reply) -> Result<()> {
        let entry = Entry { arm: arm.into(), id: item.id.clone(), input: input(item), reply };
        self.journal.add(&entry)?;
        self.entries
            .lock()
            .expect("nothing panics while it is held")
            .insert((arm.into(), item.id.clone()), entry);
        Ok(())
    }
}

fn input(item: &Item) -> String {
    files::digest([&*item.digest, &item.question].concat().as_bytes())
}

fn check_same(folder: &Path, name: &str, old: &Value, new: &Value) -> Result<()> {
    ensure!(
        old == new,
        "{} holds a run in which {name} was {old}, and now it is {new}. Choose another --out",
        folder.display()
    );
    Ok(())
}
