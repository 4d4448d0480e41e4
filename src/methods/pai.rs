//! Paying More Attention to Image (arXiv 2407.21771): raises attention on the picture, and moves
//! the logits away from those that the text alone gives.

use std::ops::RangeInclusive;
use std::sync::Arc;

use candle_core::{Result, Tensor};
use serde::{Deserialize, Serialize};

use super::{Layers, Subject, check_layers, contrast, layer_range, within};
use crate::engine::{Method, Output, Request, Strand};
use crate::kernels::OpenAttention;
use crate::model::{Hook, Notes};
use crate::prompt::{Prompt, PromptError};

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Pai {
    alpha: f32,
    gamma: f32,
    beta: f32,
    layers: Layers,
}

impl Default for Pai {
    fn default() -> Self {
        Self { alpha: 0.2, gamma: 1.1, beta: 0.1, layers: None }
    }
}

impl Pai {
    pub fn check(&self, layers: usize) -> anyhow::Result<()> {
        within("alpha", self.alpha, 0.0..=4.0)?;
        within("gamma", self.gamma, 0.0..=10.0)?;
        within("beta", self.beta, 0.0..=1.0)?;
        check_layers(self.layers, layers)
    }

    pub fn start(
        self,
        subject: &Subject,
        layers: usize,
    ) -> anyhow::Result<impl Method + use<>, PromptError> {
        let boost = Boost {
            alpha: self.alpha,
            layers: layer_range(self.layers, [2, 31], layers),
            prompt: subject.prompt.clone(),
        };
        Ok(Attending {
            settings: self,
            boost,
            blind: (self.gamma != 1.0).then(|| subject.blind()).transpose()?,
        })
    }
}

struct Attending {
    settings: Pai,
    boost: Boost,
    blind: Option<Arc<Prompt>>,
}

impl Method for Attending {
    fn strands(&self) -> Vec<Strand> {
        let blind =
            self.blind.iter().map(|prompt| Strand { is_shifted: false, ..Strand::plain(prompt) });
        [Strand::hooked(&self.boost.prompt, self.boost.clone())].into_iter().chain(blind).collect()
    }

    /// Logits serve for log-probabilities, since they differ by a constant.
    fn combine(&self, request: &Request, strands: Vec<Output>) -> Output {
        contrast(request, strands, self.settings.gamma - 1.0, self.settings.beta)
    }
}

#[derive(Clone)]
struct Boost {
    alpha: f32,
    layers: RangeInclusive<usize>,
    prompt: Arc<Prompt>,
}

impl Hook for Boost {
    fn attention(&self, attention: &OpenAttention, _: &mut Notes) -> Result<Option<Tensor>> {
        if self.alpha == 0.0 || !self.layers.contains(&attention.layer) {
            return Ok(None);
        }
        let mut gains = vec![0.0; attention.segment.tokens.end];
        self.prompt.image_positions().for_each(|position| gains[position] = self.alpha);
        let gains = Tensor::new(gains, attention.qkv.device())?;
        attention.rescored(|scores| scores.abs()?.broadcast_mul(&gains)? + scores).map(Some)
    }
}
