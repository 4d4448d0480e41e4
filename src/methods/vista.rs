//! VISTA (arXiv 2502.03628): turns each MLP's output toward what the picture adds to the prompt,
//! and mixes in the logits of earlier layers.

use std::ops::RangeInclusive;
use std::sync::Arc;

use candle_core::{Result, Tensor};
use serde::{Deserialize, Serialize};

use super::{Layers, Subject, check_layers, layer_range, within};
use crate::engine::{Method, Output, Strand};
use crate::kernels::Push;
use crate::model::{HiddenStates, Hook, LayerOutput, Notes};
use crate::prompt::{Prompt, PromptError};

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Vista {
    lambda: f32,
    mix: f32,
    layers: Layers,
}

impl Default for Vista {
    fn default() -> Self {
        Self { lambda: 0.17, mix: 0.3, layers: None }
    }
}

impl Vista {
    pub fn check(&self, layers: usize) -> anyhow::Result<()> {
        within("lambda", self.lambda, -4.0..=4.0)?;
        within("mix", self.mix, 0.0..=1.0)?;
        check_layers(self.layers, layers)
    }

    pub fn start(
        self,
        subject: &Subject,
        layers: usize,
    ) -> anyhow::Result<impl Method + use<>, PromptError> {
        let mixed = layer_range(self.layers, [25, 30], layers);
        let tilting = Tilting {
            settings: self,
            mixed,
            prompt: subject.prompt.clone(),
            directions: Vec::new(),
        };
        Ok(Probe { tilting, blind: subject.blind()? })
    }
}

/// Reads the prompt with and without its pictures, unshifted.
struct Probe {
    tilting: Tilting,
    blind: Arc<Prompt>,
}

impl Method for Probe {
    fn strands(&self) -> Vec<Strand> {
        [&self.tilting.prompt, &self.blind]
            .map(|prompt| Strand { is_shifted: false, ..Strand::hooked(prompt, HiddenStates) })
            .into()
    }

    fn successor(&self, strands: &[Output]) -> Result<Option<Arc<dyn Method>>> {
        let directions =
            strands[0].notes.iter().zip(&strands[1].notes).map(|(with, without)| with - without);
        Ok(Some(Arc::new(Tilting {
            directions: directions.collect::<Result<_>>()?,
            ..self.tilting.clone()
        })))
    }
}

#[derive(Clone)]
struct Tilting {
    settings: Vista,
    mixed: RangeInclusive<usize>,
    prompt: Arc<Prompt>,
    /// For each layer, the last token's hidden state with the pictures less that without them.
    directions: Vec<Tensor>,
}

impl Method for Tilting {
    fn strands(&self) -> Vec<Strand> {
        vec![Strand {
            hooks_stem: self.settings.lambda != 0.0,
            ..Strand::hooked(&self.prompt, self.clone())
        }]
    }
}

impl Hook for Tilting {
    fn layer(&self, layer: &LayerOutput, notes: &mut Notes) -> Result<Option<Tensor>> {
        let rows = layer
            .with_mlp_nudged(&self.directions[layer.index], Push::Opposing(self.settings.lambda))?;
        if self.mixed.contains(&layer.index) {
            notes.push(rows.narrow(0, rows.dim(0)? - 1, 1)?);
        }
        Ok(Some(rows))
    }

    /// The head is linear, so mixing its inputs mixes its logits.
    fn before_head(&self, row: &Tensor, notes: &mut Notes) -> Result<Option<Tensor>> {
        let mean = Tensor::stack(&std::mem::take(notes), 0)?.mean(0)?;
        let mix = f64::from(self.settings.mix);
        ((row * (1.0 - mix))? + (mean * mix)?).map(Some)
    }
}
