//! The tools that a model may call, and how a call is spelt.

use serde_json::{Map, Value, json};

use super::Vocabulary;

/// A function that the client runs, when the model asks for it.
#[derive(Clone)]
pub struct Tool {
    /// The name has no character that JSON would escape.
    pub name: String,
    pub description: Option<String>,
    /// The schema of its arguments.
    pub parameters: Map<String, Value>,
    /// Whether a rule of that schema that cannot be enforced is an error. If not, it is left out.
    pub is_strict: bool,
}

/// A call that the model made earlier in the conversation.
#[derive(Clone)]
pub struct Call {
    pub name: String,
    /// A JSON object, unless the client sent text that does not parse as one.
    pub arguments: Value,
}

/// How a model writes a call. Several calls are separated by a line break.
#[derive(Clone, Copy)]
pub enum CallStyle {
    /// Qwen's, with each call between tags. The model knows to write `opener` when it wants a tool.
    Tagged { opener: u32, notation: Notation },
    /// For a model that was not trained to call tools, and so calls one only when a request forces
    /// it to. It writes JSON.
    Bare,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Notation {
    /// `{"name": "NAME", "arguments": {…}}`
    Json,
    /// Qwen3.5's: `<function=NAME>`, with a `<parameter=KEY>` element for each argument.
    Xml,
}

impl Tool {
    /// The tool's definition, in the form that chat templates expect.
    pub(super) fn definition(&self) -> Value {
        let mut function = json!({"name": self.name});
        if let Some(description) = &self.description {
            function["description"] = json!(description);
        }
        if !self.parameters.is_empty() {
            function["parameters"] = json!(self.parameters);
        }
        function
    }
}

impl CallStyle {
    pub const BEFORE_NAME: &str = r#"{"name": ""#;
    pub const BEFORE_ARGUMENTS: &str = r#"", "arguments": "#;

    pub(super) fn of(vocabulary: &Vocabulary, notation: Notation) -> Self {
        match vocabulary.single_token("<tool_call>") {
            Some(opener) => Self::Tagged { opener, notation },
            None => Self::Bare,
        }
    }

    pub fn notation(self) -> Notation {
        match self {
            Self::Tagged { notation, .. } => notation,
            Self::Bare => Notation::Json,
        }
    }

    /// The text before a call, and after it.
    pub fn tags(self) -> [&'static str; 2] {
        match self {
            Self::Tagged { .. } => ["<tool_call>\n", "\n</tool_call>"],
            Self::Bare => ["", ""],
        }
    }

    /// A whole call in JSON notation, with this style's tags around it.
    pub(super) fn spell(self, name: &str, arguments: &str) -> String {
        let [open, close] = self.tags();
        [open, Self::BEFORE_NAME, name, Self::BEFORE_ARGUMENTS, arguments, "}", close].concat()
    }
}
