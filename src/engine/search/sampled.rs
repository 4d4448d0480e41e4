//! One token at a time, each sent at once.

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::{Next, Progress, Search};
use crate::engine::transcript::Transcript;
use crate::engine::{Output, Request};
use crate::kernels::{Draw, Pick};
use crate::prompt::Vocabulary;

pub struct Sampled {
    choice: usize,
    transcript: Transcript,
    rng: ChaCha8Rng,
}

impl Sampled {
    pub fn new(request: &Request, choice: usize) -> Self {
        let mut rng = ChaCha8Rng::seed_from_u64(request.sampling.seed);
        rng.set_stream(choice as u64);
        Self { choice, transcript: Transcript::new(request), rng }
    }

    /// The last draw's pick must have been accepted, since penalties and grammars depend on it.
    pub fn draw<'a>(&'a mut self, request: &'a Request, row: usize) -> Draw<'a> {
        Draw {
            row,
            adjustments: self.transcript.adjustments(request),
            filters: request.sampling.filters(&mut self.rng),
            top_logprobs: request.sampling.top_logprobs,
        }
    }

    pub fn accept(&mut self, request: &Request, vocabulary: &Vocabulary, pick: Pick) -> Progress {
        let Pick { token: id, logprobs } = pick;
        let token = self.transcript.push(request, vocabulary, id, logprobs);
        Progress {
            next: if token.finish.is_none() { Next::Grow(vec![(0, id)]) } else { Next::End },
            settled: vec![(self.choice, token)],
        }
    }
}

impl Search for Sampled {
    fn step(
        &mut self,
        request: &Request,
        vocabulary: &Vocabulary,
        mut outputs: Vec<Output>,
    ) -> Progress {
        let pick = self.draw(request, 0).pick(outputs.swap_remove(0).logits);
        self.accept(request, vocabulary, pick)
    }
}
