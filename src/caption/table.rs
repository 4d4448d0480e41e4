//! Rows as CSV, for a spreadsheet, or as JSON lines, for a program.

use std::path::Path;

use anyhow::{Result, bail};

use super::Row;

#[derive(Clone, Copy)]
pub enum Format {
    Csv,
    JsonLines,
}

impl Format {
    pub fn of(path: &Path) -> Result<Self> {
        match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("csv") => Ok(Self::Csv),
            Some("jsonl" | "ndjson") => Ok(Self::JsonLines),
            _ => bail!("the name {} must end in .csv or .jsonl", path.display()),
        }
    }

    pub fn write(self, rows: &[Row]) -> Result<Vec<u8>> {
        match self {
            Self::Csv => csv(rows),
            Self::JsonLines => {
                let line = |row| Ok(serde_json::to_string(row)? + "\n");
                rows.iter().map(line).collect::<Result<String>>().map(String::into_bytes)
            }
        }
    }
}

fn csv(rows: &[Row]) -> Result<Vec<u8>> {
    // Without a byte-order mark, Excel does not read it as UTF-8.
    let mut writer = csv::Writer::from_writer(Vec::from("\u{feff}"));
    writer.write_record(["file", "caption", "objects", "doubted", "removed", "error"])?;
    for Row { file, caption, verification, error } in rows {
        let cells = [
            file,
            caption.trim(),
            &verification.summary(|_| true),
            &verification.summary(|object| !object.supported),
            &verification.removed.join(", "),
            error.as_deref().unwrap_or_default(),
        ];
        writer.write_record(cells.map(as_text))?;
    }
    Ok(writer.into_inner()?)
}

/// A spreadsheet would run some cells as formulas. An apostrophe keeps them text.
fn as_text(cell: &str) -> String {
    let is_formula = cell.trim_start().starts_with(['=', '+', '-', '@']);
    if is_formula { format!("'{cell}") } else { cell.into() }
}
