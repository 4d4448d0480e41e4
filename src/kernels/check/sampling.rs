//! The check of sampling: each filter and each adjustment, with and without log-probabilities.

use candle_core::{Result, Tensor};

use super::{ORACLE, Outcome, random, to_kernels};
use crate::kernels::{
    Adjustments, Bias, Draw, Filters, Kernels, Operation, Penalty, Pick, Scored, best,
};

const ROWS: usize = 3;

/// Temperature, top-k, top-p and min-p.
const FILTERS: [(f32, u32, f32, f32); 7] = [
    (0.0, 0, 1.0, 0.0),
    (1.0, 0, 1.0, 0.0),
    (2.0, 7, 1.0, 0.0),
    (0.7, 0, 0.6, 0.0),
    (1.0, 0, 1.0, 0.2),
    (1.3, 20, 0.8, 0.01),
    (1.0, u32::MAX, 0.0, 0.0),
];

/// The error is the largest difference in a log-probability, or 1 if any token differs.
pub fn sampling(kernels: &dyn Kernels, vocabulary: usize) -> Outcome {
    let error = || {
        let logits = logits(vocabulary)?;
        let lists = Lists::new(&logits.get(0)?.to_vec1()?);
        let draws = draws(&lists);
        let picks = |kernels: &dyn Kernels| {
            (kernels.sampler(vocabulary)?.draw(&to_kernels(&logits, kernels)?, &draws)?.picks)()
        };
        let (actual, expected) = (picks(kernels)?, picks(&**ORACLE)?);
        Ok(actual.iter().zip(&expected).map(difference).fold(0.0, f32::max))
    };
    Outcome::new(Operation::Sampling, format!("{vocabulary} tokens"), kernels, error())
}

/// Few tokens are likely, so that rounding seldom moves a draw. Many logits are equal.
fn logits(vocabulary: usize) -> Result<Tensor> {
    let mut sum = random(0, &[ROWS, vocabulary], 4.0)?;
    for seed in 1..=8 {
        sum = (sum + random(seed, &[ROWS, vocabulary], 8.0)?)?;
    }
    (sum * 2.0)?.round()? / 2.0
}

/// Adjustments that each displace a row's best token, so that a kernel that skips one fails.
struct Lists {
    best_token: u32,
    biases: Vec<Bias>,
    allowed: Vec<u32>,
}

impl Lists {
    fn new(logits: &[f32]) -> Self {
        let leaders = best(logits, 3);
        let best_token = leaders[0].0;
        let bias = |(&(token, _), added): (&Scored, f32)| Bias { token, added };
        // The mask is shorter than a large vocabulary, since a tokenizer may have fewer tokens than
        // the model has logits.
        let mut allowed = vec![0xdddd_dddd; (logits.len() / 40).max(1)];
        if let Some(bits) = allowed.get_mut(best_token as usize / 32) {
            *bits &= !(1 << (best_token % 32));
        }
        let biases = leaders.iter().zip([-90.0, 0.3, 1.7]).map(bias).collect();
        Self { best_token, biases, allowed }
    }

    fn adjustments(&self) -> [Adjustments<'_>; 6] {
        let penalty = |factor, subtracted| Penalty { token: self.best_token, factor, subtracted };
        let none = Adjustments::default;
        [
            Adjustments { biases: &self.biases, ..none() },
            Adjustments { penalties: vec![penalty(9.0, 0.0)], ..none() },
            Adjustments { penalties: vec![penalty(1.0, 60.0)], ..none() },
            Adjustments { banned: vec![self.best_token], ..none() },
            Adjustments { allowed: Some(&self.allowed), ..none() },
            // If the penalty came before the bias, the token would stay the best.
            Adjustments { biases: &self.biases, penalties: vec![penalty(0.01, 0.0)], ..none() },
        ]
    }
}

fn draws(lists: &Lists) -> Vec<Draw<'_>> {
    let plain =
        (0..FILTERS.len()).map(|filter| ((filter + 1) % ROWS, Adjustments::default(), filter));
    let adjusted = [0, 5]
        .into_iter()
        .flat_map(|filter| lists.adjustments().map(|adjustments| (0, adjustments, filter)));
    let draw = |(index, (row, adjustments, filter)): (usize, (_, _, usize))| {
        let (temperature, top_k, top_p, min_p) = FILTERS[filter];
        let uniform = (0.618 * index as f32 + 0.17).fract();
        Draw {
            row,
            adjustments,
            filters: Filters { top_k, temperature, top_p, min_p, uniform },
            top_logprobs: [None, Some(20), Some(0), Some(1)][index % 4],
        }
    };
    plain.chain(adjusted).enumerate().map(draw).collect()
}

fn difference((actual, expected): (&Pick, &Pick)) -> f32 {
    let reported = |pick: &Pick| -> Vec<Scored> {
        let logprobs = pick.logprobs.iter();
        logprobs.flat_map(|logprobs| [&[logprobs.chosen], &logprobs.top[..]].concat()).collect()
    };
    let ours = reported(actual);
    let other = reported(expected);
    if actual.token != expected.token || ours.len() != other.len() {
        return 1.0;
    }
    let distance = |(ours, other): (&Scored, &Scored)| match ours.0 == other.0 {
        // `min` also turns a NaN into 1.
        true => (ours.1 - other.1).abs().min(1.0),
        false => 1.0,
    };
    ours.iter().zip(&other).map(distance).fold(0.0, f32::max)
}
