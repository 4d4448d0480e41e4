//! Counts the optional properties that a schema lets come next at once, which sets a token's cost.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value};

use super::schema::reference;
use crate::storage::files::digest;

/// A longer chain of references is not followed, so that it cannot overflow the stack.
const DEEPEST: usize = 200;

/// A *run* is optional properties with no required one between them.
#[derive(Clone, Default)]
struct Runs {
    /// The length of the run that an object opens with.
    first: usize,
    longest: usize,
    /// A digest of the first required property. Branches of a union that differ in it diverge
    /// there, so their later runs do not add up.
    tag: Option<String>,
}

struct Counter<'a> {
    schema: &'a Value,
    /// The parts already counted, since many references may lead to one, or a part to itself.
    known: HashMap<*const Value, Runs>,
}

pub fn most_in_a_row(schema: &Value) -> usize {
    Counter { schema, known: HashMap::new() }.most_within(schema)
}

impl Counter<'_> {
    fn most_within(&mut self, part: &Value) -> usize {
        let at_top = if part.is_object() { self.runs(part, 0).longest } else { 0 };
        let inner = part.as_object().into_iter().flat_map(Map::values).chain(items(part));
        inner.map(|inner| self.most_within(inner)).fold(at_top, usize::max)
    }

    fn runs(&mut self, part: &Value, depth: usize) -> Runs {
        let address = std::ptr::from_ref(part);
        if depth > DEEPEST || self.known.contains_key(&address) {
            return self.known.get(&address).cloned().unwrap_or_default();
        }
        self.known.insert(address, Runs::default());
        let mut runs = Runs::of_properties(part);
        let target = reference(part).and_then(|pointer| self.schema.pointer(&pointer));
        for merged in items(&part["allOf"]).chain(target) {
            runs.add(self.runs(merged, depth + 1));
        }
        for keyword in ["anyOf", "oneOf"] {
            let branches = items(&part[keyword]).map(|branch| self.runs(branch, depth + 1));
            runs.add(Runs::of_union(branches));
        }
        self.known.insert(address, runs.clone());
        runs
    }
}

impl Runs {
    fn of_properties(object: &Value) -> Self {
        let Some(properties) = object["properties"].as_object() else { return Self::default() };
        let required =
            HashSet::<_>::from_iter(items(&object["required"]).filter_map(Value::as_str));
        let is_required = |(name, _): &(&String, &Value)| required.contains(name.as_str());
        let properties = Vec::from_iter(properties);
        let lengths = Vec::from_iter(properties.split(is_required).map(<[_]>::len));
        let tag = properties.into_iter().find(is_required).map(|(name, schema)| {
            digest(format!("{name} {} {}", schema["const"], schema["enum"]).as_bytes())
        });
        Self { first: lengths[0], longest: lengths.into_iter().max().unwrap_or(0), tag }
    }

    fn of_union(branches: impl Iterator<Item = Self>) -> Self {
        let mut by_tag = HashMap::<_, Self>::new();
        branches.for_each(|branch| by_tag.entry(branch.tag.clone()).or_default().add(branch));
        let first = by_tag.values().map(|alike| alike.first).fold(0, usize::saturating_add);
        let longest = by_tag.values().map(|alike| alike.longest).fold(first, usize::max);
        Self { first, longest, tag: None }
    }

    fn add(&mut self, other: Self) {
        self.first = self.first.saturating_add(other.first);
        self.longest = self.longest.saturating_add(other.longest);
        self.tag = self.tag.take().or(other.tag);
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
