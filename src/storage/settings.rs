//! Stored work resumes only under the settings that it began with.

use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::{Map, Value};

/// All that decides the results of some work, by name.
pub type Settings = Map<String, Value>;

/// The setting that has a digest of the model's weights, configs, tokenizer and template.
pub const MODEL_FILES: &str = "model_files";

/// `place` is where the work is stored, for the error that names what has changed.
pub fn check_settings(place: &Path, mut stored: Settings, now: &Settings) -> Result<()> {
    // The earliest runs and fits did not record this one, and take it on.
    if let Some(digest) = now.get(MODEL_FILES) {
        stored.entry(MODEL_FILES).or_insert(digest.clone());
    }
    stored.keys().chain(now.keys()).try_for_each(|name| {
        let [stored, now] =
            [&stored, now].map(|settings| settings.get(name).unwrap_or(&Value::Null));
        check_same(place, name, stored, now)
    })
}

pub fn check_same(place: &Path, name: &str, stored: &Value, now: &Value) -> Result<()> {
    ensure!(
        stored == now,
        "{} holds work in which {name} was {stored}, and now it is {now}. Choose another --out",
        place.display()
    );
    Ok(())
}
