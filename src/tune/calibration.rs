//! Fits the check's confidences to labels.

use anyhow::{Context, Result};
use serde_json::json;

use crate::eval::answering::{Answerer, Local, collect};
use crate::eval::benchmarks::Chair;
use crate::eval::{Item, Marks, Run};
use crate::storage::Output;
use crate::verify::Calibration;

/// Returns what to print.
pub fn calibrate(
    local: &Local,
    chair: &Chair,
    items: &[Item],
    mut run: Run,
    output: &Output,
) -> Result<String> {
    let marking = r#"marked={"pti": false, "verify": "mark"}"#.parse().expect("it is an arm");
    let arms = local.arms(&[marking], &items[0])?;
    let answers = collect(local, &mut run, items, &arms[1..])?;
    let marks = Marks::new(chair, items, &answers[0]).expect("the arm marks");
    let old = local.catalog.checks.calibration;
    let samples = Vec::from_iter(
        marks.confidences().map(|(confidence, is_real)| (old.log_odds(confidence), is_real)),
    );
    let new = Calibration::fit(&samples).context("cannot calibrate")?;
    let provenance =
        json!({"photos": items.len(), "objects": samples.len(), "settings": run.settings()});
    output.write_with(|path| new.write(path, &local.model, provenance))?;
    Ok(format!(
        "With the slope {:.3} and intercept {:.3} that were in use:\n{marks}\n\n\
         {} now stores the slope {:.3} and intercept {:.3}. Give it to --calibration.",
        old.slope,
        old.intercept,
        output.path.display(),
        new.slope,
        new.intercept
    ))
}
