//! Fields: are the values of a JSON answer those that the picture has?

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::glossary::{self, Glossary};
use super::{Benchmark, Scores, percent};
use crate::eval::Item;
use crate::prompt::Message;
use crate::storage::files::{read_records, read_schema};
use crate::values::{Scanner, Step, are_alike, spelling};

pub struct Fields {
    /// Those that both the schema and some label have.
    names: Vec<String>,
    /// For each picture. A field that it leaves out is not scored, and null says that there is none.
    labels: Vec<Map<String, Value>>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `file` and `fields`")]
struct Label {
    file: PathBuf,
    fields: Map<String, Value>,
}

struct Entry {
    path: Vec<Step>,
    span: Range<usize>,
    value: Value,
}

impl Fields {
    pub fn read(
        labels: &Path,
        images: &Path,
        schema: Option<&Path>,
        prompt: Option<&str>,
    ) -> Result<(Self, Vec<Item>)> {
        let labels: Vec<Label> = read_records(labels)?;
        let schema = Arc::new(schema.map_or_else(|| schema_of(&labels), read_schema)?);
        let properties = schema.get("properties").and_then(Value::as_object).into_iter().flatten();
        let is_labelled =
            |name: &&String| labels.iter().any(|label| label.fields.contains_key(*name));
        let names = Vec::from_iter(properties.map(|(name, _)| name).filter(is_labelled).cloned());
        ensure!(!names.is_empty(), "the labels have none of the schema's `properties`");
        let question = prompt.map_or_else(|| Message::extract(&schema), String::from);
        let item = |(index, Label { file, .. }): (usize, &Label)| Item {
            schema: Some(schema.clone()),
            ..Item::new(file.display(), images.join(file), &question, index)
        };
        let items = labels.iter().enumerate().map(item).collect();
        let scored = |mut label: Label| {
            label.fields.retain(|name, _| names.contains(name));
            label.fields
        };
        Ok((Self { labels: labels.into_iter().map(scored).collect(), names }, items))
    }

    fn labelled(&self, item: &Item) -> Vec<Entry> {
        entries(&self.truth(item))
    }
}

fn schema_of(labels: &[Label]) -> Result<Map<String, Value>> {
    let mut properties = Map::new();
    for (name, value) in labels.iter().flat_map(|label| &label.fields) {
        let kind = match value {
            Value::Null => "null",
            Value::Bool(_) => "boolean",
            Value::Number(_) => "number",
            Value::String(_) => "string",
            _ => bail!("the label of `{name}` is a list or an object, so give --schema"),
        };
        let property = properties.entry(name).or_insert(json!({"type": []}));
        let kinds = property["type"].as_array_mut().expect("it is a list");
        kinds.extend((!kinds.contains(&kind.into())).then(|| kind.into()));
    }
    for property in properties.values_mut().filter(|property| property["type"][1].is_null()) {
        property["type"] = property["type"][0].take();
    }
    let required = Vec::from_iter(properties.keys());
    let schema = json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false});
    Ok(serde_json::from_value(schema)?)
}

fn entries(json: &str) -> Vec<Entry> {
    let mut entries = Vec::new();
    Scanner::scan(json, |scalar| {
        entries.push(Entry { path: scalar.path.into(), span: scalar.span, value: scalar.value });
    });
    entries
}

impl Entry {
    fn field(&self) -> Option<&str> {
        self.path.first()?.key()
    }

    /// The order of a list of plain values does not matter.
    fn is_among(&self, others: &[Self]) -> bool {
        let is_in_place = |other: &&Self| match (&self.path[..], &other.path[..]) {
            ([list @ .., Step::Index(_)], [others @ .., Step::Index(_)]) => list == others,
            (path, others) => path == others,
        };
        let mut rivals = others.iter().filter(is_in_place);
        match self.value.is_null() {
            true => rivals.all(|other| other.value.is_null()),
            false => rivals.any(|other| are_alike(&spelling(&self.value), &spelling(&other.value))),
        }
    }
}

impl Benchmark for Fields {
    fn name(&self) -> &'static str {
        "Fields"
    }

    fn glossary(&self) -> Glossary {
        glossary::FIELDS
    }

    /// For each field: its labelled values, and those that are right.
    fn count(&self, answers: &[(&Item, &str)]) -> Vec<f64> {
        let mut counts = vec![[0.0; 2]; self.names.len()];
        for (item, text) in answers {
            let given = entries(text);
            for label in self.labelled(item) {
                let index = self.names.iter().position(|name| Some(&**name) == label.field());
                let [labelled, right] = &mut counts[index.expect("the others were dropped")];
                *labelled += 1.0;
                *right += f64::from(label.is_among(&given));
            }
        }
        counts.into_flattened()
    }

    fn scores(&self, counts: &[f64]) -> Scores {
        let counts = counts.as_chunks::<2>().0;
        let total = |column: usize| counts.iter().map(|pair| pair[column]).sum();
        let each = self.names.iter().zip(counts);
        let each =
            each.map(|(name, &[labelled, right])| (format!("/{name}"), percent(right, labelled)));
        [("Right".into(), percent(total(1), total(0)))].into_iter().chain(each).collect()
    }

    fn truth(&self, item: &Item) -> String {
        json!(self.labels[item.truth]).to_string()
    }

    fn marks(&self, item: &Item, answer: &str) -> Vec<(Range<usize>, bool)> {
        let labelled = self.labelled(item);
        let has_label = |entry: &Entry| {
            entry.field().is_some_and(|name| self.labels[item.truth].contains_key(name))
        };
        let given = entries(answer).into_iter().filter(has_label);
        given.map(|entry| (entry.span.clone(), !entry.is_among(&labelled))).collect()
    }
}
