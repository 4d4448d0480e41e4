//! Answers that were made elsewhere, in the forms that the benchmarks' own scripts write.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use super::{Answers, Item};
use crate::labels::Id;
use crate::storage::files::read_records;

const TEXT_KEYS: [&str; 6] = ["caption", "response", "model_answer", "answer", "output", "text"];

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

/// Records with no id go by position.
fn by_id(path: &Path, id_key: &str, items: &[Item]) -> Result<HashMap<String, String>> {
    let records = read_records::<Map<String, Value>>(path)?;
    let mut texts = HashMap::new();
    let known = std::collections::HashSet::<&str>::from_iter(items.iter().map(|item| &*item.id));
    for (number, record) in (1..).zip(&records) {
        let id = match record.get(id_key).or(record.get("id")) {
            Some(id) => {
                serde_json::from_value::<Id>(id.clone())
                    .with_context(|| format!("record {number}"))?
                    .0
            }
            None if records.len() == items.len() => {
                let item = &items[number - 1];
                let named = record.get("image").and_then(Value::as_str).map(Path::new);
                ensure!(
                    named.is_none_or(|path| path.file_stem() == item.photo.file_stem()),
                    "record {number} has no `{id_key}`, and is not about {}, as that question is",
                    item.photo.display()
                );
                item.id.clone()
            }
            None => bail!("record {number} has no `{id_key}`"),
        };
        let text = TEXT_KEYS.iter().find_map(|&key| record.get(key)).and_then(Value::as_str);
        let text = text.with_context(|| {
            format!("record {number} has no text in any of: {}", TEXT_KEYS.join(", "))
        })?;
        ensure!(
            known.contains(&*id),
            "record {number} answers `{id}`, which the labels do not have"
        );
        ensure!(
            texts.insert(id.clone(), text.into()).is_none(),
            "record {number} answers `{id}` a second time"
        );
    }
    Ok(texts)
}
