//! Picks a token from logits: temperature, then min-p, top-k and top-p, in vLLM's order.

use bytemuck::{Pod, Zeroable};

use super::scores::{Scored, best_first, keep_best, likeliest};

/// CUDA's kernel reads it as it is.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Filters {
    /// Zero means off.
    pub top_k: u32,
    /// Zero is greedy.
    pub temperature: f32,
    pub top_p: f32,
    pub min_p: f32,
    /// The draw's random number, from 0 to 1. It picks a point in the cumulative weight of the kept
    /// tokens, in order of id.
    pub uniform: f32,
}

impl Filters {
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

fn total(candidates: &[Scored]) -> f64 {
    candidates.iter().map(|&(_, weight)| f64::from(weight)).sum()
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
