//! Keeps an answer to a JSON schema, token by token.

use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{JsonCompileOptions, Matcher, ParserFactory};
use serde_json::{Map, Value};

use crate::prompt::Vocabulary;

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
        spacing.apply_to(&mut schema);
        let parser = factory.create_parser(TopLevelGrammar::from_json_schema(schema))?;
        let mut matcher = Matcher::new(Ok(parser));
        Ok(Grammar { allowed: matcher.compute_mask_or_eos()?, matcher })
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
    Ok(factory)
}

impl Grammar {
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
