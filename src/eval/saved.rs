//! Answers that were made elsewhere, in the forms that the benchmarks' own scripts write.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Map, Value};

use super::{Answers, Item};
use crate::labels::Id;
use crate::storage::files::read_records;

const TEXT_KEYS: [&str; 6] = ["caption", "response", "model_answer", "answer", "output", "text"];

/// Where a record may name its photo. The first is `pti caption`'s.
const PHOTO_KEYS: [&str; 11] = [
    "file",
    "file_name",
    "filename",
    "image",
    "img",
    "image_name",
    "image_file",
    "image_path",
    "image_src",
    "photo",
    "path",
];

type Record = Map<String, Value>;

/// Reads one arm from each of `files`, which pair its name with a path. Only the items that every
/// file answers are kept.
pub fn read(
    files: &[(String, PathBuf)],
    id_key: &str,
    items: &mut Vec<Item>,
) -> Result<Vec<Answers>> {
    let read = |(_, path): &(_, PathBuf)| {
        by_id(path, id_key, items)
            .with_context(|| format!("cannot use the answers in {}", path.display()))
    };
    let all = files.iter().map(read).collect::<Result<Vec<_>>>()?;
    items.retain(|item| all.iter().all(|texts| texts.contains_key(&item.id)));
    ensure!(!items.is_empty(), "the files of answers have no question in common");
    if all.iter().any(|texts| texts.len() > items.len()) {
        tracing::warn!("scoring only the {} questions that every file answers", items.len());
    }
    let answers = |((arm, _), texts): (&(String, _), HashMap<String, String>)| Answers {
        arm: arm.clone(),
        steering: None,
        texts: items.iter().map(|item| texts[&item.id].clone()).collect(),
        verifications: None,
        is_marking: false,
    };
    Ok(files.iter().zip(all).map(answers).collect())
}

fn by_id(path: &Path, id_key: &str, items: &[Item]) -> Result<HashMap<String, String>> {
    let records = read_records::<Record>(path)?;
    let questions = Questions::new(items, id_key);
    let mut texts = HashMap::new();
    for (index, record) in records.iter().enumerate() {
        let number = index + 1;
        if let Some(Value::String(error)) = record.get("error") {
            tracing::warn!("leaving out record {number} of {}: {error}", path.display());
            continue;
        }
        let in_place = items.get(index).filter(|_| records.len() == items.len());
        let item = questions.answered_by(record, in_place).map_err(|fault| {
            anyhow!("record {number} {}", crate::support::wording::plain_error(&fault))
        })?;
        let text = TEXT_KEYS.iter().find_map(|&key| record.get(key)).and_then(Value::as_str);
        let text = text.with_context(|| {
            format!("record {number} has no text in any of: {}", TEXT_KEYS.join(", "))
        })?;
        let id = &item.id;
        ensure!(
            texts.insert(id.clone(), text.into()).is_none(),
            "record {number} answers `{id}` a second time"
        );
    }
    Ok(texts)
}

struct Questions<'a> {
    id_key: &'a str,
    by_id: HashMap<&'a str, &'a Item>,
    by_stem: HashMap<&'a OsStr, Vec<&'a Item>>,
}

impl<'a> Questions<'a> {
    fn new(items: &'a [Item], id_key: &'a str) -> Self {
        let mut by_stem = HashMap::<_, Vec<_>>::new();
        for item in items {
            by_stem.entry(item.photo.file_stem().unwrap_or_default()).or_default().push(item);
        }
        Self { id_key, by_stem, by_id: items.iter().map(|item| (&*item.id, item)).collect() }
    }

    /// A record is matched by the photo that it names, then by its id, and only then by its place.
    /// `in_place` is the question at that place, if there are as many records as questions.
    fn answered_by(&self, record: &Record, in_place: Option<&'a Item>) -> Result<&'a Item> {
        let id_key = self.id_key;
        let id = record.get(id_key).or(record.get("id")).cloned().map(Id::try_from).transpose();
        let id = id.map_err(|fault| anyhow!("is invalid: {fault}"))?;
        let named = PHOTO_KEYS.iter().find_map(|&key| record.get(key)?.as_str());
        let about = named.map(|name| self.about(name)).unwrap_or_default();
        let is_possible = |item: &&Item| about.iter().any(|other| other.id == item.id);
        let identified = id.as_ref().and_then(|Id(id)| self.by_id.get(id.as_str()).copied());
        match (named, id) {
            // A bare `id` may be only the number of a row.
            (Some(_), _) if about.len() == 1 && !record.contains_key(id_key) => Ok(about[0]),
            (Some(name), Some(Id(id))) if !about.is_empty() || !record.contains_key(id_key) => {
                identified
                    .filter(is_possible)
                    .with_context(|| format!("answers `{id}`, which is not about {name}"))
            }
            (_, Some(Id(id))) => {
                identified.with_context(|| format!("answers `{id}`, which the labels do not have"))
            }
            (Some(name), None) => in_place.filter(is_possible).with_context(|| {
                format!("has no `{id_key}`, and {} questions are about {name}", about.len())
            }),
            (None, None) => in_place.with_context(|| format!("has no `{id_key}`")),
        }
    }

    /// The questions about the photo of this name. Of several photos, it means those whose paths end
    /// most like it.
    fn about(&self, name: &str) -> Vec<&'a Item> {
        let path = PathBuf::from(name.replace('\\', "/"));
        let alike = |item: &Item| {
            path.iter()
                .rev()
                .zip(item.photo.iter().rev())
                .take_while(|(one, other)| one == other)
                .count()
        };
        let mut items =
            self.by_stem.get(path.file_stem().unwrap_or_default()).cloned().unwrap_or_default();
        let most = items.iter().map(|item| alike(item)).max();
        items.retain(|item| Some(alike(item)) == most);
        items
    }
}
