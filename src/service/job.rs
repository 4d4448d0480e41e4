//! What is to be answered, and how. Any fault in a job shows before the engine sees it.

use std::sync::Arc;

use super::asker::Asker;
use super::checker::Checker;
use super::{Answer, Catalog, Limit, OutOfRange, Service};
use crate::engine::{
    Beams, Event, Grammar, Method, Request, Sampling, Stopping, Ticket, most_unread,
};
use crate::methods::{Spec, Subject};
use crate::prompt::{
    Arrangement, Content, Detail, Message, Prompt, PromptError, RawPrompt, Role, ThoughtEnd,
};
use crate::steering::{Shift, looks_like_paper};
use crate::verify::{Action, Verify};

/// The most branches in one beam search, so that it leaves most of a step to other requests.
const MOST_BRANCHES: usize = 80;

/// Messages whose pictures have been read. It may be answered in several ways.
pub struct Conversation {
    messages: Vec<Message>,
    pub prompt: Arc<Prompt>,
    pub(super) pictures: Vec<Arc<Arrangement>>,
    thought_end: Option<ThoughtEnd>,
}

/// Preferences once they are settled, with what only a request can have.
pub struct Options {
    /// Text that the answer is to go on from.
    pub answer_start: Option<String>,
    /// With no picture, `shift`, `method` and `verify` have no effect.
    pub shift: Option<Shift>,
    /// Whether `shift` is left out if every picture is print on paper.
    pub spares_paper: bool,
    pub method: Option<Spec>,
    pub verify: Option<Verify>,
    pub cache_salt: Option<String>,
    pub choices: usize,
    pub beams: Option<Beams>,
    pub sampling: Sampling,
    pub grammar: Option<Grammar>,
    /// With none, an answer may fill the context, but ends if it only repeats itself.
    pub limit: Option<Limit>,
    pub detail: Detail,
    pub system_prompt: Option<String>,
}

impl Options {
    /// Whether each token is sent as it is made.
    pub fn is_paced(&self) -> bool {
        self.beams.is_none() && !self.rewrites()
    }

    fn rewrites(&self) -> bool {
        self.verify.as_ref().is_some_and(|verify| verify.action == Action::Rewrite)
    }

    /// How to read a picture whose own `detail` is this.
    pub fn detail_for(&self, own: Detail) -> Detail {
        if own == Detail::Auto { self.detail } else { own }
    }

    /// Fills in what the messages leave open.
    fn complete(&self, messages: &mut Vec<Message>) {
        for content in messages.iter_mut().flat_map(|message| &mut message.content) {
            if let Content::Image(_, detail) = content {
                *detail = self.detail_for(*detail);
            }
        }
        if let Some(text) = &self.system_prompt
            && messages.iter().all(|message| message.role != Role::System)
        {
            let content = vec![Content::Text(text.clone())];
            messages.insert(0, Message { role: Role::System, content });
        }
    }

    fn check_combination(&self) -> Result<(), Refusal> {
        let obstacles = [
            (self.method.is_some(), "a decoding method"),
            (
                self.grammar.as_ref().and_then(Grammar::allowed).is_some(),
                "a required call, a pattern or JSON output",
            ),
            (self.beams.is_some() && self.rewrites(), "beam search"),
        ];
        match obstacles.into_iter().find(|&(is_used, _)| is_used) {
            Some((_, obstacle)) if self.rewrites() => Err(Refusal::of(
                "verify",
                format!(
                    "`rewrite` goes on from the middle of an answer, which {obstacle} cannot. Use `mark`"
                ),
            )),
            Some((_, obstacle)) if self.answer_start.is_some() => Err(Refusal::of(
                "continue_final_message",
                format!("{obstacle} cannot go on from given text"),
            )),
            _ => Ok(()),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error(transparent)]
    Prompt(#[from] PromptError),
    #[error("{reason}")]
    Option { name: &'static str, reason: String },
}

impl From<OutOfRange> for Refusal {
    fn from(OutOfRange { name, rule }: OutOfRange) -> Self {
        Self::of(name, rule)
    }
}

impl Refusal {
    pub(super) fn of(name: &'static str, reason: impl ToString) -> Self {
        Self::Option { name, reason: reason.to_string() }
    }
}

/// A conversation with options that fit it. It lacks only a rule for when to stop.
pub struct Job {
    pub options: Options,
    pub prompt: Arc<Prompt>,
    service: Arc<Service>,
    answer_start: Vec<u32>,
    thought_end: Option<ThoughtEnd>,
    method: Option<Arc<dyn Method>>,
    checker: Option<Arc<Checker>>,
}

impl Service {
    pub fn read(
        &self,
        mut messages: Vec<Message>,
        options: &Options,
    ) -> Result<Conversation, PromptError> {
        options.complete(&mut messages);
        let (prompt, pictures) = self.prompter.with_pictures(&messages, "")?;
        let thought_end = ThoughtEnd::after(&prompt, &self.prompter.vocabulary);
        Ok(Conversation { messages, prompt: Arc::new(prompt), pictures, thought_end })
    }

    pub fn read_raw(&self, raw: RawPrompt) -> Result<Conversation, PromptError> {
        let prompt = Arc::new(self.prompter.raw(raw)?);
        Ok(Conversation { messages: Vec::new(), prompt, pictures: Vec::new(), thought_end: None })
    }

    pub fn prepare(
        self: &Arc<Self>,
        Conversation { messages, prompt, pictures, thought_end }: &Conversation,
        mut options: Options,
        catalog: &Arc<Catalog>,
    ) -> Result<Job, Refusal> {
        if prompt.tokens.is_empty() {
            return Err(PromptError::Empty.into());
        }
        if pictures.is_empty() {
            options.shift = None;
            options.method = None;
            options.verify = None;
        }
        let is_paper = |picture: &Arc<Arrangement>| looks_like_paper(picture.overview());
        if options.spares_paper && pictures.iter().all(is_paper) {
            options.shift = None;
        }
        options.check_combination()?;
        let prompter = &self.prompter;
        let subject = Subject { prompt, messages, prompter, seed: options.sampling.seed };
        let method = options.method.as_ref().map(|spec| catalog.methods.start(spec, &subject));
        let method = method.transpose()?;
        let each = method.as_ref().map_or(1, |method| method.branches_per_beam());
        if options.beams.is_some_and(|beams| beams.count * each > MOST_BRANCHES) {
            let limit = format!("`num_beams` times `candidates` must be at most {MOST_BRANCHES}");
            return Err(Refusal::of("decoding", limit));
        }
        let given = options.answer_start.as_deref();
        let answer_start = given.map(|text| prompter.answer_start(prompt, text)).transpose()?;
        let answer_start = answer_start.unwrap_or_default();
        let checker = |verify| {
            let asker = Asker::new(self, pictures, options.cache_salt.clone())?;
            Ok(Checker::new(asker, catalog, verify, given.unwrap_or_default()))
        };
        let checker = options.verify.as_ref().map(checker).transpose();
        let checker = checker.map_err(|error: PromptError| {
            Refusal::of("verify", format!("a question about a picture cannot be asked: {error}"))
        })?;
        Ok(Job {
            options,
            prompt: prompt.clone(),
            service: self.clone(),
            answer_start,
            thought_end: *thought_end,
            method,
            checker: checker.map(Arc::new),
        })
    }
}

impl Job {
    /// The tokens of the prompt and the answer start. They are always fewer than the context holds.
    pub fn given_tokens(&self) -> usize {
        self.prompt.tokens.len() + self.answer_start.len()
    }

    /// The most new tokens that the KV cache has room for.
    pub fn cache_room(&self) -> usize {
        let engine = &self.service.engine;
        let room = engine.longest_answer(&self.prompt, self.options.beams, self.method.as_deref());
        room.saturating_sub(self.answer_start.len())
    }

    /// The most new tokens that both the context and the KV cache have room for.
    pub fn room(&self) -> usize {
        self.cache_room().min(self.service.prompter.context_length - self.given_tokens())
    }

    /// The memory that the job holds until it is answered, as far as that depends on the request.
    pub fn bytes(&self, stopping: &Stopping) -> usize {
        let pixels: usize = self.prompt.tiles.iter().map(|tile| tile.pixels.len()).sum();
        let Options { choices, beams, sampling, shift, grammar, .. } = &self.options;
        // Each rewritten choice keeps its own request, and gives the engine a copy. Other choices
        // are made only when they start.
        let (requests, branches) = match self.options.rewrites() {
            true => (2 * choices, *choices),
            false => {
                (1, beams.map_or(*choices, |own| own.count).min(self.service.most_sequences()))
            }
        };
        // A branch has a copy of the tokens, and room to grow.
        let tokens = (2 * branches + 1) * self.given_tokens() * size_of::<u32>();
        let directions = shift.as_ref().map_or(0, Shift::bytes);
        let biases = requests * size_of_val(&*sampling.logit_bias);
        let grammar = grammar.as_ref().map_or(0, Grammar::bytes);
        pixels + tokens + directions + biases + grammar + self.unread_bytes(stopping)
    }

    /// The memory of the tokens that can be on their way to a slow reader.
    fn unread_bytes(&self, stopping: &Stopping) -> usize {
        let Options { choices, beams, sampling, .. } = &self.options;
        let most = match beams {
            // A search sends its answers whole.
            Some(_) => usize::MAX,
            None if self.options.rewrites() => choices * most_unread(1),
            None => most_unread(*choices),
        };
        let logprobs = sampling.top_logprobs.unwrap_or(0) * size_of::<(u32, f32)>();
        most.min(choices * stopping.max_tokens) * (size_of::<Event>() + logprobs)
    }

    /// The answer ends with its turn, or at its limit, which falls to what there is room for.
    pub fn stopping(&self) -> Stopping {
        Stopping {
            tokens: self.service.prompter.vocabulary.turn_ends.iter().copied().collect(),
            ends_loops: self.options.limit.is_none(),
            ..Stopping::after(self.limit().unwrap_or(usize::MAX).min(self.room()).max(1))
        }
    }

    fn limit(&self) -> Option<usize> {
        self.options.limit.and_then(Limit::tokens)
    }

    /// For a measurement, whose limit must not fall.
    pub fn check_room(&self) -> anyhow::Result<()> {
        let room = self.room();
        anyhow::ensure!(
            self.limit().unwrap_or(1) <= room,
            "there is room for only {room} tokens. Lower --max-tokens, or raise --kv-cache-size"
        );
        Ok(())
    }

    /// `stopping` must keep within [`Job::room`].
    pub fn start(self, stopping: Stopping, ticket: Ticket) -> Answer {
        let request = self.request(stopping, ticket);
        tracing::debug!("answering with {request}");
        let action = self.options.verify.map(|verify| verify.action);
        Answer::new(&self.service, request, action.zip(self.checker))
    }

    /// For a front end with no client.
    pub fn start_alone(self) -> Answer {
        let stopping = self.stopping();
        self.start(stopping, Arc::new(()))
    }

    fn request(&self, stopping: Stopping, ticket: Ticket) -> Request {
        let Options { shift, cache_salt, choices, beams, sampling, grammar, .. } = &self.options;
        Request {
            prompt: self.prompt.clone(),
            answer_start: self.answer_start.clone(),
            answer_id: None,
            shift: shift.clone(),
            method: self.method.clone(),
            cache_salt: cache_salt.clone(),
            choices: *choices,
            beams: *beams,
            sampling: sampling.clone(),
            stopping,
            thought_end: self.thought_end,
            grammar: grammar.clone(),
            ticket,
            is_follow_up: false,
        }
    }
}
