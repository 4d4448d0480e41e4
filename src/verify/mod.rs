//! What a check of an answer against its picture asks, and what it reports. `service` runs it.

mod calibration;
mod finder;
mod names;
mod sentences;

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use calibration::{Calibration, log_odds_of_yes};
pub use finder::{Finder, Mention};
pub use names::{Name, Names};
pub use sentences::ends_sentence;

const MOST_OWN_OBJECTS: usize = 1000;

/// Well above even odds, since one invented object costs more trust than one that goes unnamed.
const DEFAULT_THRESHOLD: f64 = 0.8;

/// A request's `verify` field.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Verify {
    pub action: Action,
    /// An object with less confidence is not supported.
    pub threshold: f64,
    /// Names to check besides the server's own.
    pub objects: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Mark,
    Rewrite,
}

impl Default for Verify {
    fn default() -> Self {
        Self::new(Action::Mark)
    }
}

impl Verify {
    /// The alias of a model that stands for `rewrite`.
    pub const ALIAS: &str = "verified";

    pub fn new(action: Action) -> Self {
        Self { action, threshold: DEFAULT_THRESHOLD, objects: Vec::new() }
    }

    /// `None` if it asks for no check.
    pub fn parse(value: Value) -> Result<Option<Self>> {
        let verify = match value {
            Value::Null | Value::Bool(false) => return Ok(None),
            Value::Bool(true) => Self::default(),
            Value::String(_) => Self::new(Action::deserialize(value)?),
            Value::Object(mut fields) => {
                fields.retain(|_, value| !value.is_null());
                serde_path_to_error::deserialize(fields)?
            }
            _ => bail!(r#"it must be true, false, "mark", "rewrite" or an object"#),
        };
        ensure!((0.0..=1.0).contains(&verify.threshold), "`threshold` must be from 0 to 1");
        ensure!(
            verify.objects.len() <= MOST_OWN_OBJECTS,
            "`objects` takes up to {MOST_OWN_OBJECTS} names"
        );
        verify.names().context("objects")?;
        Ok(Some(verify))
    }

    /// As `parse`, but the keys that an object leaves out are taken from this one.
    pub fn overridden_by(&self, value: Value) -> Result<Option<Self>> {
        let Value::Object(given) = value else { return Self::parse(value) };
        let mut merged = json!(self);
        for (key, value) in given.into_iter().filter(|(_, value)| !value.is_null()) {
            merged[key] = value;
        }
        Self::parse(merged)
    }

    pub fn names(&self) -> Result<Names> {
        self.objects.iter().map(|object| Name::parse(object)).collect()
    }
}

/// What checks need of a loaded model, and the presets that ask for one.
pub struct Checks {
    /// The operator's own names, from `--verify-objects`.
    pub names: Names,
    pub calibration: Calibration,
    pub presets: BTreeMap<String, Verify>,
}

impl Checks {
    /// A digest of the questions and the calibration, which with the model decide each confidence.
    pub fn digest(&self) -> String {
        let questions = [&self.names, Names::built_in()].map(Names::questions);
        crate::files::digest(json!([questions, self.calibration]).to_string().as_bytes())
    }
}

/// What a check found in a choice, or in a stretch of one.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Verification {
    pub objects: Vec<Checked>,
    /// The names of objects whose sentences were not sent.
    pub removed: Vec<String>,
}

impl Verification {
    pub fn add(&mut self, next: Self) {
        self.objects.extend(next.objects);
        self.removed.extend(next.removed);
    }

    /// The wanted objects, each once with its confidence, as in `dog 0.98, cup 0.21`.
    pub fn summary(&self, is_wanted: impl Fn(&Checked) -> bool) -> String {
        let mut seen = HashSet::new();
        let wanted = self.objects.iter().filter(|object| is_wanted(object));
        let entries =
            wanted.map(|own| format!("{} {:.2}", own.text.to_lowercase(), own.confidence));
        Vec::from_iter(entries.filter(|entry| seen.insert(entry.clone()))).join(", ")
    }
}

/// One mention of an object.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Checked {
    pub text: String,
    /// For a mention in a tool call's arguments, the index of that call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_call: Option<usize>,
    /// In code points, from the start of the choice's text, or of those arguments.
    pub start: usize,
    pub end: usize,
    pub confidence: f64,
    pub supported: bool,
}

impl Checked {
    /// The mention's range in bytes, given its choice's text.
    pub fn bytes_in(&self, choice: &str) -> std::ops::Range<usize> {
        let byte = |place| choice.char_indices().nth(place).map_or(choice.len(), |(at, _)| at);
        byte(self.start)..byte(self.end)
    }
}
