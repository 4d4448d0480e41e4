//! How a check is asked for.

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Name, Names};

const MOST_OWN_OBJECTS: usize = 1000;

/// A `verify` field. What it leaves out comes from the preset, or else has its default.
#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub action: Option<Action>,
    pub threshold: Option<f64>,
    pub objects: Option<Vec<String>>,
}

/// A check, with nothing left out.
#[derive(Clone, Debug, Serialize)]
pub struct Verify {
    pub action: Action,
    /// A claim with less confidence is not supported.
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

impl Action {
    /// A mark costs only a second look, so it is cautious. A rewrite loses what it wrongly doubts.
    pub fn usual_threshold(self) -> f64 {
        match self {
            Self::Mark => 0.8,
            Self::Rewrite => 0.6,
        }
    }
}

impl Settings {
    pub fn of(action: Action) -> Self {
        Self { action: Some(action), ..Self::default() }
    }

    /// The field is neither `null` nor `false`.
    pub fn parse(field: Value) -> Result<Self> {
        let settings = match field {
            Value::Bool(true) => Self::of(Action::Mark),
            Value::String(_) => Self::of(Action::deserialize(field)?),
            Value::Object(mut keys) => {
                keys.retain(|_, value| !value.is_null());
                serde_path_to_error::deserialize(keys)?
            }
            _ => bail!(r#"it must be true, false, "mark", "rewrite" or an object"#),
        };
        let verify = Verify::from(settings.clone());
        ensure!((0.0..=1.0).contains(&verify.threshold), "`threshold` must be from 0 to 1");
        ensure!(
            verify.objects.len() <= MOST_OWN_OBJECTS,
            "`objects` takes up to {MOST_OWN_OBJECTS} names"
        );
        verify.names().context("objects")?;
        Ok(settings)
    }

    pub fn over(self, base: Self) -> Self {
        Self {
            action: self.action.or(base.action),
            threshold: self.threshold.or(base.threshold),
            objects: self.objects.or(base.objects),
        }
    }
}

impl From<Settings> for Verify {
    fn from(Settings { action, threshold, objects }: Settings) -> Self {
        let action = action.unwrap_or(Action::Mark);
        Self {
            action,
            threshold: threshold.unwrap_or(action.usual_threshold()),
            objects: objects.unwrap_or_default(),
        }
    }
}

impl From<Verify> for Settings {
    fn from(Verify { action, threshold, objects }: Verify) -> Self {
        Self { action: Some(action), threshold: Some(threshold), objects: Some(objects) }
    }
}

impl Default for Verify {
    fn default() -> Self {
        Settings::default().into()
    }
}

impl Verify {
    pub fn names(&self) -> Result<Names> {
        self.objects.iter().map(|object| Name::parse(object)).collect()
    }
}
