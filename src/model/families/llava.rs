//! LLaVA-1.5 as llava-hf publishes it: CLIP on the picture's centre, and a two-layer projector.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::json;

use super::Family;
use crate::kernels::Activation;
use crate::model::decoder::{self, Decoder};
use crate::model::files::Renames;
use crate::model::source::Source;
use crate::model::vision::{PixelStatistics, ProjectedVit, Vit, VitConfig};
use crate::prompt::Prompter;
use crate::prompt::layouts::{Fit, Square};

/// From the hub's names, and from those of transformers 5.
const RENAMES: &Renames = &[
    ("^.language_model.lm_head.", ".lm_head."),
    ("^.language_model.model.", ".text."),
    ("^.model.language_model.", ".text."),
    ("^.model.", "^."),
    ("^.vision_tower.", ".vision."),
    ("^.multi_modal_projector.linear_", ".projector.fc"),
];

#[derive(Deserialize)]
struct Config {
    text_config: decoder::Config,
    projector_hidden_act: Activation,
    /// An index into the tower's input and each layer's output. A negative one counts from the end.
    vision_feature_layer: isize,
    vision_feature_select_strategy: String,
}

#[derive(Deserialize)]
struct ImageConfig {
    size: Size,
    #[serde(flatten)]
    statistics: PixelStatistics,
}

#[derive(Deserialize)]
struct Size {
    shortest_edge: u32,
}

pub fn load(source: &Source) -> Result<Family> {
    let defaults = json!({
        "text_config": {}, "projector_hidden_act": "gelu",
        "vision_feature_layer": -2, "vision_feature_select_strategy": "default",
    });
    let config: Config = source.section("", defaults)?;
    let defaults = json!({
        "image_size": 224, "num_attention_heads": 12, "layer_norm_eps": 1e-5, "hidden_act": "quick_gelu",
    });
    let mut vision: VitConfig = source.section("/vision_config", defaults)?;
    let ImageConfig { size, statistics } = source.image_config()?;
    ensure!(
        config.vision_feature_select_strategy == "default",
        "it keeps CLIP's class token, which LLaVA-1.5 does not"
    );
    ensure!(
        size.shortest_edge as usize == vision.image_size,
        "its processor's pictures do not fit its tower"
    );
    let vocabulary = source.vocabulary("<image>", &[])?;
    let template = source.template(&vocabulary, None)?;
    let context = config.text_config.max_position_embeddings;

    let weights = source.weights(&config.text_config, RENAMES)?;
    let outputs = weights.list("vision.blocks").count() + 1;
    let chosen = usize::try_from(config.vision_feature_layer)
        .ok()
        .or(outputs.checked_add_signed(config.vision_feature_layer));
    vision.stop_after = Some(
        chosen
            .filter(|&output| output < outputs)
            .context("its tower has no such `vision_feature_layer`")?,
    );
    let decoder = Decoder::load(config.text_config, &weights)?;
    let tower = Vit::load(vision, &weights.at("vision"))?;
    let layout = Square { side: size.shortest_edge, tokens: tower.grid.pow(2), fit: Fit::Crop };
    let encoder = ProjectedVit::load(
        statistics,
        tower,
        weights.at("projector"),
        decoder.width,
        config.projector_hidden_act,
    )?;
    Ok(Family {
        prompter: Prompter::new(template, vocabulary, layout, context),
        encoder: Box::new(encoder),
        decoder,
    })
}
