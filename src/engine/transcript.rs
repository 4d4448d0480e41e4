//! An answer as far as it has got: its text, what its penalties count, and whether it has ended.

use std::collections::BTreeSet;

use super::Request;
use super::guide::{Guide, Part, forced_by};
use super::loops::LoopWatch;
use super::sampler::History;
use super::text::TextStream;
use crate::kernels::{Adjustments, Logprobs};
use crate::prompt::Vocabulary;

#[derive(Clone)]
pub struct Stopping {
    /// At least one.
    pub max_tokens: usize,
    /// Until this many have been generated, nothing else ends the answer.
    pub min_tokens: usize,
    /// Tokens that end the answer, and are left out of it.
    pub tokens: BTreeSet<u32>,
    /// Strings that end the answer. None of them is empty.
    pub strings: Vec<String>,
    /// Whether the answer is cut short once it only repeats itself.
    pub ends_loops: bool,
    /// Whether special tokens are in the text, as a document model's markup needs. A stop token never is.
    pub spells_special: bool,
}

impl Stopping {
    /// An answer of exactly this many tokens.
    pub fn after(max_tokens: usize) -> Self {
        Self {
            max_tokens,
            min_tokens: 0,
            tokens: BTreeSet::new(),
            strings: Vec::new(),
            ends_loops: false,
            spells_special: false,
        }
    }
}

/// What one generated token adds to an answer.
#[derive(Clone, Default)]
pub struct Token {
    pub id: u32,
    /// The text that can now be sent. A partial character or possible stop string is held back.
    pub text: String,
    /// The text, if the token is part of tool calls. Stop strings do not apply there.
    pub call_text: String,
    /// The text, if the token is part of a thought.
    pub thought: Option<String>,
    /// Whether the answer could be cut here: no text is held back, and no call has begun.
    pub is_settled: bool,
    pub logprobs: Option<Logprobs>,
    pub finish: Option<FinishReason>,
}

#[derive(Clone, Copy, Debug)]
pub enum FinishReason {
    Stop,
    /// The model ended its turn after tool calls.
    Calls,
    Length,
    /// Its guide could not be followed any further.
    TooComplex,
}

impl FinishReason {
    pub const ALL: [Self; 4] = [Self::Stop, Self::Calls, Self::Length, Self::TooComplex];

    pub fn name(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::Calls => "tool_calls",
            Self::Length => "length",
            Self::TooComplex => "error",
        }
    }
}

#[derive(Clone)]
pub struct Transcript {
    pub generated: usize,
    history: History,
    loop_watch: Option<LoopWatch>,
    text: TextStream,
    /// For the thought, and later for the calls.
    aside: TextStream,
    guide: Option<Box<dyn Guide>>,
}

impl Transcript {
    pub fn new(request: &Request) -> Self {
        let mut history = History::default();
        request.answer_start.iter().for_each(|&token| history.record(token));
        Self {
            generated: 0,
            history,
            loop_watch: request.stopping.ends_loops.then(LoopWatch::default),
            text: TextStream::default(),
            aside: TextStream::default(),
            guide: request.guide.clone(),
        }
    }

    /// The request's bias and penalties, and what rules out an early stop or leaving the guide.
    pub fn adjustments<'a>(&'a self, request: &'a Request) -> Adjustments<'a> {
        let Stopping { tokens, min_tokens, .. } = &request.stopping;
        let allowed = self.allowed();
        // A ban beside a mask could leave no token at all.
        let is_banned = |&token: &u32| {
            allowed.is_none() && (self.generated < *min_tokens || !self.may_stop_at(token))
        };
        Adjustments {
            biases: &request.sampling.logit_bias,
            penalties: self.history.penalties(&request.sampling, &request.prompt.tokens),
            banned: tokens.iter().copied().filter(is_banned).collect(),
            allowed,
        }
    }

    pub fn allowed(&self) -> Option<&[u32]> {
        self.guide.as_ref()?.allowed()
    }

    fn may_stop_at(&self, token: u32) -> bool {
        self.guide.as_ref().is_none_or(|guide| guide.may_stop_at(token))
    }

    pub fn push(
        &mut self,
        request: &Request,
        vocabulary: &Vocabulary,
        token: u32,
        logprobs: Option<Logprobs>,
    ) -> Token {
        let stopping = &request.stopping;
        let stop_strings =
            if self.generated < stopping.min_tokens { &[] } else { &stopping.strings[..] };
        self.history.record(token);
        self.generated += 1;

        let part = self.guide.as_ref().map_or(Part::Text, |guide| guide.part_of(token));
        let is_stop_token = stopping.tokens.contains(&token) && self.may_stop_at(token);
        // Under a format, a special token's text would break it.
        let is_spelt = stopping.spells_special && self.allowed().is_none();
        let is_hidden = vocabulary.is_special(token) && !is_spelt;
        let silent = is_stop_token || part == Part::Divider || is_hidden;
        let bytes = if silent { &[] } else { vocabulary.bytes(token) };
        let is_looping =
            self.loops_with(token, bytes, part) && self.generated >= stopping.min_tokens;
        let is_last = is_stop_token || is_looping || self.generated == stopping.max_tokens;

        let mut new = Token { id: token, ..Token::default() };
        let mut met_stop_string = false;
        match part {
            Part::Thought => new.thought = Some(self.aside.push(bytes, &[], is_last).0),
            Part::Divider => new.thought = Some(self.aside.push(bytes, &[], true).0),
            Part::Text => {
                (new.text, met_stop_string) = self.text.push(bytes, stop_strings, is_last);
                new.is_settled = self.text.is_empty();
                new.logprobs = logprobs.filter(|_| !is_stop_token);
            }
            Part::Calls => {
                (new.text, met_stop_string) = self.text.push(&[], stop_strings, true);
                new.call_text = self.aside.push(bytes, &[], is_last).0;
            }
        }
        let ends_turn = is_stop_token && vocabulary.turn_ends.contains(&token);
        new.finish = if part == Part::Calls && ends_turn {
            Some(FinishReason::Calls)
        } else if is_stop_token || met_stop_string {
            Some(FinishReason::Stop)
        } else if is_last {
            Some(FinishReason::Length)
        } else {
            let advanced = self.guide.as_mut().map(|guide| guide.advance(token, bytes));
            matches!(advanced, Some(Err(_))).then_some(FinishReason::TooComplex)
        };
        new
    }

    fn loops_with(&mut self, token: u32, bytes: &[u8], part: Part) -> bool {
        let is_forced = self.allowed().and_then(forced_by).is_some();
        let Some(watch) = &mut self.loop_watch else { return false };
        match part {
            // An answer may well say again what its thought has tried out.
            Part::Divider => *watch = LoopWatch::default(),
            // What a guide forces is no choice of the model's.
            _ if is_forced => return false,
            _ => watch.push(token, bytes),
        }
        watch.is_looping()
    }
}
