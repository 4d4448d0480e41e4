//! An answer as far as it has got: its text, what its penalties count, and whether it has ended.

use std::collections::BTreeSet;

use super::Request;
use super::grammar::Grammar;
use super::loops::LoopWatch;
use super::sampler::History;
use super::text::TextStream;
use super::thought::Thought;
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
    /// After this many tokens a thought is closed, and the answer goes on.
    pub thought_tokens: Option<usize>,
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
            thought_tokens: None,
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
    /// Its grammar could not be followed any further.
    TooComplex,
}

impl FinishReason {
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
pub struct Draft {
    pub generated: usize,
    history: History,
    loop_watch: Option<LoopWatch>,
    text: TextStream,
    call_text: TextStream,
    thought: Option<Thought>,
    grammar: Option<Grammar>,
}

impl Draft {
    pub fn new(request: &Request) -> Self {
        let Request { answer_start, stopping, .. } = request;
        let mut history = History::default();
        answer_start.iter().for_each(|&token| history.record(token));
        let thought = |end| Thought::after(end, answer_start, stopping.thought_tokens);
        Self {
            generated: 0,
            history,
            loop_watch: stopping.ends_loops.then(LoopWatch::default),
            text: TextStream::default(),
            call_text: TextStream::default(),
            thought: request.thought_end.and_then(thought),
            grammar: request.grammar.clone(),
        }
    }

    /// The request's bias and penalties, and what rules out an early stop or breaking the grammar.
    pub fn adjustments<'a>(&'a self, request: &'a Request) -> Adjustments<'a> {
        let allowed = match &self.thought {
            Some(thought) => thought.allowed(),
            None => self.grammar.as_ref().and_then(Grammar::allowed),
        };
        Adjustments {
            biases: &request.sampling.logit_bias,
            penalties: self.history.penalties(&request.sampling, &request.prompt.tokens),
            banned: self.banned(&request.stopping),
            allowed,
        }
    }

    fn banned(&self, stopping: &Stopping) -> Vec<u32> {
        let stop_tokens = stopping.tokens.iter().copied();
        let must_keep_to_form = self.grammar.as_ref().and_then(Grammar::allowed).is_some();
        match &self.thought {
            Some(thought) if thought.allowed().is_some() => Vec::new(),
            _ if self.generated < stopping.min_tokens => stop_tokens.collect(),
            // Stopping within the thought would leave an empty answer, which breaks the grammar.
            Some(thought) if must_keep_to_form => {
                stop_tokens.filter(|&token| token != thought.end.tag).collect()
            }
            _ => Vec::new(),
        }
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

        // The blank line after a thought is not the model's own choice.
        let is_forced = self.thought.as_ref().is_some_and(Thought::is_closed);
        let is_stop_token = !is_forced && stopping.tokens.contains(&token);
        let silent = is_stop_token || vocabulary.is_special(token);
        let bytes = if silent { &[] } else { vocabulary.bytes(token) };
        let is_looping = self.loops_with(token, bytes) && self.generated >= stopping.min_tokens;
        let is_last = is_stop_token || is_looping || self.generated == stopping.max_tokens;
        if let Some(thought) = self.think(token, bytes, is_last) {
            let reason = if is_stop_token { FinishReason::Stop } else { FinishReason::Length };
            let finish = is_last.then_some(reason);
            return Token { id: token, thought: Some(thought), finish, ..Token::default() };
        }
        let is_of_calls = self.grammar.as_ref().is_some_and(|own| own.is_of_calls(token));
        let (text_bytes, call_bytes) =
            if is_of_calls { (&[][..], bytes) } else { (bytes, &[][..]) };
        let (text, met_stop_string) =
            self.text.push(text_bytes, stop_strings, is_last || is_of_calls);
        let (call_text, _) = self.call_text.push(call_bytes, &[], is_last);
        let finish = if is_of_calls && is_stop_token && vocabulary.turn_ends.contains(&token) {
            Some(FinishReason::Calls)
        } else if is_stop_token || met_stop_string {
            Some(FinishReason::Stop)
        } else if is_last {
            Some(FinishReason::Length)
        } else {
            let is_stuck =
                self.grammar.as_mut().is_some_and(|grammar| grammar.advance(token, bytes).is_err());
            is_stuck.then_some(FinishReason::TooComplex)
        };
        let logprobs = logprobs.filter(|_| !is_stop_token && !is_of_calls);
        let is_settled = self.text.is_empty() && !is_of_calls;
        Token { id: token, text, call_text, thought: None, is_settled, logprobs, finish }
    }

    fn loops_with(&mut self, token: u32, bytes: &[u8]) -> bool {
        let Some(watch) = &mut self.loop_watch else { return false };
        // What a format forces is no choice of the model's.
        let allowed =
            self.grammar.as_ref().and_then(Grammar::allowed).filter(|_| self.thought.is_none());
        if allowed.is_some_and(|mask| mask.iter().map(|bits| bits.count_ones()).sum::<u32>() == 1) {
            return false;
        }
        // An answer may well say again what its thought has tried out.
        if self.thought.as_ref().is_some_and(Thought::is_closed) {
            *watch = LoopWatch::default();
        }
        watch.push(token, bytes);
        watch.is_looping()
    }

    /// The text that the token adds to the thought. `None` if no thought is in progress.
    fn think(&mut self, token: u32, bytes: &[u8], is_last: bool) -> Option<String> {
        if self.thought.take_if(|thought| thought.is_closed()).is_some() {
            return Some(String::new());
        }
        Some(self.thought.as_mut()?.push(token, bytes, is_last))
    }
}
