//! Compiles what an answer has to be into a [`Matcher`].

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use llguidance::toktrie::{TokEnv, TokRxInfo, TokTrie};
use llguidance::{JsonCompileOptions, ParserFactory};
use serde_json::{Value, json};

use super::digits::Digits;
use super::matcher::{JsonText, Matcher};
use super::openings::Openings;
use super::optional;
use super::schema::{self, Keywords, Obstacles};
use super::spelling::Speller;
use super::typed::{Typed, has_free_list};
use super::xml::{self, Signatures};
use crate::prompt::{CallStyle, Notation, Tool, Vocabulary};

/// Any of a run of optional properties may come next, and the time to check them grows with the
/// square of their number. At this many, a token can cost the whole batch about 30 ms.
const MOST_OPTIONAL: usize = 1000;

/// The parser has four items for each optional property, and a few for what is around them.
const MOST_PARSER_ITEMS: usize = 5 * MOST_OPTIONAL;

/// The most time to spend on finding which of many tools cannot be enforced.
const TIME_TO_BLAME: Duration = Duration::from_secs(2);

pub struct Grammars {
    vocabulary: Arc<Vocabulary>,
    /// Made on first use, since it covers the whole vocabulary.
    index: OnceLock<Result<Index>>,
}

/// How the model may write a date, a time or a number.
#[derive(Clone, Copy)]
pub enum Values {
    AsInSchema,
    /// For an answer about a picture. What is written must then be restated, by its [`Typed`].
    AsPrinted,
}

impl Values {
    fn allow_in(self, schema: &mut Keywords) -> Typed {
        match self {
            Self::AsInSchema => Typed::default(),
            Self::AsPrinted => Typed::loosen(schema),
        }
    }
}

struct Index {
    factory: ParserFactory,
    digits: Digits,
    openings: Openings,
}

impl Grammars {
    pub fn new(vocabulary: Arc<Vocabulary>) -> Self {
        Self { vocabulary, index: OnceLock::new() }
    }

    pub fn json(&self, schema: Keywords, values: Values) -> Result<Matcher> {
        self.json_matcher(schema, values, true)
    }

    fn json_matcher(
        &self,
        mut schema: Keywords,
        values: Values,
        is_strict: bool,
    ) -> Result<Matcher> {
        let json =
            JsonText { has_free_list: has_free_list(&schema), typed: values.allow_in(&mut schema) };
        let (grammar, obstacles) = json_grammar(schema, is_strict)?;
        let matcher = self.matcher(TopLevelGrammar::from_grammar(grammar), Some(Notation::Json));
        let mut matcher = matcher.map_err(|error| explain(error, obstacles))?;
        matcher.json = Some(json.into());
        Ok(matcher)
    }

    /// The whole answer must match.
    pub fn regex(&self, pattern: &str) -> Result<Matcher> {
        regex_syntax::ast::parse::Parser::new()
            .parse(&llguidance::regex_to_lark(pattern, ""))
            .map_err(|fault| anyhow!("{}", fault.kind()))?;
        let matcher = self.matcher(TopLevelGrammar::from_regex(pattern), None);
        matcher.map_err(|error| explain(error, Obstacles::default()))
    }

    /// A grammar for one call or more, up to `most`. Each may be of any of the tools.
    pub fn calls(
        &self,
        tools: &[Tool],
        style: CallStyle,
        most: usize,
        values: Values,
    ) -> Result<Matcher> {
        if let Ok(matcher) = self.calls_as_given(tools, style, most, values) {
            return Ok(matcher);
        }
        // The error does not say which tool is at fault, so each is tried alone.
        let alone =
            |tool: &Tool| self.json_matcher(arguments_schema(tool)?, values, tool.is_strict);
        let started = Instant::now();
        let mut tools = tools.to_vec();
        for tool in tools.iter_mut().take_while(|_| started.elapsed() < TIME_TO_BLAME) {
            let mut outcome = alone(tool);
            if outcome.is_err() && !tool.is_strict {
                schema::keep_names_and_types(&mut tool.parameters);
                outcome = alone(tool);
            }
            outcome.with_context(|| format!("the schema of `{}` cannot be enforced", tool.name))?;
        }
        let matcher = self.calls_as_given(&tools, style, most, values);
        matcher.map_err(|_| anyhow!("they are too complex to enforce together"))
    }

    fn calls_as_given(
        &self,
        tools: &[Tool],
        style: CallStyle,
        most: usize,
        values: Values,
    ) -> Result<Matcher> {
        let mut signatures = Signatures::default();
        let mut arguments = HashMap::new();
        let mut rules = Vec::new();
        let mut grammars = Vec::new();
        for (index, tool) in tools.iter().enumerate() {
            let mut schema = arguments_schema(tool)?;
            arguments.insert(tool.name.clone(), values.allow_in(&mut schema));
            let mut inner = Vec::new();
            let mut refer = |schema| {
                let name = format!("tool{index}_{}", inner.len());
                inner.push((name.clone(), schema));
                format!("@{name}")
            };
            rules.push(match style.notation() {
                Notation::Json => json_call(&tool.name, &refer(schema)),
                Notation::Xml => signatures.add(&tool.name, schema, refer),
            });
            for (name, schema) in inner {
                let (grammar, _) = json_grammar(schema, tool.is_strict)?;
                grammars.push(GrammarWithLexer { name: Some(name), ..grammar });
            }
        }
        grammars.insert(0, GrammarWithLexer::from_lark(calls_in_lark(&rules, style, most)));
        let grammar = TopLevelGrammar { grammars, max_tokens: None };
        let mut matcher = self.matcher(grammar, Some(style.notation()))?;
        matcher.signatures = (style.notation() == Notation::Xml).then(|| Arc::new(signatures));
        matcher.arguments = arguments.into();
        Ok(matcher)
    }

    /// A pattern has no `notation`.
    fn matcher(&self, grammar: TopLevelGrammar, notation: Option<Notation>) -> Result<Matcher> {
        let Index { factory, digits, openings } = self.index()?;
        Matcher::new(
            factory.create_parser(grammar)?,
            notation.is_some().then(|| digits.clone()),
            (notation == Some(Notation::Json)).then(|| openings.clone()),
        )
    }

    fn index(&self) -> Result<&Index> {
        let index = self.index.get_or_init(|| index(&self.vocabulary));
        index.as_ref().map_err(|error| anyhow!("{error}"))
    }
}

/// One tool's call in llguidance's notation, in which `arguments` names the grammar of its schema.
fn json_call(tool: &str, arguments: &str) -> String {
    let head = [CallStyle::BEFORE_NAME, tool, CallStyle::BEFORE_ARGUMENTS].concat();
    format!(r#"{} {arguments} "}}""#, json!(head))
}

/// The whole grammar, from the rule for each tool's call.
fn calls_in_lark(rules: &[String], style: CallStyle, most: usize) -> String {
    let [open, close] = style.tags().map(|tag| json!(tag));
    let any = rules.join(" | ");
    let call = if let CallStyle::Bare = style { any } else { format!("{open} ({any}) {close}") };
    // The answers of some models begin with a space.
    let space = if let CallStyle::Bare = style { r#"" "?"# } else { "" };
    let more = if most > 1 { &format!(r#"("\n" call){{0,{}}}"#, most - 1) } else { "" };
    format!("start: {space} call {more}\ncall: {call}\n{}", xml::TEXT_RULE)
}

fn arguments_schema(tool: &Tool) -> Result<Keywords> {
    let mut schema = tool.parameters.clone();
    schema.retain(|_, value| !value.is_null());
    let is_free_form = !schema.is_empty() && !schema.contains_key("properties");
    let kind = schema.entry("type").or_insert("object".into());
    ensure!(*kind == "object", "its `type` must be `object`");
    // A function fails on an argument that it does not have, though the schema may not say so.
    let ways_to_name_more = ["$ref", "allOf", "anyOf", "oneOf", "propertyNames", "minProperties"];
    let properties = schema.get("properties").unwrap_or(&Value::Null);
    let mut required = schema.get("required").and_then(Value::as_array).into_iter().flatten();
    let lists_all = required
        .all(|name| name.as_str().is_some_and(|name| !properties[name].is_null()))
        && !ways_to_name_more.iter().any(|&keyword| schema.contains_key(keyword));
    if lists_all && !is_free_form {
        schema.entry("additionalProperties").or_insert(false.into());
    }
    Ok(schema)
}

/// Unless it `is_strict`, rules that cannot be enforced are left out.
fn json_grammar(schema: Keywords, is_strict: bool) -> Result<(GrammarWithLexer, Obstacles)> {
    let (mut schema, obstacles) = schema::restate(&Value::Object(schema), is_strict);
    let optional = optional::most_in_a_row(&schema);
    ensure!(
        optional <= MOST_OPTIONAL,
        "it has {optional} optional properties in a row, and the limit is {MOST_OPTIONAL}"
    );
    // Spacing is fixed, since a small model can write white space until its tokens run out.
    let options = JsonCompileOptions {
        item_separator: ", ".into(),
        key_separator: ": ".into(),
        whitespace_flexible: false,
        lenient: !is_strict,
        coerce_one_of: !is_strict,
        ..JsonCompileOptions::default()
    };
    options.apply_to(&mut schema);
    Ok((GrammarWithLexer::from_json_schema(schema), obstacles))
}

/// Rewords llguidance's errors, which give no path and name its own options and states.
fn explain(error: anyhow::Error, obstacles: Obstacles) -> anyhow::Error {
    let text = error.to_string();
    if text.contains("coerce_one_of") {
        let path = obstacles.one_of.unwrap_or_default();
        anyhow!("the branches of the `oneOf` at #{path} may overlap. Use `anyOf`")
    } else if text.contains("NoExtension") {
        anyhow!("no answer fits it, as when it is nothing but a reference to itself")
    } else if text.contains("too big") || text.contains("fuel exhausted") {
        anyhow!("it is too large or too complex")
    } else {
        anyhow!(obstacles.keyword.unwrap_or(text))
    }
}

fn index(vocabulary: &Arc<Vocabulary>) -> Result<Index> {
    let spelling = |token| match vocabulary.is_special(token) {
        true => [&[TokTrie::SPECIAL_TOKEN_MARKER], vocabulary.bytes(token)].concat(),
        false => vocabulary.bytes(token).into(),
    };
    let count = vocabulary.len() as u32;
    let ends = &vocabulary.turn_ends;
    let trie =
        TokTrie::from(&TokRxInfo::new(count, ends[0]), &Vec::from_iter((0..count).map(spelling)));
    let digits = Digits::new(vocabulary, &trie.alloc_token_set());
    let openings = Openings::new(&trie);
    let trie = trie.with_eos_tokens(ends);
    let tokens: TokEnv = Arc::new(Speller { trie, vocabulary: vocabulary.clone() });
    let mut factory = ParserFactory::new_simple(&tokens)?;
    // llguidance's log and verbose errors would quote the schema and the answer.
    factory.quiet().limits_mut().verbose_errors = false;
    factory.limits_mut().max_items_in_row = MOST_PARSER_ITEMS;
    Ok(Index { factory, digits, openings })
}
