//! Messages in the form that one chat template can render. Templates drop what they do not know
//! without a word, so such things are put as plain text, in turns that the template does know.

use std::borrow::Cow;

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::spaced_json::spaced_json;
use super::{Call, CallStyle, Content, Message, Notation, Role, Tool};

pub struct Dialogue<'a> {
    pub turns: Vec<Turn<'a>>,
    /// The tools for the template to describe. It is empty if a turn's text describes them.
    pub tools: &'a [Tool],
    pub variables: Option<&'a Map<String, Value>>,
}

pub struct Turn<'a> {
    pub role: Role,
    pub parts: Vec<Part<'a>>,
    pub calls: Vec<Cow<'a, Call>>,
    pub thought: Option<&'a str>,
}

pub enum Part<'a> {
    Text(Cow<'a, str>),
    /// Our own text, in which tags count.
    Markup(&'static str),
    Image,
}

/// What a template renders.
#[derive(Clone, Copy)]
pub struct Abilities {
    pub first_system_message: bool,
    pub later_system_messages: bool,
    /// How the template spells calls. `None` unless it renders both tools and tagged calls.
    pub tools: Option<Notation>,
}

impl Abilities {
    pub const ALL: Self = Self {
        first_system_message: true,
        later_system_messages: true,
        tools: Some(Notation::Json),
    };
}

impl<'a> Dialogue<'a> {
    pub fn new(messages: &'a [Message], abilities: Abilities, style: CallStyle) -> Self {
        let mut dialogue = Self { turns: Vec::new(), tools: &[], variables: None };
        let mut schema = None;
        for Message { role, content } in messages {
            let mut turn = Turn::empty(*role);
            for part in content {
                match part {
                    Content::Text(text) => turn.parts.push(Part::Text(text.into())),
                    Content::Image(..) => turn.parts.push(Part::Image),
                    Content::Call(call) => turn.calls.push(renderable(call, style.notation())),
                    Content::Tools(tools) => dialogue.tools = tools,
                    Content::Schema(shown) => schema = Some(shown),
                    Content::Thought(thought) => turn.thought = Some(thought),
                    Content::Variables(variables) => dialogue.variables = Some(variables),
                }
            }
            dialogue.turns.push(turn);
        }
        if !(abilities.tools.is_some() && matches!(style, CallStyle::Tagged { .. })) {
            dialogue.spell_calls_and_results(style);
            dialogue.describe_tools(style);
        }
        dialogue.move_system_messages(abilities);
        if let Some(schema) = schema {
            let text = format!("Answer in JSON that fits this schema: {}", json(schema));
            dialogue.last_of_user().add("\n\n", text);
        }
        dialogue
    }

    /// A lower bound on the bytes of text in the rendered dialogue.
    pub fn least_bytes(&self) -> usize {
        let text = |part: &Part| match part {
            Part::Text(text) => text.len(),
            Part::Markup(_) | Part::Image => 0,
        };
        let parts: usize = self.turns.iter().flat_map(|turn| &turn.parts).map(text).sum();
        let calls = self.turns.iter().flat_map(|turn| &turn.calls);
        let calls: usize = calls.map(|call| call.name.len() + json(&call.arguments).len()).sum();
        let tools: usize = self.tools.iter().map(|tool| json(&tool.definition()).len()).sum();
        parts + calls + tools
    }

    fn spell_calls_and_results(&mut self, style: CallStyle) {
        let (before_result, after_result) = match style {
            CallStyle::Tagged { .. } => ("<tool_response>\n", Some("\n</tool_response>")),
            CallStyle::Bare => ("The result is: ", None),
        };
        for turn in &mut self.turns {
            for call in std::mem::take(&mut turn.calls) {
                turn.add_call(style, &call.name, &json(&call.arguments));
            }
            if turn.role == Role::Tool {
                turn.parts.insert(0, Part::Markup(before_result));
                turn.parts.extend(after_result.map(Part::Markup));
            }
        }
        self.give_to_user(|_, role| role == Role::Tool, "\n");
    }

    fn describe_tools(&mut self, style: CallStyle) {
        let tools = std::mem::take(&mut self.tools);
        if tools.is_empty() {
            return;
        }
        let list = Vec::from_iter(tools.iter().map(|tool| json(&tool.definition()))).join("\n");
        if let CallStyle::Bare = style {
            // The list goes before the question, or SmolVLM chooses among the tools by chance.
            let text = format!("Answer with a call in JSON. The functions are:\n{list}\n\n");
            let parts = &mut self.last_of_user().parts;
            let question = parts.iter().take_while(|part| matches!(part, Part::Image)).count();
            return parts.insert(question, Part::Text(text.into()));
        }
        let text = format!(
            "You can call these functions:\n<tools>\n{list}\n</tools>\n\n\
             Write each call like this, with its arguments as a JSON object:"
        );
        if self.turns.first().is_none_or(|turn| turn.role != Role::System) {
            self.turns.insert(0, Turn::empty(Role::System));
        }
        self.turns[0].add("\n\n", text);
        self.turns[0].add_call(style, "NAME", "ARGUMENTS");
    }

    fn move_system_messages(&mut self, abilities: Abilities) {
        if !abilities.later_system_messages {
            let opening = self.turns.iter().take_while(|turn| turn.role == Role::System).count();
            for turn in Vec::from_iter(self.turns.drain(opening.min(1)..opening)) {
                self.turns[0].join("\n\n", turn);
            }
        }
        let is_dropped = |index, role| match (role, index) {
            (Role::System, 0) => !abilities.first_system_message,
            (Role::System, _) => !abilities.later_system_messages,
            _ => false,
        };
        self.give_to_user(is_dropped, "\n\n");
    }

    /// Makes the turns that `is_given` picks the user's. Each is merged with any user's turn beside
    /// it, since some templates want roles to alternate.
    fn give_to_user(&mut self, is_given: impl Fn(usize, Role) -> bool, separator: &'static str) {
        let mut was_given = false;
        for (index, mut turn) in std::mem::take(&mut self.turns).into_iter().enumerate() {
            let is_given = is_given(index, turn.role);
            if is_given {
                turn.role = Role::User;
            }
            let joins = turn.role == Role::User && (is_given || was_given);
            match self.turns.last_mut() {
                Some(last) if joins && last.role == Role::User => last.join(separator, turn),
                _ => self.turns.push(turn),
            }
            was_given = is_given;
        }
    }

    /// The last turn, after adding a user's turn if the last is not one. Text that is put there
    /// leaves the earlier turns, and their pictures, in the prefix cache.
    fn last_of_user(&mut self) -> &mut Turn<'a> {
        if self.turns.last().is_none_or(|turn| turn.role != Role::User) {
            self.turns.push(Turn::empty(Role::User));
        }
        self.turns.last_mut().expect("one was added")
    }
}

impl Turn<'_> {
    fn empty(role: Role) -> Self {
        Self { role, parts: Vec::new(), calls: Vec::new(), thought: None }
    }

    pub fn is_silent(&self) -> bool {
        self.parts.iter().all(|part| matches!(part, Part::Text(text) if text.is_empty()))
    }

    fn add(&mut self, separator: &'static str, text: String) {
        self.join(
            separator,
            Self { parts: vec![Part::Text(text.into())], ..Self::empty(self.role) },
        );
    }

    fn add_call(&mut self, style: CallStyle, name: &str, arguments: &str) {
        let call = Part::Text(CallStyle::Bare.spell(name, arguments).into());
        let parts = match style.tags() {
            ["", ""] => vec![call],
            [open, close] => vec![Part::Markup(open), call, Part::Markup(close)],
        };
        self.join("\n", Self { parts, ..Self::empty(self.role) });
    }

    fn join(&mut self, separator: &'static str, next: Self) {
        if !self.is_silent() {
            self.parts.push(Part::Text(separator.into()));
        }
        self.parts.extend(next.parts);
    }
}

/// In XML each argument needs a name, so arguments that are not an object are wrapped in one.
fn renderable(call: &Call, notation: Notation) -> Cow<'_, Call> {
    if notation == Notation::Json || call.arguments.is_object() {
        return Cow::Borrowed(call);
    }
    Cow::Owned(Call { name: call.name.clone(), arguments: json!({"arguments": call.arguments}) })
}

fn json(value: &impl Serialize) -> String {
    spaced_json(value).expect("it was read from JSON")
}
