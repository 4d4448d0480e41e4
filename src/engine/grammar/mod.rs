//! Keeps an answer to a JSON schema, token by token.

mod optional;

use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow, ensure};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{JsonCompileOptions, Matcher, ParserFactory};
use serde_json::{Map, Value};

use crate::prompt::Vocabulary;

/// Any of a run of optional properties may come next, and weighing them takes time by the square of
/// their number. At this many, a token can cost the whole batch about 30 ms.
const MOST_OPTIONAL: usize = 1000;

/// The parser has four items for each of those, and a few for what is around them.
const MOST_PARSER_ITEMS: usize = 5 * MOST_OPTIONAL;

/// The library counts only its lexer's memory. A grammar was measured to take about this many times
/// that, and this much for each distinct key or value.
const LEXER_SHARE: usize = 4;
const LEXEME_BYTES: usize = 2500;

pub struct Grammars {
    vocabulary: Arc<Vocabulary>,
    /// Made on first use, since it indexes the whole vocabulary.
    factory: OnceLock<Result<ParserFactory>>,
}

/// A place in an answer's JSON.
#[derive(Clone)]
pub struct Grammar {
    matcher: Matcher,
    /// The tokens that may come next. The end of the turn is one once the JSON is whole.
    allowed: SimpleVob,
    bytes: usize,
}

impl Grammars {
    pub fn new(vocabulary: Arc<Vocabulary>) -> Self {
        Self { vocabulary, factory: OnceLock::new() }
    }

    pub fn compile(&self, schema: Map<String, Value>) -> Result<Grammar> {
        let factory = self.factory.get_or_init(|| factory(&self.vocabulary));
        let factory = factory.as_ref().map_err(|error| anyhow!("{error}"))?;
        // Where it is free to, a small model can write white space until its tokens run out.
        let spacing = JsonCompileOptions {
            item_separator: ", ".into(),
            key_separator: ": ".into(),
            whitespace_flexible: false,
            ..JsonCompileOptions::default()
        };
        let mut schema = Value::Object(schema);
        let optional = optional::most_in_a_row(&schema);
        ensure!(
            optional <= MOST_OPTIONAL,
            "it has {optional} optional properties in a row, and the limit is {MOST_OPTIONAL}"
        );
        spacing.apply_to(&mut schema);
        let parser = factory.create_parser(TopLevelGrammar::from_json_schema(schema))?;
        let lexemes = parser.parser.grammar().lexer_spec().lexemes.len();
        let bytes = LEXER_SHARE * parser.parser.lexer_stats().num_bytes + LEXEME_BYTES * lexemes;
        let mut matcher = Matcher::new(Ok(parser));
        Ok(Grammar { allowed: matcher.compute_mask_or_eos()?, matcher, bytes })
    }
}

fn factory(vocabulary: &Vocabulary) -> Result<ParserFactory> {
    let spelling = |token| match vocabulary.is_special(token) {
        true => [&[TokTrie::SPECIAL_TOKEN_MARKER], vocabulary.bytes(token)].concat(),
        false => vocabulary.bytes(token).into(),
    };
    let (count, ends) = (vocabulary.len() as u32, &vocabulary.turn_ends);
    let trie =
        TokTrie::from(&TokRxInfo::new(count, ends[0]), &Vec::from_iter((0..count).map(spelling)));
    let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(ends)));
    let mut factory = ParserFactory::new_simple(&tokens)?;
    // Its log and its long errors would quote the schema and the answer.
    factory.quiet().limits_mut().verbose_errors = false;
    factory.limits_mut().max_items_in_row = MOST_PARSER_ITEMS;
    Ok(factory)
}

impl Grammar {
    /// About what it holds before any token.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// A bit for each token.
    pub fn allowed(&self) -> &[u32] {
        self.allowed.as_slice()
    }

    /// Fails if finding the next tokens takes too much work, which would hold up the whole batch.
    pub fn advance(&mut self, token: u32) -> Result<()> {
        self.matcher.consume_token(token)?;
        self.allowed = self.matcher.compute_mask_or_eos()?;
        Ok(())
    }
}
