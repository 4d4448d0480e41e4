//! A row as the cells of a spreadsheet.

use serde_json::Value;

use super::Row;
use crate::values::{Step, pointer, spelling};
use crate::verify::{Status, summary};

pub const COLUMNS: [&str; 9] = [
    "file",
    "caption",
    "objects",
    "doubted",
    "removed",
    "error",
    "status",
    "finish_reason",
    "page",
];

/// A file is known as ours by this many of the columns.
pub const TELLING: usize = 6;

/// Follows a field's name, in the title of its second column.
pub const CONFIDENCE: &str = " confidence";

const FORMULA_STARTS: [char; 4] = ['=', '+', '-', '@'];

/// A field of a JSON answer. A list is one field, with the lowest confidence of its values.
pub struct FieldCell {
    pub name: String,
    pub value: Value,
    pub confidence: Option<f64>,
    pub is_doubted: bool,
}

impl Row {
    /// In the order of [`COLUMNS`].
    pub(super) fn cells(&self) -> [String; 9] {
        let Self { file, caption, verification, error, .. } = self;
        [
            file.clone(),
            caption.trim().into(),
            summary(verification.objects.iter().map(|object| (&*object.text, object.verdict))),
            summary(verification.verdicts().filter(|(_, verdict)| verdict.is_doubted())),
            verification.removed.join(", "),
            error.clone().unwrap_or_default(),
            verification.status.map(Status::name).unwrap_or_default().into(),
            self.finish_reason.clone().unwrap_or_default(),
            self.page.map(|page| page.to_string()).unwrap_or_default(),
        ]
        .map(as_text)
    }

    /// The title and the cell of each field, and of its confidence.
    pub(super) fn field_cells(&self) -> Vec<(String, String)> {
        let cells =
            self.fields().into_iter().flat_map(|FieldCell { name, value, confidence, .. }| {
                let cell = match value {
                    Value::Null => String::new(),
                    Value::Number(number) => number.to_string(),
                    other => as_text(spelling(&other)),
                };
                let confidence = confidence.map(|confidence| format!("{confidence:.2}"));
                [
                    (name.clone(), cell),
                    (format!("{name}{CONFIDENCE}"), confidence.unwrap_or_default()),
                ]
            });
        cells.map(|(title, cell)| (as_text(title), cell)).collect()
    }

    pub(super) fn fields(&self) -> Vec<FieldCell> {
        let mut fields = Vec::new();
        let mut left = Vec::from_iter(self.values.iter().map(|values| (Vec::new(), values)));
        while let Some((path, value)) = left.pop() {
            if let Value::Object(inner) = value {
                let deeper = |key: &String| [&path[..], &[Step::Key(key.clone())]].concat();
                left.extend(inner.iter().rev().map(|(key, value)| (deeper(key), value)));
                continue;
            }
            let pointer = pointer(&path);
            let is_within = |path: &str| {
                path.strip_prefix(&pointer)
                    .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
            };
            let checked = self.verification.fields.iter().filter(|field| is_within(&field.path));
            let verdicts = checked.map(|field| field.verdict);
            let name = match pointer.strip_prefix('/') {
                None => "value",
                // The slash keeps a field apart from our own column of that name.
                Some(name) if COLUMNS.iter().any(|ours| ours.eq_ignore_ascii_case(name.trim())) => {
                    &pointer
                }
                Some(name) => name,
            };
            fields.push(FieldCell {
                name: name.into(),
                value: value.clone(),
                confidence: verdicts
                    .clone()
                    .filter_map(|verdict| verdict.confidence)
                    .reduce(f64::min),
                is_doubted: verdicts.clone().any(|verdict| verdict.is_doubted()),
            });
        }
        fields
    }
}

/// A spreadsheet would run some cells as formulas. An apostrophe keeps them text.
fn as_text(cell: String) -> String {
    if is_formula(&cell) { format!("'{cell}") } else { cell }
}

pub fn from_text(cell: &str) -> &str {
    cell.strip_prefix('\'').filter(|rest| is_formula(rest)).unwrap_or(cell)
}

fn is_formula(cell: &str) -> bool {
    cell.trim_start().starts_with(FORMULA_STARTS)
}
