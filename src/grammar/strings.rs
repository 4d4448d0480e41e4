//! Restates what a schema asks of strings: their formats and patterns, and an object's keys.

use llguidance::regex_to_lark;
use serde_json::{Value, json};

use super::schema::{Keywords, is_annotation, resolved};

/// Any other format only annotates, as in JSON Schema itself.
const ENFORCED_FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];

/// Why the part's `pattern` cannot be enforced, such as a look-ahead.
pub fn pattern_fault(keywords: &Keywords) -> Option<String> {
    let pattern = regex_to_lark(keywords.get("pattern")?.as_str()?, "dw");
    let fault = regex_syntax::ast::parse::Parser::new().parse(&pattern).err()?;
    Some(fault.kind().to_string())
}

pub fn is_enforced_format(format: &str) -> bool {
    ENFORCED_FORMATS.contains(&format) || matches!(uuid_version(format), Some(1..=8))
}

pub fn restate_format(keywords: &mut Keywords) {
    let Some(format) = keywords.get("format").and_then(Value::as_str) else { return };
    if ENFORCED_FORMATS.contains(&format) {
        // Zod spells a format out as a pattern too, so the format can stand for it.
        if pattern_fault(keywords).is_some() {
            keywords.shift_remove("pattern");
        }
    } else if let Some(version @ 1..=8) = uuid_version(format) {
        keywords["format"] = "uuid".into();
        keywords.entry("pattern").or_insert(format!("^.{{14}}{version}...-[89ab]").into());
    } else {
        keywords.shift_remove("format");
    }
}

/// Pydantic has formats such as `uuid4`.
fn uuid_version(format: &str) -> Option<u8> {
    format.strip_prefix("uuid")?.parse().ok()
}

/// Drops the `anyOf` branches whose pattern cannot be enforced. A decimal, for one, may be a number
/// or a string with a look-ahead, and the number is enough. But if only `null` would remain, all
/// stay, so that the schema is refused and the value is not silently always `null`.
pub fn drop_unreadable_branches(keywords: &mut Keywords) {
    let Some(Value::Array(branches)) = keywords.get_mut("anyOf") else { return };
    branches.iter_mut().filter_map(Value::as_object_mut).for_each(restate_format);
    let is_readable = |branch: &Value| branch.as_object().and_then(pattern_fault).is_none();
    if branches.iter().any(|branch| is_readable(branch) && branch["type"] != "null") {
        branches.retain(is_readable);
    }
}

/// Turns a dictionary's `propertyNames` into `patternProperties`. Many dictionaries may refer to
/// one large rule, so the size of each copy is taken from `bytes_left`.
pub fn restate_key_rule(keywords: &mut Keywords, schema: &Value, bytes_left: &mut usize) {
    let rule = keywords.get("propertyNames").filter(|_| *bytes_left > 0);
    let Some(rule) = rule.map(|rule| resolved(rule, schema)) else { return };
    *bytes_left = bytes_left.saturating_sub(rule.to_string().len());
    let Some(mut rule) = rule.as_object().cloned() else { return };
    restate_format(&mut rule);
    rule.retain(|keyword, value| match keyword.as_str() {
        "type" => *value != "string",
        other => !is_annotation(other),
    });
    if !rule.is_empty() {
        let names_keys = ["properties", "patternProperties"]
            .iter()
            .any(|&keyword| keywords.contains_key(keyword));
        let Some(pattern) = key_pattern(&rule).filter(|_| !names_keys) else { return };
        let values = keywords.insert("additionalProperties".into(), false.into());
        let values = Keywords::from_iter([(pattern, values.unwrap_or(true.into()))]);
        keywords.insert("patternProperties".into(), values.into());
    }
    keywords.shift_remove("propertyNames");
}

fn key_pattern(rule: &Keywords) -> Option<String> {
    let has_only = |wanted: &[&str]| rule.keys().all(|keyword| wanted.contains(&&**keyword));
    if has_only(&["pattern", "format"]) {
        return rule.get("pattern")?.as_str().map(String::from);
    }
    if has_only(&["minLength", "maxLength"]) {
        let [least, most] = ["minLength", "maxLength"].map(|keyword| rule.get(keyword));
        let most = most.map(Value::to_string).unwrap_or_default();
        return Some(format!("^.{{{},{most}}}$", least.unwrap_or(&json!(0))));
    }
    let names = match (rule.get("const"), rule.get("enum")) {
        (Some(name), _) if rule.len() == 1 => std::slice::from_ref(name),
        (_, Some(Value::Array(names))) if rule.len() == 1 => names,
        _ => return None,
    };
    let spell = |name: &Value| regex_syntax::escape(name.as_str().unwrap_or(&name.to_string()));
    Some(format!("^(?:{})$", Vec::from_iter(names.iter().map(spell)).join("|")))
}
