//! What is to be answered, and how. All that can be wrong with it shows before the engine sees it.

use std::sync::Arc;

use super::{Answer, Catalog, Service};
use crate::decoding::{Question, Spec};
use crate::engine::{Beams, Grammar, Method, Request, Sampling, Stopping, Ticket};
use crate::prompt::{Message, Prompt, PromptError};
use crate::steering::Shift;

/// So that one search leaves most of a step to others.
const MOST_BRANCHES: usize = 80;

/// Messages whose pictures have been read. It may be answered in several ways.
pub struct Conversation {
    messages: Vec<Message>,
    prompt: Arc<Prompt>,
}

pub struct Options {
    /// Text that the answer is to go on from.
    pub answer_start: Option<String>,
    /// With no picture, these two have no effect.
    pub shift: Option<Shift>,
    pub decoding: Option<Spec>,
    pub cache_salt: Option<String>,
    pub choices: usize,
    pub beams: Option<Beams>,
    pub sampling: Sampling,
    pub grammar: Option<Grammar>,
}

impl Options {
    /// One unsteered answer.
    pub const GREEDY: Self = Self {
        answer_start: None,
        shift: None,
        decoding: None,
        cache_salt: None,
        choices: 1,
        beams: None,
        sampling: Sampling::GREEDY,
        grammar: None,
    };
}

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error(transparent)]
    Prompt(#[from] PromptError),
    #[error("{reason}")]
    Option { name: &'static str, reason: String },
}

impl Refusal {
    fn of(name: &'static str, reason: impl ToString) -> Self {
        Self::Option { name, reason: reason.to_string() }
    }
}

/// A conversation with options that fit it. It lacks only a rule for when to stop.
pub struct Job {
    pub options: Options,
    pub prompt: Arc<Prompt>,
    pub(super) service: Arc<Service>,
    answer_start: Vec<u32>,
    method: Option<Arc<dyn Method>>,
}

impl Service {
    pub fn read(&self, messages: Vec<Message>) -> Result<Conversation, PromptError> {
        Ok(Conversation { prompt: Arc::new(self.prompter.prepare(&messages)?), messages })
    }

    pub fn prepare(
        self: &Arc<Self>,
        Conversation { messages, prompt }: &Conversation,
        mut options: Options,
        catalog: &Catalog,
    ) -> Result<Job, Refusal> {
        if prompt.tiles.is_empty() {
            (options.shift, options.decoding) = (None, None);
        }
        if options.decoding.is_some() && options.answer_start.is_some() {
            return Err(Refusal::of("decoding", "a method cannot go on from given text"));
        }
        if options.grammar.is_some() && options.answer_start.is_some() {
            let reason = "JSON output cannot go on from given text";
            return Err(Refusal::of("continue_final_message", reason));
        }
        let prompter = &self.prompter;
        let question = Question { prompt, messages, prompter, seed: options.sampling.seed };
        let method = options.decoding.as_ref().map(|spec| catalog.methods.start(spec, &question));
        let method = method.transpose()?;
        let each = method.as_ref().map_or(1, |method| method.branches_per_beam());
        if options.beams.is_some_and(|beams| beams.count * each > MOST_BRANCHES) {
            let limit = format!("`num_beams` times `candidates` must be at most {MOST_BRANCHES}");
            return Err(Refusal::of("decoding", limit));
        }
        let answer_start = match options.answer_start.take() {
            Some(text) => prompter.answer_start(prompt, &text)?,
            None => Vec::new(),
        };
        Ok(Job { options, prompt: prompt.clone(), service: self.clone(), answer_start, method })
    }
}

impl Job {
    /// All that come before the first new token. They are fewer than the context holds.
    pub fn given_tokens(&self) -> usize {
        self.prompt.tokens.len() + self.answer_start.len()
    }

    /// The most new tokens that the KV cache has room for.
    pub fn cache_room(&self) -> usize {
        let engine = &self.service.engine;
        let room = engine.room(&self.prompt, self.options.beams, self.method.as_deref());
        room.saturating_sub(self.answer_start.len())
    }

    /// `stopping` must keep within the context and [`Job::cache_room`].
    pub fn start(self, stopping: Stopping, ticket: Ticket) -> Answer {
        Answer::new(&self, self.request(stopping, ticket))
    }

    /// For a front end with no client: the answer ends with its turn, or after `max_tokens`.
    pub fn start_up_to(self, max_tokens: usize) -> anyhow::Result<Answer> {
        let prompter = &self.service.prompter;
        let room = self.cache_room().min(prompter.context_length - self.given_tokens());
        anyhow::ensure!(
            max_tokens <= room,
            "there is room for only {room} tokens. Lower --max-tokens, or raise --kv-cache-size"
        );
        let tokens = prompter.vocabulary.turn_ends.iter().copied().collect();
        Ok(self.start(Stopping { tokens, ..Stopping::after(max_tokens) }, Arc::new(())))
    }

    fn request(&self, stopping: Stopping, ticket: Ticket) -> Request {
        let Options { shift, cache_salt, choices, beams, sampling, grammar, .. } = &self.options;
        Request {
            prompt: self.prompt.clone(),
            answer_start: self.answer_start.clone(),
            shift: shift.clone(),
            method: self.method.clone(),
            cache_salt: cache_salt.clone(),
            choices: *choices,
            beams: *beams,
            sampling: sampling.clone(),
            stopping,
            grammar: grammar.clone(),
            ticket,
        }
    }
}
