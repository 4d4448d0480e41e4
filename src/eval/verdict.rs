//! Whether an arm helps, harms or does nothing that can be measured, and why.

use std::fmt;

use serde::Serialize;

use super::benchmarks::Chair;
use super::comparison::{Estimate, Row};

/// With fewer photos, a bootstrap's intervals are too narrow to trust.
pub const FEWEST_PHOTOS: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(into = "String")]
pub enum Finding {
    Helps,
    Harms,
    NoEffect,
    NoVerdict,
}

impl From<Finding> for String {
    fn from(finding: Finding) -> Self {
        match finding {
            Finding::Helps => "helps",
            Finding::Harms => "harms",
            Finding::NoEffect => "no measurable effect",
            Finding::NoVerdict => "no verdict",
        }
        .into()
    }
}

#[derive(Serialize)]
pub struct Verdict {
    pub arm: String,
    pub finding: Finding,
    pub reason: String,
    /// The change that the finding rests on: the gap for CHAIR, and otherwise that of the first
    /// score.
    #[serde(skip)]
    pub change: f64,
}

impl Verdict {
    fn new(arm: &Row, photos: usize, change: Estimate, finding: Finding, reason: String) -> Self {
        let (finding, reason) = match photos {
            ..FEWEST_PHOTOS => (
                Finding::NoVerdict,
                format!("A verdict needs {FEWEST_PHOTOS} photos, and there are {photos}."),
            ),
            _ => (finding, reason),
        };
        Self { arm: arm.name.clone(), finding, reason, change: change.value }
    }

    pub fn by_first_score(arm: &Row, baseline: &Row, names: &[String], photos: usize) -> Self {
        let score =
            names.iter().find(|name| !baseline.estimate(name).value.is_nan()).unwrap_or(&names[0]);
        let change = arm.minus(baseline, score);
        let finding = match change {
            Estimate { low, .. } if low > 0.0 => Finding::Helps,
            Estimate { high, .. } if high < 0.0 => Finding::Harms,
            _ => Finding::NoEffect,
        };
        Self::new(
            arm,
            photos,
            change,
            finding,
            format!("{score} changes by {change} against {}.", baseline.name),
        )
    }

    /// The gaps are in CHAIR_S at equal recall: to the baseline, and to the arm's random twin.
    pub fn by_controls(
        arm: &Row,
        baseline: &Row,
        gap: Estimate,
        random: Option<&(Estimate, Row)>,
        photos: usize,
    ) -> Self {
        // Random directions that break the model leave too little to compare at equal recall, so a
        // higher F1 also counts as beating them.
        let beats_random =
            random.is_none_or(|(gap, row)| gap.high < 0.0 || arm.minus(row, Chair::F1).low > 0.0);
        let [recall, f1, length, looping] =
            [Chair::RECALL, Chair::F1, Chair::LENGTH, Chair::LOOPING]
                .map(|score| arm.minus(baseline, score));
        if recall.value.is_nan() {
            let reason = "No photo is known to show any object, so recall cannot be compared.";
            return Self::new(arm, photos, gap, Finding::NoVerdict, reason.into());
        }
        let (finding, why) = match () {
            _ if looping.low > 0.0 => (Finding::Harms, "More of its captions loop."),
            _ if gap.low > 0.0 => (Finding::Harms, "It invents more."),
            _ if gap.high < 0.0 && beats_random => {
                (Finding::Helps, "It invents less, and not just by saying less.")
            }
            _ if gap.high < 0.0 => (Finding::NoEffect, "It cannot be told from random directions."),
            _ if f1.high < 0.0 => {
                (Finding::Harms, "It loses F1, and does not beat cutting captions short.")
            }
            _ if recall.low > 0.0 => (
                Finding::NoEffect,
                "It names more of the real objects, but is not shown to invent less.",
            ),
            _ if recall.value >= 0.0 => (Finding::NoEffect, "It is not shown to invent less."),
            _ => (Finding::NoEffect, "It cannot be told from cutting captions short."),
        };
        let random = random
            .map_or("There is no control with random directions".into(), |(gap, _)| {
                format!("Against random directions, it changes by {gap}")
            });
        let reason = format!(
            "{why} Against {0} captions at equal recall, CHAIR_S changes by {gap}. {random}. \
             Against whole {0} captions, recall changes by {1:+.1}, F1 by {f1}, and length by {2:+} words.",
            baseline.name,
            recall.value,
            length.value.round() as i64
        );
        Self::new(arm, photos, gap, finding, reason)
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}. {}", self.arm, String::from(self.finding), self.reason)
    }
}

impl fmt::Display for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:+.1} ({:+.1} to {:+.1})", self.value, self.low, self.high)
    }
}
