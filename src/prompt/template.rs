//! Renders a checkpoint's chat template, keeping users' text apart from the template's own.

use anyhow::Context;
use minijinja::value::Kwargs;
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Map, Value, json};

use super::dialogue::{Abilities, Dialogue, Part, Turn};
use super::spaced_json::spaced_json;
use super::thought::{self, ENABLE_THINKING};
use super::{Call, CallStyle, Content, Message, Notation, PromptError, Role, Tool};

const NAME: &str = "chat_template";

/// The variables that a request cannot set.
const RESERVED: [&str; 5] =
    ["messages", "tools", "add_generation_prompt", "bos_token", "eos_token"];

pub struct ChatTemplate {
    environment: Environment<'static>,
    /// The markers that go before and after users' text while it is rendered. They are random, so
    /// nobody can type them, and have no letters, so filters that change case leave them whole.
    fences: [String; 2],
}

#[derive(Debug, PartialEq)]
pub enum Piece {
    /// From the template. Special tokens count here.
    Markup(String),
    /// From a message. It is plain text, whatever it spells.
    Text(String),
}

impl ChatTemplate {
    pub fn new(source: &str, bos_token: &str, eos_token: &str) -> anyhow::Result<Self> {
        // The settings and helpers that transformers renders with.
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| {
            Err::<(), _>(Error::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_filter("tojson", to_json);
        environment.add_global("bos_token", bos_token);
        environment.add_global("eos_token", eos_token);
        environment
            .add_template_owned(NAME, without_generation_tags(&source.replace("\r\n", "\n")))
            .context("the chat template is invalid")?;
        let fence = |_| format!("\u{FDD0}{}\u{FDD1}", rand::random::<u128>());
        Ok(Self { environment, fences: std::array::from_fn(fence) })
    }

    /// Finds what this template shows, by rendering a few conversations and searching the result.
    pub(super) fn abilities(&self) -> Abilities {
        const SAID: &str = "31415926";
        const TAGGED: CallStyle = CallStyle::Tagged { opener: 0, notation: Notation::Json };
        let shows = |messages: &[Message], wanted: &str| {
            let dialogue = Dialogue::new(messages, Abilities::ALL, TAGGED);
            let pieces = self.render(&dialogue).unwrap_or_default();
            let text = pieces.iter().map(|(Piece::Markup(text) | Piece::Text(text))| &**text);
            String::from_iter(text).contains(wanted)
        };
        let says = |role, text: &str| Message { role, content: vec![Content::Text(text.into())] };
        let user = || says(Role::User, "Hi");
        let later = [user(), says(Role::Assistant, "Hi"), says(Role::System, SAID), user()];

        let tool = Tool {
            name: "a".into(),
            description: Some(SAID.into()),
            parameters: Default::default(),
            is_strict: false,
        };
        let call = Call { name: "a".into(), arguments: json!({}) };
        let content = vec![Content::Call(call), Content::Tools(vec![tool])];
        let tool_use = [user(), Message { role: Role::Assistant, content }, says(Role::Tool, "Hi")];
        let spellings = [
            (Notation::Json, &*TAGGED.spell("a", "{}")),
            (Notation::Xml, "<tool_call>\n<function=a>\n</function>\n</tool_call>"),
        ];
        let shown = spellings.iter().find(|(_, call)| shows(&tool_use, call));
        Abilities {
            first_system_message: shows(&[says(Role::System, SAID), user()], SAID),
            later_system_messages: shows(&later, SAID),
            tools: shown.map(|&(notation, _)| notation).filter(|_| shows(&tool_use, SAID)),
        }
    }

    pub(super) fn render(&self, dialogue: &Dialogue) -> Result<Vec<Piece>, PromptError> {
        let variables = self.variables(dialogue);
        let rendered = (self.environment.get_template(NAME))
            .and_then(|template| template.render(&variables))
            .map_err(|error| PromptError::Template(describe(&error)))?;
        let mut pieces = self.unfence(&rendered).ok_or_else(|| {
            PromptError::Template("it cuts a message's text, which is not supported".into())
        })?;
        if variables[ENABLE_THINKING] == false {
            thought::close(&mut pieces);
        }
        Ok(pieces)
    }

    fn variables(&self, dialogue: &Dialogue) -> Value {
        let mut variables = match dialogue.variables {
            Some(given) => self.fence_variables(given),
            None => json!({ENABLE_THINKING: false}),
        };
        variables["add_generation_prompt"] = true.into();
        variables["messages"] = dialogue.turns.iter().map(|turn| self.message(turn)).collect();
        // Some templates only ask whether `tools` is defined.
        if !dialogue.tools.is_empty() {
            let tools = dialogue.tools.iter().map(|tool| self.function(&tool.definition()));
            variables["tools"] = tools.collect();
        }
        variables
    }

    fn fence_variables(&self, given: &Map<String, Value>) -> Value {
        let fence = |value: &Value| match value.as_str() {
            Some(text) if is_word(text) => value.clone(),
            _ => self.fence_all(value),
        };
        let allowed = given.iter().filter(|(name, _)| !RESERVED.contains(&name.as_str()));
        allowed.map(|(name, value)| (name.clone(), fence(value))).collect()
    }

    fn message(&self, turn: &Turn) -> Value {
        // Templates cut earlier answers at a thought's tags, so there those stay outside the fences.
        let exposed = if turn.role == Role::Assistant { &thought::TAGS[..] } else { &[] };
        let mut parts = Vec::from_iter(turn.parts.iter().map(|part| self.part(part, exposed)));
        // Templates read a message's first part without checking that there is one.
        if parts.is_empty() {
            parts.push(self.part(&Part::Markup(""), &[]));
        }
        let mut message = json!({"role": turn.role, "content": parts});
        if let Some(thought) = turn.thought {
            message["reasoning_content"] = self.fence(thought, &[]).into();
        }
        if turn.calls.is_empty() {
            return message;
        }
        // A template would put a line between an empty part and the first call.
        if turn.is_silent() {
            message["content"] = "".into();
        }
        let calls =
            turn.calls.iter().map(|call| json!({"name": call.name, "arguments": call.arguments}));
        message["tool_calls"] = calls.map(|call| self.function(&call)).collect();
        message
    }

    fn part(&self, part: &Part, exposed: &[&str]) -> Value {
        match part {
            Part::Text(text) => json!({"type": "text", "text": self.fence(text, exposed)}),
            Part::Markup(text) => json!({"type": "text", "text": text}),
            Part::Image => json!({"type": "image"}),
        }
    }

    fn function(&self, fields: &Value) -> Value {
        json!({"type": "function", "function": self.fence_all(fields)})
    }

    fn fence_all(&self, value: &Value) -> Value {
        let key = |key: &String| if is_word(key) { key.clone() } else { self.fence(key, &[]) };
        match value {
            Value::String(text) => self.fence(text, &[]).into(),
            Value::Array(items) => items.iter().map(|item| self.fence_all(item)).collect(),
            Value::Object(fields) => {
                fields.iter().map(|(name, field)| (key(name), self.fence_all(field))).collect()
            }
            other => other.clone(),
        }
    }

    fn fence(&self, text: &str, exposed: &[&str]) -> String {
        if let [tag, rest @ ..] = exposed {
            return Vec::from_iter(text.split(tag).map(|text| self.fence(text, rest))).join(tag);
        }
        // Outer white space stays outside too, where a template can still trim it.
        let core = text.trim();
        let [open, close] = &self.fences;
        let (before, rest) = text.split_at(text.len() - text.trim_start().len());
        match core {
            "" => text.into(),
            _ => format!("{before}{open}{core}{close}{}", &rest[core.len()..]),
        }
    }

    /// `None` if a fence has lost its partner, since text could then pass for markup.
    fn unfence(&self, rendered: &str) -> Option<Vec<Piece>> {
        let [open, close] = &self.fences;
        let markup = |text: &str| (!text.contains(close)).then(|| Piece::Markup(text.into()));
        let mut stretches = rendered.split(open);
        let mut pieces = vec![markup(stretches.next()?)?];
        for stretch in stretches {
            let (text, after) = stretch.split_once(close)?;
            pieces.extend([Piece::Text(text.into()), markup(after)?]);
        }
        Some(pieces)
    }
}

/// What went wrong, which is often the template's own refusal, and the template's line.
fn describe(error: &Error) -> String {
    let cause = error.detail().map_or_else(|| error.kind().to_string(), String::from);
    match error.line() {
        Some(line) => format!("{cause} (line {line})"),
        None => cause,
    }
}

/// Plain words are left unfenced, so that a template can compare them or use them as keys. That is
/// safe, because no special token is a plain word.
fn is_word(text: &str) -> bool {
    text.chars().all(|letter| letter.is_ascii_alphanumeric())
}

/// Transformers' form of the filter. Jinja's own escapes HTML, and leaves out the spaces.
fn to_json(
    value: minijinja::Value,
    indent: Option<minijinja::Value>,
    options: Kwargs,
) -> Result<minijinja::Value, Error> {
    if indent.is_some() || options.has("indent") {
        return minijinja::filters::tojson(&value, indent, options);
    }
    let invalid =
        |error: serde_json::Error| Error::new(ErrorKind::InvalidOperation, error.to_string());
    spaced_json(&value).map(Into::into).map_err(invalid)
}

/// Transformers marks the assistant's text with a tag of its own, which matters only in training.
fn without_generation_tags(source: &str) -> String {
    let tag = |rest: &str| match rest.split("%}").next().map(|tag| tag.trim_matches(['-', ' '])) {
        Some("generation") => rest.replacen("generation", "if true", 1),
        Some("endgeneration") => rest.replacen("endgeneration", "endif", 1),
        _ => rest.into(),
    };
    source.split("{%").map(tag).collect::<Vec<_>>().join("{%")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(source: &str, text: &str) -> Result<Vec<Piece>, PromptError> {
        let message = Message { role: Role::Assistant, content: vec![Content::Text(text.into())] };
        let template = ChatTemplate::new(source, "<s>", "</s>").unwrap();
        template.render(&Dialogue::new(&[message], Abilities::ALL, CallStyle::Bare))
    }

    #[test]
    fn text_stays_apart_through_filters() {
        let source =
            "{{ bos_token }}{{ messages[0].content[0].text.strip() | upper }}{{ eos_token }}";
        let expected = [
            Piece::Markup("<s>".into()),
            Piece::Text("A {{ 1 }}".into()),
            Piece::Markup("</s>".into()),
        ];
        assert_eq!(render(source, " a {{ 1 }}\n").unwrap(), expected);
    }

    #[test]
    fn a_template_may_cut_at_a_thought_and_nowhere_else() {
        let cut =
            |at| format!("[{{{{ messages[0].content[0].text.split('{at}')[-1].lstrip() }}}}]");
        let expected =
            [Piece::Markup("[".into()), Piece::Text("<s> b".into()), Piece::Markup("]".into())];
        assert_eq!(render(&cut("</think>"), "<think>a</think>\n<s> b").unwrap(), expected);
        assert!(render(&cut(";"), "a;<s> b").is_err());
    }

    /// As in Jinja itself. A checkout on Windows gives a template such line ends.
    #[test]
    fn a_templates_line_ends_become_line_feeds() {
        assert_eq!(render("a\r\n{{ 'b\r\n' }}", "").unwrap(), [Piece::Markup("a\nb\n".into())]);
    }

    #[test]
    fn a_templates_own_refusal_is_passed_on() {
        let error = render("{{ raise_exception('Roles must alternate') }}", "a").unwrap_err();
        assert!(error.to_string().contains("Roles must alternate"), "{error}");
    }
}
