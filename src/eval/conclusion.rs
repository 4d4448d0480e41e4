//! How a fit or a search ends: its result is tested on photos that it never saw, and stored.

use anyhow::Result;
use serde_json::{Value, json};

use super::answering::{Answerer, Arm, Local, collect};
use super::benchmarks::{Chair, Truth};
use super::{Comparison, Finding, Item, Report, Run};
use crate::steering::{Directions, SCORES, Strengths, TUNING};
use crate::storage::{Output, files};

/// The points that an arm's scores may be worse by than the unsteered ones.
pub const USUAL_F1_LOSS: f64 = 1.0;
const MOST_RECALL_LOSS: f64 = 5.0;
const MOST_UNDERCOUNT_OR_VAGUE: f64 = 3.0;

/// This is more, since labels miss second objects, and about half of what it counts is in fact right.
const MOST_OVERCOUNT: f64 = 5.0;

pub struct Conclusion {
    /// Why the arm is not confirmed, if it is not.
    pub shortfall: Option<&'static str>,
    report: String,
    scores: Value,
    is_model_judged: bool,
}

impl Conclusion {
    /// Compares the arm with its controls, and writes the report in the run's folder.
    pub fn reach(
        local: &Local,
        run: &mut Run,
        truth: &Truth,
        unseen: &[Item],
        arm: Option<&Arm>,
        most_f1_loss: f64,
    ) -> Result<Self> {
        tracing::info!("confirming on the other {} photos", unseen.len());
        let random = arm.and_then(|arm| local.with_random_directions(arm));
        let arms =
            Vec::from_iter([Some(Arm::unsteered()), arm.cloned(), random].into_iter().flatten());
        let answers = collect(local, run, unseen, &arms)?;
        let scorer = truth.scorer(unseen, &answers);
        let report = Report::new(&*scorer, unseen, &answers, run.settings());
        report.write(run.folder())?;
        Ok(Self {
            shortfall: shortfall(&report.comparison, most_f1_loss),
            report: arm.map(|_| format!("{report}\n")).unwrap_or_default(),
            scores: json!({"settings": run.settings(), "arms": report.figures()}),
            is_model_judged: scorer.is_model_judged(),
        })
    }

    /// Returns what to print. Directions that are not confirmed get zero strengths, and never replace
    /// a file.
    pub fn store(
        self,
        mut directions: Directions,
        mut outcome: String,
        output: &Output,
    ) -> Result<String> {
        let Self { shortfall, report, scores, is_model_judged } = self;
        if is_model_judged {
            outcome += " The scores are model-judged.";
        }
        let file = output.path.display();
        if shortfall.is_some() {
            if files::has_contents(&output.path) {
                return Ok(format!("{report}{outcome}\n{file} is as it was."));
            }
            directions.strengths = Strengths::default();
        }
        directions
            .provenance
            .extend([(TUNING.into(), outcome.clone()), (SCORES.into(), scores.to_string())]);
        output.write_with(|path| directions.write(path))?;
        Ok(format!("{report}{outcome}\n{file} stores {}.", directions.strengths))
    }
}

fn shortfall(comparison: &Comparison, most_f1_loss: f64) -> Option<&'static str> {
    if comparison.verdicts.first().is_none_or(|verdict| verdict.finding != Finding::Helps) {
        return Some("it did not beat the controls");
    }
    let rise = |score| comparison.rows[1].minus(&comparison.rows[0], score).value;
    let faults = [
        (-rise(Chair::F1) > most_f1_loss, "it lost too much F1"),
        (
            -rise(Chair::RECALL) > MOST_RECALL_LOSS.max(most_f1_loss),
            "it named too few of the real objects",
        ),
        (
            rise(Chair::UNDERCOUNT) > MOST_UNDERCOUNT_OR_VAGUE,
            "it more often spoke of several as one",
        ),
        (rise(Chair::OVERCOUNT) > MOST_OVERCOUNT, "it more often spoke of one as several"),
        (rise(Chair::VAGUE) > MOST_UNDERCOUNT_OR_VAGUE, "it more often used a vague word"),
    ];
    faults.into_iter().find_map(|(holds, why)| holds.then_some(why))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::eval::Answers;
    use crate::eval::benchmarks::Reader;
    use crate::labels::{Labels, Objects};

    #[test]
    fn inventing_less_is_not_enough_if_people_are_lost_or_names_get_vague() {
        let objects = (0..20).flat_map(|photo| {
            [0, 0, 1].map(|class| json!({"image_id": photo, "category_id": class}))
        });
        let coco = json!({
            "images": Value::from_iter((0..20).map(|id| json!({"id": id, "file_name": id.to_string()}))),
            "annotations": Value::from_iter(objects),
            "categories": [{"id": 0, "name": "person"}, {"id": 1, "name": "dog"}],
        });
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, coco.to_string()).unwrap();
        let labels = Labels::from_coco("".as_ref(), file.path()).unwrap();
        let (chair, items) =
            Chair::new(&labels, Reader { objects: Objects::common(), is_official: false }, "")
                .unwrap();
        for (fitted, expected) in [
            ("People and a dog.", None),
            ("A person and a dog.", Some("it more often spoke of several as one")),
            ("People and dogs.", Some("it more often spoke of one as several")),
            ("People and a dog, an animal.", Some("it more often used a vague word")),
            ("People.", Some("it lost too much F1")),
            ("A bus, people and a dog.", Some("it did not beat the controls")),
        ] {
            let arms = ["A cat, people and a dog.", fitted].map(|text| Answers {
                arm: text.into(),
                steering: None,
                texts: vec![text.into(); items.len()],
                verifications: None,
                is_marking: false,
            });
            assert_eq!(
                shortfall(&Comparison::new(&chair, &items, &arms, 50), USUAL_F1_LOSS),
                expected
            );
        }
    }
}
