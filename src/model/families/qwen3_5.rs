//! Qwen3.5's dense models: Qwen3-VL's tower, and a decoder in which most layers are recurrent.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::json;

use super::{Family, qwen2_vl};
use crate::kernels::RecurrenceShape;
use crate::model::decoder;
use crate::model::source::Source;

/// Far above any real model's sizes, and so low that their products cannot overflow.
const LARGEST: usize = 1 << 14;

/// The keys that Qwen3.5's `text_config` has beyond a Llama's.
#[derive(Deserialize)]
struct Config {
    full_attention_interval: usize,
    partial_rotary_factor: f32,
    linear_num_value_heads: usize,
    linear_num_key_heads: usize,
    linear_key_head_dim: usize,
    linear_value_head_dim: usize,
    linear_conv_kernel_dim: usize,
}

pub fn load(source: &Source) -> Result<Family> {
    let defaults = json!({
        "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256, "hidden_size": 4096,
        "max_position_embeddings": 32_768, "full_attention_interval": 4, "partial_rotary_factor": 0.25,
        "linear_num_value_heads": 32, "linear_num_key_heads": 16, "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    });
    let hybrid: Config = source.section("/text_config", defaults.clone())?;
    let mut text: decoder::Config = source.section("/text_config", defaults)?;
    let kind = |count: usize| match count.is_multiple_of(hybrid.full_attention_interval) {
        true => decoder::Config::ATTENDS.into(),
        false => decoder::Config::RECURS.into(),
    };
    let depth = text.num_hidden_layers.min(LARGEST);
    text.layer_types.get_or_insert_with(|| (1..=depth).map(kind).collect());
    text.recurrence = Some(hybrid.recurrence()?);
    text.has_gates = true;
    text.norm_offset = 1.0;
    text.rotated_share = text.rope().partial_rotary_factor.unwrap_or(hybrid.partial_rotary_factor);
    text.rope().mrope_interleaved = true;
    text.rope().mrope_section.get_or_insert([11, 11, 10]);
    qwen2_vl::assemble(source, text, json!({}))
}

impl Config {
    fn recurrence(&self) -> Result<RecurrenceShape> {
        let shape = RecurrenceShape {
            heads: self.linear_num_value_heads,
            key_heads: self.linear_num_key_heads,
            key_dim: self.linear_key_head_dim,
            value_dim: self.linear_value_head_dim,
            taps: self.linear_conv_kernel_dim,
        };
        let RecurrenceShape { heads, key_heads, key_dim, value_dim, taps } = shape;
        let sizes = [heads, key_dim, value_dim, taps];
        ensure!(
            sizes.iter().all(|size| (1..=LARGEST).contains(size))
                && heads.is_multiple_of(key_heads)
                && taps > 1,
            "its recurrent layers cannot have {heads} heads of {key_dim} x {value_dim} over \
             {key_heads} key heads, with filters of {taps} tokens"
        );
        Ok(shape)
    }
}
