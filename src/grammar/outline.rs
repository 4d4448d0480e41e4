//! The course that one answer must take: any thought, any given opening, and then any grammar.

use std::collections::VecDeque;

use anyhow::Result;

use super::Grammar;
use crate::engine::{Guide, Part};
use crate::prompt::ThoughtEnd;

#[derive(Clone)]
pub struct Outline {
    thought: Option<Thought>,
    /// The tokens that must come next, once there is no thought.
    given: VecDeque<(u32, Part)>,
    /// A mask that allows one token, while the model has no choice.
    forced: Option<Vec<u32>>,
    grammar: Option<Grammar>,
}

#[derive(Clone, Copy)]
pub struct Thought {
    pub end: ThoughtEnd,
    /// After this many more tokens it is closed, and the answer goes on.
    pub tokens_left: Option<usize>,
}

impl Outline {
    /// `None` if the answer is free from its first token to its last. Only free text can have an
    /// `opening`.
    pub fn guide(
        thought: Option<Thought>,
        opening: &[u32],
        grammar: Option<Grammar>,
    ) -> Option<Box<dyn Guide>> {
        if thought.is_none() && opening.is_empty() && grammar.is_none() {
            return None;
        }
        // Models always write a blank line after a thought, and forcing it fixes which token is the
        // answer's first.
        let blank_line = thought.map(|thought| (thought.end.blank_line, Part::Divider));
        let opening = opening.iter().map(|&token| (token, Part::Text));
        let given = blank_line.into_iter().chain(opening).collect();
        let mut outline = Self { thought, given, forced: None, grammar };
        outline.find_forced();
        Some(Box::new(outline))
    }

    fn find_forced(&mut self) {
        let token = match self.thought {
            Some(Thought { end, tokens_left }) => (tokens_left == Some(0)).then_some(end.tag),
            None => self.given.front().map(|&(token, _)| token),
        };
        self.forced = token.map(|token| {
            let mut mask = vec![0; (token / u32::BITS) as usize];
            mask.push(1 << (token % u32::BITS));
            mask
        });
    }

    fn allowed_by_grammar(&self) -> Option<&[u32]> {
        self.grammar.as_ref()?.allowed()
    }
}

impl Guide for Outline {
    fn allowed(&self) -> Option<&[u32]> {
        self.forced.as_deref().or(self.allowed_by_grammar().filter(|_| self.thought.is_none()))
    }

    fn may_stop_at(&self, token: u32) -> bool {
        match self.thought {
            // Stopping within the thought would leave an empty answer, which breaks a grammar.
            Some(Thought { end, .. }) => token == end.tag || self.allowed_by_grammar().is_none(),
            None => self.given.is_empty(),
        }
    }

    fn part_of(&self, token: u32) -> Part {
        let is_of_calls = self.grammar.as_ref().is_some_and(|grammar| grammar.is_of_calls(token));
        match (self.thought, self.given.front()) {
            (Some(Thought { end, .. }), _) if token == end.tag => Part::Divider,
            (Some(_), _) => Part::Thought,
            (None, Some(&(_, part))) => part,
            (None, None) if is_of_calls => Part::Calls,
            (None, None) => Part::Text,
        }
    }

    fn advance(&mut self, token: u32, spelling: &[u8]) -> Result<()> {
        match (&mut self.thought, &mut self.grammar) {
            (Some(Thought { end, .. }), _) if token == end.tag => self.thought = None,
            (Some(Thought { tokens_left, .. }), _) => {
                *tokens_left = tokens_left.map(|left| left.saturating_sub(1));
            }
            (None, Some(grammar)) if self.given.is_empty() => grammar.advance(token, spelling)?,
            (None, _) => _ = self.given.pop_front(),
        }
        self.find_forced();
        Ok(())
    }

    fn fork(&self) -> Box<dyn Guide> {
        Box::new(self.clone())
    }
}
