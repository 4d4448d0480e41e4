//! What a request gets where it says nothing: from its preset, or else the server, or else the
//! checkpoint.

use std::num::NonZeroUsize;
use std::ops::RangeInclusive;

use serde::Deserialize;

use crate::engine::Sampling;
use crate::prompt::Detail;

#[derive(Clone, Default, clap::Args, Deserialize)]
pub struct Defaults {
    #[command(flatten)]
    #[serde(skip)]
    pub sampling: SamplingSettings,

    /// The longest answer, for a request that sets none [default: to the end of the context]
    #[arg(
        id = "default_max_tokens",
        long = "default-max-tokens",
        env = "PTI_DEFAULT_MAX_TOKENS",
        value_name = "N"
    )]
    pub max_tokens: Option<NonZeroUsize>,

    /// How finely a picture is read, if its `detail` is auto or absent
    #[arg(
        id = "default_detail",
        long = "default-detail",
        env = "PTI_DEFAULT_DETAIL",
        value_name = "DETAIL"
    )]
    pub detail: Option<Detail>,

    /// A system message, for a conversation that has none
    #[arg(
        id = "default_system_prompt",
        long = "default-system-prompt",
        env = "PTI_DEFAULT_SYSTEM_PROMPT",
        value_name = "TEXT"
    )]
    pub system_prompt: Option<String>,
}

/// A request, a preset and a checkpoint's `generation_config.json` all have these names for them.
#[derive(Clone, Copy, Default, clap::Args, Deserialize)]
pub struct SamplingSettings {
    /// `temperature`, for a request that sets none [default: the checkpoint's, or else 1]
    #[arg(
        id = "default_temperature",
        long = "default-temperature",
        env = "PTI_DEFAULT_TEMPERATURE",
        value_name = "N",
        allow_negative_numbers = true
    )]
    pub temperature: Option<f32>,

    /// `top_p`, for a request that sets none [default: the checkpoint's, or else 1]
    #[arg(
        id = "default_top_p",
        long = "default-top-p",
        env = "PTI_DEFAULT_TOP_P",
        value_name = "N",
        allow_negative_numbers = true
    )]
    pub top_p: Option<f32>,

    /// `top_k`, for a request that sets none [default: the checkpoint's, or else 0]
    #[arg(
        id = "default_top_k",
        long = "default-top-k",
        env = "PTI_DEFAULT_TOP_K",
        value_name = "N",
        allow_negative_numbers = true
    )]
    pub top_k: Option<i64>,

    /// `min_p`, for a request that sets none [default: the checkpoint's, or else 0]
    #[arg(
        id = "default_min_p",
        long = "default-min-p",
        env = "PTI_DEFAULT_MIN_P",
        value_name = "N",
        allow_negative_numbers = true
    )]
    pub min_p: Option<f32>,

    /// `presence_penalty`, for a request that sets none [default: the checkpoint's, or else 0]
    #[arg(
        id = "default_presence_penalty",
        long = "default-presence-penalty",
        env = "PTI_DEFAULT_PRESENCE_PENALTY",
        value_name = "N",
        allow_negative_numbers = true
    )]
    pub presence_penalty: Option<f32>,

    /// `frequency_penalty`, for a request that sets none [default: the checkpoint's, or else 0]
    #[arg(
        id = "default_frequency_penalty",
        long = "default-frequency-penalty",
        env = "PTI_DEFAULT_FREQUENCY_PENALTY",
        value_name = "N",
        allow_negative_numbers = true
    )]
    pub frequency_penalty: Option<f32>,

    /// `repetition_penalty`, for a request that sets none [default: the checkpoint's, or else 1]
    #[arg(
        id = "default_repetition_penalty",
        long = "default-repetition-penalty",
        env = "PTI_DEFAULT_REPETITION_PENALTY",
        value_name = "N",
        allow_negative_numbers = true
    )]
    pub repetition_penalty: Option<f32>,
}

#[derive(Debug, thiserror::Error)]
#[error("`{name}`: {rule}")]
pub struct OutOfRange {
    pub name: &'static str,
    pub rule: String,
}

impl Defaults {
    /// The fields that are not among the sampling settings.
    pub const NAMES: [&str; 3] = ["max_tokens", "detail", "system_prompt"];

    pub fn over(&self, base: &Self) -> Self {
        Self {
            sampling: self.sampling.over(base.sampling),
            max_tokens: self.max_tokens.or(base.max_tokens),
            detail: self.detail.or(base.detail),
            system_prompt: self.system_prompt.as_ref().or(base.system_prompt.as_ref()).cloned(),
        }
    }
}

impl SamplingSettings {
    pub const NAMES: [&str; 7] = [
        "temperature",
        "top_p",
        "top_k",
        "min_p",
        "presence_penalty",
        "frequency_penalty",
        "repetition_penalty",
    ];

    pub fn over(self, base: Self) -> Self {
        Self {
            temperature: self.temperature.or(base.temperature),
            top_p: self.top_p.or(base.top_p),
            top_k: self.top_k.or(base.top_k),
            min_p: self.min_p.or(base.min_p),
            presence_penalty: self.presence_penalty.or(base.presence_penalty),
            frequency_penalty: self.frequency_penalty.or(base.frequency_penalty),
            repetition_penalty: self.repetition_penalty.or(base.repetition_penalty),
        }
    }

    /// Checks the ranges. A setting that is unset gets the value that has no effect.
    pub fn sampling(self) -> Result<Sampling, OutOfRange> {
        let number =
            |name, value: Option<f32>, plain, range| within(name, value.unwrap_or(plain), range);
        let top_k = self.top_k.unwrap_or(0);
        if top_k < -1 {
            let rule = format!("it must be -1 or more, not {top_k}");
            return Err(OutOfRange { name: "top_k", rule });
        }
        Ok(Sampling {
            temperature: number("temperature", self.temperature, 1.0, 0.0..=2.0)?,
            top_p: number("top_p", self.top_p, 1.0, 0.0..=1.0)?,
            top_k: (top_k > 0).then_some(top_k as usize),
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
                0.01..=100.0,
            )?,
            ..Sampling::PLAIN
        })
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
