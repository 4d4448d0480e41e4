//! Logistic regression, by Newton's method.

use anyhow::{Context, Result, ensure};
use nalgebra::{DMatrix, DVector};

/// With fewer true or false claims than this, a fit is mostly noise.
const FEWEST_OF_A_KIND: usize = 10;

/// Keeps at zero the weight of an input that never varies.
const RIDGE: f64 = 1e-6;

pub fn logistic(log_odds: f64) -> f64 {
    1.0 / (1.0 + (-log_odds).exp())
}

pub fn logit(chance: f64) -> f64 {
    (chance / (1.0 - chance)).ln()
}

/// A sample is a claim's inputs, and whether it is true. Returns each input's weight, and the
/// intercept.
pub fn fit<const N: usize>(samples: &[([f64; N], bool)]) -> Result<([f64; N], f64)> {
    let right = samples.iter().filter(|(_, is_true)| *is_true).count();
    let wrong = samples.len() - right;
    ensure!(
        right.min(wrong) >= FEWEST_OF_A_KIND,
        "it needs {FEWEST_OF_A_KIND} true and {FEWEST_OF_A_KIND} false claims, and the answers make {right} and {wrong}. Use more photos"
    );
    // Platt's targets stop just short of 0 and 1, so that a perfect model has finite weights.
    let target = |is_true| match is_true {
        true => (right + 1) as f64 / (right + 2) as f64,
        false => 1.0 / (wrong + 2) as f64,
    };
    let mut weights = DVector::zeros(N + 1);
    for _ in 0..50 {
        let mut gradient = &weights * -RIDGE;
        let mut curvature = DMatrix::identity(N + 1, N + 1) * RIDGE;
        for (inputs, is_true) in samples {
            let inputs = DVector::from_row_slice(inputs).push(1.0);
            let chance = logistic(weights.dot(&inputs));
            gradient += &inputs * (target(*is_true) - chance);
            curvature += &inputs * inputs.transpose() * chance * (1.0 - chance);
        }
        weights += curvature.cholesky().context("the answers are too alike")?.solve(&gradient);
    }
    Ok((std::array::from_fn(|index| weights[index]), weights[N]))
}
