//! Visual Contrastive Decoding (arXiv 2311.16922): moves the logits away from those that a noised
//! picture gives.

use std::f64::consts::TAU;
use std::sync::Arc;

use candle_core::{Result, Tensor};
use serde::{Deserialize, Serialize};

use super::{Subject, contrast, within};
use crate::engine::{Method, Output, Request, Strand};
use crate::model::TowerHook;
use crate::prompt::Prompt;

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Vcd {
    alpha: f32,
    beta: f32,
    noise_step: u32,
}

impl Default for Vcd {
    fn default() -> Self {
        Self { alpha: 1.0, beta: 0.1, noise_step: 500 }
    }
}

impl Vcd {
    pub fn check(&self) -> anyhow::Result<()> {
        within("alpha", self.alpha, 0.0..=10.0)?;
        within("beta", self.beta, 0.0..=1.0)?;
        within("noise_step", self.noise_step, 0..=999)
    }

    pub fn start(self, subject: &Subject) -> impl Method + use<> {
        Contrast { settings: self, prompt: subject.prompt.clone(), seed: subject.seed }
    }
}

struct Contrast {
    settings: Vcd,
    prompt: Arc<Prompt>,
    seed: u64,
}

impl Method for Contrast {
    fn strands(&self) -> Vec<Strand> {
        let signal = signal_share(self.settings.noise_step);
        let noise = |tile: usize| Arc::new(Noise { signal, seed: splitmix(self.seed, tile) }) as _;
        let noised = Strand {
            tower: (0..self.prompt.tiles.len()).map(noise).collect(),
            ..Strand::plain(&self.prompt)
        };
        [Strand::plain(&self.prompt)]
            .into_iter()
            .chain((self.settings.alpha > 0.0).then_some(noised))
            .collect()
    }

    fn combine(&self, request: &Request, strands: Vec<Output>) -> Output {
        contrast(request, strands, self.settings.alpha, self.settings.beta)
    }
}

/// The share of the variance that is left of the picture after this step of diffusion.
fn signal_share(step: u32) -> f64 {
    let sigmoid = |step: u32| 1.0 / (1.0 + (6.0 - 12.0 * f64::from(step) / 999.0).exp());
    (0..=step).map(|step| 1.0 - (1e-5 + (5e-3 - 1e-5) * sigmoid(step))).product()
}

struct Noise {
    signal: f64,
    seed: u64,
}

impl TowerHook for Noise {
    fn patches(&self, patches: Tensor) -> Result<Tensor> {
        // The Box-Muller transform, with the two halves of one random number as its inputs.
        let normal = |index| {
            let bits = splitmix(self.seed, index);
            let [radius, angle] =
                [bits >> 32, bits & 0xffff_ffff].map(|half| (half as f64 + 0.5) / 2f64.powi(32));
            ((-2.0 * radius.ln()).sqrt() * (TAU * angle).cos()) as f32
        };
        let noise = Tensor::from_iter((0..patches.elem_count()).map(normal), patches.device())?;
        (noise.reshape(patches.shape())? * (1.0 - self.signal).sqrt())?
            + (patches * self.signal.sqrt())?
    }
}

/// SplitMix64's output at `index`. It is simple enough for the PyTorch reference to draw the same
/// noise.
fn splitmix(seed: u64, index: usize) -> u64 {
    let x = seed.wrapping_add((index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}
