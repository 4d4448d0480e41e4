//! How well an arm's confidences tell right values from wrong ones.

use std::fmt;

use serde::Serialize;
use serde_json::{Value, json};

use super::benchmarks::Benchmark;
use super::ranking::{Band, auroc, bands, describe_bands, share};
use super::{Answers, Item};
use crate::verify::CheckedField;

/// The percentage of kept values that must be right, for a figure that needs no threshold.
const WANTED_RIGHT: f64 = 95.0;

/// Shares are in percent.
#[derive(Serialize)]
pub struct FieldMarks {
    pub arm: String,
    values: usize,
    auroc: f64,
    /// The share that the arm's threshold supports, and the share of those that are right.
    supported: f64,
    right_if_supported: f64,
    kept_at_95: f64,
    bands: Vec<Value>,
    /// For each threshold: the share that is kept, and the share of those that are right.
    pub curve: Vec<[f64; 2]>,
    #[serde(skip)]
    samples: Vec<(f64, bool)>,
}

impl FieldMarks {
    /// `None` unless the arm has confidences for labelled values.
    pub fn new(benchmark: &dyn Benchmark, items: &[Item], answers: &Answers) -> Option<Self> {
        let fields = Self::labelled(benchmark, items, answers);
        let sample =
            |&(field, is_right): &(&CheckedField, _)| Some((field.verdict.confidence?, is_right));
        let mut samples = Vec::from_iter(fields.iter().filter_map(sample));
        samples.sort_by(|a, b| b.0.total_cmp(&a.0));
        let percent = |part, whole| 100.0 * share(part, whole);
        let (mut kept, mut right) = (0, 0);
        let curve = Vec::from_iter(samples.chunk_by(|a, b| a.0 == b.0).map(|tied| {
            kept += tied.len();
            right += tied.iter().filter(|(_, is_right)| *is_right).count();
            [percent(kept, samples.len()), percent(right, kept)]
        }));
        let supported = || fields.iter().filter(|(field, _)| field.verdict.supported == Some(true));
        let band = |Band { up_to, count, mean_confidence, share_true }| json!({"up_to": up_to, "values": count, "mean_confidence": mean_confidence, "share_right": share_true});
        (!samples.is_empty()).then(|| Self {
            arm: answers.arm.clone(),
            values: samples.len(),
            auroc: auroc(&samples),
            supported: percent(supported().count(), samples.len()),
            right_if_supported: percent(
                supported().filter(|(_, is_right)| *is_right).count(),
                supported().count(),
            ),
            kept_at_95: curve
                .iter()
                .rfind(|[_, right]| *right >= WANTED_RIGHT)
                .map_or(0.0, |point| point[0]),
            bands: bands(&samples).map(band).collect(),
            curve,
            samples: samples.clone(),
        })
    }

    /// Each checked field that has a label, with whether it is right.
    pub fn labelled<'a>(
        benchmark: &dyn Benchmark,
        items: &[Item],
        answers: &'a Answers,
    ) -> Vec<(&'a CheckedField, bool)> {
        let verifications = answers.verifications.iter().flatten();
        let mut labelled = Vec::new();
        for ((item, text), verification) in items.iter().zip(&answers.texts).zip(verifications) {
            let marks = benchmark.marks(item, text);
            labelled.extend(verification.fields.iter().filter_map(|field| {
                let start = field.place.bytes_in(text).start;
                let (_, is_wrong) = marks.iter().find(|(span, _)| span.contains(&start))?;
                Some((field, !is_wrong))
            }));
        }
        labelled
    }
}

impl fmt::Display for FieldMarks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { arm, values, auroc, supported, right_if_supported, kept_at_95, .. } = self;
        write!(f, "{arm}: it supports {supported:.1}% of {values} values")?;
        if !right_if_supported.is_nan() {
            write!(f, ", and {right_if_supported:.1}% of those are right")?;
        }
        if !auroc.is_nan() {
            write!(f, ". AUROC is {auroc:.3}")?;
        }
        writeln!(
            f,
            ". The best threshold keeps {kept_at_95:.1}% while {WANTED_RIGHT}% of those are right."
        )?;
        write!(f, "Right values, by mean confidence: {}.", describe_bands(&self.samples))
    }
}
