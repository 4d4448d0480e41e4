//! All that can be chosen about an answer. A request, a preset, an arm, the flags and the
//! checkpoint each say some of it, and [`Catalog::settle`](super::Catalog::settle) decides.

use anyhow::Result;
use serde_json::Value;

use super::SamplingSettings;
use crate::methods::Spec;
use crate::prompt::Detail;
use crate::steering::{self, Shift};
use crate::verify;

/// A part that is `None` is left to the next source.
#[derive(Clone, Default)]
pub struct Preferences {
    pub steering: Option<Steering>,
    pub method: Option<Switch<Spec>>,
    pub verify: Option<Switch<verify::Settings>>,
    pub sampling: SamplingSettings,
    pub seed: Option<u64>,
    pub choices: Option<usize>,
    pub beams: Option<usize>,
    pub length_penalty: Option<f32>,
    pub limit: Option<Limit>,
    /// For each picture whose own `detail` is auto.
    pub detail: Option<Detail>,
    /// For a conversation that has none. An empty one turns off that of the next source.
    pub system_prompt: Option<String>,
}

#[derive(Clone)]
pub enum Steering {
    Off,
    /// With the loaded directions.
    Loaded(steering::Settings),
    /// With directions that need not be loaded, such as a fit's or a control's.
    Given(Shift),
}

/// Something that one source can ask for, and a higher one turn off.
#[derive(Clone)]
pub enum Switch<T> {
    Off,
    On(T),
}

/// A limit on an answer's tokens.
#[derive(Clone, Copy)]
pub enum Limit {
    Tokens(usize),
    /// The answer may fill the context, even by repeating itself.
    Lifted,
}

impl Preferences {
    pub(super) fn over(self, base: &Self) -> Self {
        let base = base.clone();
        Self {
            steering: match (self.steering, base.steering) {
                (Some(Steering::Loaded(top)), Some(Steering::Loaded(base))) => {
                    Some(Steering::Loaded(top.over(base)))
                }
                (top, base) => top.or(base),
            },
            method: self.method.or(base.method),
            verify: match (self.verify, base.verify) {
                (Some(Switch::On(top)), Some(Switch::On(base))) => Some(Switch::On(top.over(base))),
                (top, base) => top.or(base),
            },
            sampling: self.sampling.over(base.sampling),
            seed: self.seed.or(base.seed),
            choices: self.choices.or(base.choices),
            beams: self.beams.or(base.beams),
            length_penalty: self.length_penalty.or(base.length_penalty),
            limit: self.limit.or(base.limit),
            detail: self.detail.or(base.detail),
            system_prompt: self.system_prompt.or(base.system_prompt),
        }
    }
}

impl Limit {
    pub fn tokens(self) -> Option<usize> {
        if let Self::Tokens(count) = self { Some(count) } else { None }
    }
}

impl Steering {
    pub const RULE: &str = "it must be true, false or an object";

    /// Reads a `pti` field that is not `null`.
    pub fn parse(field: Value) -> Result<Self> {
        match field {
            Value::Bool(false) => Ok(Self::Off),
            Value::Bool(true) => Ok(Self::Loaded(steering::Settings::default())),
            Value::Object(keys) => Ok(Self::Loaded(serde_path_to_error::deserialize(keys)?)),
            _ => anyhow::bail!(Self::RULE),
        }
    }

    /// For a preset or an arm, whose keys are those of a `pti` object, or else `"pti": false`.
    /// `None` if they say nothing.
    pub fn of_keys(settings: steering::Settings, pti: Option<Value>) -> Result<Option<Self>> {
        match (pti, settings == steering::Settings::default()) {
            (None, true) => Ok(None),
            (None, false) => Ok(Some(Self::Loaded(settings))),
            (Some(Value::Bool(false)), true) => Ok(Some(Self::Off)),
            _ => anyhow::bail!("`pti` can only be false, and then goes with no strengths"),
        }
    }

    pub fn exactly(shift: Option<Shift>) -> Self {
        shift.map_or(Self::Off, Self::Given)
    }
}

impl<T> Switch<T> {
    /// Reads a field in which `null` says nothing and `false` is off.
    pub fn read(field: Value, parse: fn(Value) -> Result<T>) -> Result<Option<Self>> {
        Ok(match field {
            Value::Null => None,
            Value::Bool(false) => Some(Self::Off),
            given => Some(Self::On(parse(given)?)),
        })
    }

    pub fn exactly(wanted: Option<T>) -> Self {
        wanted.map_or(Self::Off, Self::On)
    }

    pub fn on(self) -> Option<T> {
        match self {
            Self::Off => None,
            Self::On(wanted) => Some(wanted),
        }
    }
}
