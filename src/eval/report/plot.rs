//! Where each mark goes in a plot.

use serde_json::{Value, json};

use crate::eval::{Comparison, FieldMarks};

/// The ends of each axis in the page's own units, with the lowest value first.
const ACROSS: [f64; 2] = [50.0, 620.0];
const UP: [f64; 2] = [330.0, 15.0];

/// The room that a point's label is given, and how far it stands from the point.
const LABEL_LETTERS: usize = 22;
const LETTER_WIDTH: f64 = 10.0;
const LABEL_HEIGHT: f64 = 18.0;
const LABEL_OFFSET: f64 = 9.0;

/// Hallucination against recall.
pub fn plot(comparison: &Comparison, [x_name, y_name]: [&str; 2]) -> Option<Value> {
    // Cut controls get no point of their own, since they lie on the baseline's curve.
    let rows = comparison
        .rows
        .iter()
        .filter(|row| !(row.is_control && row.name.ends_with(&Comparison::cut_twin(""))));
    let points = rows.map(|row| (row, row.estimate(x_name), row.estimate(y_name)));
    let points = Vec::from_iter(points.filter(|(_, x, y)| !(x.value + y.value).is_nan()));
    let top = |highest: Option<f64>| Some((highest? / 10.0).floor().min(9.0) * 10.0 + 10.0);
    let x_top = top(points.iter().map(|(_, x, _)| x.high).reduce(f64::max))?;
    let y_top = top(points.iter().map(|(.., y)| y.high).reduce(f64::max))?;
    let (across, up) = (place(ACROSS, x_top), place(UP, y_top));
    let mut labels = Labels::default();
    let point = points.iter().map(|(row, x, y)| {
        let label = labels.add(&row.name, across(x.value), up(y.value));
        json!({"name": row.name, "label": label, "is_control": row.is_control, "x": ([x.low, x.value, x.high].map(across)), "y": ([y.low, y.value, y.high].map(up))})
    });
    Some(json!({
        "x_name": x_name,
        "y_name": y_name,
        "x_ticks": ticks(x_top, &across),
        "y_ticks": ticks(y_top, &up),
        "curve": String::from_iter(comparison.curve.iter().map(|&[x, y]| format!("{},{} ", across(x), up(y)))),
        "points": Value::from_iter(point),
    }))
}

/// The left end, right end and baseline of each label that has been placed.
#[derive(Default)]
struct Labels(Vec<[f64; 3]>);

impl Labels {
    /// Beside the point, or as near as is free, so that arms with equal scores all show.
    fn add(&mut self, name: &str, x: f64, y: f64) -> Value {
        let letters = Vec::from_iter(name.chars());
        // Names of files may differ at either end.
        let (start, end) = (LABEL_LETTERS / 3, LABEL_LETTERS - LABEL_LETTERS / 3 - 1);
        let text = match letters.len() > LABEL_LETTERS {
            true => String::from_iter(
                [&letters[..start], &['…'], &letters[letters.len() - end..]].concat(),
            ),
            false => name.into(),
        };
        let width = text.chars().count() as f64 * LETTER_WIDTH;
        let fits_right = x + LABEL_OFFSET + width <= ACROSS[1];
        let left = if fits_right { x + LABEL_OFFSET } else { x - LABEL_OFFSET - width };
        let is_free = |&line: &f64| {
            let overlaps = |&[start, end, other]: &[f64; 3]| {
                start < left + width && left < end && (other - line).abs() < LABEL_HEIGHT
            };
            (UP[1]..=UP[0]).contains(&line) && !self.0.iter().any(overlaps)
        };
        let nearest = y - LABEL_OFFSET / 2.0;
        let steps = (0..24).flat_map(|step| [-step, step + 1]);
        let line = steps
            .map(|step| nearest + f64::from(step) * LABEL_HEIGHT)
            .find(is_free)
            .unwrap_or(nearest);
        self.0.push([left, left + width, line]);
        json!({"text": text, "x": if fits_right { left } else { left + width }, "y": line, "anchor": if fits_right { "start" } else { "end" }})
    }
}

/// The share of values that is right, against the share that a threshold keeps.
pub fn kept_plot(arms: &[FieldMarks]) -> Option<Value> {
    const TOP: f64 = 100.0;
    let (across, up) = (place(ACROSS, TOP), place(UP, TOP));
    let line = |marks: &FieldMarks| {
        let points =
            marks.curve.iter().map(|&[kept, right]| format!("{},{} ", across(kept), up(right)));
        json!({"name": marks.arm, "points": String::from_iter(points)})
    };
    (!arms.is_empty()).then(|| {
        json!({
            "x_name": "Values kept",
            "y_name": "Right among those",
            "x_ticks": ticks(TOP, &across),
            "y_ticks": ticks(TOP, &up),
            "lines": Value::from_iter(arms.iter().map(line)),
        })
    })
}

fn place([start, end]: [f64; 2], top: f64) -> impl Fn(f64) -> f64 + Copy {
    move |value| (start + (end - start) * value / top).round()
}

fn ticks(top: f64, place: &dyn Fn(f64) -> f64) -> Value {
    Value::from_iter((0..=top as u32).step_by(10).map(|tick| json!([tick, place(tick.into())])))
}
