//! Reads captions that were made elsewhere.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use super::columns::from_text;
use super::photos::{find_pictures, spelt};
use super::table::{Csv, column};
use crate::storage::files::{has_extension, read_records, read_with};

/// What data sets call their columns. The first that is there counts.
const OF_FILES: [&str; 6] = ["file", "file_name", "filename", "image", "image_path", "path"];
const OF_CAPTIONS: [&str; 4] = ["caption", "captions", "text", "description"];

pub struct Given {
    /// The photo as its source names it.
    pub file: String,
    pub photo: PathBuf,
    /// A damaged text file stops nothing else.
    pub caption: Result<String>,
}

/// `source` is a table, whose photos are in `images` or else beside it. Or it is a photo or a folder
/// of them, each with a text file beside it.
pub fn read_captions(source: &Path, images: Option<&Path>) -> Result<Vec<Given>> {
    let is_any = |extensions: &[&str]| extensions.iter().any(|name| has_extension(source, name));
    let pairs = match () {
        _ if is_any(&["csv", "tsv"]) => read_with(source, from_csv)?,
        _ if is_any(&["jsonl", "ndjson", "json", "parquet"]) => from_json(source)?,
        _ if images.is_some() => bail!("--images goes with a .csv or .jsonl file"),
        _ => return beside_photos(source),
    };
    ensure!(!pairs.is_empty(), "{} has no captions", source.display());
    let folder = images.or(source.parent()).unwrap_or(Path::new(""));
    let given = |(file, caption): (String, String)| Given {
        photo: folder.join(&file),
        file,
        caption: Ok(caption),
    };
    Ok(pairs.into_iter().map(given).collect())
}

fn needed() -> String {
    format!("one of {}, and one of {}", OF_FILES.join(", "), OF_CAPTIONS.join(", "))
}

fn from_csv(text: &str) -> Result<Vec<(String, String)>> {
    let columns = |header: &[String]| {
        let first = |names: &[&str]| names.iter().find_map(|name| column(header, name));
        first(&OF_FILES).zip(first(&OF_CAPTIONS))
    };
    let csv = Csv::read(text, |header| columns(header).is_some())?;
    let Csv { header, rows, .. } =
        csv.with_context(|| format!("its first line needs {}", needed()))?;
    let (file, caption) = columns(&header).expect("it was chosen for them");
    let rows = (2..).zip(&rows).filter(|(_, row)| row.iter().any(|cell| !cell.is_empty()));
    let pair = |(number, row): (usize, &Vec<String>)| {
        ensure!(
            row.len() <= header.len(),
            "row {number} has more cells than the first. A caption with commas needs quotes"
        );
        let cell = |at: usize| from_text(row.get(at).map_or("", String::as_str)).to_owned();
        Ok((cell(file), cell(caption)))
    };
    rows.map(pair).collect()
}

fn from_json(path: &Path) -> Result<Vec<(String, String)>> {
    let mut pairs = Vec::new();
    for (number, record) in (1..).zip(read_records::<Map<String, Value>>(path)?) {
        let first = |names: &[&str]| names.iter().find_map(|&name| record.get(name));
        let captions = match first(&OF_CAPTIONS) {
            Some(Value::Array(captions)) => captions.iter().map(Value::as_str).collect(),
            other => other.and_then(Value::as_str).map(|caption| vec![caption]),
        };
        let Some((file, captions)) = first(&OF_FILES).and_then(Value::as_str).zip(captions) else {
            bail!("row {number} of {} needs text under {}", path.display(), needed());
        };
        pairs.extend(captions.into_iter().map(|caption| (file.into(), caption.into())));
    }
    Ok(pairs)
}

fn beside_photos(source: &Path) -> Result<Vec<Given>> {
    let photos = find_pictures(&[source.into()])?;
    let given = |photo: &PathBuf| {
        let names = ["txt", "TXT"]
            .into_iter()
            .flat_map(|end| [photo.with_extension(end), photo.with_added_extension(end)]);
        let text = names.into_iter().find(|name| name.exists())?;
        let caption = read_with(&text, |caption| Ok(caption.trim().into()));
        Some(Given { file: spelt(photo), photo: photo.clone(), caption })
    };
    let given = Vec::from_iter(photos.iter().filter_map(given));
    ensure!(!given.is_empty(), "no photo in {} has a .txt file beside it", source.display());
    if given.len() < photos.len() {
        tracing::warn!("{} photos have no .txt file beside them", photos.len() - given.len());
    }
    Ok(given)
}
