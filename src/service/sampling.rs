//! The settings of sampling as they are given, their ranges, and what holds where none is given.

use std::ops::RangeInclusive;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::engine::Sampling;

/// The temperature of several choices that set none. One choice is greedy, which invents least.
const TEMPERATURE_OF_CHOICES: f32 = 0.7;

/// A checkpoint's `temperature` or `top_p` up to this is its way to say greedy.
const AS_GOOD_AS_ZERO: f32 = 0.01;

/// A request, a preset and a checkpoint's `generation_config.json` all have these names for them.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub struct SamplingSettings {
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub top_k: Option<i64>,
    pub min_p: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub repeat_last_n: Option<i64>,
    pub no_repeat_ngram_size: Option<usize>,
}

#[derive(Debug, thiserror::Error)]
#[error("`{name}`: {rule}")]
pub struct OutOfRange {
    pub name: &'static str,
    pub rule: String,
}

impl SamplingSettings {
    pub const NAMES: [&str; 9] = [
        "temperature",
        "top_p",
        "top_k",
        "min_p",
        "presence_penalty",
        "frequency_penalty",
        "repetition_penalty",
        "repeat_last_n",
        "no_repeat_ngram_size",
    ];

    /// The model's own distribution, whatever any other source says.
    pub const NEUTRAL: Self = Self {
        temperature: Some(1.0),
        top_p: Some(1.0),
        top_k: Some(0),
        min_p: Some(0.0),
        presence_penalty: Some(0.0),
        frequency_penalty: Some(0.0),
        repetition_penalty: Some(1.0),
        repeat_last_n: Some(-1),
        no_repeat_ngram_size: Some(0),
    };

    /// Reads a `generation_config.json`. If it is greedy, only its penalties are kept. One choice is
    /// greedy anyway, and a `top_k` of 1 would undo a request's own temperature.
    pub fn of_checkpoint(config: Value) -> Result<Self> {
        let samples = config["do_sample"].as_bool();
        let settings: Self = serde_path_to_error::deserialize(config)?;
        settings.check()?;
        let is_tiny = |value: Option<f32>| value.is_some_and(|value| value <= AS_GOOD_AS_ZERO);
        let is_greedy = samples == Some(false)
            || settings.top_k == Some(1)
            || is_tiny(settings.temperature)
            || is_tiny(settings.top_p);
        Ok(match is_greedy {
            true => Self { temperature: None, top_p: None, top_k: None, min_p: None, ..settings },
            false => {
                Self { temperature: settings.temperature.or(samples.map(|_| 1.0)), ..settings }
            }
        })
    }

    pub(super) fn over(self, base: Self) -> Self {
        Self {
            temperature: self.temperature.or(base.temperature),
            top_p: self.top_p.or(base.top_p),
            top_k: self.top_k.or(base.top_k),
            min_p: self.min_p.or(base.min_p),
            presence_penalty: self.presence_penalty.or(base.presence_penalty),
            frequency_penalty: self.frequency_penalty.or(base.frequency_penalty),
            repetition_penalty: self.repetition_penalty.or(base.repetition_penalty),
            repeat_last_n: self.repeat_last_n.or(base.repeat_last_n),
            no_repeat_ngram_size: self.no_repeat_ngram_size.or(base.no_repeat_ngram_size),
        }
    }

    /// The name of a setting that makes sense only if tokens are drawn at random.
    pub(super) fn asking_to_sample(&self) -> Option<&'static str> {
        let asks = [
            ("temperature", self.temperature.is_some_and(|temperature| temperature != 0.0)),
            ("top_p", self.top_p.is_some_and(|share| share != 1.0)),
            ("top_k", self.top_k.is_some_and(|count| count > 0)),
            ("min_p", self.min_p.is_some_and(|share| share != 0.0)),
        ];
        asks.into_iter().find_map(|(name, asks)| asks.then_some(name))
    }

    pub fn check(self) -> Result<(), OutOfRange> {
        self.sampling(1).map(drop)
    }

    /// But for the temperature, a setting that is unset gets the value that has no effect.
    pub(super) fn sampling(self, choices: usize) -> Result<Sampling, OutOfRange> {
        let number =
            |name, value: Option<f32>, plain, range| within(name, value.unwrap_or(plain), range);
        let usual_temperature = match (self.asking_to_sample(), choices) {
            (Some(_), _) => 1.0,
            (None, 1) => 0.0,
            (None, _) => TEMPERATURE_OF_CHOICES,
        };
        Ok(Sampling {
            temperature: number("temperature", self.temperature, usual_temperature, 0.0..=2.0)?,
            top_p: number("top_p", self.top_p, 1.0, 0.0..=1.0)?,
            top_k: count_or_all("top_k", self.top_k)?.filter(|&count| count > 0),
            min_p: number("min_p", self.min_p, 0.0, 0.0..=1.0)?,
            presence_penalty: number("presence_penalty", self.presence_penalty, 0.0, -2.0..=2.0)?,
            frequency_penalty: number(
                "frequency_penalty",
                self.frequency_penalty,
                0.0,
                -2.0..=2.0,
            )?,
            repetition_penalty: number(
                "repetition_penalty",
                self.repetition_penalty,
                1.0,
                Sampling::REPETITION_PENALTIES,
            )?,
            repetition_window: count_or_all("repeat_last_n", self.repeat_last_n)?,
            unrepeatable_run: self.no_repeat_ngram_size.filter(|&size| size > 0),
            ..Sampling::PLAIN
        })
    }
}

/// `None` for -1, which stands for no limit.
pub fn count_or_all(name: &'static str, given: Option<i64>) -> Result<Option<usize>, OutOfRange> {
    match given {
        Some(count @ ..-1) => {
            Err(OutOfRange { name, rule: format!("it must be -1 or more, not {count}") })
        }
        _ => Ok(given.and_then(|count| count.try_into().ok())),
    }
}

pub fn within<T: PartialOrd + std::fmt::Display>(
    name: &'static str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<T, OutOfRange> {
    if range.contains(&value) {
        return Ok(value);
    }
    let rule = format!("it must be from {} to {}, not {value}", range.start(), range.end());
    Err(OutOfRange { name, rule })
}
