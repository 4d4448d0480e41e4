//! The report as one page that needs no other file.

use std::cmp::Reverse;
use std::io::Cursor;
use std::ops::Range;
use std::path::Path;

use anyhow::Result;
use base64::prelude::*;
use image::{DynamicImage, ImageFormat};
use serde_json::{Value, json};

use super::plot::{kept_plot, plot};
use super::{Report, figure};
use crate::eval::benchmarks::Chair;
use crate::eval::by_photo;
use crate::eval::comparison::{Gap, Side};
use crate::prompt::ImageFile;
use crate::verify::summary;

/// Later photos have only their names, so that the page stays at a few megabytes.
const THUMBNAILS: usize = 200;
const QUESTIONS_SHOWN: usize = 6;

impl Report<'_> {
    pub(super) fn page(&self) -> Result<String> {
        let baseline = &self.comparison.rows[0];
        let table = self.table(
            |name| json!({"heading": name}),
            |row, score| {
                let estimate = row.estimate(score);
                let is_baseline = row.name == baseline.name;
                let range = if is_baseline { estimate } else { row.minus(baseline, score) };
                let end = |value: f64| format!("{}{}", if value > 0.0 && !is_baseline { "+" } else { "" }, figure(value, score));
                let is_clear = !is_baseline && (range.low > 0.0 || range.high < 0.0);
                json!({"value": figure(estimate.value, score), "change": (!is_baseline).then(|| end(range.value)), "low": end(range.low), "high": end(range.high), "is_clear": is_clear})
            },
        );
        let gap = |Gap { arm, control, change }: &Gap| {
            let side = |Side { name, chair_s, recall, length }: &Side| json!({"name": name, "figures": ([chair_s, recall, length].map(|&value| figure(value, "")))});
            json!({"arm": side(arm), "control": side(control), "change": change.to_string()})
        };
        let mut photos = by_photo(self.items);
        photos.sort_by_cached_key(|group| Reverse(self.marks_in(group).any(|is_wrong| is_wrong)));
        let examples = photos.iter().enumerate();
        let context = json!({
            "gaps": Value::from_iter(self.comparison.gaps.iter().map(gap)),
            "has_marked_words": photos.iter().any(|group| self.marks_in(group).next().is_some()),
            "report": self.json(),
            "marks": Value::from_iter(self.summaries()),
            "kept_plot": kept_plot(&self.field_marks),
            "is_model_judged": self.benchmark.as_chair().is_some_and(Chair::is_model_judged),
            "table": table,
            "glossary": self.benchmark.glossary(),
            "legend": Value::from_iter(self.legend()),
            "plot": self.benchmark.axes().and_then(|axes| plot(&self.comparison, axes)),
            "photos": Value::from_iter(examples.map(|(place, group)| self.example(group, place < THUMBNAILS))),
        });
        // minijinja escapes HTML because the name ends in `.html`.
        Ok(minijinja::Environment::new().render_named_str(
            "page.html",
            include_str!("page.html"),
            context,
        )?)
    }

    /// For each mark in the answers that are shown of one photo, whether it is of something wrong.
    fn marks_in(&self, group: &[usize]) -> impl Iterator<Item = bool> {
        let shown = group.iter().take(QUESTIONS_SHOWN);
        let answers = shown.flat_map(|&index| self.arms.iter().map(move |arm| (index, arm)));
        let marks = answers
            .flat_map(|(index, arm)| self.benchmark.marks(&self.items[index], &arm.texts[index]));
        marks.map(|(_, is_wrong)| is_wrong)
    }

    fn example(&self, group: &[usize], has_thumbnail: bool) -> Value {
        // CHAIR has no question of its own, so it is not known what saved captions were asked.
        let is_asked =
            self.benchmark.as_chair().is_none() || !self.settings.contains_key("answers");
        let question = |&index: &usize| {
            let item = &self.items[index];
            let answers = self.arms.iter().map(|arm| {
                let text = &arm.texts[index];
                let verdicts = arm.verifications.iter().flat_map(|all| all[index].verdicts());
                let doubted = summary(verdicts.filter(|(_, verdict)| verdict.is_doubted()));
                json!({"arm": arm.arm, "pieces": pieces(text, self.benchmark.marks(item, text)), "doubted": doubted})
            });
            json!({"text": is_asked.then_some(&item.question), "truth": self.benchmark.truth(item), "answers": Value::from_iter(answers)})
        };
        let path = &self.items[group[0]].photo;
        json!({
            "name": path.file_name().unwrap_or_default().to_string_lossy(),
            // Saved answers can be scored without their photos.
            "jpeg": has_thumbnail.then(|| thumbnail(path).ok()),
            "questions": Value::from_iter(group.iter().take(QUESTIONS_SHOWN).map(question)),
        })
    }
}

/// Splits the text at its objects or values. Each comes with whether it is wrong, and
/// other text with `None`.
fn pieces(text: &str, marks: Vec<(Range<usize>, bool)>) -> Vec<(&str, Option<bool>)> {
    let mut pieces = Vec::new();
    let mut at = text.len() - text.trim_start().len();
    for (span, is_invented) in marks {
        pieces.extend([(&text[at..span.start], None), (&text[span.clone()], Some(is_invented))]);
        at = span.end;
    }
    pieces.push((&text[at..], None));
    pieces
}

fn thumbnail(path: &Path) -> Result<String> {
    let mut pages = ImageFile::pages(std::fs::read(path)?, ImageFile::MOST_PIXELS)?;
    let picture = DynamicImage::from(pages.next().expect("a file has a page")?.unpack()?);
    let mut file = Cursor::new(Vec::new());
    picture.thumbnail(320, 320).write_to(&mut file, ImageFormat::Jpeg)?;
    Ok(BASE64_STANDARD.encode(file.get_ref()))
}
