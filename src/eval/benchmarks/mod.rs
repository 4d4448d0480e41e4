//! The benchmarks. Each turns one photo's answers into counts, and summed counts into scores, so
//! that any draw of photos can be scored.

mod amber;
mod chair;
mod fields;
mod glossary;
mod judged;
mod mentions;
mod mme;
mod mmhal;
mod pope;
mod words;

use std::ops::Range;

use serde::Deserialize;

use super::Item;
pub use amber::Amber;
pub use chair::{Caption, Chair, Claim, Truth};
pub use fields::Fields;
pub use mentions::Reader;
pub use mme::Mme;
pub use mmhal::{Judge, Mmhal};
pub use pope::Pope;
pub use words::tokens as words;

/// Each score with its name, in a fixed order. A score that has nothing to count is NaN.
pub type Scores = Vec<(String, f64)>;

pub trait Benchmark {
    fn name(&self) -> &'static str;

    fn count(&self, answers: &[(&Item, &str)]) -> Vec<f64>;

    /// The first score that is not NaN decides the verdict, so higher must be better for it. CHAIR
    /// is the exception.
    fn scores(&self, counts: &[f64]) -> Scores;

    fn glossary(&self) -> glossary::Glossary;

    /// What a right answer would hold.
    fn truth(&self, item: &Item) -> String;

    /// The objects or the values that an answer gives, in order, each with whether it is wrong.
    fn marks(&self, _: &Item, _answer: &str) -> Vec<(Range<usize>, bool)> {
        Vec::new()
    }

    /// The scores of recall and of hallucination, for a plot.
    fn axes(&self) -> Option<[&'static str; 2]> {
        None
    }

    /// CHAIR has controls and a verdict of its own.
    fn as_chair(&self) -> Option<&Chair> {
        None
    }
}

fn percent(part: f64, whole: f64) -> f64 {
    100.0 * part / whole
}

/// Zero if either is, even if the other has nothing to count.
fn harmonic_mean(a: f64, b: f64) -> f64 {
    if a == 0.0 || b == 0.0 { 0.0 } else { 2.0 * a * b / (a + b) }
}

fn named<const N: usize>(prefix: &str, scores: [(&str, f64); N]) -> Scores {
    scores.map(|(name, score)| (format!("{prefix} {name}").trim().into(), score)).into()
}

/// A label of `yes` or `no`, in any case.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
struct Label(bool);

impl TryFrom<String> for Label {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match &*text.trim().to_lowercase() {
            "yes" => Ok(Self(true)),
            "no" => Ok(Self(false)),
            _ => Err(format!("a label must be yes or no, not {text:?}")),
        }
    }
}

impl Label {
    fn text(self) -> String {
        if self.0 { "yes" } else { "no" }.into()
    }
}

/// Counts of yes-or-no questions: asked, right, positive in truth, said to be, and both.
type Confusion = [f64; 5];

fn confuse(counts: &mut Confusion, truth: bool, said: Option<bool>, positive: bool) {
    let is = truth == positive;
    let is_said = said == Some(positive);
    for (count, holds) in
        counts.iter_mut().zip([true, said == Some(truth), is, is_said, is && is_said])
    {
        *count += f64::from(holds);
    }
}

/// Accuracy, precision, recall and F1.
fn rates([asked, right, positive, said, both]: Confusion) -> [f64; 4] {
    let (precision, recall) = (percent(both, said), percent(both, positive));
    [percent(right, asked), precision, recall, harmonic_mean(precision, recall)]
}
