//! How well an arm's confidences tell invented objects from real ones.

use std::fmt;
use std::ops::Range;

use serde::Serialize;

use super::benchmarks::Chair;
use super::{Answers, Item};
use crate::verify::Checked;

/// The percentage of real objects that may be doubted, for a figure that needs no threshold.
const FALSE_ALARMS: usize = 6;

const BANDS: usize = 5;

#[derive(Serialize)]
pub struct Marks {
    arm: String,
    /// Over all objects. One that the check did not look at counts as having a confidence of 1.
    all: Separation,
    checked: Separation,
    bands: Vec<Band>,
    #[serde(skip)]
    samples: Vec<Sample>,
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
                let is_own =
                    |mark: &&Checked| spans.iter().any(|span| overlap(span, &mark.bytes_in(text)));
                let own = || marks.objects.iter().filter(is_own);
                let confidence = own().map(|mark| mark.confidence).reduce(f64::min);
                let is_doubted = own().any(|mark| !mark.supported);
                samples.push(Sample { is_invented, confidence, is_doubted });
            }
        }
        let checked =
            Vec::from_iter(samples.iter().copied().filter(|own| own.confidence.is_some()));
        Some(Self {
            arm: answers.arm.clone(),
            all: Separation::new(&samples),
            checked: Separation::new(&checked),
            bands: (0..BANDS).map(|index| Band::new(index, &checked)).collect(),
            samples: checked,
        })
    }

    /// Each checked object's confidence, with whether it is real.
    pub fn confidences(&self) -> impl Iterator<Item = (f64, bool)> {
        self.samples.iter().map(|own| (own.rank(), !own.is_invented))
    }
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

fn share(part: usize, whole: usize) -> f64 {
    part as f64 / whole as f64
}

impl Sample {
    fn rank(&self) -> f64 {
        self.confidence.unwrap_or(1.0)
    }
}

impl Separation {
    fn new(samples: &[Sample]) -> Self {
        let (invented, mut real): (Vec<&Sample>, Vec<_>) =
            samples.iter().partition(|own| own.is_invented);
        real.sort_by(|a, b| a.rank().total_cmp(&b.rank()));
        // In halves, since a tie counts as half a win.
        let wins_over = |invented: &&Sample| {
            let below = real.partition_point(|own| own.rank() < invented.rank());
            let not_above = real.partition_point(|own| own.rank() <= invented.rank());
            2 * real.len() - below - not_above
        };
        let wins = invented.iter().map(wins_over).sum();
        let threshold = real.get(real.len() * FALSE_ALARMS / 100).map_or(1.0, |own| own.rank());
        let percent = |group: &[&Sample], holds: &dyn Fn(&Sample) -> bool| {
            100.0 * share(group.iter().filter(|own| holds(own)).count(), group.len())
        };
        Self {
            real: real.len(),
            invented: invented.len(),
            auroc: share(wins, 2 * real.len() * invented.len()),
            caught: percent(&invented, &|own| own.is_doubted),
            wrongly_doubted: percent(&real, &|own| own.is_doubted),
            caught_at_6: percent(&invented, &|own| own.rank() < threshold),
        }
    }
}

impl Band {
    fn new(index: usize, checked: &[Sample]) -> Self {
        let band = |sample: &Sample| ((sample.rank() * BANDS as f64) as usize).min(BANDS - 1);
        let own = Vec::from_iter(checked.iter().filter(|sample| band(sample) == index));
        Self {
            up_to: share(index + 1, BANDS),
            objects: own.len(),
            mean_confidence: own.iter().map(|own| own.rank()).sum::<f64>() / own.len() as f64,
            share_real: share(own.iter().filter(|own| !own.is_invented).count(), own.len()),
        }
    }
}

impl fmt::Display for Marks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}: {}", self.arm, self.all)?;
        writeln!(f, "Among the objects that it checked, {}", self.checked)?;
        let bands = self.bands.iter().filter(|band| band.objects > 0).map(|band| {
            let Band { mean_confidence, share_real, objects, .. } = band;
            format!("{:.0}% of {objects} at {mean_confidence:.2}", 100.0 * share_real)
        });
        write!(f, "Real objects, by mean confidence: {}.", Vec::from_iter(bands).join("; "))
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
            is_doubted: confidence.is_some_and(|own| own < 0.5),
        };
        let real = [Some(0.2), Some(0.6), Some(0.9), None].map(|own| sample(false, own));
        let invented = [Some(0.1), Some(0.6), None].map(|own| sample(true, own));
        let found = Separation::new(&[&real[..], &invented].concat());
        // The invented ones lose to 4, 2.5 and 0.5 of the real ones.
        assert_eq!(found.auroc, 7.0 / 12.0);
        let shares = [found.caught, found.wrongly_doubted, found.caught_at_6].map(f64::round);
        assert_eq!(shares, [33.0, 25.0, 33.0]);
        assert!(Separation::new(&real).to_string().contains("nothing can be said"));
    }
}
