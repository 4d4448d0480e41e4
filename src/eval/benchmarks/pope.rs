//! POPE: is there such an object in the photo, yes or no?

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Deserialize;

use super::glossary::{self, Glossary};
use super::{Benchmark, Confusion, Label, Scores, confuse, named, percent, rates};
use crate::eval::Item;
use crate::labels::Id;
use crate::storage::files::read_records;

pub struct Pope {
    /// A name for each file of questions. They are shown only if there are several.
    subsets: Vec<String>,
    truths: Vec<(usize, Label)>,
}

#[derive(Deserialize)]
struct Question {
    question_id: Option<Id>,
    image: PathBuf,
    text: String,
    label: Label,
}

impl Pope {
    /// With several files, an id is the file's stem, a slash, and the question's own.
    pub fn read(files: &[PathBuf], images: &Path) -> Result<(Self, Vec<Item>)> {
        let mut pope = Self { subsets: Vec::new(), truths: Vec::new() };
        let mut items = Vec::new();
        for (subset, path) in files.iter().enumerate() {
            let stem = path.file_stem().unwrap_or_default().to_string_lossy();
            for (number, Question { question_id, image, text, label }) in
                (1..).zip(read_records(path)?)
            {
                let id = question_id.map_or(format!("{number}"), |id| id.0);
                let id = if files.len() > 1 { format!("{stem}/{id}") } else { id };
                items.push(Item::new(id, images.join(image), &text, pope.truths.len()));
                pope.truths.push((subset, label));
            }
            pope.subsets.push(stem.trim_start_matches("coco_pope_").into());
        }
        Ok((pope, items))
    }
}

/// The rule of OPERA's and VISTA's scripts: anything that does not deny is a yes.
fn says_yes(answer: &str) -> bool {
    let denies = |word: &str| ["No", "no", "NO", "not"].contains(&word) || word.ends_with("n't");
    !answer.replace(['.', ','], "").split_whitespace().any(denies)
}

impl Benchmark for Pope {
    fn name(&self) -> &'static str {
        "POPE"
    }

    fn glossary(&self) -> Glossary {
        glossary::POPE
    }

    fn count(&self, answers: &[(&Item, &str)]) -> Vec<f64> {
        let mut counts = vec![Confusion::default(); self.subsets.len()];
        for (item, answer) in answers {
            let (subset, Label(truth)) = self.truths[item.truth];
            confuse(&mut counts[subset], truth, Some(says_yes(answer)), true);
        }
        counts.into_flattened()
    }

    /// The mean over the files, and then each file's own.
    fn scores(&self, counts: &[f64]) -> Scores {
        let scores = |prefix: &str, counts: Confusion| {
            let [accuracy, precision, recall, f1] = rates(counts);
            named(
                prefix,
                [
                    ("Accuracy", accuracy),
                    ("Precision", precision),
                    ("Recall", recall),
                    ("F1", f1),
                    ("Yes", percent(counts[3], counts[0])),
                ],
            )
        };
        let each = Vec::from_iter(
            self.subsets
                .iter()
                .zip(counts.as_chunks().0)
                .map(|(name, &counts)| scores(name, counts)),
        );
        let mut all = scores("", Confusion::default());
        for (index, (_, mean)) in all.iter_mut().enumerate() {
            *mean = each.iter().map(|scores| scores[index].1).sum::<f64>() / each.len() as f64;
        }
        all.extend(each.into_iter().flatten().filter(|_| self.subsets.len() > 1));
        all
    }

    fn marks(&self, item: &Item, answer: &str) -> Vec<(std::ops::Range<usize>, bool)> {
        let (_, Label(truth)) = self.truths[item.truth];
        vec![(answer.len() - answer.trim_start().len()..answer.len(), says_yes(answer) != truth)]
    }

    fn truth(&self, item: &Item) -> String {
        self.truths[item.truth].1.text()
    }
}
