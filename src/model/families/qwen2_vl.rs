//! Qwen2.5-VL and Qwen3-VL: a picture at about its own size, with positions in two dimensions.

use anyhow::Result;
use candle_core::Tensor;
use image::RgbImage;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Family;
use crate::kernels::Kernels;
use crate::model::decoder::{self, Decoder};
use crate::model::files::Renames;
use crate::model::source::Source;
use crate::model::vision::{NativeTower, PixelStatistics};
use crate::model::{ImageEncoder, TowerHook, TowerShape};
use crate::prompt::Prompter;
use crate::prompt::layouts::Native;

/// Lets a Full HD picture through whole. The checkpoints' own limits allow 16,384 tokens, so that
/// a phone photo would take minutes on a CPU.
const DEFAULT_MOST_PIXELS: u64 = 1 << 21;

const RENAMES: &Renames = &[
    ("^.visual.", ".vision."),
    ("^.model.visual.", ".vision."),
    ("^.model.language_model.", ".text."),
    ("^.model.", ".text."),
    (".merger.ln_q.", ".merger.norm."),
    (".merger.mlp.0.", ".merger.fc1."),
    (".merger.mlp.2.", ".merger.fc2."),
    (".linear_fc", ".fc"),
];

#[derive(Deserialize)]
struct ImageConfig {
    min_pixels: Option<u64>,
    max_pixels: Option<u64>,
    #[serde(default)]
    size: Areas,
    #[serde(flatten)]
    statistics: PixelStatistics,
}

/// Despite their names, these count pixels.
#[derive(Default, Deserialize)]
struct Areas {
    shortest_edge: Option<u64>,
    longest_edge: Option<u64>,
}

pub fn load(source: &Source) -> Result<Family> {
    let section = if source.config["text_config"].is_object() { "/text_config" } else { "" };
    let is_qwen3 = source.config["model_type"] == "qwen3_vl";
    // Some published configs leave out whatever equals transformers' defaults.
    let (text, vision, axes) = match is_qwen3 {
        true => (
            json!({"rope_theta": 5e5, "rms_norm_eps": 1e-6}),
            json!({"deepstack_visual_indexes": [8, 16, 24]}),
            [24, 20, 20],
        ),
        false => (
            json!({"rope_theta": 1e6, "rms_norm_eps": 1e-5}),
            json!({"window_size": 112, "fullatt_block_indexes": [7, 15, 23, 31]}),
            [16, 24, 24],
        ),
    };
    let mut text: decoder::Config = source.section(section, text)?;
    text.rope().mrope_interleaved = is_qwen3;
    text.rope().mrope_section.get_or_insert(axes);
    assemble(source, text, vision)
}

/// `vision` holds the defaults for `vision_config`.
pub fn assemble(source: &Source, text: decoder::Config, mut vision: Value) -> Result<Family> {
    vision["num_heads"] = json!(16);
    vision["spatial_merge_size"] = json!(2);
    let vision = source.section("/vision_config", vision)?;
    let ImageConfig { min_pixels, max_pixels, size, statistics } = source.image_config()?;
    let vocabulary = source.vocabulary("<|image_pad|>", &["<|im_end|>", "<|endoftext|>"])?;
    let template = source.template(&vocabulary, None)?;
    let context = text.max_position_embeddings;

    let weights = source.weights(&text, RENAMES)?;
    let decoder = Decoder::load(text, &weights)?;
    let tower = NativeTower::load(vision, &weights.at("vision"), decoder.width)?;
    let own_most = max_pixels.or(size.longest_edge).unwrap_or(u64::MAX);
    let layout = Native {
        token_side: tower.token_side() as u32,
        fewest_pixels: min_pixels.or(size.shortest_edge).unwrap_or(0),
        most_pixels: source.options.max_image_pixels.unwrap_or(own_most.min(DEFAULT_MOST_PIXELS)),
    };
    Ok(Family {
        prompter: Prompter::new(template, vocabulary, layout, context),
        encoder: Box::new(Encoder { statistics, tower }),
        decoder,
    })
}

struct Encoder {
    statistics: PixelStatistics,
    tower: NativeTower,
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
        let side = self.tower.token_side();
        let grid = |tile: &&RgbImage| (tile.height() as usize / side, tile.width() as usize / side);
        let pixels = self.statistics.normalize(tiles, kernels)?;
        self.tower.forward(&pixels, &Vec::from_iter(tiles.iter().map(grid)), hook)
    }
}
