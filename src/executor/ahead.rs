//! Lets a GPU start a step before the host has seen the tokens of the one before it.

use std::collections::HashMap;

use candle_core::{Error, Result, Tensor};

use super::Tokens;
use crate::kernels::{Drawn, Pick};
use crate::model::Model;

/// Any number by which the caller knows a draw, or several that it wants back together.
pub type DrawId = u64;

/// The last step's draws, from when they are queued until they are collected.
#[derive(Default)]
pub struct RunAhead {
    drawn: Option<Drawn>,
    ids: Vec<DrawId>,
    /// Where each id stands among those.
    indices: HashMap<DrawId, usize>,
}

impl RunAhead {
    pub fn new(drawn: Drawn, ids: Vec<DrawId>) -> Self {
        Self { drawn: Some(drawn), indices: ids.iter().copied().zip(0..).collect(), ids }
    }

    /// Whether a step can use the tokens before they are collected.
    pub fn is_on_device(&self) -> bool {
        self.on_device().is_some()
    }

    /// Waits for the draws, but not for a step that was queued after them.
    pub fn collect(self) -> Result<HashMap<DrawId, Vec<Pick>>> {
        let mut by_id = HashMap::<_, Vec<_>>::new();
        let picks = self.drawn.map(|drawn| (drawn.picks)()).transpose()?.unwrap_or_default();
        self.ids
            .into_iter()
            .zip(picks)
            .for_each(|(id, pick)| by_id.entry(id).or_default().push(pick));
        Ok(by_id)
    }

    /// Joins a step's token ids into one tensor. While the same sequences decode, that takes no
    /// copy at all.
    pub fn join(&self, tokens: &[Tokens], model: &Model) -> Result<Tensor> {
        let are_neighbours = |left: &Tokens, right: &Tokens| match (left, right) {
            (Tokens::Known(_), Tokens::Known(_)) => true,
            (Tokens::DrawnBy(left), Tokens::DrawnBy(right)) => {
                self.indices[left] + 1 == self.indices[right]
            }
            _ => false,
        };
        let tensor = |run: &[Tokens]| match run[0] {
            Tokens::Known(_) => model.upload_ids(&Vec::from_iter(run.iter().flat_map(known_ids))),
            Tokens::DrawnBy(first) => {
                let drawn =
                    self.on_device().ok_or_else(|| Error::msg("no token is on the device"))?;
                drawn.narrow(0, self.indices[&first], run.len())
            }
        };
        let runs = tokens.chunk_by(are_neighbours).map(tensor).collect::<Result<Vec<_>>>()?;
        Tensor::cat(&runs, 0)
    }

    fn on_device(&self) -> Option<&Tensor> {
        self.drawn.as_ref()?.on_device.as_ref()
    }
}

fn known_ids(tokens: &Tokens) -> Vec<u32> {
    match tokens {
        Tokens::Known(ids) => ids.to_vec(),
        Tokens::DrawnBy(_) => Vec::new(),
    }
}
