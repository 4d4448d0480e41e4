//! Restates a JSON schema, as Pydantic and Zod write it, in the keywords that llguidance enforces.

use std::collections::HashSet;

use percent_encoding::percent_decode_str;
use serde_json::{Map, Value, json};

use super::{strings, unions};

/// llguidance holds bounds as 64-bit integers. This is the largest float that fits one.
const LARGEST_BOUND: f64 = 9_223_372_036_854_774_784.0;

/// The limit on the total size of a schema's `propertyNames`, with their references followed.
const MOST_KEY_RULE_BYTES: usize = 64 << 10;

/// Bounds the work of requiring tags, since unions that refer to each other could ask for every tag
/// in every part. No real schema comes near.
const MOST_TAGGED: usize = 20_000;

const ANNOTATIONS: [&str; 11] = [
    "title",
    "description",
    "default",
    "examples",
    "example",
    "deprecated",
    "readOnly",
    "writeOnly",
    "$schema",
    "$id",
    "$comment",
];
const TYPES: [&str; 7] = ["null", "boolean", "integer", "number", "string", "array", "object"];
const MAPS_OF_SCHEMAS: [&str; 2] = ["properties", "patternProperties"];
const SCHEMAS_OR_LISTS: [&str; 7] =
    ["items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"];

/// These cannot be enforced token by token.
const UNENFORCEABLE: [&str; 12] = [
    "uniqueItems",
    "not",
    "if",
    "contains",
    "propertyNames",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
];

pub type Keywords = Map<String, Value>;

/// Why llguidance may still refuse a schema. Its own errors do not say where the cause is.
#[derive(Default)]
pub struct Obstacles {
    /// A message about the first keyword or pattern that cannot be enforced.
    pub keyword: Option<String>,
    /// The path of the first `oneOf` that remains. It is a cause only if its branches can overlap.
    pub one_of: Option<String>,
}

struct Restater<'a> {
    original: &'a Value,
    /// The JSON pointer of the part that is being visited.
    path: String,
    /// The parts that references lead to. A definition that nothing uses is left alone.
    referred: Vec<String>,
    /// Parts that are branches of a union, each with the tag that it must require.
    tagged: Vec<(String, String)>,
    key_rule_bytes_left: usize,
    is_strict: bool,
    obstacles: Obstacles,
}

/// Unless it `is_strict`, a pattern that cannot be enforced is left out.
pub fn restate(original: &Value, is_strict: bool) -> (Value, Obstacles) {
    let mut schema = original.clone();
    let mut restater = Restater {
        original,
        path: String::new(),
        referred: vec![String::new()],
        tagged: Vec::new(),
        key_rule_bytes_left: MOST_KEY_RULE_BYTES,
        is_strict,
        obstacles: Obstacles::default(),
    };
    let mut done = HashSet::new();
    while let Some(path) = restater.referred.pop() {
        if let Some(part) = schema.pointer_mut(&path).filter(|_| done.insert(path.clone())) {
            restater.path = path;
            restater.visit(part);
        }
    }
    let mut done = HashSet::new();
    while let Some((path, tag)) = restater.tagged.pop().filter(|_| done.len() < MOST_TAGGED) {
        let is_new = done.insert((path.clone(), tag.clone()));
        if let Some(branch) = schema.pointer_mut(&path).filter(|_| is_new) {
            unions::require(branch, &tag, &mut restater.tagged);
        }
    }
    (schema, restater.obstacles)
}

/// Leaves of an object's schema only what can always be enforced.
pub fn keep_names_and_types(schema: &mut Keywords) {
    schema.retain(|keyword, _| ["type", "properties", "required"].contains(&&**keyword));
    let properties = schema.get_mut("properties").and_then(Value::as_object_mut);
    for property in properties.into_iter().flat_map(Map::values_mut) {
        let kind = property["type"].as_str().filter(|kind| TYPES.contains(kind));
        *property = kind.map_or(json!({}), |kind| json!({"type": kind}));
    }
}

/// Whether a keyword only describes a value, and rules none out.
pub fn is_annotation(keyword: &str) -> bool {
    ANNOTATIONS.contains(&keyword) || keyword.starts_with("x-")
}

/// The JSON pointer of a part's `$ref`, if that stays within the schema.
pub fn reference(part: &Value) -> Option<String> {
    let pointer = part["$ref"].as_str()?.strip_prefix('#')?;
    Some(percent_decode_str(pointer).decode_utf8_lossy().into())
}

/// What a part refers to, or else the part itself.
pub fn resolved<'a>(part: &'a Value, schema: &'a Value) -> &'a Value {
    reference(part).and_then(|pointer| schema.pointer(&pointer)).unwrap_or(part)
}

impl Restater<'_> {
    fn visit(&mut self, part: &mut Value) {
        self.referred.extend(reference(part));
        let Value::Object(keywords) = part else { return };
        drop_idle_keywords(keywords);
        narrow_bounds(keywords);
        strings::restate_format(keywords);
        strings::restate_key_rule(keywords, self.original, &mut self.key_rule_bytes_left);
        strings::drop_unreadable_branches(keywords);
        self.tagged.extend(unions::restate_tagged(keywords, self.original));
        // Beside a recursive reference, llguidance takes these for rules that it cannot combine.
        keywords.retain(|keyword, _| keyword != "discriminator" && keyword != "deprecated");
        if self.is_strict {
            self.note_obstacles(keywords);
        } else if strings::pattern_fault(keywords).is_some() {
            keywords.shift_remove("pattern");
        }

        for (keyword, inner) in keywords {
            match inner {
                Value::Object(parts) if MAPS_OF_SCHEMAS.contains(&&**keyword) => {
                    parts
                        .iter_mut()
                        .for_each(|(name, child)| self.descend(&[keyword, name], child));
                }
                _ if !SCHEMAS_OR_LISTS.contains(&&**keyword) => {}
                Value::Array(parts) => {
                    for (index, child) in parts.iter_mut().enumerate() {
                        self.descend(&[keyword, &index.to_string()], child);
                    }
                }
                child => self.descend(&[keyword], child),
            }
        }
    }

    fn descend(&mut self, steps: &[&String], part: &mut Value) {
        let length = self.path.len();
        for step in steps {
            self.path += &format!("/{}", step.replace('~', "~0").replace('/', "~1"));
        }
        self.visit(part);
        self.path.truncate(length);
    }

    fn note_obstacles(&mut self, keywords: &Keywords) {
        let Self { path, obstacles, .. } = self;
        if keywords.contains_key("oneOf") {
            obstacles.one_of.get_or_insert_with(|| path.clone());
        }
        if let Some(keyword) = UNENFORCEABLE.iter().find(|&&keyword| keywords.contains_key(keyword))
        {
            let advice = "cannot be checked while the answer is written. Leave it out";
            obstacles.keyword.get_or_insert_with(|| format!("`{keyword}` at #{path} {advice}"));
        }
        if let Some(fault) = strings::pattern_fault(keywords) {
            obstacles.keyword.get_or_insert_with(|| format!("the `pattern` at #{path}: {fault}"));
        }
    }
}

/// Removes the keywords that rule nothing out, which llguidance would refuse all the same.
fn drop_idle_keywords(keywords: &mut Keywords) {
    let allows_all = |value: &Value| *value == true || *value == json!({});
    // Zod's way to say that nothing fits.
    if keywords.get("not").is_some_and(allows_all) {
        keywords.insert("not".into(), false.into());
        keywords.insert("enum".into(), json!([]));
    }
    let has = |name: &str| keywords.contains_key(name);
    let has_condition = has("if") && (has("then") || has("else"));
    let has_contains = has("contains");
    let most_items = keywords.get("maxItems").and_then(Value::as_u64);
    keywords.retain(|keyword, value| match keyword.as_str() {
        // Clients write `null` for a keyword that they leave out.
        _ if value.is_null() => keyword == "const",
        "uniqueItems" => *value == true && most_items.is_none_or(|most| most > 1),
        "not" => *value != false,
        "if" | "then" | "else" => has_condition,
        "minContains" | "maxContains" => has_contains,
        "dependencies" | "dependentRequired" | "dependentSchemas" => !allows_all(value),
        "unevaluatedItems" | "unevaluatedProperties" | "propertyNames" => !allows_all(value),
        "$dynamicAnchor" | "$recursiveAnchor" => false,
        _ => true,
    });
}

/// A narrower range is safe, since every answer in it fits the wider one.
fn narrow_bounds(keywords: &mut Keywords) {
    let sides = [
        ("minimum", -1.0),
        ("exclusiveMinimum", -1.0),
        ("maximum", 1.0),
        ("exclusiveMaximum", 1.0),
    ];
    for (keyword, sign) in sides {
        let bound = keywords.get(keyword).and_then(Value::as_f64);
        if bound.is_some_and(|bound| sign * bound > LARGEST_BOUND) {
            keywords[keyword] = json!(sign * LARGEST_BOUND);
        }
    }
}
