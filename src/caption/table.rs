//! The output file, as CSV for a spreadsheet or as JSON lines for a program. Whatever the user has
//! changed or added in it is kept.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use super::Row;
use crate::storage::files;

const COLUMNS: [&str; 6] = ["file", "caption", "objects", "doubted", "removed", "error"];

/// Spreadsheets save with whichever suits the user's language.
const DELIMITERS: [u8; 3] = *b",;\t";

const FORMULA_STARTS: [char; 4] = ['=', '+', '-', '@'];

pub struct Table {
    lines: Lines,
    /// By [`key`]: the line of each photo, and whether it has a caption.
    photos: HashMap<PathBuf, (usize, bool)>,
}

enum Lines {
    Csv {
        delimiter: u8,
        header: Vec<String>,
        rows: Vec<Vec<String>>,
    },
    /// As text, so that a line is written back just as it was.
    Json(Vec<String>),
}

/// The same whether or not a name starts with `./`.
pub fn key(file: &str) -> PathBuf {
    Path::new(file).components().filter(|part| *part != Component::CurDir).collect()
}

impl Table {
    pub fn empty(path: &Path) -> Result<Self> {
        let lines = match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("csv") => Lines::Csv {
                delimiter: b',',
                header: COLUMNS.map(String::from).into(),
                rows: Vec::new(),
            },
            Some("jsonl" | "ndjson") => Lines::Json(Vec::new()),
            _ => bail!("the name {} must end in .csv or .jsonl", path.display()),
        };
        Ok(Self { lines, photos: HashMap::new() })
    }

    /// A file is ours if it has all our columns. If it is `known` to be, the user may have deleted
    /// all but `file` and `caption`.
    pub fn read(path: &Path, is_known: bool) -> Result<Self> {
        let empty = Self::empty(path)?;
        if !files::has_contents(path) {
            return Ok(empty);
        }
        let needed = if is_known { &COLUMNS[..2] } else { &COLUMNS };
        files::read_with(path, |text| match empty.lines {
            Lines::Csv { .. } => Self::from_csv(text, needed),
            Lines::Json(_) => Self::from_json(text, needed),
        })
    }

    fn from_csv(text: &str, needed: &[&str]) -> Result<Self> {
        let records = |delimiter| {
            let mut builder = csv::ReaderBuilder::new();
            let reader = builder
                .delimiter(delimiter)
                .has_headers(false)
                .flexible(true)
                .from_reader(text.as_bytes());
            reader.into_deserialize::<Vec<String>>()
        };
        let header_with = |delimiter| {
            let header = records(delimiter).next()?.ok()?;
            needed.iter().all(|name| column(&header, name).is_some()).then_some((delimiter, header))
        };
        let (delimiter, header) =
            (DELIMITERS.into_iter().find_map(header_with)).with_context(|| {
                format!("its first line does not have the columns {}", needed.join(", "))
            })?;
        let rows = records(delimiter).skip(1).collect::<Result<Vec<_>, _>>()?;
        let mut photos = HashMap::new();
        for (line, row) in rows.iter().enumerate() {
            let cell =
                |name| column(&header, name).and_then(|at| row.get(at)).map_or("", String::as_str);
            photos.insert(key(from_text(cell("file"))), (line, !cell("caption").is_empty()));
        }
        Ok(Self { lines: Lines::Csv { delimiter, header, rows }, photos })
    }

    fn from_json(text: &str, needed: &[&str]) -> Result<Self> {
        let lines =
            Vec::from_iter(text.lines().filter(|line| !line.trim().is_empty()).map(String::from));
        let mut photos = HashMap::new();
        for (line, text) in lines.iter().enumerate() {
            let fields: Map<String, Value> =
                text.parse().with_context(|| format!("row {}", line + 1))?;
            for &name in needed.iter().filter(|&&name| name != "doubted") {
                ensure!(fields.contains_key(name), "row {} has no `{name}`", line + 1);
            }
            let cell = |name| fields.get(name).and_then(Value::as_str).unwrap_or_default();
            photos.insert(key(cell("file")), (line, !cell("caption").is_empty()));
        }
        Ok(Self { lines: Lines::Json(lines), photos })
    }

    pub fn has_caption(&self, file: &str) -> bool {
        self.photos.get(&key(file)).is_some_and(|&(_, has_caption)| has_caption)
    }

    /// Adds the row, or replaces our cells in its photo's.
    pub fn put(&mut self, row: &Row) -> Result<()> {
        let count = match &self.lines {
            Lines::Csv { rows, .. } => rows.len(),
            Lines::Json(lines) => lines.len(),
        };
        let entry = self.photos.entry(key(&row.file)).or_insert((count, false));
        entry.1 = row.error.is_none();
        let line = entry.0;
        match &mut self.lines {
            Lines::Csv { header, rows, .. } => {
                rows.resize(count.max(line + 1), Vec::new());
                let cells = &mut rows[line];
                cells.resize(cells.len().max(header.len()), String::new());
                for (name, cell) in COLUMNS.into_iter().zip(cells_of(row)) {
                    if let Some(at) = column(header, name) {
                        cells[at] = as_text(cell);
                    }
                }
            }
            Lines::Json(lines) => {
                lines.resize(count.max(line + 1), "{}".into());
                let mut fields: Map<String, Value> = lines[line].parse()?;
                fields.extend(serde_json::to_string(row)?.parse::<Map<_, _>>()?);
                lines[line] = serde_json::to_string(&fields)?;
            }
        }
        Ok(())
    }

    pub fn bytes(&self) -> Result<Vec<u8>> {
        match &self.lines {
            Lines::Csv { delimiter, header, rows } => {
                let mut builder = csv::WriterBuilder::new();
                // Without a byte-order mark, Excel does not read it as UTF-8.
                let mut writer =
                    builder.delimiter(*delimiter).flexible(true).from_writer(Vec::from("\u{feff}"));
                std::iter::once(header)
                    .chain(rows)
                    .try_for_each(|cells| writer.write_record(cells))?;
                Ok(writer.into_inner()?)
            }
            Lines::Json(lines) => {
                Ok(lines.iter().flat_map(|line| line.bytes().chain(*b"\n")).collect())
            }
        }
    }
}

fn column(header: &[String], name: &str) -> Option<usize> {
    header.iter().position(|title| title.trim().eq_ignore_ascii_case(name))
}

/// In the order of [`COLUMNS`].
fn cells_of(Row { file, caption, verification, error }: &Row) -> [String; 6] {
    [
        file.clone(),
        caption.trim().into(),
        verification.summary(|_| true),
        verification.summary(|object| !object.supported),
        verification.removed.join(", "),
        error.clone().unwrap_or_default(),
    ]
}

/// A spreadsheet would run some cells as formulas. An apostrophe keeps them text.
fn as_text(cell: String) -> String {
    if is_formula(&cell) { format!("'{cell}") } else { cell }
}

fn from_text(cell: &str) -> &str {
    cell.strip_prefix('\'').filter(|rest| is_formula(rest)).unwrap_or(cell)
}

fn is_formula(cell: &str) -> bool {
    cell.trim_start().starts_with(FORMULA_STARTS)
}
