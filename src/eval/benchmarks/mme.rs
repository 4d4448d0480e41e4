//! MME: two yes-or-no questions about each photo, in subsets.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use image::ImageFormat;
use serde::Deserialize;

use super::glossary::{self, Glossary};
use super::{Benchmark, Label, Scores, percent};
use crate::eval::Item;
use crate::storage::files::{has_extension, list, read_lines, read_records};

pub struct Mme {
    subsets: Vec<String>,
    truths: Vec<(usize, Label)>,
}

#[derive(Deserialize)]
struct Question {
    image: PathBuf,
    text: String,
    label: Label,
}

impl Mme {
    /// An id is the subset, a slash, and the question's number in it, from 1.
    pub fn read(folder: &Path, subsets: &[String]) -> Result<(Self, Vec<Item>)> {
        let mut truths = Vec::new();
        let mut items = Vec::new();
        for (subset, name) in subsets.iter().enumerate() {
            let subfolder = folder.join(name);
            let listing = ["jsonl", "json"]
                .map(|ending| subfolder.with_extension(ending))
                .into_iter()
                .find(|path| path.exists());
            let questions =
                listing.map_or_else(|| beside_photos(&subfolder), |path| read_records(&path))?;
            for (number, Question { image, text, label }) in (1..).zip(questions) {
                items.push(Item::new(
                    format!("{name}/{number}"),
                    subfolder.join(image),
                    &text,
                    truths.len(),
                ));
                truths.push((subset, label));
            }
        }
        Ok((Self { subsets: subsets.into(), truths }, items))
    }
}

/// Reads a subset as MME publishes it: a text file of questions for each photo, beside the photo or
/// in a separate folder.
fn beside_photos(subset: &Path) -> Result<Vec<Question>> {
    let [images, texts] =
        if subset.join("images").is_dir() { ["images", "questions_answers_YN"] } else { ["", ""] };
    let photos = list(&subset.join(images))?;
    let mut questions = Vec::new();
    for file in list(&subset.join(texts))?.iter().filter(|path| has_extension(path, "txt")) {
        let photo = photos.iter().find(|path| {
            path.file_stem() == file.file_stem() && ImageFormat::from_path(path).is_ok()
        });
        let image = photo
            .with_context(|| format!("{} has no photo", file.display()))?
            .strip_prefix(subset)?;
        questions.extend(read_lines(file, |line| {
            let (text, label) =
                line.rsplit_once('\t').context("it needs a question, a tab, and Yes or No")?;
            Ok(Question {
                image: image.into(),
                text: text.into(),
                label: String::from(label).try_into().map_err(|cause: String| anyhow!(cause))?,
            })
        })?);
    }
    ensure!(!questions.is_empty(), "{} has no questions", subset.display());
    Ok(questions)
}

fn said(answer: &str) -> Option<bool> {
    let start = String::from_iter(answer.trim().to_lowercase().chars().take(4));
    [("yes", true), ("no", false)]
        .into_iter()
        .find(|(word, _)| start.contains(word))
        .map(|(_, said)| said)
}

impl Benchmark for Mme {
    fn name(&self) -> &'static str {
        "MME"
    }

    fn glossary(&self) -> Glossary {
        glossary::MME
    }

    fn count(&self, answers: &[(&Item, &str)]) -> Vec<f64> {
        let is_right =
            |(item, answer): &&(&Item, &str)| said(answer) == Some(self.truths[item.truth].1.0);
        let right = answers.iter().filter(is_right).count();
        let mut counts = vec![[0.0; 4]; self.subsets.len()];
        counts[self.truths[answers[0].0.truth].0] =
            [answers.len(), right, 1, (right == answers.len()).into()].map(|count| count as f64);
        counts.into_flattened()
    }

    fn scores(&self, counts: &[f64]) -> Scores {
        let score = |&[asked, right, photos, all_right]: &[f64; 4]| {
            percent(right, asked) + percent(all_right, photos)
        };
        let each = Vec::from_iter(
            self.subsets.iter().cloned().zip(counts.as_chunks().0.iter().map(score)),
        );
        [vec![("Total".into(), each.iter().map(|(_, score)| score).sum())], each].concat()
    }

    fn truth(&self, item: &Item) -> String {
        self.truths[item.truth].1.text()
    }
}
