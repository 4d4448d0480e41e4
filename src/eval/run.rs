//! A run's folder: its settings, and every answer so far.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::answering::Asking;
use super::{Item, Reply, Report};
use crate::storage::journal::Journal;
use crate::storage::{Settings, check_same, check_settings, files};

const FORMAT_VERSION: u32 = 1;
const MANIFEST: &str = "run.json";
const ANSWERS: &str = "answers.jsonl";

#[derive(Serialize, Deserialize)]
struct Manifest {
    format_version: u32,
    settings: Settings,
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
        files::has_contents(&folder.join(ANSWERS)).then(|| Self::read(&folder.join(MANIFEST)))?
    }

    /// From the `settings` of a JSON file. A fault in it is reported when the work is opened.
    pub fn read(path: &Path) -> Option<Self> {
        let begun =
            Self::deserialize(files::read_json::<Value>(path).ok()?.get("settings")?).ok()?;
        let Self { asking, dtype } = &begun;
        tracing::info!(
            dtype,
            "resuming the work in {}, which began with {}",
            path.display(),
            json!(asking)
        );
        Some(begun)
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
    pub fn open(folder: &Path, settings: Settings) -> Result<Self> {
        let stored = Self::claim(folder)?;
        let (journal, entries) = Journal::open::<Entry>(&folder.join(ANSWERS))?;
        let mut manifest = Manifest { format_version: FORMAT_VERSION, settings, arms: Map::new() };
        if let Some(stored) = stored.filter(|_| !entries.is_empty()) {
            check_settings(folder, stored.settings, &manifest.settings)?;
            manifest.arms = stored.arms;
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

    /// Makes the folder, and refuses one in which a run would write over anything else. Called
    /// before the model loads.
    pub fn prepare(folder: &Path) -> Result<()> {
        Self::claim(folder).map(drop)
    }

    /// For a report on other answers, which must not take the place of a run's.
    pub fn refuse_in(folder: &Path) -> Result<()> {
        let has_run =
            [MANIFEST, ANSWERS].iter().all(|name| files::has_contents(&folder.join(name)));
        ensure!(!has_run, "{} holds a run. Choose another --out", folder.display());
        Ok(())
    }

    fn claim(folder: &Path) -> Result<Option<Manifest>> {
        Report::claim(folder)?;
        let [path, answers] = [MANIFEST, ANSWERS].map(|name| folder.join(name));
        if !files::has_contents(&path) {
            ensure!(
                !files::has_contents(&answers),
                "{} is not a run's, since it has no {MANIFEST} beside it. Choose another --out",
                answers.display()
            );
            return Ok(None);
        }
        let stored: Manifest =
            files::read_json(&path).context("--out holds no run. Choose another")?;
        let version = stored.format_version;
        ensure!(
            version == FORMAT_VERSION,
            "{} has format version {version}, and this release reads version {FORMAT_VERSION}",
            path.display()
        );
        Ok(Some(stored))
    }

    pub fn folder(&self) -> &Path {
        &self.folder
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

    pub fn settings(&self) -> &Settings {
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
    let schema = item.schema.as_deref().map(|schema| json!(schema).to_string()).unwrap_or_default();
    files::digest([&*item.digest, &item.question, &schema].concat().as_bytes())
}
