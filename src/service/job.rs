//! What is to be answered, and how. Any fault in a job shows before the engine sees it.

use std::sync::Arc;
use std::time::Instant;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::answer::{Running, Updates};
use super::calls::read_calls;
use super::check::{self, Asker, Checker, Rewriter, Treatment};
use super::restater::restate;
use super::{Answer, Catalog, Failure, Limit, Options, OutOfRange, Said, Service, Update};
use crate::engine::{Event, FinishReason, Method, Request, Stopping, Ticket, most_unread};
use crate::grammar::{Grammar, Outline, Thought};
use crate::methods::Subject;
use crate::prompt::{
    Arrangement, Content, Message, Prompt, PromptError, RawPrompt, Role, ThoughtEnd,
};
use crate::steering::Shift;

/// The most branches in one beam search, so that it leaves most of a step to other requests.
const MOST_BRANCHES: usize = 80;

/// Messages whose pictures have been read. It may be answered in several ways.
pub struct Conversation {
    messages: Vec<Message>,
    pub prompt: Arc<Prompt>,
    pub(super) pictures: Vec<Arc<Arrangement>>,
    pub(super) thought_end: Option<ThoughtEnd>,
}

impl Conversation {
    /// The text of the user's last message.
    fn question(&self) -> String {
        let last = self.messages.iter().rfind(|message| message.role == Role::User);
        let texts =
            last.into_iter().flat_map(|message| &message.content).filter_map(|part| match part {
                Content::Text(text) => Some(&**text),
                _ => None,
            });
        Vec::from_iter(texts).join("\n")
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
    checker: Option<Checker>,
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
        conversation: &Conversation,
        mut options: Options,
        catalog: &Arc<Catalog>,
    ) -> Result<Job, Refusal> {
        let Conversation { messages, prompt, pictures, thought_end } = conversation;
        if prompt.tokens.is_empty() {
            return Err(PromptError::Empty.into());
        }
        options.suit(pictures);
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
            let asker = Asker::new(self, conversation, options.cache_salt.clone())?;
            let subject = check::Subject {
                question: &conversation.question(),
                answer_start: given.unwrap_or_default(),
                choices: options.choices,
                grammar: options.grammar.clone(),
            };
            Ok(Checker::new(asker, catalog, verify, subject))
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
            checker,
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
                (1, beams.map_or(*choices, |beams| beams.count).min(self.service.most_sequences()))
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
    pub fn start(mut self, stopping: Stopping, ticket: Ticket) -> Answer {
        let Options { choices, grammar, .. } = &self.options;
        let (choices, grammar, treatment) = (*choices, grammar.clone(), self.options.treatment());
        let denies = self.options.rewrites()
            && self.answer_start.is_empty()
            && self.checker.as_ref().is_some_and(Checker::has_premises);
        let checker = self.take_checker(&ticket, !denies);
        let service = self.service.clone();
        let mut updates = match checker.clone().filter(|_| self.options.rewrites()) {
            Some(checker) if denies => self.deny_and_rewrite(stopping, ticket, checker),
            Some(checker) => {
                Rewriter::start(&service, self.request(stopping, ticket, &[]), checker)
            }
            None => Running::new(&service, self.request(stopping, ticket, &[])).updates(),
        };
        if let Some(grammar) = grammar {
            updates = restate(read_calls(updates, choices, grammar.signatures()), choices, grammar);
        }
        Answer::new(updates, choices, checker.zip(treatment))
    }

    /// The premises are judged first, so that the answer can begin by denying the doubted ones.
    fn deny_and_rewrite(
        self,
        stopping: Stopping,
        ticket: Ticket,
        checker: Arc<Checker>,
    ) -> Updates {
        let start = async move {
            let denials = checker.denials().await?;
            // Without room for them, the answer can only be marked.
            let opening = self.service.prompter.answer_start(&self.prompt, &denials);
            let request = self.request(stopping, ticket, &opening.unwrap_or_default());
            Ok::<_, Failure>(Rewriter::start(&self.service, request, checker))
        };
        stream::once(start).try_flatten().boxed()
    }

    /// Checks an answer that was made elsewhere, and generates nothing. The job must have a check.
    pub fn verify(mut self, given: Said, ticket: Ticket) -> Result<Answer, Refusal> {
        let calls = given.calls.iter().map(|call| &*call.arguments);
        let whole = String::from_iter(calls.chain([&*given.text]));
        self.service.prompter.answer_start(&self.prompt, &whole)?;
        let now = Instant::now();
        let said = Said { finish: Some(FinishReason::Stop), ..given };
        let update =
            Update { choice: 0, said, cached_tokens: 0, preemptions: 0, began: now, at: now };
        let check = self.take_checker(&ticket, false).zip(Some(Treatment::Mark));
        Ok(Answer::new(stream::iter([Ok(update)]).boxed(), 1, check))
    }

    /// `follows_answer` is whether the engine will have begun on the answer before any question.
    fn take_checker(&mut self, ticket: &Ticket, follows_answer: bool) -> Option<Arc<Checker>> {
        let mut checker = self.checker.take()?;
        checker.asker.ticket = ticket.clone();
        checker.asker.has_begun = follows_answer.into();
        Some(Arc::new(checker))
    }

    /// For a front end with no client.
    pub fn start_alone(self) -> Answer {
        let stopping = self.stopping();
        self.start(stopping, Arc::new(()))
    }

    fn request(&self, stopping: Stopping, ticket: Ticket, opening: &[u32]) -> Request {
        let Options { shift, cache_salt, choices, beams, sampling, grammar, .. } = &self.options;
        let tokens_left = self.options.thought_tokens;
        let thought = self.thought_end.map(|end| Thought { end, tokens_left });
        let request = Request {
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
            guide: Outline::guide(thought, opening, grammar.clone()),
            scores_start: false,
            ticket,
            goes_first: false,
            is_one_off: false,
        };
        tracing::debug!("answering with {request}");
        request
    }
}
