//! How well an arm's confidences tell invented objects from real ones.

use std::fmt;
use std::ops::Range;

use serde::Serialize;

use super::benchmarks::Chair;
use super::ranking::{self, auroc, describe_bands, share};
use super::{Answers, Item};
use crate::verify::Checked;

/// The percentage of real objects that may be doubted, for a figure that needs no threshold.
const FALSE_ALARMS: usize = 6;

#[derive(Serialize)]
pub struct Marks {
    arm: String,
    /// Over all objects. One that the check did not look at counts as having a confidence of 1.
    all: Separation,
    checked: Separation,
    bands: Vec<Band>,
    #[serde(skip)]
    /// Each checked object's confidence, with whether it is real.
    pub samples: Vec<(f64, bool)>,
}

/// An object that the scorer finds in a caption.
#[derive(Clone, Copy)]
struct Sample {
    is_invented: bool,
    /// The lowest confidence of its mentions, if any was checked.
    confidence: Option<f64>,
    is_doubted: bool,
}

/// Shares are in percent.
#[derive(Serialize)]
struct Separation {
    real: usize,
    invented: usize,
    /// The chance that a real object has more confidence than an invented one.
    auroc: f64,
    /// The share of invented objects that the arm's threshold doubts.
    caught: f64,
    /// The share of real objects that it doubts.
    wrongly_doubted: f64,
    caught_at_6: f64,
}

/// The checked objects with confidences in one range.
#[derive(Serialize)]
struct Band {
    up_to: f64,
    objects: usize,
    mean_confidence: f64,
    share_real: f64,
}

impl Marks {
    /// `None` if the arm does not mark.
    pub fn new(chair: &Chair, items: &[Item], answers: &Answers) -> Option<Self> {
        let mut samples = Vec::new();
        let marks = answers.verifications.as_ref().filter(|_| answers.is_marking)?;
        for ((item, text), marks) in items.iter().zip(&answers.texts).zip(marks) {
            for (is_invented, spans) in chair.objects(item, text) {
                let is_own = |mark: &&Checked| {
                    spans.iter().any(|span| overlap(span, &mark.place.bytes_in(text)))
                };
                let of_object = || marks.objects.iter().filter(is_own);
                let confidence =
                    of_object().filter_map(|mark| mark.verdict.confidence).reduce(f64::min);
                let is_doubted = of_object().any(|mark| mark.verdict.is_doubted());
                samples.push(Sample { is_invented, confidence, is_doubted });
            }
        }
        let checked =
            Vec::from_iter(samples.iter().copied().filter(|sample| sample.confidence.is_some()));
        Some(Self {
            arm: answers.arm.clone(),
            all: Separation::new(&samples),
            checked: Separation::new(&checked),
            bands: ranking::bands(&ranked(&checked)).map(Band::from).collect(),
            samples: ranked(&checked),
        })
    }
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

fn ranked(samples: &[Sample]) -> Vec<(f64, bool)> {
    samples.iter().map(|sample| (sample.rank(), !sample.is_invented)).collect()
}

impl Sample {
    fn rank(&self) -> f64 {
        self.confidence.unwrap_or(1.0)
    }
}

impl Separation {
    fn new(samples: &[Sample]) -> Self {
        let (invented, mut real): (Vec<&Sample>, Vec<_>) =
            samples.iter().partition(|sample| sample.is_invented);
        real.sort_by(|a, b| a.rank().total_cmp(&b.rank()));
        let threshold =
            real.get(real.len() * FALSE_ALARMS / 100).map_or(1.0, |sample| sample.rank());
        let percent = |group: &[&Sample], holds: &dyn Fn(&Sample) -> bool| {
            100.0 * share(group.iter().filter(|sample| holds(sample)).count(), group.len())
        };
        Self {
            real: real.len(),
            invented: invented.len(),
            auroc: auroc(&ranked(samples)),
            caught: percent(&invented, &|sample| sample.is_doubted),
            wrongly_doubted: percent(&real, &|sample| sample.is_doubted),
            caught_at_6: percent(&invented, &|sample| sample.rank() < threshold),
        }
    }
}

impl From<ranking::Band> for Band {
    fn from(ranking::Band { up_to, count, mean_confidence, share_true }: ranking::Band) -> Self {
        Self { up_to, objects: count, mean_confidence, share_real: share_true }
    }
}

impl fmt::Display for Marks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}: {}", self.arm, self.all)?;
        writeln!(f, "Among the objects that it checked, {}", self.checked)?;
        write!(f, "Real objects, by mean confidence: {}.", describe_bands(&self.samples))
    }
}

impl fmt::Display for Separation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { real, invented, auroc, caught, wrongly_doubted, caught_at_6 } = self;
        if auroc.is_nan() {
            return write!(f, "nothing can be said from {invented} invented and {real} real ones.");
        }
        write!(
            f,
            "it doubts {caught:.1}% of {invented} invented objects and {wrongly_doubted:.1}% of \
             {real} real ones. AUROC is {auroc:.3}, and doubting {FALSE_ALARMS}% of the real would \
             catch {caught_at_6:.1}% of the invented."
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn auroc_is_the_share_of_pairs_in_the_right_order() {
        let sample = |is_invented, confidence: Option<f64>| Sample {
            is_invented,
            confidence,
            is_doubted: confidence.is_some_and(|confidence| confidence < 0.5),
        };
        let real =
            [Some(0.2), Some(0.6), Some(0.9), None].map(|confidence| sample(false, confidence));
        let invented = [Some(0.1), Some(0.6), None].map(|confidence| sample(true, confidence));
        let found = Separation::new(&[&real[..], &invented].concat());
        // The invented ones lose to 4, 2.5 and 0.5 of the real ones.
        assert_eq!(found.auroc, 7.0 / 12.0);
        let shares = [found.caught, found.wrongly_doubted, found.caught_at_6].map(f64::round);
        assert_eq!(shares, [33.0, 25.0, 33.0]);
        assert!(Separation::new(&real).to_string().contains("nothing can be said"));
    }
}
