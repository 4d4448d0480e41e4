//! SmolVLM and SmolVLM2: SigLIP over square tiles, with neighbouring patches merged.

use anyhow::{Result, ensure};
use candle_core::Tensor;
use image::RgbImage;
use serde::Deserialize;
use serde_json::json;

use super::Family;
use crate::kernels::{Activation, Kernels, Linear};
use crate::model::decoder::{self, Decoder};
use crate::model::files::Renames;
use crate::model::layers::linear;
use crate::model::source::Source;
use crate::model::vision::{PixelStatistics, Vit, VitConfig};
use crate::model::{ImageEncoder, TowerHook, TowerShape};
use crate::prompt::Prompter;
use crate::prompt::layouts::Tiling;

const RENAMES: &Renames =
    &[("^.model.text_model.", ".text."), ("^.model.vision_model.", ".vision.")];

#[derive(Deserialize)]
struct Config {
    text_config: decoder::Config,
    scale_factor: usize,
}

#[derive(Deserialize)]
struct Patch {
    patch_size: usize,
}

#[derive(Deserialize)]
struct ImageConfig {
    size: Edge,
    max_image_size: Edge,
    do_image_splitting: Option<bool>,
    #[serde(flatten)]
    statistics: PixelStatistics,
}

#[derive(Deserialize)]
struct Edge {
    longest_edge: u32,
}

pub fn load(source: &Source) -> Result<Family> {
    let Config { text_config: text, scale_factor: merge } =
        source.section("", json!({"scale_factor": 2}))?;
    let defaults = json!({
        "image_size": 224, "num_attention_heads": 16, "layer_norm_eps": 1e-6, "hidden_act": "gelu_pytorch_tanh",
    });
    let vision: VitConfig = source.section("/vision_config", defaults)?;
    let ImageConfig { size, max_image_size: tile, do_image_splitting, statistics } =
        source.image_config()?;
    ensure!(
        tile.longest_edge as usize == vision.image_size,
        "its processor's tiles do not fit its tower"
    );
    let patch: Patch = source.section("/vision_config", json!({"patch_size": 32}))?;
    let grid = vision.image_size.checked_div(patch.patch_size).unwrap_or(0);
    ensure!(grid > 0 && grid.is_multiple_of(merge), "its `scale_factor` does not fit its tower");
    let vocabulary = source.vocabulary("<image>", &[])?;
    let template = source.template(&vocabulary, None)?;
    let context = text.max_position_embeddings;

    let weights = source.weights(&text, RENAMES)?;
    let decoder = Decoder::load(text, &weights)?;
    let tower = Vit::load(vision, &weights.at("vision"))?;
    ensure!(tower.grid == grid, "its tower's config does not fit its weights");
    let connector = weights.at("model.connector.modality_projection.proj");
    let projection =
        linear(connector, tower.width * merge * merge, decoder.width, Activation::Identity)?;
    let layout = Tiling {
        tile_side: tile.longest_edge,
        longest_side: size.longest_edge,
        splits: do_image_splitting != Some(false),
        tokens_per_tile: (tower.grid / merge).pow(2),
    };
    Ok(Family {
        prompter: Prompter::new(template, vocabulary, layout, context),
        encoder: Box::new(Encoder { statistics, tower, merge, projection }),
        decoder,
    })
}

struct Encoder {
    statistics: PixelStatistics,
    tower: Vit,
    /// Each square of this many patches a side becomes one token.
    merge: usize,
    projection: Box<dyn Linear>,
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
        let side = self.tower.grid / self.merge;
        let project = |patches: &Tensor| {
            let squares = patches.reshape((side, self.merge, side, ()))?.transpose(1, 2)?;
            self.projection.forward(&squares.reshape((side * side, ()))?, None)
        };
        let outputs = self.tower.forward(&self.statistics.normalize(tiles, kernels)?, hook)?;
        outputs.iter().map(project).collect()
    }
}
