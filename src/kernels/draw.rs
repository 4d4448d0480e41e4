//! Picks a token from logits: temperature, then min-p, top-k and top-p, in vLLM's order.

use std::cmp::Ordering;

use bytemuck::{Pod, Zeroable};
use candle_core::{DType, Device, Result, Tensor};

use super::moved;

/// A token with its logit, weight or log-probability.
pub type Scored = (u32, f32);

/// How to pick from one row of logits. CUDA's kernel reads it as it is.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Draw {
    pub row: u32,
    /// Zero means off.
    pub top_k: u32,
    /// Zero is greedy.
    pub temperature: f32,
    pub top_p: f32,
    pub min_p: f32,
    /// From 0 to 1: how far to go through the weight of the kept tokens, in order of id.
    pub uniform: f32,
}

pub trait Sampler: Send + Sync {
    fn draw(&self, logits: &Tensor, draws: &[Draw]) -> Result<Drawn>;
}

/// A token for each draw, which a GPU may not have computed yet.
pub struct Drawn {
    /// From a GPU: the tokens as it holds them, so that the next step need not wait for them.
    pub on_device: Option<Tensor>,
    pub wait: Box<dyn FnOnce() -> Result<Vec<u32>> + Send>,
}

pub struct OnHost;

impl Sampler for OnHost {
    fn draw(&self, logits: &Tensor, draws: &[Draw]) -> Result<Drawn> {
        let logits = moved(logits, &Device::Cpu)?;
        let pick = |draw: &Draw| {
            Ok(draw.pick(&logits.get(draw.row as usize)?.to_dtype(DType::F32)?.to_vec1()?))
        };
        let tokens = draws.iter().map(pick).collect::<Result<_>>()?;
        Ok(Drawn { on_device: None, wait: Box::new(|| Ok(tokens)) })
    }
}

impl Draw {
    pub fn pick(&self, logits: &[f32]) -> u32 {
        let (best, highest) = likeliest(logits);
        if self.temperature == 0.0 {
            return best;
        }
        // Relative to the best token, which weighs one.
        let weights = logits.iter().map(|logit| ((logit - highest) / self.temperature).exp());
        let mut candidates: Vec<Scored> = (0..)
            .zip(weights)
            .filter(|&(_, weight)| weight > 0.0 && weight >= self.min_p)
            .collect();
        if self.top_k > 0 {
            keep_best(&mut candidates, self.top_k as usize);
        }
        if self.top_p < 1.0 {
            keep_nucleus(&mut candidates, self.top_p.into());
        }
        candidates.sort_unstable_by_key(|&(token, _)| token);
        let mut left = f64::from(self.uniform) * total(&candidates);
        let drawn = candidates.iter().find(|&&(_, weight)| {
            left -= f64::from(weight);
            left < 0.0
        });
        drawn.map_or(best, |&(token, _)| token)
    }
}

/// The `count` highest scores, best first.
pub fn best(scores: &[f32], count: usize) -> Vec<Scored> {
    let mut all: Vec<Scored> = (0..).zip(scores.iter().copied()).collect();
    keep_best(&mut all, count);
    all.sort_unstable_by(best_first);
    all.shrink_to_fit();
    all
}

/// Of equal logits, the first.
pub fn likeliest(logits: &[f32]) -> Scored {
    let better = |best: Scored, (token, &logit)| if logit > best.1 { (token, logit) } else { best };
    (0..).zip(logits).fold((0, f32::NEG_INFINITY), better)
}

fn best_first(a: &Scored, b: &Scored) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

fn total(candidates: &[Scored]) -> f64 {
    candidates.iter().map(|&(_, weight)| f64::from(weight)).sum()
}

fn keep_best(candidates: &mut Vec<Scored>, count: usize) {
    if count < candidates.len() {
        candidates.select_nth_unstable_by(count, best_first);
        candidates.truncate(count);
    }
}

/// Keeps the fewest best candidates that hold `share` of the weight, and at least one.
fn keep_nucleus(candidates: &mut Vec<Scored>, share: f64) {
    let total = total(candidates);
    // All those below this floor together weigh less than what is cut, so they need no sorting.
    let floor = (1.0 - share) * total / candidates.len() as f64;
    candidates.retain(|&(_, weight)| f64::from(weight) >= floor);
    candidates.sort_unstable_by(best_first);
    let mut held = 0.0;
    let last = candidates.iter().position(|&(_, weight)| {
        held += f64::from(weight);
        held >= share * total
    });
    candidates.truncate(last.map_or(usize::MAX, |last| last + 1));
}
