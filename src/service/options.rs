//! How one request is to be answered.

use std::sync::Arc;

use super::check::Treatment;
use super::{Limit, Refusal};
use crate::engine::{Beams, Sampling};
use crate::grammar::Grammar;
use crate::methods::Spec;
use crate::prompt::{Arrangement, Content, Detail, Message, Role};
use crate::steering::{Shift, looks_like_paper};
use crate::verify::{Action, Verify};

/// Preferences once they are settled, with what only a request can have.
pub struct Options {
    /// Text that the answer is to go on from.
    pub answer_start: Option<String>,
    /// With no picture, `shift`, `method` and `verify` have no effect.
    pub shift: Option<Shift>,
    /// Whether `shift` is fitted and nobody asked for it, so that it is left out of work that is
    /// unlike describing photos.
    pub is_shift_for_photos: bool,
    pub method: Option<Spec>,
    pub verify: Option<Verify>,
    pub cache_salt: Option<String>,
    pub choices: usize,
    pub beams: Option<Beams>,
    pub sampling: Sampling,
    pub grammar: Option<Grammar>,
    /// After this many tokens a thought is closed, and the answer goes on.
    pub thought_tokens: Option<usize>,
    /// With none, an answer may fill the context, but ends if it only repeats itself.
    pub limit: Option<Limit>,
    pub detail: Detail,
    pub system_prompt: Option<String>,
}

impl Options {
    /// Whether each token is sent as it is made.
    pub fn is_paced(&self) -> bool {
        self.beams.is_none()
            && self.treatment().is_none_or(|treatment| treatment == Treatment::Mark)
    }

    /// `None` if the answer is not checked.
    pub(super) fn treatment(&self) -> Option<Treatment> {
        Some(match (self.verify.as_ref()?.action, self.grammar.as_ref().and_then(Grammar::json)) {
            (Action::Mark, _) => Treatment::Mark,
            (Action::Rewrite, Some(_)) => Treatment::Mend,
            (Action::Rewrite, None) => Treatment::Pass,
        })
    }

    /// Whether it is rewritten sentence by sentence.
    pub(super) fn rewrites(&self) -> bool {
        self.treatment() == Some(Treatment::Pass)
    }

    /// Leaves out what has no bearing on these pictures.
    pub(super) fn suit(&mut self, pictures: &[Arc<Arrangement>]) {
        if pictures.is_empty() {
            (self.shift, self.method, self.verify) = (None, None, None);
        }
        let is_describing = self.grammar.as_ref().is_none_or(|grammar| {
            grammar.allowed().is_none() || grammar.json().is_some_and(|json| json.has_free_list)
        });
        let is_paper = || pictures.iter().all(|picture| looks_like_paper(picture.overview()));
        if self.is_shift_for_photos && (!is_describing || is_paper()) {
            self.shift = None;
        }
    }

    /// How to read a picture whose own `detail` is this.
    pub fn detail_for(&self, of_picture: Detail) -> Detail {
        if of_picture == Detail::Auto { self.detail } else { of_picture }
    }

    /// Fills in what the messages leave open.
    pub(super) fn complete(&self, messages: &mut Vec<Message>) {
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

    pub(super) fn check_combination(&self) -> Result<(), Refusal> {
        let obstacles = [
            (self.method.is_some(), "a decoding method"),
            (self.grammar.as_ref().and_then(Grammar::json).is_some(), "JSON output"),
            (
                self.grammar.as_ref().and_then(Grammar::allowed).is_some(),
                "a required call or a pattern",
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
