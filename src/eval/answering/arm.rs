//! An arm is one way of steering, decoding and checking.

use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::Answerer;
use crate::eval::Run;
use crate::methods::Spec;
use crate::service::{Steering, Switch};
use crate::steering::{Settings, Shift};
use crate::support::wording::plain_error;
use crate::verify::{self, Action, Verify};

#[derive(Clone)]
pub struct Arm {
    pub name: String,
    /// What `run.json` records of the arm. With `--url`, it is also the request's `pti` field, once
    /// the extras are taken out.
    pub definition: Value,
    /// Only set for a model in this process. A server is sent the definition instead.
    pub shift: Option<Shift>,
    pub extras: Extras,
}

/// What an arm does besides the shift. It is written as a request's fields.
#[derive(Clone, Default, Serialize)]
pub struct Extras {
    #[serde(rename = "decoding", skip_serializing_if = "Option::is_none")]
    pub method: Option<Spec>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verify: Option<Verify>,
}

impl Extras {
    pub fn fields(&self) -> Map<String, Value> {
        // Through text, so that an f32 keeps its short form, which a saved run reads back exactly.
        serde_json::to_string(self).and_then(|text| text.parse()).expect("it is plain JSON")
    }

    pub fn is_empty(&self) -> bool {
        self.method.is_none() && self.verify.is_none()
    }

    pub fn uses_vti(&self) -> bool {
        matches!(self.method, Some(Spec::Vti(_)))
    }

    pub fn marks(&self) -> bool {
        self.verify.as_ref().is_some_and(|verify| verify.action == Action::Mark)
    }
}

impl Arm {
    pub const UNSTEERED: &str = "unsteered";

    pub fn unsteered() -> Self {
        Self {
            name: Self::UNSTEERED.into(),
            definition: false.into(),
            shift: None,
            extras: Extras::default(),
        }
    }

    /// `steering` is an object, which is empty if nothing is shifted.
    pub fn new(name: String, mut steering: Value, shift: Option<Shift>, extras: Extras) -> Self {
        for (field, value) in extras.fields() {
            steering[field] = value;
        }
        Self { name, definition: steering, shift, extras }
    }

    /// What a report shows of the arm: the shift as a response reports it, and the extras. `None`
    /// for the unsteered arm.
    pub fn steering(&self) -> Option<Value> {
        let mut fields = match &self.shift {
            Some(shift) => json!(shift).as_object()?.clone(),
            None => self.definition.as_object()?.clone(),
        };
        fields.shift_remove("checks");
        fields.extend(self.extras.fields());
        Some(fields.into())
    }
}

/// An arm as it is asked for: `[NAME=]JSON`, where the JSON is a `pti` object with optional
/// `decoding` and `verify`. `"pti": false` stands in place of the strengths.
#[derive(Clone)]
pub struct ArmSpec {
    pub name: String,
    pub fields: Map<String, Value>,
    pub steering: Option<Steering>,
    pub extras: Extras,
    pub names_threshold: bool,
}

impl ArmSpec {
    /// The default directions, at their stored strengths.
    pub fn stored() -> Self {
        Self {
            name: "steered".into(),
            fields: Map::new(),
            steering: None,
            extras: Extras::default(),
            names_threshold: false,
        }
    }

    /// An arm that only checks, and is not shifted.
    pub fn checking(name: &str, action: Action) -> Self {
        let verify = Some(verify::Settings::of(action).into());
        let extras = Extras { verify, ..Extras::default() };
        Self { name: name.into(), steering: Some(Steering::Off), extras, ..Self::stored() }
    }

    pub fn is_off(&self) -> bool {
        matches!(self.steering, Some(Steering::Off))
    }

    /// Uses the directions called `name`, unless the arm names its own or is not shifted.
    pub fn or_directions(&self, name: Option<&str>) -> Self {
        let mut spec = self.clone();
        if let Some(name) = name.filter(|_| !self.is_off()) {
            let mut settings = match spec.steering {
                Some(Steering::Loaded(settings)) => settings,
                _ => Settings::default(),
            };
            settings.directions.get_or_insert(name.into());
            spec.steering = Some(Steering::Loaded(settings));
            spec.fields.entry("directions").or_insert(name.into());
        }
        spec
    }

    /// The arm as `run` understood it when it began, so that a resumed run stays consistent even if
    /// the defaults have changed since.
    pub fn as_it_is_in(&self, run: &Run, answerer: &dyn Answerer) -> Self {
        let Some(recorded) = run.arm(&self.name) else { return self.clone() };
        let mut spec = match recorded["directions"].as_str() {
            // Another file may have become the default.
            Some(directions) => self.or_directions(answerer.directions_name(directions)),
            None if self.steering.is_none() && !self.extras.is_empty() => {
                tracing::info!("`{}` is not shifted, as it was not when this run began", self.name);
                Self { steering: Some(Steering::Off), ..self.clone() }
            }
            None => self.clone(),
        };
        if let Some(verify) = spec.extras.verify.as_mut().filter(|_| !self.names_threshold) {
            verify.threshold = recorded["verify"]["threshold"].as_f64().unwrap_or(verify.threshold);
        }
        spec
    }
}

impl FromStr for ArmSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse(text).map_err(|error| plain_error(&error))
    }
}

fn parse(text: &str) -> Result<ArmSpec> {
    let (name, json) = text.split_at(
        text.find('{').context(r#"it must be like {"value": 0.3}, or mild={"value": 0.3}"#)?,
    );
    let mut fields: Map<String, Value> = serde_json::from_str(json)?;
    let name = match name.trim().trim_end_matches('=') {
        "" if fields.is_empty() => ArmSpec::stored().name,
        "" => Vec::from_iter(fields.iter().map(|(key, value)| format!("{key} {value}")))
            .join(", ")
            .replace('"', ""),
        name => name.into(),
    };
    ensure!(name != Arm::UNSTEERED && !name.contains('/'), "an arm cannot be named `{name}`");
    let mut take = |name| fields.remove(name).unwrap_or_default();
    let method = Switch::read(take("decoding"), Spec::parse).context("decoding")?;
    let verify = Switch::read(take("verify"), verify::Settings::parse).context("verify")?;
    let verify = verify.and_then(Switch::on);
    let names_threshold = verify.as_ref().is_some_and(|verify| verify.threshold.is_some());
    let extras = Extras { method: method.and_then(Switch::on), verify: verify.map(Verify::from) };
    let pti = fields.remove("pti");
    let steering = Steering::of_keys(serde_path_to_error::deserialize(fields.clone())?, pti)?;
    let spec = ArmSpec { name, fields, steering, extras, names_threshold };
    ensure!(
        !spec.is_off() || !spec.extras.is_empty(),
        "that is the unsteered arm, which always runs"
    );
    Ok(spec)
}
