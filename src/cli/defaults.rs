//! The flags that say what a request gets where it says nothing.

use std::num::NonZeroUsize;

use anyhow::{Context, Result};

use crate::prompt::Detail;
use crate::service::{Limit, Preferences, SamplingSettings};

#[derive(clap::Args)]
pub struct DefaultArgs {
    /// `temperature`, for a request that sets none [default: the checkpoint's, or else 0]
    #[arg(long, env = "PTI_DEFAULT_TEMPERATURE", value_name = "N", allow_negative_numbers = true)]
    default_temperature: Option<f32>,

    /// `top_p`, for a request that sets none [default: the checkpoint's, or else 1]
    #[arg(long, env = "PTI_DEFAULT_TOP_P", value_name = "N", allow_negative_numbers = true)]
    default_top_p: Option<f32>,

    /// `top_k`, for a request that sets none [default: the checkpoint's, or else 0]
    #[arg(long, env = "PTI_DEFAULT_TOP_K", value_name = "N", allow_negative_numbers = true)]
    default_top_k: Option<i64>,

    /// `min_p`, for a request that sets none [default: the checkpoint's, or else 0]
    #[arg(long, env = "PTI_DEFAULT_MIN_P", value_name = "N", allow_negative_numbers = true)]
    default_min_p: Option<f32>,

    /// `presence_penalty`, for a request that sets none [default: the checkpoint's, or else 0]
    #[arg(
        long,
        env = "PTI_DEFAULT_PRESENCE_PENALTY",
        value_name = "N",
        allow_negative_numbers = true
    )]
    default_presence_penalty: Option<f32>,

    /// `frequency_penalty`, for a request that sets none [default: the checkpoint's, or else 0]
    #[arg(
        long,
        env = "PTI_DEFAULT_FREQUENCY_PENALTY",
        value_name = "N",
        allow_negative_numbers = true
    )]
    default_frequency_penalty: Option<f32>,

    /// `repetition_penalty`, for a request that sets none [default: the checkpoint's, or else 1]
    #[arg(
        long,
        env = "PTI_DEFAULT_REPETITION_PENALTY",
        value_name = "N",
        allow_negative_numbers = true
    )]
    default_repetition_penalty: Option<f32>,

    /// `repeat_last_n`, for a request that sets none [default: the checkpoint's, or else -1]
    #[arg(
        long,
        env = "PTI_DEFAULT_REPEAT_LAST_N",
        value_name = "N",
        allow_negative_numbers = true
    )]
    default_repeat_last_n: Option<i64>,

    /// `no_repeat_ngram_size`, for a request that sets none [default: the checkpoint's, or else 0]
    #[arg(long, env = "PTI_DEFAULT_NO_REPEAT_NGRAM_SIZE", value_name = "N")]
    default_no_repeat_ngram_size: Option<usize>,

    /// The longest answer, for a request that sets none [default: no limit, but a loop is ended]
    #[arg(long, env = "PTI_DEFAULT_MAX_TOKENS", value_name = "N")]
    default_max_tokens: Option<NonZeroUsize>,

    /// How finely a picture is read, if its `detail` is auto or absent
    #[arg(long, env = "PTI_DEFAULT_DETAIL", value_name = "DETAIL")]
    default_detail: Option<Detail>,

    /// A system message, for a conversation that has none
    #[arg(long, env = "PTI_DEFAULT_SYSTEM_PROMPT", value_name = "TEXT")]
    default_system_prompt: Option<String>,
}

impl DefaultArgs {
    pub fn preferences(&self) -> Result<Preferences> {
        let sampling = SamplingSettings {
            temperature: self.default_temperature,
            top_p: self.default_top_p,
            top_k: self.default_top_k,
            min_p: self.default_min_p,
            presence_penalty: self.default_presence_penalty,
            frequency_penalty: self.default_frequency_penalty,
            repetition_penalty: self.default_repetition_penalty,
            repeat_last_n: self.default_repeat_last_n,
            no_repeat_ngram_size: self.default_no_repeat_ngram_size,
        };
        sampling.check().context("cannot use the default sampling")?;
        Ok(Preferences {
            sampling,
            limit: self.default_max_tokens.map(|count| Limit::Tokens(count.get())),
            detail: self.default_detail,
            system_prompt: self.default_system_prompt.clone(),
            ..Preferences::default()
        })
    }
}
