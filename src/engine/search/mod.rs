//! The ways to get from logits to answers.

mod beams;
mod sampled;

use std::sync::Arc;

use super::transcript::Token;
use super::{Method, Output, Request};
use crate::prompt::Vocabulary;
pub use beams::{BeamSearch, Beams};
pub use sampled::Sampled;

/// Chooses one answer's next tokens on the host, from the logits of its branches.
pub trait Search: Send {
    /// Takes the output of each of the sequence's branches.
    fn step(
        &mut self,
        request: &Request,
        vocabulary: &Vocabulary,
        outputs: Vec<Output>,
    ) -> Progress;
}

pub enum Next {
    /// The new branches, each as the index of a present branch and a token to add to it.
    Grow(Vec<(usize, u32)>),
    /// The new branches, each as a whole answer of at least one token.
    Rewind(Vec<Vec<u32>>),
    End,
}

pub struct Progress {
    pub next: Next,
    /// Tokens to send, each with the index of its choice.
    pub settled: Vec<(usize, Token)>,
}

/// How one answer gets its next tokens.
pub enum Picker {
    /// A draw gives each token, so its logits stay on the device.
    Draws(Box<Sampled>),
    /// The host reads the logits of every strand and branch.
    Searches(Box<dyn Search>, Option<Arc<dyn Method>>),
    Over,
}

/// A picker for each group that the request needs: one for a beam search, or else one for each
/// choice. They are made lazily, so that waiting choices take no memory.
pub fn start(request: Arc<Request>) -> Box<dyn Iterator<Item = Picker> + Send> {
    let method = request.method.clone();
    let of_method = method.as_ref().and_then(|method| method.search(&request));
    let beams = || request.beams.map(|beams| Box::new(BeamSearch::new(&request, beams)) as _);
    if let Some(search) = of_method.or_else(beams) {
        return Box::new(std::iter::once(Picker::Searches(search, method)));
    }
    Box::new((0..request.choices).map(move |choice| {
        let sampled = Box::new(Sampled::new(&request, choice));
        match &method {
            Some(method) => Picker::Searches(sampled, Some(method.clone())),
            None => Picker::Draws(sampled),
        }
    }))
}
