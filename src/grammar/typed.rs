//! Lets the model write a date, a time or a number as it is printed. Forced straight into the
//! schema's form, the printed digits keep their order, and 25/12/2018 becomes 2512-11-30.

use std::collections::HashMap;

use regex::Regex;
use serde_json::{Value, json};

use super::schema::{Keywords, is_annotation, resolved};
use crate::values::{Kind, Step};

/// Each adds to a token's cost, so a schema with more stays as it is.
const MOST_TYPED: usize = 200;

/// How many references and unions are followed from a property to its type.
const DEEPEST: usize = 4;

/// More than any printed number.
const BEYOND_PRINT: f64 = 1e15;

/// The kind of each property that may be written as printed. A property is known by its name alone,
/// wherever it stands, and a schema of one bare value has none.
#[derive(Clone, Default)]
pub struct Typed(HashMap<Option<String>, Kind>);

/// A kind, with the patterns that keep a printed value within the schema's bounds.
#[derive(Clone, PartialEq)]
struct Type(Kind, Vec<&'static str>);

impl Typed {
    /// Changes the schema to allow the printed forms too.
    pub fn loosen(schema: &mut Keywords) -> Self {
        let original = Value::Object(schema.clone());
        if let Some(found) = type_of(&original, &Value::Null, 0) {
            *schema = found.or_printed(original);
            return Self(HashMap::from([(None, found.0)]));
        }
        let mut survey = Survey {
            schema: &original,
            types: HashMap::new(),
            references: Vec::new(),
            has_dictionary: false,
        };
        survey.visit(&original);
        let types = survey.settled();
        schema.iter_mut().for_each(|(keyword, inner)| loosen_within(keyword, inner, &types));
        Self(types.into_iter().map(|(name, found)| (Some(name.into()), found.0)).collect())
    }

    pub fn kind_at(&self, path: &[Step]) -> Option<Kind> {
        self.0.get(&path.iter().rev().find_map(Step::key).map(str::to_owned)).copied()
    }
}

/// Whether some list in the schema may have any strings, as a list of tags does.
pub fn has_free_list(schema: &Keywords) -> bool {
    let is_free = |items: &Value| {
        items["type"] == "string"
            && ["enum", "const", "format"].iter().all(|rule| items[rule].is_null())
    };
    fn inner(value: &Value) -> bool {
        match value {
            Value::Object(keywords) => has_free_list(keywords),
            Value::Array(parts) => parts.iter().any(inner),
            _ => false,
        }
    }
    schema.get("items").is_some_and(is_free) || schema.values().any(inner)
}

struct Survey<'a> {
    schema: &'a Value,
    /// `None` for a name that is not typed, or not in one way everywhere.
    types: HashMap<&'a str, Option<Type>>,
    references: Vec<&'a str>,
    has_dictionary: bool,
}

impl<'a> Survey<'a> {
    fn visit(&mut self, part: &'a Value) {
        self.references.extend(part["$ref"].as_str());
        self.has_dictionary |= ["additionalProperties", "patternProperties"]
            .iter()
            .any(|rule| part[rule].as_object().is_some_and(|rule| !rule.is_empty()));
        for (name, property) in part["properties"].as_object().into_iter().flatten() {
            let items = std::iter::successors(Some(property), |list| {
                list.get("items").filter(|_| is_plain_list(list))
            });
            let found = items.last().and_then(|item| type_of(item, self.schema, 0));
            let known = self.types.entry(name).or_insert(found.clone());
            known.take_if(|known| found.as_ref() != Some(known));
        }
        let inner = part.as_object().into_iter().flat_map(Keywords::values);
        inner.chain(part.as_array().into_iter().flatten()).for_each(|inner| self.visit(inner));
    }

    /// A dictionary may have any name, with another type. And a property that is referred to would
    /// let the printed form in under other names.
    fn settled(self) -> HashMap<&'a str, Type> {
        let Self { types, references, has_dictionary, .. } = self;
        let mut types =
            HashMap::from_iter(types.into_iter().filter_map(|(name, found)| Some((name, found?))));
        for reference in references {
            let steps = Vec::from_iter(reference.split('/'));
            for pair in steps.windows(2).filter(|pair| pair[0] == "properties") {
                types.remove(pair[1]);
            }
        }
        if has_dictionary || types.len() > MOST_TYPED { HashMap::new() } else { types }
    }
}

fn has_only(part: &Value, known: &[&str]) -> bool {
    let is_known = |keyword: &String| is_annotation(keyword) || known.contains(&keyword.as_str());
    part.as_object().is_some_and(|keywords| keywords.keys().all(is_known))
}

/// Whether all that the part admits is a list, with one rule for every item.
fn is_plain_list(part: &Value) -> bool {
    part["type"] == "array" && has_only(part, &["type", "items", "minItems", "maxItems"])
}

fn loosen_within(keyword: &str, part: &mut Value, types: &HashMap<&str, Type>) {
    match part {
        // These hold values, and not schemas.
        _ if ["const", "enum"].contains(&keyword) => {}
        Value::Object(properties) if keyword == "properties" => {
            for (name, mut property) in properties {
                let Some(found) = types.get(name.as_str()) else {
                    loosen_within("", property, types);
                    continue;
                };
                while property.get("items").is_some() {
                    property = &mut property["items"];
                }
                *property = found.or_printed(property.take()).into();
            }
        }
        Value::Object(keywords) => {
            keywords.iter_mut().for_each(|(keyword, inner)| loosen_within(keyword, inner, types));
        }
        Value::Array(parts) => parts.iter_mut().for_each(|inner| loosen_within("", inner, types)),
        _ => {}
    }
}

impl Type {
    fn or_printed(&self, original: Value) -> Keywords {
        let patterns = self.1.iter().copied().chain([self.0.pattern().as_str()]);
        let rules = Value::from_iter(patterns.map(|pattern| json!({"pattern": pattern})));
        Keywords::from_iter([(
            "anyOf".into(),
            json!([original, {"type": "string", "allOf": rules}]),
        )])
    }
}

/// `None` unless every printed value, once restated, is sure to fit the part.
fn type_of(part: &Value, schema: &Value, depth: usize) -> Option<Type> {
    let keywords = part.as_object().filter(|_| depth <= DEEPEST)?;
    let has_only = |known: &[&str]| has_only(part, known);
    if keywords.contains_key("$ref") && has_only(&["$ref"]) {
        return type_of(resolved(part, schema), schema, depth + 1);
    }
    if let Some(branches) = part["anyOf"].as_array().filter(|_| has_only(&["anyOf"])) {
        // Pydantic's decimal is a number, or a string with a pattern.
        let is_beside = |branch: &Value| {
            branch["type"] == "null"
                || !branch["pattern"].is_null() && branches[0] == json!({"type": "number"})
        };
        let [branch] = Vec::from_iter(branches.iter().filter(|branch| !is_beside(branch)))[..]
        else {
            return None;
        };
        return type_of(branch, schema, depth + 1);
    }
    let name = match part["type"].as_array().map(Vec::as_slice) {
        Some([name, null] | [null, name]) if null == "null" => name,
        _ => &part["type"],
    };
    const OF_NUMBERS: [&str; 5] = ["type", "format", "minimum", "exclusiveMinimum", "maximum"];
    match name.as_str()? {
        "string" if has_only(&["type", "format", "pattern"]) => moment_type(part),
        "number" if has_only(&OF_NUMBERS) => number_type(Kind::Number, part),
        "integer" if has_only(&OF_NUMBERS) => number_type(Kind::Integer, part),
        _ => None,
    }
}

fn moment_type(part: &Value) -> Option<Type> {
    let (kind, samples) = match part["format"].as_str()? {
        "date" => (Kind::Date, ["1900-01-01", "2096-02-29"]),
        "time" => (Kind::Time, ["00:00:00Z", "23:59:59Z"]),
        "date-time" => (Kind::DateTime, ["1900-01-01T00:00:00Z", "2096-02-29T23:59:59Z"]),
        _ => return None,
    };
    // Zod spells a format out as a pattern too. A narrower one would not let these through.
    let is_no_narrower = |pattern: &str| {
        Regex::new(pattern)
            .is_ok_and(|pattern| samples.iter().all(|sample| pattern.is_match(sample)))
    };
    part["pattern"].as_str().is_none_or(is_no_narrower).then_some(Type(kind, Vec::new()))
}

fn number_type(kind: Kind, part: &Value) -> Option<Type> {
    const NOT_NEGATIVE: &str = "^[^-]*$";
    const NOT_ZERO: &str = "[1-9]";
    let bound = |keyword: &str| part[keyword].as_f64();
    let least = bound("minimum").filter(|&least| least > -BEYOND_PRINT);
    let patterns = match (least, bound("exclusiveMinimum")) {
        _ if bound("maximum").is_some_and(|most| most < BEYOND_PRINT) => return None,
        (None, None) => vec![],
        (Some(0.0), None) => vec![NOT_NEGATIVE],
        (None, Some(0.0)) if kind == Kind::Number => vec![NOT_NEGATIVE, NOT_ZERO],
        _ => return None,
    };
    Some(Type(kind, patterns))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_sure_to_fit_is_loosened() {
        let date = json!({"type": "string", "format": "date"});
        let number = json!({"type": "number"});
        let schema = json!({"$defs": {"Day": date}, "properties": {
            "issued": {"anyOf": [{"$ref": "#/$defs/Day"}, {"type": "null"}], "default": null},
            "holidays": {"type": "array", "items": date},
            "lines": {"items": {"properties": {"price": {"type": ["number", "null"], "minimum": 0}, "id": number}}},
            "decimal": {"anyOf": [number, {"type": "string", "pattern": "^[0-9.]*$"}]},
            "id": {"type": "string"},
            "stars": {"type": "integer", "minimum": 0, "maximum": 5},
            "recent": {"type": "string", "format": "date", "pattern": "^202"},
            "either": {"anyOf": [number, {"type": "string"}]},
            "shared": number,
            "copy": {"$ref": "#/properties/shared"},
            "mixed": {"type": "array", "prefixItems": [{"type": "string"}], "items": number},
        }});
        let mut keywords = schema.as_object().unwrap().clone();
        let mut names = Vec::from_iter(Typed::loosen(&mut keywords).0.into_keys().flatten());
        names.sort();
        assert_eq!(names, ["copy", "decimal", "holidays", "issued", "price"]);
        assert_eq!(keywords["properties"]["holidays"]["items"]["anyOf"][0], date);
        assert_eq!(keywords["properties"]["id"], schema["properties"]["id"]);
    }
}
