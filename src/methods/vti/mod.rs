//! Visual and Textual Intervention (arXiv 2410.15778): every MLP nudged toward fixed directions.

mod directions;
mod extract;

use std::sync::Arc;

use anyhow::ensure;
use candle_core::{Result, Tensor};
use serde::{Deserialize, Serialize};

use super::{Subject, within};
use crate::engine::{Method, Strand};
use crate::kernels::Push;
use crate::model::{Hook, LayerOutput, Notes, TowerHook};
use crate::prompt::Prompt;
pub use directions::Directions;
pub use extract::{Extractor, Pair};

/// The authors' code scales both strengths by this.
const SCALE: f32 = 0.1;

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Vti {
    image: f32,
    text: f32,
}

impl Default for Vti {
    fn default() -> Self {
        Self { image: 0.9, text: 0.9 }
    }
}

impl Vti {
    pub fn check(&self, has_directions: bool) -> anyhow::Result<()> {
        ensure!(
            has_directions,
            "VTI needs its own directions. Make them with `pti extract --method vti`, and load them with --vti-directions"
        );
        within("image", self.image, -40.0..=40.0)?;
        within("text", self.text, -40.0..=40.0)
    }

    pub fn start(self, subject: &Subject, directions: &Arc<Directions>) -> impl Method + use<> {
        Pushing { settings: self, directions: directions.clone(), prompt: subject.prompt.clone() }
    }
}

#[derive(Clone)]
struct Pushing {
    settings: Vti,
    directions: Arc<Directions>,
    prompt: Arc<Prompt>,
}

impl Method for Pushing {
    fn strands(&self) -> Vec<Strand> {
        let hook = Arc::new(self.clone());
        let Vti { image, text } = self.settings;
        vec![Strand {
            tower: self
                .prompt
                .tiles
                .iter()
                .filter(|_| image != 0.0)
                .map(|_| hook.clone() as _)
                .collect(),
            decoder: (text != 0.0).then_some(hook as _),
            hooks_stem: text != 0.0,
            ..Strand::plain(&self.prompt)
        }]
    }
}

impl Hook for Pushing {
    fn layer(&self, layer: &LayerOutput, _: &mut Notes) -> Result<Option<Tensor>> {
        layer
            .with_mlp_nudged(
                &self.directions.text.get(layer.index)?,
                Push::Even(SCALE * self.settings.text),
            )
            .map(Some)
    }
}

impl TowerHook for Pushing {
    fn layer(&self, layer: &LayerOutput) -> Result<Option<Tensor>> {
        layer
            .with_mlp_nudged(
                &self.directions.image.get(layer.index)?,
                Push::Even(SCALE * self.settings.image),
            )
            .map(Some)
    }
}
