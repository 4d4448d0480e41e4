//! Reading and writing files, with errors that name them.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use atomic_write_file::AtomicWriteFile;
use regex::Regex;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// As many as Linux follows.
const MOST_LINKS: usize = 40;

static FOREIGN_LINE_END: LazyLock<Regex> =
    LazyLock::new(|| Regex::new("\r+\n|\r").expect("it is fixed"));

/// Hands the text to `parse`, with no byte-order mark, and with line feeds for any line ends.
pub fn read_with<T>(path: &Path, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    refuse_parquet(path)?;
    let read = || {
        let text = std::fs::read_to_string(path)?;
        parse(&FOREIGN_LINE_END.replace_all(text.trim_start_matches('\u{feff}'), "\n"))
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    read_with(path, |text| Ok(serde_json::from_str(text)?))
}

/// A JSON schema, which may be wrapped as it is in a request's `response_format`.
pub fn read_schema(path: &Path) -> Result<Map<String, Value>> {
    const ROOTS: [&str; 7] = ["type", "properties", "$ref", "anyOf", "oneOf", "allOf", "enum"];
    let mut schema: Map<String, Value> = read_json(path)?;
    for wrapper in ["json_schema", "schema"] {
        if let Some(Value::Object(inner)) = schema.get_mut(wrapper) {
            schema = std::mem::take(inner);
        }
    }
    // Any other object would pass as a schema that allows everything.
    ensure!(
        ROOTS.iter().any(|&keyword| schema.contains_key(keyword)),
        "{} is no JSON schema, since it has no `type` or `properties`",
        path.display()
    );
    Ok(schema)
}

/// A JSON list, or JSON lines.
pub fn read_records<T: DeserializeOwned>(path: &Path) -> Result<Vec<T>> {
    read_with(path, |text| {
        let records: Vec<T> = match text.trim_start().starts_with('[') {
            true => serde_json::from_str(text)?,
            false => {
                serde_json::Deserializer::from_str(text).into_iter().collect::<Result<_, _>>()?
            }
        };
        ensure!(!records.is_empty(), "it is empty");
        Ok(records)
    })
}

/// Parses each line that is not blank.
pub fn read_lines<T>(path: &Path, parse: impl Fn(&str) -> Result<T>) -> Result<Vec<T>> {
    read_with(path, |text| {
        let lines = (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty());
        lines
            .map(|(number, line)| parse(line.trim()).with_context(|| format!("line {number}")))
            .collect()
    })
}

/// False if another process has the lock. Some network file systems have no locks, and work goes on
/// there without one.
pub fn try_lock(file: &std::fs::File) -> bool {
    match file.try_lock() {
        Err(std::fs::TryLockError::WouldBlock) => return false,
        Err(cause) => {
            tracing::warn!("this file system has no locks, so run one pti at a time: {cause}")
        }
        Ok(()) => {}
    }
    true
}

/// In any letter case, since Windows tells none from another.
pub fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|actual| actual.eq_ignore_ascii_case(extension))
}

/// Data sets on Hugging Face's hub come so, with their photos inside.
fn refuse_parquet(path: &Path) -> Result<()> {
    ensure!(
        !has_extension(path, "parquet"),
        "{} is a Parquet file. Export its photos to a folder, and its labels or questions as JSON",
        path.display()
    );
    Ok(())
}

pub fn check_folder(path: &Path) -> Result<()> {
    refuse_parquet(path)?;
    ensure!(path.is_dir(), "{} is not a folder", path.display());
    Ok(())
}

/// A folder's entries, in order of name.
pub fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    refuse_parquet(folder)?;
    let list = || folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>();
    let mut paths = list().with_context(|| format!("cannot list {}", folder.display()))?;
    paths.sort();
    Ok(paths)
}

pub fn make_folder(folder: &Path) -> Result<()> {
    std::fs::create_dir_all(link_target(folder))
        .with_context(|| format!("cannot make the folder {}", folder.display()))
}

/// Whether writing there would destroy anything.
pub fn has_contents(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.len() > 0)
}

/// Where a symbolic link leads, even if nothing is there yet. Any other path stays as it is.
pub fn link_target(path: &Path) -> PathBuf {
    let follow = |link: &PathBuf| Some(link.with_file_name(link.read_link().ok()?));
    std::iter::successors(Some(path.to_owned()), follow).take(MOST_LINKS).last().unwrap_or_default()
}

/// Replaces the file in one move, so that a reader never sees half of it.
pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || {
        let mut file = AtomicWriteFile::open(link_target(path))?;
        file.write_all(bytes)?;
        file.commit()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// So that a typing mistake does not cost a long run.
pub fn check_writable(path: &Path) -> Result<()> {
    ensure!(!path.is_dir(), "cannot write {}, which is a folder", path.display());
    ensure!(
        !path.exists() || path.is_file(),
        "cannot write {}, which is not a plain file",
        path.display()
    );
    (AtomicWriteFile::open(link_target(path)).and_then(|file| file.discard()))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Enough of a hash to tell one input from another.
pub fn digest(bytes: &[u8]) -> String {
    shorten(blake3::hash(bytes))
}

/// Of their contents, one after another.
pub fn digest_of_files(paths: &[PathBuf]) -> Result<String> {
    let mut hasher = blake3::Hasher::new();
    for path in paths {
        let read = File::open(path).and_then(|file| hasher.update_reader(file).map(drop));
        read.with_context(|| format!("cannot read {}", path.display()))?;
    }
    Ok(shorten(hasher.finalize()))
}

fn shorten(hash: blake3::Hash) -> String {
    hash.to_hex()[..12].into()
}
