//! The output file, as CSV for a spreadsheet or as JSON lines for a program. Whatever the user has
//! changed or added in it is kept.

use std::collections::{HashMap, HashSet};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use super::Row;
use super::columns::{COLUMNS, CONFIDENCE, TELLING, from_text};
use crate::storage::files;

/// Spreadsheets save with whichever suits the user's language.
const DELIMITERS: [u8; 3] = *b",;\t";

pub struct Table {
    lines: Lines,
    /// By a file's [`key`] and any page: the line, and its caption if it has one.
    photos: HashMap<(PathBuf, Option<usize>), (usize, Option<String>)>,
}

enum Lines {
    Csv(Csv),
    /// As text, so that a line is written back just as it was.
    Json(Vec<String>),
}

pub struct Csv {
    delimiter: u8,
    pub header: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

impl Csv {
    /// `None` unless some delimiter gives a header that `is_wanted`.
    pub fn read(text: &str, is_wanted: impl Fn(&[String]) -> bool) -> Result<Option<Self>> {
        for delimiter in DELIMITERS {
            let mut builder = csv::ReaderBuilder::new();
            builder.delimiter(delimiter).has_headers(false).flexible(true);
            let mut records =
                builder.from_reader(text.as_bytes()).into_deserialize::<Vec<String>>();
            if let Some(header) =
                records.next().and_then(Result::ok).filter(|header| is_wanted(header))
            {
                return Ok(Some(Self {
                    delimiter,
                    header,
                    rows: records.collect::<Result<_, _>>()?,
                }));
            }
        }
        Ok(None)
    }
}

/// The same whether or not a name starts with `./`.
pub fn key(file: &str) -> PathBuf {
    Path::new(file).components().filter(|part| *part != Component::CurDir).collect()
}

impl Table {
    pub fn empty(path: &Path) -> Result<Self> {
        let lines = match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("csv") => Lines::Csv(Csv {
                delimiter: b',',
                header: COLUMNS.map(String::from).into(),
                rows: Vec::new(),
            }),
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
        let needed = if is_known { &COLUMNS[..2] } else { &COLUMNS[..TELLING] };
        files::read_with(path, |text| match empty.lines {
            Lines::Csv(_) => Self::from_csv(text, needed),
            Lines::Json(_) => Self::from_json(text, needed),
        })
    }

    fn from_csv(text: &str, needed: &[&str]) -> Result<Self> {
        let has_needed =
            |header: &[String]| needed.iter().all(|name| column(header, name).is_some());
        let Csv { delimiter, header, rows } = Csv::read(text, has_needed)?.with_context(|| {
            format!("its first line does not have the columns {}", needed.join(", "))
        })?;
        let mut photos = HashMap::new();
        for (line, row) in rows.iter().enumerate() {
            let cell =
                |name| column(&header, name).and_then(|at| row.get(at)).map_or("", String::as_str);
            let page = cell("page").trim().parse().ok();
            photos.insert(
                (key(from_text(cell("file"))), page),
                (line, unless_empty(from_text(cell("caption")))),
            );
        }
        Ok(Self { lines: Lines::Csv(Csv { delimiter, header, rows }), photos })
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
            let page = fields.get("page").and_then(Value::as_u64).map(|page| page as usize);
            photos.insert((key(cell("file")), page), (line, unless_empty(cell("caption"))));
        }
        Ok(Self { lines: Lines::Json(lines), photos })
    }

    pub fn caption(&self, file: &str, page: Option<usize>) -> Option<&str> {
        self.photos.get(&(key(file), page))?.1.as_deref()
    }

    pub fn supported_objects(&self, file: &str) -> Option<Vec<String>> {
        let (line, _) = *self.photos.get(&(key(file), None))?;
        Some(match &self.lines {
            Lines::Csv(Csv { header, rows, .. }) => {
                let list = |name| Some(rows[line].get(column(header, name)?)?.split(", "));
                let doubted = Vec::from_iter(list("doubted")?);
                let supported = list("objects")?.filter(|object| !doubted.contains(object));
                // Each name is followed by its confidence.
                supported.filter_map(|object| Some(object.rsplit_once(' ')?.0.into())).collect()
            }
            Lines::Json(lines) => {
                let row: Value = lines[line].parse().ok()?;
                let objects = row["objects"].as_array()?.iter();
                let supported = objects.filter(|object| object["supported"] == true);
                supported.filter_map(|object| Some(object["text"].as_str()?.into())).collect()
            }
        })
    }

    /// For each PDF in `last_pages`, drops the rows of pages that it no longer has, and the row from
    /// when it could not be opened.
    pub fn without_lost_pages(mut self, last_pages: &HashMap<PathBuf, usize>) -> Self {
        let lost = self.photos.drain().filter_map(|((file, page), (line, caption))| {
            let last = *last_pages.get(&file)?;
            page.map_or(caption.is_none(), |page| page > last).then_some(line)
        });
        let lost = HashSet::<_>::from_iter(lost);
        let mut is_kept = (0..).map(|line| !lost.contains(&line));
        match &mut self.lines {
            Lines::Csv(Csv { rows, .. }) => rows.retain(|_| is_kept.next() == Some(true)),
            Lines::Json(lines) => lines.retain(|_| is_kept.next() == Some(true)),
        }
        self
    }

    fn len(&self) -> usize {
        match &self.lines {
            Lines::Csv(Csv { rows, .. }) => rows.len(),
            Lines::Json(lines) => lines.len(),
        }
    }

    /// Adds the row, or replaces our cells in its photo's.
    pub fn put(&mut self, row: &Row) -> Result<()> {
        let count = self.len();
        let (line, caption) =
            self.photos.entry((key(&row.file), row.page)).or_insert((count, None));
        *caption = row.error.is_none().then(|| row.caption.clone());
        let line = *line;
        self.put_at(line, row)
    }

    /// Adds the row, even if its photo has one.
    pub fn push(&mut self, row: &Row) -> Result<()> {
        self.put_at(self.len(), row)
    }

    fn put_at(&mut self, line: usize, row: &Row) -> Result<()> {
        let count = self.len();
        match &mut self.lines {
            Lines::Csv(Csv { header, rows, .. }) => {
                // Without it, one file's rows could not be told apart.
                if row.page.is_some() && column(header, "page").is_none() {
                    header.push("page".into());
                }
                let mut places = HashMap::<_, _>::from_iter(header.iter().cloned().zip(0..));
                rows.resize(count.max(line + 1), Vec::new());
                let cells = &mut rows[line];
                // An optional field that an earlier answer had must not outlive it.
                for (title, &at) in places.iter().filter(|_| row.values.is_some()) {
                    if let Some(&confidence) = places.get(&format!("{title}{CONFIDENCE}")) {
                        [at, confidence]
                            .into_iter()
                            .for_each(|at| _ = cells.get_mut(at).map(String::clear));
                    }
                }
                for (title, cell) in row.field_cells() {
                    let at = *places.entry(title).or_insert_with_key(|title| {
                        header.push(title.clone());
                        header.len() - 1
                    });
                    cells.resize(cells.len().max(at + 1), String::new());
                    cells[at] = cell;
                }
                cells.resize(cells.len().max(header.len()), String::new());
                for (name, cell) in COLUMNS.into_iter().zip(row.cells()) {
                    if let Some(at) = column(header, name) {
                        cells[at] = cell;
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
            Lines::Csv(Csv { delimiter, header, rows }) => {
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

pub fn column(header: &[String], name: &str) -> Option<usize> {
    header.iter().position(|title| title.trim().eq_ignore_ascii_case(name))
}

fn unless_empty(caption: &str) -> Option<String> {
    (!caption.is_empty()).then(|| caption.into())
}
