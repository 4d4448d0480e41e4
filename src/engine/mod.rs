//! One thread that owns every sequence, and decides what each step computes.

mod answering;
mod drafts;
mod guide;
mod loops;
mod method;
mod pool;
mod sampler;
mod scheduler;
mod search;
mod sequence;
#[cfg(test)]
mod tests;
mod text;
mod transcript;
mod worker;

use std::fmt;
use std::sync::{Arc, OnceLock, mpsc as std_mpsc};
use std::time::Instant;

use tokio::sync::{mpsc, oneshot, watch};

use crate::executor::{Executor, Limits, SharedImageCache};
pub use crate::kernels::Logprobs;
use crate::prompt::{Prompt, Vocabulary};
use crate::steering::Shift;
pub use drafts::DraftCounts;
pub use guide::{Guide, Part};
pub use method::{Method, Output, Strand};
pub use sampler::Sampling;
pub use search::{BeamSearch, Beams, Next, Progress, Search};
pub use sequence::AnswerId;
pub use transcript::{FinishReason, Stopping, Token};
use worker::Worker;

#[derive(Clone)]
pub struct Request {
    pub prompt: Arc<Prompt>,
    /// Tokens that the answer is taken to have begun with. They follow the shift, and are not sent.
    /// A request with a method has none.
    pub answer_start: Vec<u32>,
    /// Requests with the same id reuse each other's cached answer blocks, as far as their tokens
    /// agree. So they must have the same prompt and shift, and no method or beams.
    pub answer_id: Option<AnswerId>,
    pub shift: Option<Shift>,
    pub method: Option<Arc<dyn Method>>,
    pub cache_salt: Option<String>,
    pub choices: usize,
    pub beams: Option<Beams>,
    pub sampling: Sampling,
    pub stopping: Stopping,
    /// It has been advanced past `answer_start`.
    pub guide: Option<Box<dyn Guide>>,
    /// Whether the first event has the log-probability of each token of `answer_start`. A request
    /// that does has no `answer_id`, since a cached token has no logits.
    pub scores_start: bool,
    pub ticket: Ticket,
    /// Whether an answer that has begun is waiting for it, so that it passes those that have not.
    pub goes_first: bool,
    /// Whether it is brief, and its prompt unlikely to come again. It then counts as a client of its
    /// own, and so does not add to its real client's share.
    pub is_one_off: bool,
}

/// Stands for one client. All the client's requests hold it, so it is dropped when the engine is
/// done with the last of them.
pub type Ticket = Arc<dyn Send + Sync>;

impl Request {
    /// One greedy answer.
    pub fn greedy(
        prompt: impl Into<Arc<Prompt>>,
        shift: Option<Shift>,
        stopping: Stopping,
    ) -> Self {
        Self {
            prompt: prompt.into(),
            answer_start: Vec::new(),
            answer_id: None,
            shift,
            method: None,
            cache_salt: None,
            choices: 1,
            beams: None,
            sampling: Sampling::GREEDY,
            stopping,
            guide: None,
            scores_start: false,
            ticket: Arc::new(()),
            goes_first: false,
            is_one_off: false,
        }
    }
}

/// What decides the answer, for the log. It has none of the user's text.
impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { prompt, shift, choices, beams, sampling, stopping, .. } = self;
        let Sampling { temperature, top_p, top_k, min_p, repetition_penalty, .. } = sampling;
        let Sampling { presence_penalty, frequency_penalty, unrepeatable_run, .. } = sampling;
        let Stopping { max_tokens, min_tokens, ends_loops, .. } = stopping;
        write!(f, "{} tokens, {} tiles, n {choices}, ", prompt.tokens.len(), prompt.tiles.len())?;
        write!(
            f,
            "temperature {temperature}, top_p {top_p}, top_k {}, min_p {min_p}, ",
            top_k.unwrap_or(0)
        )?;
        write!(f, "penalties {presence_penalty}, {frequency_penalty} and {repetition_penalty}, ")?;
        write!(
            f,
            "repeat_last_n {}, ",
            sampling.repetition_window.map_or(-1, |count| count as i64)
        )?;
        write!(
            f,
            "{} beams, {} stop tokens, ",
            beams.map_or(1, |beams| beams.count),
            stopping.tokens.len()
        )?;
        write!(f, "no_repeat_ngram_size {}, ", unrepeatable_run.unwrap_or(0))?;
        write!(f, "{min_tokens} to {max_tokens} new tokens, ends_loops {ends_loops}, ")?;
        match shift {
            Some(shift) => write!(f, "{} at {}", shift.name, shift.strengths),
            None => write!(f, "no shift"),
        }
    }
}

/// One generated token, with the counts of its sequence so far.
pub struct Event {
    pub choice: usize,
    pub token: Token,
    /// Empty, except in the first event of a request that `scores_start`.
    pub start_logprobs: Vec<f32>,
    pub cached_tokens: usize,
    pub preemptions: usize,
    /// When the first step of its sequence was planned.
    pub began: Instant,
    pub at: Instant,
}

/// A request pauses once this many of its events are unread, so that they cannot fill the memory.
pub fn most_unread(choices: usize) -> usize {
    256 + 4 * choices
}

/// How busy the engine is in its present step.
#[derive(Clone, Copy, Default)]
pub struct Load {
    /// How many clients have a running sequence, counted by their tickets.
    pub running: usize,
    /// The fraction of the blocks that sequences hold, or of the states if that is larger.
    pub cache_usage: f64,
    /// The total since the engine started.
    pub tiles_encoded: u64,
    pub drafts: DraftCounts,
}

/// Is told how many tokens each step has computed.
pub type StepWatcher = Box<dyn Fn(usize) + Send + Sync>;

/// The way in to the engine's thread, which ends when this is dropped.
pub struct Engine {
    pub image_cache: SharedImageCache,
    pub step_watcher: Arc<OnceLock<StepWatcher>>,
    submissions: std_mpsc::Sender<Submission>,
    limits: Limits,
    load: watch::Receiver<Load>,
    /// The error that ended the thread. It is set before the requests' channels close, so a reader
    /// that finds its channel closed can report the cause.
    fault: Arc<OnceLock<String>>,
}

/// Yields, or closes, once the engine's thread has ended.
pub type Ended = oneshot::Receiver<candle_core::Result<()>>;

type Submission = (Request, mpsc::Sender<Event>);

impl Engine {
    pub fn start(executor: Executor, vocabulary: Arc<Vocabulary>) -> anyhow::Result<(Self, Ended)> {
        let limits = executor.limits;
        let image_cache = executor.image_cache();
        let mut worker = Worker::new(executor, vocabulary);
        let load = worker.load.subscribe();
        let (submissions, mut queue) = std_mpsc::channel();
        let (report, ended) = oneshot::channel();
        let fault = Arc::new(OnceLock::new());
        let step_watcher = worker.step_watcher.clone();
        let engine =
            Self { image_cache, step_watcher, submissions, limits, load, fault: fault.clone() };
        std::thread::Builder::new().name("engine".into()).spawn(move || {
            report
                .send(worker.run(&mut queue).inspect_err(|cause| _ = fault.set(cause.to_string())))
        })?;
        Ok((engine, ended))
    }

    /// Why an answer stopped before its end.
    pub fn failure(&self) -> anyhow::Error {
        anyhow::anyhow!(
            "the engine failed: {}",
            self.fault.get().map_or("it panicked", String::as_str)
        )
    }

    pub fn cache_blocks(&self) -> usize {
        self.limits.blocks
    }

    pub fn most_sequences(&self) -> usize {
        self.limits.sequences
    }

    /// The load as last published, so that reading it never waits for a step.
    pub fn load(&self) -> Load {
        *self.load.borrow()
    }

    /// The most answer tokens for which the cache has room, counting any `answer_start`.
    pub fn longest_answer(
        &self,
        prompt: &Prompt,
        beams: Option<Beams>,
        method: Option<&dyn Method>,
    ) -> usize {
        let branches = beams.map_or(1, |beams| beams.count);
        let Some(method) = method else { return self.limits.longest_answer(prompt, 1, branches) };
        let strands = method.strands();
        let branches = branches * method.branches_per_beam();
        strands
            .iter()
            .map(|strand| self.limits.longest_answer(&strand.prompt, strands.len(), branches))
            .min()
            .unwrap_or(0)
    }

    /// The longest answer must be within [`Engine::longest_answer`]. Dropping the receiver cancels the
    /// request. If it closes before every choice has finished, the engine has failed.
    pub fn submit(&self, request: Request) -> mpsc::Receiver<Event> {
        // The channel can hold the whole answer, since a beam search sends all of it at once.
        // Unused capacity takes no memory.
        let (events, receiver) = mpsc::channel(request.choices * request.stopping.max_tokens);
        let _ = self.submissions.send((request, events));
        receiver
    }
}
