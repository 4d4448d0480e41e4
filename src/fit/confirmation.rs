//! Whether fitted directions may be the default, by their scores on photos that they never saw.

use crate::eval::answering::{Answerer, Arm, Extras, Local};
use crate::eval::benchmarks::Chair;
use crate::eval::{Comparison, Finding};
use crate::steering::{Directions, Shift};

/// For each score: 1 if more is worse and -1 if less is, the points that it may get worse by, and
/// what it means if it gets worse by more.
const LIMITS: [(&str, f64, f64, &str); 4] = [
    (Chair::F1, -1.0, 1.0, "it lost too much F1"),
    (Chair::RECALL, -1.0, 5.0, "it named too few of the real objects"),
    (Chair::UNDERCOUNT, 1.0, 3.0, "it more often spoke of several as one"),
    (Chair::VAGUE, 1.0, 3.0, "it more often used a vague word"),
];

/// Unsteered, fitted, and the fitted one's random control.
pub fn arms(local: &Local, directions: &Directions) -> Vec<Arm> {
    let shift = Shift::stored("fitted".into(), directions.clone());
    let fitted = local.arm(shift.name.clone(), Some(shift), Extras::default());
    let random = local.with_random_directions(&fitted).expect("it has a shift");
    vec![Arm::unsteered(), fitted, random]
}

/// Why a comparison of those arms does not confirm the fit, if it does not.
pub fn shortfall(comparison: &Comparison) -> Option<&'static str> {
    if comparison.verdicts[0].finding != Finding::Helps {
        return Some("it did not beat the controls");
    }
    let change = |score| comparison.rows[1].minus(&comparison.rows[0], score).value;
    LIMITS
        .into_iter()
        .find_map(|(score, worse, most, why)| (worse * change(score) > most).then_some(why))
}
