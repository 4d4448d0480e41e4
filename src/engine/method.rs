//! The seam for decoding methods. The engine names none of them.

use std::sync::Arc;

use candle_core::Result;

use super::{Request, Search};
use crate::model::{Hook, Notes, TowerHook};
use crate::prompt::Prompt;

pub trait Method: Send + Sync {
    /// The answer's own strand, and then any others, which are given the same tokens. The request
    /// is sized by these, so a successor's strands must need no more cache.
    fn strands(&self) -> Vec<Strand>;

    /// Takes each strand's output for one branch, and gives the logits to choose from.
    fn combine(&self, _: &Request, mut strands: Vec<Output>) -> Output {
        strands.swap_remove(0)
    }

    /// A method that only reads the prompt returns the method that is to write the answer. That one
    /// starts again from the beginning of the prompt.
    fn successor(&self, _strands: &[Output]) -> Result<Option<Arc<dyn Method>>> {
        Ok(None)
    }

    /// A search to use in place of the request's sampling or beam search.
    fn search(&self, _: &Request) -> Option<Box<dyn Search>> {
        None
    }

    fn branches_per_beam(&self) -> usize {
        1
    }
}

/// One sequence, and how it is computed.
pub struct Strand {
    pub prompt: Arc<Prompt>,
    /// Whether the request's shift applies to it.
    pub is_shifted: bool,
    /// Hooks for the tower: none, or one for each tile.
    pub tower: Vec<Arc<dyn TowerHook>>,
    /// A hook for the decoder. It sees the last prompt token and all that follows.
    pub decoder: Option<Arc<dyn Hook>>,
    /// Whether that hook sees the stem as well.
    pub hooks_stem: bool,
}

impl Strand {
    pub fn plain(prompt: &Arc<Prompt>) -> Self {
        Self {
            prompt: prompt.clone(),
            is_shifted: true,
            tower: Vec::new(),
            decoder: None,
            hooks_stem: false,
        }
    }

    pub fn hooked(prompt: &Arc<Prompt>, hook: impl Hook + 'static) -> Self {
        Self { decoder: Some(Arc::new(hook)), ..Self::plain(prompt) }
    }

    /// Only a stem that no hook has seen goes through the prefix cache.
    pub(super) fn is_private(&self) -> bool {
        self.hooks_stem || !self.tower.is_empty()
    }
}

/// What the model gives for a branch's last token.
#[derive(Clone, Default)]
pub struct Output {
    pub logits: Vec<f32>,
    pub notes: Notes,
}
