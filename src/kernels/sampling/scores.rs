//! Plain functions over one score for each token.

use std::cmp::Ordering;

/// A token with its logit, weight or log-probability.
pub type Scored = (u32, f32);

pub fn log_softmax(logits: &[f32]) -> Vec<f32> {
    let (_, highest) = likeliest(logits);
    let total: f64 = logits.iter().map(|logit| f64::from((logit - highest).exp())).sum();
    let log_total = total.ln() as f32;
    logits.iter().map(|logit| logit - highest - log_total).collect()
}

/// The `count` highest scores, best first.
pub fn best(scores: &[f32], count: usize) -> Vec<Scored> {
    let mut all: Vec<Scored> = (0..).zip(scores.iter().copied()).collect();
    keep_best(&mut all, count);
    all.sort_unstable_by(best_first);
    all.shrink_to_fit();
    all
}

/// The token with the highest logit. In a tie, the lowest id wins.
pub fn likeliest(logits: &[f32]) -> Scored {
    let better = |best: Scored, (token, &logit)| if logit > best.1 { (token, logit) } else { best };
    (0..).zip(logits).fold((0, f32::NEG_INFINITY), better)
}

pub fn best_first(a: &Scored, b: &Scored) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

pub fn keep_best(candidates: &mut Vec<Scored>, count: usize) {
    if count < candidates.len() {
        candidates.select_nth_unstable_by(count, best_first);
        candidates.truncate(count);
    }
}
