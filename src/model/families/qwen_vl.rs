//! The original Qwen-VL-Chat. Its repository's Python code is never run.

use anyhow::Result;
use candle_core::Tensor;
use image::RgbImage;
use serde::Deserialize;
use serde_json::json;

use super::Family;
use crate::kernels::{Activation, Kernels};
use crate::model::decoder::{self, Decoder};
use crate::model::files::Renames;
use crate::model::source::Source;
use crate::model::vision::{PixelStatistics, Resampler, Vit, VitConfig};
use crate::model::{ImageEncoder, TowerHook, TowerShape};
use crate::prompt::layouts::{Fit, Square};
use crate::prompt::{Prompter, SpecialTokens, Vocabulary};

const RENAMES: &Renames = &[
    ("^.transformer.wte.", ".text.embed_tokens."),
    ("^.transformer.ln_f.", ".text.norm."),
    ("^.transformer.h.", ".text.layers."),
    ("^.transformer.visual.conv1.", ".vision.patch_embed.proj."),
    ("^.transformer.visual.positional_embedding", ".vision.pos_embed"),
    ("^.transformer.visual.ln_pre.", ".vision.pre_norm."),
    ("^.transformer.visual.transformer.resblocks.", ".vision.blocks."),
    ("^.transformer.visual.", ".connector."),
    (".ln_1.", ".norm1."),
    (".ln_2.", ".norm2."),
    (".attn.c_attn.", ".attn.qkv."),
    (".attn.c_proj.", ".attn.proj."),
    (".attn.in_proj.", ".attn.qkv_by_head."),
    (".attn.in_proj_", ".attn.in_proj."),
    (".mlp.w2.", ".mlp.gate_proj."),
    (".mlp.w1.", ".mlp.up_proj."),
    (".mlp.c_fc.", ".mlp.fc1."),
    (".mlp.c_proj.", ".mlp.fc2."),
];

/// The pre-tokeniser's pattern, which cuts text into pieces before bytes are merged.
const PIECES: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Deserialize)]
struct Config {
    num_attention_heads: usize,
    num_hidden_layers: usize,
    kv_channels: usize,
    max_position_embeddings: usize,
    layer_norm_epsilon: f32,
    rotary_emb_base: f32,
    /// The context length that the model was trained at.
    seq_length: usize,
    use_dynamic_ntk: bool,
    use_logn_attn: bool,
    visual: Visual,
}

#[derive(Deserialize)]
struct Visual {
    heads: usize,
    image_size: u32,
}

pub fn load(source: &Source) -> Result<Family> {
    let config: Config = source.section("", json!({}))?;
    let text = decoder::Config {
        num_attention_heads: config.num_attention_heads,
        num_hidden_layers: config.num_hidden_layers,
        head_dim: Some(config.kv_channels),
        rms_norm_eps: config.layer_norm_epsilon,
        rope_theta: config.rotary_emb_base,
        logn_length: config.use_logn_attn.then_some(config.seq_length),
        ..decoder::Config::default()
    };
    let vision = VitConfig {
        image_size: config.visual.image_size as usize,
        num_attention_heads: config.visual.heads,
        layer_norm_eps: 1e-6,
        hidden_act: Activation::Gelu,
        stop_after: None,
    };
    let vocabulary = vocabulary(source)?;
    let template = source.template(&vocabulary, Some(include_str!("qwen_vl.jinja")))?;

    let weights = source.weights(&text, RENAMES)?;
    let decoder = Decoder::load(text, &weights)?;
    let tower = Vit::load(vision, &weights.at("vision"))?;
    let resampler = Resampler::load(&weights.at("connector"), &tower, decoder.width)?;
    let layout =
        Square { side: config.visual.image_size, tokens: resampler.tokens, fit: Fit::Stretch };
    let mut prompter = Prompter::new(template, vocabulary, layout, config.max_position_embeddings);
    prompter.stretch_after = config.use_dynamic_ntk.then_some(config.seq_length);
    Ok(Family { prompter, encoder: Box::new(Encoder { tower, resampler }), decoder })
}

fn vocabulary(source: &Source) -> Result<Vocabulary> {
    if source.options.random_weights {
        return source.vocabulary("<imgpad>", &[]);
    }
    let turn_ends = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"];
    // Questions and answers use these tags to point at parts of a picture, so they are not special.
    let shown = ["<ref>", "</ref>", "<box>", "</box>", "<quad>", "</quad>"];
    let added: Vec<(String, bool)> = (turn_ends.map(|name| (name.into(), true)).into_iter())
        .chain((0..205).map(|index| (format!("<|extra_{index}|>"), true)))
        .chain(shown.map(|name| (name.into(), false)))
        .chain(["<img>", "</img>", "<imgpad>"].map(|name| (name.into(), true)))
        .collect();
    let specials = SpecialTokens { placeholder: "<imgpad>", start: None, turn_ends: &turn_ends };
    Vocabulary::from_tiktoken(&source.checkpoint.file("qwen.tiktoken")?, PIECES, &added, specials)
}

struct Encoder {
    tower: Vit,
    resampler: Resampler,
}

impl ImageEncoder for Encoder {
    fn shape(&self) -> TowerShape {
        self.tower.shape()
    }

    fn encode(
        &self,
        tiles: &[&RgbImage],
        kernels: &dyn Kernels,
        hook: &dyn TowerHook,
    ) -> candle_core::Result<Vec<Tensor>> {
        let outputs =
            self.tower.forward(&PixelStatistics::CLIP.normalize(tiles, kernels)?, hook)?;
        outputs.iter().map(|patches| self.resampler.forward(patches)).collect()
    }
}
