//! Fits the check's confidences to labels.

use anyhow::{Context, Result};
use serde_json::json;

use crate::eval::answering::{Answerer, Arm, ArmSpec, Local, collect};
use crate::eval::benchmarks::{Chair, Fields};
use crate::eval::{FieldMarks, Item, Marks, Run};
use crate::storage::Output;
use crate::verify::{Action, Calibration, Curve, Weights};

/// Each fit changes one part of the calibration that is in use, and returns what to print.
pub struct Calibrator<'a> {
    pub local: &'a Local,
    pub items: &'a [Item],
    pub output: &'a Output,
}

impl Calibrator<'_> {
    /// The captions have the default shift, since that changes how many of their objects are real.
    pub fn fit_objects(&self, chair: &Chair, mut run: Run) -> Result<String> {
        let &Self { local, items, .. } = self;
        let marking = ArmSpec { steering: None, ..ArmSpec::checking("marked", Action::Mark) };
        let arms = self.arms(&marking, &run)?;
        let answers = collect(local, &mut run, items, &arms[1..])?;
        let marks = Marks::new(chair, items, &answers[0]).expect("the arm marks");
        let old = local.catalog.checks.calibration;
        let sample =
            |&(confidence, is_real): &(f64, bool)| (old.objects.log_odds(confidence), is_real);
        let samples = Vec::from_iter(marks.samples.iter().map(sample));
        let objects = Curve::fit(&samples).context("cannot calibrate")?;
        self.store(Calibration { objects, ..old }, ("objects", samples.len()), &run)?;
        Ok(format!(
            "With the slope {:.3} and intercept {:.3} that were in use:\n{marks}\n\n\
             {} now stores the slope {:.3} and intercept {:.3}. Give it to --calibration.",
            old.objects.slope,
            old.objects.intercept,
            self.output.path.display(),
            objects.slope,
            objects.intercept
        ))
    }

    /// The values that `rewrite` puts in count too, since they are unlike first readings.
    pub fn fit_fields(&self, labels: &Fields, mut run: Run) -> Result<String> {
        let &Self { local, items, .. } = self;
        let arms = self.arms(&ArmSpec::checking("rewrite", Action::Rewrite), &run)?;
        let answers = collect(local, &mut run, items, &arms)?;
        let fields = answers.iter().flat_map(|arm| FieldMarks::labelled(labels, items, arm));
        let samples =
            Vec::from_iter(fields.filter_map(|(field, is_right)| Some((field.signals?, is_right))));
        let fields = Weights::fit(&samples).context("cannot calibrate")?;
        let old = local.catalog.checks.calibration;
        self.store(Calibration { fields, ..old }, ("values", samples.len()), &run)?;
        let marks = answers.iter().filter_map(|arm| FieldMarks::new(labels, items, arm));
        Ok(format!(
            "With the weights that were in use:\n{}\n{} now stores new ones. Give it to --calibration.",
            String::from_iter(marks.map(|marks| format!("{marks}\n"))),
            self.output.path.display(),
        ))
    }

    fn arms(&self, spec: &ArmSpec, run: &Run) -> Result<Vec<Arm>> {
        self.local.arms(&[spec.as_it_is_in(run, self.local)], &self.items[0])
    }

    fn store(
        &self,
        calibration: Calibration,
        (unit, count): (&str, usize),
        run: &Run,
    ) -> Result<()> {
        let provenance =
            json!({"photos": self.items.len(), unit: count, "settings": run.settings()});
        self.output.write_with(|path| calibration.write(path, &self.local.model, provenance))
    }
}
