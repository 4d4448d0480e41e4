//! The report as one page that needs no other file.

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
use crate::prompt::ImageFile;

/// The page shows the first photos, so that its examples are not picked to look good or bad.
const PHOTOS_SHOWN: usize = 30;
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
                json!({"value": figure(estimate.value, score), "low": end(range.low), "high": end(range.high), "is_clear": is_clear})
            },
        );
        let context = json!({
            "report": self.json(),
            "marks": Value::from_iter(self.summaries()),
            "kept_plot": kept_plot(&self.field_marks),
            "is_model_judged": self.benchmark.as_chair().is_some_and(Chair::is_model_judged),
            "table": table,
            "glossary": self.benchmark.glossary(),
            "legend": Value::from_iter(self.legend()),
            "plot": self.benchmark.axes().and_then(|axes| plot(&self.comparison, axes)),
            "photos": Value::from_iter(by_photo(self.items).iter().take(PHOTOS_SHOWN).map(|group| self.example(group))),
        });
        // minijinja escapes HTML because the name ends in `.html`.
        Ok(minijinja::Environment::new().render_named_str(
            "page.html",
            include_str!("page.html"),
            context,
        )?)
    }

    fn example(&self, group: &[usize]) -> Value {
        let question = |&index: &usize| {
            let item = &self.items[index];
            let answers = self.arms.iter().map(|arm| {
                let text = &arm.texts[index];
                json!({"arm": arm.arm, "pieces": pieces(text, self.benchmark.marks(item, text))})
            });
            json!({"text": item.question, "truth": self.benchmark.truth(item), "answers": Value::from_iter(answers)})
        };
        let path = &self.items[group[0]].photo;
        json!({
            "name": path.file_name().unwrap_or_default().to_string_lossy(),
            // Saved answers can be scored without their photos.
            "jpeg": thumbnail(path).ok(),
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
    picture.thumbnail(400, 400).write_to(&mut file, ImageFormat::Jpeg)?;
    Ok(BASE64_STANDARD.encode(file.get_ref()))
}
