//! DeepSeek-VL: SigLIP alone in the 1.3B, and with SAM in the 7B. deepseek-ai's originals and
//! deepseek-community's ports hold the same weights, and prepare a picture slightly differently.

use anyhow::{Result, ensure};
use candle_core::Tensor;
use image::RgbImage;
use serde::Deserialize;
use serde_json::json;

use super::Family;
use crate::kernels::{Activation, Kernels, Linear};
use crate::model::decoder::{self, Decoder};
use crate::model::files::{Renames, Weights};
use crate::model::layers::linear;
use crate::model::source::Source;
use crate::model::vision::{
    Filter, PixelStatistics, ProjectedVit, Sam, Vit, VitConfig, interpolate,
};
use crate::model::{ImageEncoder, TowerHook, TowerShape};
use crate::prompt::layouts::{Fit, Resampling, Square, resize};
use crate::prompt::{ChatTemplate, Prompter, Vocabulary};

const PLACEHOLDER: &str = "<image_placeholder>";

const ORIGINAL_NAMES: &Renames = &[
    ("^.language_model.lm_head.", ".lm_head."),
    ("^.language_model.model.", ".text."),
    ("^.vision_model.vision_tower.", ".vision."),
    ("^.vision_model.vision_tower_low.vision_tower.", ".vision."),
    ("^.vision_model.vision_tower_high.vision_tower.", ".sam."),
    (".aligner.layers.0.", ".aligner.fc1."),
    (".aligner.layers.1.", ".aligner.fc2."),
    (".aligner.layers.2.", ".aligner.fc2."),
    (".mlp.lin", ".mlp.fc"),
];

const PORT_NAMES: &Renames = &[
    ("^.model.language_model.", ".text."),
    ("^.model.vision_model.", ".vision."),
    ("^.model.high_res_vision_model.vision_encoder.", ".sam."),
    ("^.model.high_res_vision_neck.", ".sam.neck_hd."),
    ("^.model.high_res_vision_proj.conv1.", ".sam.downsamples.0."),
    ("^.model.high_res_vision_proj.conv2.", ".sam.downsamples.1."),
    ("^.model.high_res_vision_alpha", ".sam.hd_alpha_downsamples"),
    ("^.model.aligner.high_res_vision_proj.", ".aligner.high_up_proj."),
    ("^.model.aligner.vision_proj.", ".aligner.low_up_proj."),
    ("^.model.aligner.proj.", ".aligner.fc2."),
    ("^.model.aligner.linear", ".aligner.fc"),
    (".sam.layers.", ".sam.blocks."),
    (".patch_embed.projection.", ".patch_embed.proj."),
    (".conv1.", ".0."),
    (".conv2.", ".2."),
    (".neck.layer_norm1.", ".neck.1."),
    (".neck.layer_norm2.", ".neck.3."),
    (".neck_hd.layer_norm1.", ".neck_hd.1."),
    (".neck_hd.layer_norm2.", ".neck_hd.3."),
    (".mlp.lin", ".mlp.fc"),
];

/// What the two kinds of checkpoint say in different ways.
struct Parts {
    text: decoder::Config,
    vision: VitConfig,
    fit: Fit,
    statistics: PixelStatistics,
    /// Only the 7B has SAM. SAM reads the larger picture, and SigLIP reads a shrunken copy of it.
    sam_statistics: Option<PixelStatistics>,
    /// The filter that shrinks SigLIP's copy in 8-bit pixels. With `None`, it is shrunk in floats.
    shrink: Option<Resampling>,
}

pub fn load_original(source: &Source) -> Result<Family> {
    #[derive(Deserialize)]
    struct Tower {
        image_size: usize,
        model_name: String,
        pixel_mean: Option<[f32; 3]>,
        pixel_std: Option<[f32; 3]>,
    }
    #[derive(Deserialize)]
    struct ImageConfig {
        do_normalize: bool,
        min_size: u32,
        #[serde(flatten)]
        statistics: PixelStatistics,
    }

    let images: ImageConfig = source.image_config()?;
    let statistics = |tower: &Tower| {
        let first = if images.do_normalize { images.statistics } else { PixelStatistics::NONE };
        tower
            .pixel_mean
            .zip(tower.pixel_std)
            .map_or(first, |(mean, std)| first.then(PixelStatistics { mean, std }))
    };
    let tower =
        |path: &str| source.section::<Tower>(&format!("/vision_config/params{path}"), json!({}));
    let (low, high) = match source.config["vision_config"]["cls"] == "HybridVisionTower" {
        true => (tower("/low_res_cfg")?, Some(tower("/high_res_cfg")?)),
        false => (tower("")?, None),
    };
    ensure!(
        low.model_name == "siglip_large_patch16_384",
        "its tower `{}` is not DeepSeek-VL's",
        low.model_name
    );
    let text = source.section("/language_config", json!({}))?;
    let vocabulary = source.vocabulary(PLACEHOLDER, &[])?;
    let template = source.template(&vocabulary, Some(include_str!("deepseek.jinja")))?;

    let weights = source.weights(&text, ORIGINAL_NAMES)?;
    // The original has SigLIP's settings in its Python code, and not in its config. Each head is 64
    // wide.
    let [width] = weights.dims("vision.norm.weight")?;
    let vision = VitConfig {
        image_size: low.image_size,
        num_attention_heads: width / 64,
        layer_norm_eps: 1e-6,
        hidden_act: Activation::Gelu,
        stop_after: None,
    };
    let fit = Fit::Pad {
        background: background(images.statistics),
        shortest: images.min_size,
        truncate: true,
    };
    let parts = Parts {
        text,
        vision,
        fit,
        statistics: statistics(&low),
        sam_statistics: high.as_ref().map(statistics),
        shrink: None,
    };
    assemble(parts, &weights, template, vocabulary)
}

pub fn load_port(source: &Source) -> Result<Family> {
    #[derive(Deserialize)]
    struct ImageConfig {
        min_size: u32,
        resample: Resampling,
        high_res_image_mean: Option<[f32; 3]>,
        high_res_image_std: Option<[f32; 3]>,
        #[serde(flatten)]
        statistics: PixelStatistics,
    }

    let images: ImageConfig = source.image_config()?;
    let sam_statistics = images
        .high_res_image_mean
        .zip(images.high_res_image_std)
        .map(|(mean, std)| PixelStatistics { mean, std });
    let defaults = json!({
        "image_size": 224, "num_attention_heads": 12, "layer_norm_eps": 1e-6, "hidden_act": "gelu_pytorch_tanh",
    });
    let background = background(sam_statistics.unwrap_or(images.statistics));
    let parts = Parts {
        text: source.section("/text_config", json!({}))?,
        vision: source.section("/vision_config", defaults)?,
        fit: Fit::Pad { background, shortest: images.min_size, truncate: false },
        statistics: images.statistics,
        shrink: Some(images.resample),
        sam_statistics,
    };
    let vocabulary = source.vocabulary(PLACEHOLDER, &[])?;
    let template = source.template(&vocabulary, None)?;
    let weights = source.weights(&parts.text, PORT_NAMES)?;
    assemble(parts, &weights, template, vocabulary)
}

fn background(statistics: PixelStatistics) -> [u8; 3] {
    statistics.mean.map(|mean| (mean * 255.0) as u8)
}

fn assemble(
    parts: Parts,
    weights: &Weights,
    template: ChatTemplate,
    vocabulary: Vocabulary,
) -> Result<Family> {
    let Parts { text, vision, fit, statistics, sam_statistics, shrink } = parts;
    let context = text.max_position_embeddings;
    let aligner = weights.at("aligner");
    let decoder = Decoder::load(text, weights)?;
    let tower = Vit::load(vision, &weights.at("vision"))?;
    let width = decoder.width;
    let tokens = tower.grid.pow(2);
    let (side, encoder): (usize, Box<dyn ImageEncoder>) = match sam_statistics {
        None => (
            vision.image_size,
            Box::new(ProjectedVit::load(statistics, tower, aligner, width, Activation::Gelu)?),
        ),
        Some(sam_statistics) => {
            let sam = Sam::load(&weights.at("sam"), tower.grid)?;
            let half = |name, inputs| linear(aligner.at(name), inputs, width / 2, Activation::Gelu);
            let hybrid = Hybrid {
                halves: [half("high_up_proj", sam.width)?, half("low_up_proj", tower.width)?],
                output: linear(aligner.at("fc2"), width, width, Activation::Identity)?,
                small_side: vision.image_size,
                sam,
                sam_statistics,
                tower,
                statistics,
                shrink,
            };
            (hybrid.sam.side, Box::new(hybrid))
        }
    };
    let layout = Square { side: side as u32, tokens, fit };
    Ok(Family { prompter: Prompter::new(template, vocabulary, layout, context), encoder, decoder })
}

struct Hybrid {
    sam: Sam,
    sam_statistics: PixelStatistics,
    tower: Vit,
    statistics: PixelStatistics,
    small_side: usize,
    shrink: Option<Resampling>,
    halves: [Box<dyn Linear>; 2],
    output: Box<dyn Linear>,
}

impl ImageEncoder for Hybrid {
    fn shape(&self) -> TowerShape {
        self.tower.shape()
    }

    fn encode(
        &self,
        tiles: &[&RgbImage],
        kernels: &dyn Kernels,
        hook: &dyn TowerHook,
    ) -> candle_core::Result<Vec<Tensor>> {
        let small = tiles.iter().map(|tile| self.shrunk(tile, kernels));
        let meanings =
            self.tower.forward(&small.collect::<candle_core::Result<Vec<_>>>()?, hook)?;
        // SAM takes the tiles one at a time, since one has enough rows to fill a GPU.
        let finish = |(large, meaning): (&Tensor, &Tensor)| {
            let detail = self.halves[0].forward(&self.sam.forward(large, hook)?, None)?;
            let meaning = self.halves[1].forward(meaning, None)?;
            self.output.forward(&Tensor::cat(&[detail, meaning], 1)?, None)
        };
        self.sam_statistics.normalize(tiles, kernels)?.iter().zip(&meanings).map(finish).collect()
    }
}

impl Hybrid {
    /// The normalised picture that SigLIP reads.
    fn shrunk(&self, tile: &RgbImage, kernels: &dyn Kernels) -> candle_core::Result<Tensor> {
        let large = self.sam.side;
        let small = self.small_side;
        let normalize = |picture: &RgbImage| {
            self.statistics.normalize(&[picture], kernels).map(|mut one| one.remove(0))
        };
        match self.shrink {
            Some(resampling) => normalize(&resize(tile, (small as u32, small as u32), resampling)),
            None => interpolate(
                &normalize(tile)?,
                (large, large),
                (small, small),
                Filter::BilinearAntialiased,
            ),
        }
    }
}
