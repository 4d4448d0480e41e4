//! The form that an answer's text has to take: JSON, one of some choices, or a match of a pattern.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::take;
use crate::api::body::{Extent, VALUE_BYTES};
use crate::api::error::{ApiError, parse};
use crate::api::{Settings, body};
use crate::grammar::{Grammars, Matcher, Values};

/// OpenAI's limit on a schema's name.
const LONGEST_NAME: usize = 64;

pub struct Format {
    /// Roughly its memory. The Responses API keeps it while the request is open, to repeat it.
    pub bytes: usize,
    param: &'static str,
    rule: Rule,
}

enum Rule {
    /// `json_object` has no name.
    Json {
        name: Option<String>,
        schema: Map<String, Value>,
    },
    Regex(String),
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a `type`")]
struct OpenAiFormat {
    #[serde(rename = "type")]
    kind: Kind,
    name: Option<String>,
    /// Chat nests the schema in here, and the Responses API puts it beside `type`.
    json_schema: Option<Named>,
    schema: Option<Map<String, Value>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Text,
    JsonObject,
    JsonSchema,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a `schema`")]
struct Named {
    schema: Option<Map<String, Value>>,
}

impl Format {
    /// Takes vLLM's field out of `body`. `format` is the value of OpenAI's field, whose name is
    /// `param`. Returns `None` for plain text.
    pub fn read(
        body: &mut Map<String, Value>,
        format: Value,
        param: &'static str,
        limits: &Settings,
    ) -> Result<Option<Self>, ApiError> {
        let mut rules = vllm_rules(body)?;
        rules.extend(openai_rule(format, param)?.map(|rule| (param, rule)));
        if let [(first, _), (second, _), ..] = rules[..] {
            return Err(ApiError::past_limit(
                first,
                format!("it cannot be combined with `{second}`"),
            ));
        }
        let Some((param, rule)) = rules.pop() else { return Ok(None) };
        let bytes = match &rule {
            Rule::Json { schema, .. } => schema_bytes(schema, param, limits)?,
            Rule::Regex(pattern) => schema_bytes(pattern, param, limits)?,
        };
        Ok(Some(Self { bytes, param, rule }))
    }

    /// The format as the Responses API repeats it, rebuilt from the parts whose size was checked.
    pub fn repeated(format: Option<&Self>) -> Value {
        match format.map(|format| &format.rule) {
            Some(Rule::Json { name: Some(name), schema }) => {
                json!({"type": "json_schema", "name": name, "schema": schema, "strict": true})
            }
            Some(Rule::Json { name: None, .. }) => json!({"type": "json_object"}),
            Some(Rule::Regex(_)) | None => json!({"type": "text"}),
        }
    }

    /// The schema that the client gave, if it gave one.
    pub fn schema(&self) -> Option<&Map<String, Value>> {
        match &self.rule {
            Rule::Json { name: Some(_), schema } => Some(schema),
            _ => None,
        }
    }

    pub fn compile(self, grammars: &Grammars, values: Values) -> Result<Matcher, ApiError> {
        let (noun, matcher) = match self.rule {
            Rule::Json { schema, .. } => ("schema", grammars.json(schema, values)),
            Rule::Regex(pattern) => ("pattern", grammars.regex(&pattern)),
        };
        matcher.map_err(|cause| {
            let refusal = format!("the {noun} cannot be enforced");
            ApiError::invalid(self.param, format!("{refusal}: {cause}")).logged_as(refusal)
        })
    }
}

fn openai_rule(format: Value, param: &str) -> Result<Option<Rule>, ApiError> {
    let Some(OpenAiFormat { kind, name, json_schema, schema }) = parse(format, param)? else {
        return Ok(None);
    };
    let name = matches!(kind, Kind::JsonSchema)
        .then(|| name.unwrap_or_default().chars().take(LONGEST_NAME).collect());
    let schema = match (kind, json_schema, schema) {
        (Kind::Text, ..) => return Ok(None),
        (Kind::JsonSchema, None, None) => {
            return Err(ApiError::past_limit(param, "`json_schema` needs a schema"));
        }
        (_, named, bare) => named.and_then(|named| named.schema).or(bare),
    };
    Ok(Some(Rule::Json { name, schema: schema.unwrap_or_else(any_object) }))
}

/// The rules in vLLM's `structured_outputs`.
fn vllm_rules(body: &mut Map<String, Value>) -> Result<Vec<(&'static str, Rule)>, ApiError> {
    const PARAM: &str = "structured_outputs";
    let structured: Option<Map<String, Value>> = parse(take(body, PARAM), PARAM)?;
    let given =
        structured.into_iter().flatten().filter(|(_, value)| !value.is_null() && *value != false);
    given.map(|(kind, value)| Ok((PARAM, vllm_rule(&kind, value, PARAM)?))).collect()
}

fn vllm_rule(kind: &str, value: Value, param: &str) -> Result<Rule, ApiError> {
    let named = |schema| Rule::Json { name: Some(String::new()), schema };
    match (kind, value) {
        ("regex", pattern) => parse(pattern, param).map(Rule::Regex),
        ("choice", choices) => {
            let choices: Vec<String> = parse(choices, param)?;
            if choices.is_empty() {
                return Err(ApiError::against_rule(param, "there must be at least one choice"));
            }
            let escaped = Vec::from_iter(choices.iter().map(|choice| regex_syntax::escape(choice)));
            Ok(Rule::Regex(format!("(?:{})", escaped.join("|"))))
        }
        ("json", schema) => parse(schema, param).map(named),
        ("json_object", _) => Ok(Rule::Json { name: None, schema: any_object() }),
        _ => Err(ApiError::against_rule(
            param,
            "this server takes `choice`, `regex`, `json` or `json_object` in it",
        )),
    }
}

fn any_object() -> Map<String, Value> {
    Map::from_iter([("type".into(), "object".into())])
}

/// Checks a schema against the limits, and returns roughly the memory that it takes.
pub fn schema_bytes(
    schema: &impl serde::Serialize,
    param: &str,
    Settings { max_schema_depth, max_schema_size, .. }: &Settings,
) -> Result<usize, ApiError> {
    let refuse = |cause: String| Err(ApiError::past_limit(param, format!("the schema {cause}")));
    let text = serde_json::to_vec(schema).unwrap_or_default();
    if text.len() as u64 > max_schema_size.0 {
        return refuse(format!("is larger than {max_schema_size}"));
    }
    let Extent { depth, values } = body::measure(&text);
    if depth > *max_schema_depth {
        return refuse(format!("is nested more than {max_schema_depth} deep"));
    }
    Ok(text.len() + values * VALUE_BYTES)
}
