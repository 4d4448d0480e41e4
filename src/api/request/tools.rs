//! `tools`, `tool_choice` and `parallel_tool_calls`. Chat and the Responses API spell them
//! differently, and each route takes both spellings.

use std::collections::BTreeSet;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::format::schema_bytes;
use super::take;
use crate::api::Settings;
use crate::api::error::{ApiError, parse};
use crate::prompt::Tool;

/// Four times OpenAI's limits.
const MOST_TOOLS: usize = 512;
const LONGEST_NAME: usize = 256;

/// All of a request's tools may be this many times as large as one schema.
const SCHEMAS_IN_ALL: u64 = 4;

/// The most calls in one answer, so that a small model's calls come to an end.
const MOST_CALLS: usize = 32;

#[derive(Default)]
pub struct Tools {
    /// Roughly the memory that the tools take.
    pub bytes: usize,
    declared: Vec<Tool>,
    mode: Mode,
    /// The names that `tool_choice` limits the model to.
    only: Option<BTreeSet<String>>,
    is_single: bool,
}

#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Mode {
    None,
    #[default]
    Auto,
    Required,
    #[serde(skip)]
    Named,
}

#[derive(Deserialize)]
#[serde(expecting = "a function")]
struct Function {
    name: String,
    description: Option<String>,
    parameters: Option<Map<String, Value>>,
    strict: Option<bool>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `mode` and `tools`")]
struct Allowed {
    mode: Mode,
    tools: Vec<Value>,
}

impl Tools {
    /// Takes its fields out of `body`.
    pub fn read(body: &mut Map<String, Value>, limits: &Settings) -> Result<Self, ApiError> {
        const PARALLEL: &str = "parallel_tool_calls";
        let is_parallel: Option<bool> = parse(take(body, PARALLEL), PARALLEL)?;
        let mut tools = Self { is_single: is_parallel == Some(false), ..Self::default() };
        tools.read_list(take(body, "tools"), limits)?;
        tools.read_choice(take(body, "tool_choice"))?;
        if tools.are_required() && tools.permitted().is_empty() {
            return Err(ApiError::against_rule(
                "tool_choice",
                "it asks for a call, and there is no tool of the `type` `function`",
            ));
        }
        Ok(tools)
    }

    pub fn are_required(&self) -> bool {
        matches!(self.mode, Mode::Required | Mode::Named)
    }

    pub fn are_forbidden(&self) -> bool {
        self.mode == Mode::None && !self.declared.is_empty()
    }

    /// The tools that the answer may call.
    pub fn permitted(&self) -> Vec<Tool> {
        let is_permitted = |tool: &&Tool| {
            self.mode != Mode::None
                && self.only.as_ref().is_none_or(|only| only.contains(&tool.name))
        };
        self.declared.iter().filter(is_permitted).cloned().collect()
    }

    pub fn most_calls(&self) -> usize {
        if self.is_single || self.mode == Mode::Named { 1 } else { MOST_CALLS }
    }

    /// The fields as the Responses API repeats them.
    pub fn repeated(&self) -> [(&'static str, Value); 3] {
        let tool = |Tool { name, description, parameters, is_strict }: &Tool| json!({"type": "function", "name": name, "description": description, "parameters": parameters, "strict": is_strict});
        let named = |name| json!({"type": "function", "name": name});
        let only = Vec::from_iter(self.only.iter().flatten().map(named));
        let choice = match (self.mode, &only[..]) {
            (Mode::Named, [tool]) => tool.clone(),
            (Mode::None, _) => json!("none"),
            (mode, _) => {
                let mode = if mode == Mode::Auto { "auto" } else { "required" };
                let limited = json!({"type": "allowed_tools", "mode": mode, "tools": only});
                if self.only.is_some() { limited } else { json!(mode) }
            }
        };
        [
            ("tools", self.declared.iter().map(tool).collect()),
            ("tool_choice", choice),
            ("parallel_tool_calls", json!(!self.is_single)),
        ]
    }

    fn read_list(&mut self, list: Value, limits: &Settings) -> Result<(), ApiError> {
        let most_bytes = limits.max_schema_size * SCHEMAS_IN_ALL;
        if list.to_string().len() as u64 > most_bytes.0 {
            return Err(ApiError::past_limit(
                "tools",
                format!("they are larger than {most_bytes}"),
            ));
        }
        let list = parse::<Option<Vec<Value>>>(list, "tools")?.unwrap_or_default();
        if list.len() > MOST_TOOLS {
            return Err(ApiError::past_limit("tools", format!("there are more than {MOST_TOOLS}")));
        }
        for (index, wire) in list.into_iter().enumerate().filter(|(_, wire)| !is_other_kind(wire)) {
            let path = format!("tools[{index}]");
            let Function { name, description, parameters, strict } = function(wire, &path)?;
            // Open WebUI sends a name twice if two tool servers share it, and runs the first.
            if self.has(&name) {
                continue;
            }
            let parameters = parameters.unwrap_or_default();
            self.bytes += schema_bytes(&parameters, &path, limits)?;
            self.bytes += description.as_ref().map_or(0, String::len);
            self.declared.push(Tool {
                name,
                description,
                parameters,
                is_strict: strict == Some(true),
            });
        }
        Ok(())
    }

    fn read_choice(&mut self, mut choice: Value) -> Result<(), ApiError> {
        const PARAM: &str = "tool_choice";
        let (mode, only) = if !choice.is_object() {
            self.mode = parse::<Option<Mode>>(choice, PARAM)?.unwrap_or_default();
            return Ok(());
        } else if choice["type"] == "allowed_tools" {
            let nested = choice["allowed_tools"].take();
            let Allowed { mode, mut tools } =
                parse(if nested.is_null() { choice } else { nested }, PARAM)?;
            tools.retain(|wire| !is_other_kind(wire));
            (mode, tools)
        } else {
            (Mode::Named, vec![choice])
        };
        let known_name = |wire| match function(wire, PARAM)?.name {
            name if self.has(&name) => Ok(name),
            name => Err(ApiError::invalid(PARAM, format!("`{name}` is not among the `tools`"))),
        };
        self.only = Some(only.into_iter().map(known_name).collect::<Result<_, _>>()?);
        self.mode = mode;
        Ok(())
    }

    fn has(&self, name: &str) -> bool {
        self.declared.iter().any(|tool| tool.name == name)
    }
}

/// Agents list tools such as `web_search` beside their functions, and those are never called. A
/// function whose `type` is mistyped is not taken for one.
fn is_other_kind(wire: &Value) -> bool {
    let is_like_function = wire.get("function").or(wire.get("parameters")).is_some();
    wire["type"].as_str().is_some_and(|kind| match kind {
        "function" => false,
        "tool_search" => true,
        _ => !is_like_function,
    })
}

/// A chat nests a function's fields under `function`, and the Responses API has them beside `type`.
fn function(mut wire: Value, path: &str) -> Result<Function, ApiError> {
    if wire["type"] != "function" {
        return Err(ApiError::against_rule(
            path,
            "this server calls only tools of the `type` `function`",
        ));
    }
    let function: Function = match wire["function"].take() {
        Value::Null => parse(wire, path)?,
        nested => parse(nested, &format!("{path}.function"))?,
    };
    let name = &function.name;
    let needs_escape = |letter: char| letter.is_control() || ['"', '\\'].contains(&letter);
    if name.is_empty() || name.len() > LONGEST_NAME || name.contains(needs_escape) {
        let rule =
            format!("a name has 1 to {LONGEST_NAME} bytes, with no quote, backslash or line break");
        return Err(ApiError::past_limit(path, rule));
    }
    Ok(function)
}
