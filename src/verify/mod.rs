//! What a check of an answer against its picture asks, and what it reports. `service` runs it.

mod calibration;
mod finder;
mod names;
mod sentences;
mod settings;

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use serde_json::json;

pub use calibration::{Calibration, log_odds_of_yes};
pub use finder::{Finder, Mention};
pub use names::{Name, Names};
pub use sentences::ends_sentence;
pub use settings::{Action, Settings, Verify};

/// What checks need of a loaded model.
pub struct Checks {
    /// The operator's own names, from `--verify-objects`.
    pub names: Names,
    pub calibration: Calibration,
}

impl Checks {
    /// A digest of the questions and the calibration, which with the model decide each confidence.
    pub fn digest(&self) -> String {
        let questions = [&self.names, Names::built_in()].map(Names::questions);
        crate::storage::files::digest(json!([questions, self.calibration]).to_string().as_bytes())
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
