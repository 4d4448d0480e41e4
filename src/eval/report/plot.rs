//! Where each mark goes in a plot.

use serde_json::{Value, json};

use crate::eval::{Comparison, FieldMarks};

/// The ends of each axis in the page's own units, with the lowest value first.
const ACROSS: [f64; 2] = [50.0, 620.0];
const UP: [f64; 2] = [330.0, 15.0];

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
    let point = points.iter().map(|(row, x, y)| {
        json!({"name": row.name, "is_control": row.is_control, "x": ([x.low, x.value, x.high].map(across)), "y": ([y.low, y.value, y.high].map(up))})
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
