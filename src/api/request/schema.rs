//! The JSON that an answer has to be.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::api::body::Extent;
use crate::api::error::{ApiError, parse};
use crate::api::{Settings, body};
use crate::engine::{Grammar, Grammars};

/// OpenAI's limit.
const LONGEST_NAME: usize = 64;

/// About what one parsed JSON value takes, beyond its text.
const VALUE_BYTES: usize = 100;

pub struct Schema {
    /// About what it takes in memory. A response may hold it as long as its request is open.
    pub bytes: usize,
    param: &'static str,
    keywords: Map<String, Value>,
    /// `None` for `json_object`.
    name: Option<String>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a `type`")]
struct Format {
    #[serde(rename = "type")]
    kind: Kind,
    name: Option<String>,
    /// Chat puts the schema in here, and the Responses API beside the type.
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

impl Schema {
    /// `None` for plain text.
    pub fn read(
        format: Value,
        param: &'static str,
        limits: &Settings,
    ) -> Result<Option<Self>, ApiError> {
        let refuse = |cause: &str| ApiError::past_limit(param, cause);
        let Some(Format { kind, name, json_schema, schema }) = parse(format, param)? else {
            return Ok(None);
        };
        let name = matches!(kind, Kind::JsonSchema)
            .then(|| name.unwrap_or_default().chars().take(LONGEST_NAME).collect());
        let any_object = || Map::from_iter([("type".into(), "object".into())]);
        let keywords = match (kind, json_schema, schema) {
            (Kind::Text, ..) => return Ok(None),
            (Kind::JsonSchema, None, None) => return Err(refuse("`json_schema` needs a schema")),
            (_, named, bare) => {
                named.and_then(|named| named.schema).or(bare).unwrap_or_else(any_object)
            }
        };
        let Settings { max_schema_depth, max_schema_size, .. } = limits;
        let text = serde_json::to_vec(&keywords).unwrap_or_default();
        if text.len() as u64 > max_schema_size.0 {
            return Err(refuse(&format!("the schema is larger than {max_schema_size}")));
        }
        let Extent { depth, values } = body::measure(&text);
        if depth > *max_schema_depth {
            return Err(refuse(&format!("the schema is nested more than {max_schema_depth} deep")));
        }
        Ok(Some(Self { bytes: text.len() + values * VALUE_BYTES, param, keywords, name }))
    }

    /// As the Responses API repeats it. Only what has been checked for size is kept.
    pub fn as_format(&self) -> Value {
        match &self.name {
            Some(name) => {
                json!({"type": "json_schema", "name": name, "schema": self.keywords, "strict": true})
            }
            None => json!({"type": "json_object"}),
        }
    }

    pub fn compile(self, grammars: &Grammars) -> Result<Grammar, ApiError> {
        let refuse = |error: anyhow::Error| {
            // The library's own advice names an option that clients cannot set.
            let cause = match error.to_string() {
                text if text.contains("coerce_one_of") => {
                    "the branches of a `oneOf` may overlap. Use `anyOf`".into()
                }
                text => text,
            };
            ApiError::invalid(self.param, format!("the schema cannot be enforced: {cause}"))
                .logged_as("the schema cannot be enforced")
        };
        grammars.compile(self.keywords).map_err(refuse)
    }
}
