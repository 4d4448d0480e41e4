//! A comparison as a table for the terminal, as JSON, and as a page.

mod page;
mod plot;

use std::fmt;
use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::{Map, Value, json};

use super::benchmarks::Benchmark;
use super::comparison::{Gap, Row, Side};
use super::{Answers, Comparison, FieldMarks, Item, Marks};
use crate::storage::files;

const FIGURES: &str = "report.json";
const PAGE: &str = "report.html";

/// With more scores than this, a table has a column for each arm instead.
const MOST_COLUMNS: usize = 12;

pub struct Report<'a> {
    pub comparison: Comparison,
    pub marks: Vec<Marks>,
    field_marks: Vec<FieldMarks>,
    benchmark: &'a dyn Benchmark,
    items: &'a [Item],
    arms: &'a [Answers],
    settings: &'a Map<String, Value>,
}

impl<'a> Report<'a> {
    pub fn new(
        benchmark: &'a dyn Benchmark,
        items: &'a [Item],
        arms: &'a [Answers],
        settings: &'a Map<String, Value>,
    ) -> Self {
        if let Some(chair) = benchmark.as_chair().filter(|chair| !chair.is_model_judged()) {
            chair.warn_if_seldom_named(&Vec::from_iter(&arms[0].texts), "the model's captions");
        }
        let marks = |arm| Marks::new(benchmark.as_chair()?, items, arm);
        Self {
            marks: arms.iter().filter_map(marks).collect(),
            field_marks: arms
                .iter()
                .filter_map(|arm| FieldMarks::new(benchmark, items, arm))
                .collect(),
            comparison: Comparison::new(benchmark, items, arms, Comparison::DRAWS),
            benchmark,
            items,
            arms,
            settings,
        }
    }

    pub fn json(&self) -> Value {
        let Comparison { photos, names, rows, verdicts, gaps, .. } = &self.comparison;
        let row = |row: &Row| {
            let score = |name: &String| {
                let mut score = json!(row.estimate(name));
                score["change"] = json!(row.minus(&rows[0], name));
                (name.clone(), score)
            };
            let arm = self.arms.iter().find(|arm| arm.arm == row.name);
            json!({
                "name": row.name,
                "is_control": row.is_control,
                "steering": arm.and_then(|arm| arm.steering.as_ref()),
                "scores": Map::from_iter(names.iter().map(score)),
            })
        };
        json!({
            "benchmark": self.benchmark.name(),
            "verdicts": verdicts,
            "gaps": gaps,
            "marks": self.marks,
            "field_marks": self.field_marks,
            "photos": photos,
            "questions": self.items.len(),
            "settings": self.settings,
            "arms": Value::from_iter(rows.iter().map(row)),
        })
    }

    /// Each arm's scores, rounded and without intervals.
    pub fn figures(&self) -> Value {
        let figure = |row: &Row, name: &String| {
            (name.clone(), (row.estimate(name).value * 10.0).round() / 10.0)
        };
        let figures = |row: &Row| {
            (
                row.name.clone(),
                Value::from_iter(self.comparison.names.iter().map(|name| figure(row, name))),
            )
        };
        self.comparison.rows.iter().map(figures).collect()
    }

    /// Makes the folder, and refuses one in which a report would replace anything but a report.
    pub fn claim(folder: &Path) -> Result<()> {
        let [figures, page] = [FIGURES, PAGE].map(|name| folder.join(name));
        let is_report = |json: Value| json["benchmark"].is_string() && json["verdicts"].is_array();
        if !files::read_json(&figures).is_ok_and(is_report) {
            for path in [figures, page] {
                ensure!(
                    !files::has_contents(&path),
                    "{} is not one of our reports. Choose another --out",
                    path.display()
                );
            }
        }
        files::make_folder(folder)
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        let page = folder.join(PAGE);
        files::write(&folder.join(FIGURES), &serde_json::to_vec_pretty(&self.json())?)?;
        files::write(&page, self.page()?.as_bytes())?;
        tracing::info!("wrote {}, and report.json beside it", page.display());
        Ok(())
    }

    /// How well each arm's confidences do.
    fn summaries(&self) -> impl Iterator<Item = String> {
        let of_fields = self.field_marks.iter().map(ToString::to_string);
        self.marks.iter().map(ToString::to_string).chain(of_fields)
    }

    /// A line for each arm that steers or checks.
    fn legend(&self) -> impl Iterator<Item = String> {
        self.arms.iter().filter_map(|arm| {
            let fields = arm.steering.as_ref()?.as_object()?;
            let fields = Vec::from_iter(fields.iter().map(|(key, value)| format!("{key} {value}")));
            Some(format!("{} has {}.", arm.arm, fields.join(", ")).replace(char::is_control, " "))
        })
    }

    /// The scores as lines of cells. The first line and the first column are headings.
    fn table<T: Default>(
        &self,
        heading: impl Fn(&str) -> T,
        cell: impl Fn(&Row, &str) -> T,
    ) -> Vec<Vec<T>> {
        let Comparison { names, rows, .. } = &self.comparison;
        let is_transposed = names.len() > MOST_COLUMNS;
        let mut table = Vec::new();
        let at = |row: usize, score: usize| match (row.checked_sub(1), score.checked_sub(1)) {
            (None, None) => T::default(),
            (Some(row), None) => heading(&rows[row].name),
            (None, Some(score)) => heading(&names[score]),
            (Some(row), Some(score)) => cell(&rows[row], &names[score]),
        };
        let (height, width) =
            if is_transposed { (names.len(), rows.len()) } else { (rows.len(), names.len()) };
        for down in 0..=height {
            table.push(
                (0..=width)
                    .map(|across| if is_transposed { at(across, down) } else { at(down, across) })
                    .collect(),
            );
        }
        table
    }
}

/// A score as text. MMHal's ratings run only from 0 to 6, so they get a second decimal.
fn figure(value: f64, score: &str) -> String {
    if value.is_nan() {
        "-".into()
    } else {
        format!("{value:.*}", 1 + usize::from(score.ends_with("Rating")))
    }
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Comparison { verdicts, photos, .. } = &self.comparison;
        verdicts.iter().try_for_each(|verdict| writeln!(f, "{verdict}\n"))?;
        self.summaries().try_for_each(|marks| writeln!(f, "{marks}\n"))?;
        if self.arms.len() == 1 {
            writeln!(
                f,
                "There is one arm, so there is no verdict. Add one with --directions from `pti fit`, with --arm, or with a second --answers.\n"
            )?;
        }
        writeln!(
            f,
            "{}: {} questions on {photos} photos",
            self.benchmark.name(),
            self.items.len()
        )?;
        let table = self.table(
            |name| name.replace(char::is_control, " "),
            |row, score| figure(row.estimate(score).value, score),
        );
        let width = |column: usize| {
            table.iter().map(|line| line[column].chars().count()).max().unwrap_or(0)
        };
        for line in &table {
            write!(f, "{:<1$}", line[0], width(0))?;
            (1..line.len())
                .try_for_each(|column| write!(f, "  {:>1$}", line[column], width(column)))?;
            writeln!(f)?;
        }
        for Gap { arm, control, change } in &self.comparison.gaps {
            let side = |Side { name, chair_s, recall, length }: &Side| {
                let name = name.replace(char::is_control, " ");
                format!(
                    "{name} has CHAIR_S {chair_s:.1}, recall {recall:.1} and length {length:.0}"
                )
            };
            if !arm.recall.is_nan() {
                writeln!(f, "At equal recall, {}, and {}: {change}.", side(arm), side(control))?;
            }
        }
        self.legend().try_for_each(|line| writeln!(f, "{line}"))
    }
}
