//! The flags that choose a model and how it is loaded.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;

use super::device::DeviceArgs;
use crate::eval::Begun;
use crate::executor::{Placement, Profile, weights_must_fit};
use crate::kernels::{Kernels, differentiable};
use crate::model::{self, Model};
use crate::prompt::Prompter;
use crate::service::SamplingSettings;

const KERNELS: [&str; 8] =
    ["auto", "avx512-bf16", "avx512", "avx2-vnni", "avx2", "neon-bf16", "neon", "portable"];

#[derive(Clone, clap::Args)]
pub struct ModelArgs {
    /// A Hugging Face model name, or a folder
    #[arg(long, env = "PTI_MODEL", default_value = "HuggingFaceTB/SmolVLM-500M-Instruct")]
    pub model: String,

    /// A branch, tag or commit of a Hugging Face model [default: main]
    #[arg(long, env = "PTI_REVISION")]
    revision: Option<String>,

    /// A Jinja chat template, in place of the checkpoint's
    #[arg(long, env = "PTI_CHAT_TEMPLATE", value_name = "FILE")]
    chat_template: Option<PathBuf>,

    /// Qwen2.5-VL, Qwen3-VL and Qwen3.5 shrink a larger picture to this many pixels [default: 2097152]
    #[arg(long, env = "PTI_MAX_IMAGE_PIXELS", value_name = "N")]
    max_image_pixels: Option<NonZeroU32>,

    #[command(flatten)]
    device: DeviceArgs,

    /// The implementation of the model's operations. auto is the fastest on this device
    #[arg(long, env = "PTI_KERNELS", default_value = "auto", value_parser = KERNELS)]
    kernels: String,

    /// The share of a GPU's memory to use. The KV cache fills what the model leaves
    #[arg(long, env = "PTI_GPU_MEMORY_FRACTION", value_name = "SHARE", default_value = "0.9", value_parser = fraction)]
    pub gpu_memory_fraction: f64,

    #[arg(skip)]
    pub random_weights: bool,
}

pub fn fraction(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|&share| share > 0.0 && share <= 1.0)
        .ok_or("it must be above 0, and at most 1")
}

impl ModelArgs {
    /// The same model, or else the `other`, in f32.
    pub fn in_f32(&self, other: Option<String>) -> Self {
        let same = Self { device: self.device.in_f32(), kernels: "auto".into(), ..self.clone() };
        match other {
            Some(model) => Self { model, revision: None, ..same },
            None => same,
        }
    }

    /// With `--dtype auto`, the type that some stored work began in.
    pub fn resuming(&self, begun: Option<&Begun>) -> Self {
        let dtype = begun.and_then(|begun| begun.dtype.as_deref());
        Self { device: self.device.or_dtype(dtype), ..self.clone() }
    }

    /// What decides the answers, besides the weights and their type.
    pub fn describe(&self) -> Result<serde_json::Value> {
        let template = self.chat_template.as_ref().map(std::fs::read).transpose()?;
        Ok(serde_json::json!({
            "name": self.model,
            "revision": self.revision,
            "chat_template": template.map(|text| crate::storage::files::digest(&text)),
            "max_image_pixels": self.max_image_pixels,
        }))
    }

    /// How the checkpoint says to sample. A server can do without it, so a fault is only a warning.
    pub fn usual_sampling(&self) -> SamplingSettings {
        let read = || {
            let config = model::generation_config(&self.model, self.revision.as_deref())?;
            SamplingSettings::of_checkpoint(config)
        };
        read().unwrap_or_else(|error| {
            let cause = crate::support::wording::plain_error(&error);
            tracing::warn!("not using the model's generation_config.json: {cause}");
            SamplingSettings::default()
        })
    }

    pub fn load(&self) -> Result<(Model, Prompter)> {
        self.load_on(self.device.placement()?, |kernels| kernels)
    }

    /// For gradients. Two lessons are learned at once, and the second needs a core of its own.
    pub fn load_differentiable(&self) -> Result<Model> {
        let placement = self.device.placement()?;
        let threads = (placement.threads - 1).max(1);
        Ok(self.load_on(Placement { threads, ..placement }, differentiable)?.0)
    }

    fn load_on(
        &self,
        placement: Placement,
        adapt: fn(Arc<dyn Kernels>) -> Arc<dyn Kernels>,
    ) -> Result<(Model, Prompter)> {
        let kernels = adapt(placement.kernels(&self.kernels)?);
        tracing::info!(
            device = Profile::of(kernels.device())?.name,
            dtype = kernels.arithmetic().name_with(placement.precision.rounding(false)),
            kernels = kernels.name(),
            threads = placement.threads,
            "loading {}",
            self.model
        );
        let options = model::Options {
            name: self.model.clone(),
            revision: self.revision.clone(),
            chat_template: self.chat_template.clone(),
            max_image_pixels: self.max_image_pixels.map(|pixels| pixels.get().into()),
            precision: placement.precision,
            random_weights: self.random_weights,
            check_size: weights_must_fit(&*kernels, self.gpu_memory_fraction)?,
        };
        model::load(&options, kernels)
    }
}
