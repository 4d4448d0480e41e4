//! Tool calls in Qwen3.5's notation, where a string is written as it is, with no quotes:
//!
//! ```text
//! <function=NAME>
//! <parameter=KEY>
//! VALUE
//! </parameter>
//! </function>
//! ```
//!
//! A value that is not a plain string, a choice of strings or a boolean is written in JSON. If the
//! schema has rules across its properties, or is very large, all the arguments are one line of
//! JSON, in place of the parameters.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::schema::{Keywords, is_annotation};
use super::strings;

/// A tool with more parameters is called with one line of JSON, since each parameter may need a
/// grammar of its own.
const MOST_PARAMETERS: usize = 64;

/// Each parameter with a reference gets a copy of the schema's definitions. If the copies would be
/// larger than this, the tool is called with one line of JSON.
const MOST_COPIED_BYTES: usize = 128 << 10;

const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];

/// JSON's spelling, and Python's, which is the one in the model's template.
const NULLS: [&str; 2] = ["null", "None"];
const QUOTED_NULLS: [&str; 2] = [r#""null""#, r#""None""#];

/// The rule for any string, up to the end of its element. An empty one need not have a line.
pub(super) const TEXT_RULE: &str = r"text[lazy]: /(?s:.*\n)?<\/parameter>\n/";

/// How each value is written, by the names of its tool and its parameter. Any other is in JSON.
#[derive(Default)]
pub struct Signatures(HashMap<[String; 2], Unquoted>);

#[derive(Clone, Copy)]
enum Unquoted {
    Text,
    TextOrNull,
    Boolean,
}

impl Signatures {
    pub const AFTER_VALUE: &str = "\n</parameter>\n";

    /// Converts a value that the grammar allowed to JSON.
    pub fn to_json(&self, tool: &str, parameter: &str, value: &str) -> String {
        match (self.0.get(&[tool.into(), parameter.into()]), value) {
            (None, _) => value.into(),
            (Some(Unquoted::TextOrNull), _) if NULLS.contains(&value) => "null".into(),
            // Quotes are how the model says the word, and not null.
            (Some(Unquoted::TextOrNull), _) if QUOTED_NULLS.contains(&value) => value.into(),
            (Some(Unquoted::Boolean), _) => value.to_lowercase(),
            (Some(_), _) => json!(value).to_string(),
        }
    }

    /// Adds a tool, and returns the rule for its call in llguidance's notation. `refer` takes a
    /// schema, and returns the name by which a rule can use its grammar.
    pub(super) fn add(
        &mut self,
        tool: &str,
        schema: Keywords,
        mut refer: impl FnMut(Keywords) -> String,
    ) -> String {
        let element =
            |inside| format!(r#"{} {inside} "</function>""#, json!(format!("<function={tool}>\n")));
        let Some(properties) = separate_properties(&schema) else {
            return element(format!(r#"{} "\n""#, refer(schema)));
        };
        let required = schema.get("required").and_then(Value::as_array);
        let mut parameters = Vec::new();
        for (name, property) in properties {
            let is_required = required.is_some_and(|names| names.contains(&json!(name)));
            if !is_required && admits_nothing(property) {
                continue;
            }
            let value = match unquoted(property, &schema) {
                Some((kind, rule)) => {
                    self.0.insert([tool.into(), name.clone()], kind);
                    rule
                }
                None => {
                    let grammar = refer(with_definitions(property, &schema));
                    format!("{grammar} {}", json!(Self::AFTER_VALUE))
                }
            };
            let repeat = if is_required { "" } else { "?" };
            let head = json!(format!("<parameter={name}>\n"));
            parameters.push(format!("({head} {value}){repeat}"));
        }
        element(parameters.join(" "))
    }
}

/// The schema's properties, if each can be enforced apart from the rest.
fn separate_properties(schema: &Keywords) -> Option<Vec<(&String, &Keywords)>> {
    let known = ["type", "properties", "required", "additionalProperties"];
    let is_known = |keyword: &str| known.contains(&keyword) || DEFINITIONS.contains(&keyword);
    let is_plain = rules(schema).all(|(keyword, _)| is_known(keyword))
        && schema.values().flat_map(references).all(is_to_definition);

    let listed = schema.get("properties").and_then(Value::as_object).into_iter().flatten();
    let listed = listed.map(|(name, property)| Some((name, property.as_object()?)));
    let properties: Vec<_> = listed.collect::<Option<_>>()?;
    let mut required = schema.get("required").and_then(Value::as_array).into_iter().flatten();
    // A dictionary's own keys cannot be listed.
    let needs_others = match schema.get("additionalProperties") {
        Some(Value::Bool(false)) => false,
        Some(Value::Bool(true)) => properties.is_empty(),
        _ => true,
    };
    let can_be_listed = !needs_others
        && properties.len() <= MOST_PARAMETERS
        && copied_bytes(&properties, schema) <= MOST_COPIED_BYTES
        && properties.iter().all(|(name, _)| !name.contains('\n'))
        && required.all(|wanted| properties.iter().any(|(name, _)| wanted == *name));
    (is_plain && can_be_listed).then_some(properties)
}

fn copied_bytes(properties: &[(&String, &Keywords)], root: &Keywords) -> usize {
    let copies = properties.iter().filter(|(_, property)| has_reference(property)).count();
    let bytes: usize = definitions(root).map(|(_, section)| section.to_string().len()).sum();
    copies * bytes
}

/// Whether no value fits the property, in either of the two ways that Zod writes that.
fn admits_nothing(property: &Keywords) -> bool {
    property.get("enum") == Some(&json!([])) || property.get("not") == Some(&json!({}))
}

/// The kind of a property and the rule for its value, if the model's template does not write it as
/// JSON.
fn unquoted(property: &Keywords, root: &Keywords) -> Option<(Unquoted, String)> {
    let stated = Value::Object(cloned(rules(property)));
    if stated == json!({"type": "boolean"}) {
        return Some((Unquoted::Boolean, one_of(["true", "false", "True", "False"])));
    }
    if stated == json!({"type": ["string", "null"]}) {
        return Some((Unquoted::TextOrNull, "text".into()));
    }
    if let Some([text, null]) = stated["anyOf"].as_array().map(Vec::as_slice)
        && rules(property).count() == 1
        && *null == json!({"type": "null"})
    {
        let text = text.as_object()?;
        let choices = definition(text, root).unwrap_or(text).get("enum").and_then(Value::as_array);
        // Only quotes can tell the string "None" from null.
        if choices
            .into_iter()
            .flatten()
            .any(|choice| NULLS.iter().chain(&QUOTED_NULLS).any(|null| choice == null))
        {
            return None;
        }
        let text = text_rule(text, root)?;
        let rule = if text == "text" { text } else { format!("({text} | {})", one_of(NULLS)) };
        return Some((Unquoted::TextOrNull, rule));
    }
    Some((Unquoted::Text, text_rule(property, root)?))
}

/// The rule for a property that is any string, or one of a list of strings.
fn text_rule(property: &Keywords, root: &Keywords) -> Option<String> {
    let mut stated = cloned(rules(definition(property, root).unwrap_or(property)));
    let Some(choices) = stated.remove("enum") else {
        return (json!(stated) == json!({"type": "string"})).then(|| "text".into());
    };
    let lines = choices
        .as_array()?
        .iter()
        .map(|choice| choice.as_str().filter(|text| !text.contains('\n')));
    let lines: Vec<_> = lines.collect::<Option<_>>()?;
    let has_no_other_rule = stated.is_empty() || json!(stated) == json!({"type": "string"});
    (has_no_other_rule && !lines.is_empty()).then(|| one_of(lines))
}

fn one_of<'a>(values: impl IntoIterator<Item = &'a str>) -> String {
    let literal = |value| json!([value, Signatures::AFTER_VALUE].concat()).to_string();
    format!("({})", Vec::from_iter(values.into_iter().map(literal)).join(" | "))
}

/// What a property that is only a reference stands for. Pydantic writes an enum so.
fn definition<'a>(property: &Keywords, root: &'a Keywords) -> Option<&'a Keywords> {
    let path = property.get("$ref").filter(|_| rules(property).count() == 1)?.as_str()?;
    let (section, name) = path.strip_prefix("#/")?.split_once('/')?;
    root.get(section)?.get(name)?.as_object()
}

/// A property as a schema of its own.
fn with_definitions(property: &Keywords, root: &Keywords) -> Keywords {
    let mut schema = property.clone();
    if has_reference(property) {
        schema.extend(cloned(definitions(root)));
    }
    schema
}

fn definitions(root: &Keywords) -> impl Iterator<Item = (&String, &Value)> {
    root.iter().filter(|(keyword, _)| DEFINITIONS.contains(&keyword.as_str()))
}

fn rules(schema: &Keywords) -> impl Iterator<Item = (&String, &Value)> {
    let annotates = |keyword: &str, value: &Value| match keyword {
        "format" => !value.as_str().is_some_and(strings::is_enforced_format),
        _ => is_annotation(keyword),
    };
    schema.iter().filter(move |(keyword, value)| !annotates(keyword, value))
}

fn cloned<'a>(keywords: impl Iterator<Item = (&'a String, &'a Value)>) -> Keywords {
    keywords.map(|(keyword, value)| (keyword.clone(), value.clone())).collect()
}

fn has_reference(schema: &Keywords) -> bool {
    schema.contains_key("$ref") || schema.values().any(|value| !references(value).is_empty())
}

fn references(schema: &Value) -> Vec<&str> {
    match schema {
        Value::Array(items) => items.iter().flat_map(references).collect(),
        Value::Object(keywords) => {
            let reference = keywords.get("$ref").and_then(Value::as_str);
            keywords.values().flat_map(references).chain(reference).collect()
        }
        _ => Vec::new(),
    }
}

fn is_to_definition(reference: &str) -> bool {
    DEFINITIONS.iter().any(|section| reference.starts_with(&format!("#/{section}/")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_optional_string_can_be_null_or_the_word_for_it() {
        let schema = json!({"properties": {"note": {"type": ["string", "null"]}}, "additionalProperties": false});
        let mut signatures = Signatures::default();
        signatures.add("say", schema.as_object().unwrap().clone(), |_| String::new());
        for (written, meant) in [
            ("None", json!(null)),
            ("null", json!(null)),
            (r#""None""#, json!("None")),
            (r#""Some""#, json!(r#""Some""#)),
        ] {
            assert_eq!(signatures.to_json("say", "note", written), meant.to_string());
        }
    }
}
