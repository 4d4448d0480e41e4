//! One token at a time, each sent at once.

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::{Next, Progress, Search};
use crate::engine::drafts::{Drafter, Record};
use crate::engine::transcript::Transcript;
use crate::engine::{Output, Request};
use crate::kernels::{Draw, Pick};
use crate::prompt::Vocabulary;

pub struct Sampled {
    choice: usize,
    transcript: Transcript,
    rng: ChaCha8Rng,
    pub record: Record,
    /// Those of the step that is under way.
    pub drafts: Vec<u32>,
    /// For each draft, the transcript as it would be after it.
    foreseen: Vec<Transcript>,
}

impl Sampled {
    pub fn new(request: &Request, choice: usize) -> Self {
        let mut rng = ChaCha8Rng::seed_from_u64(request.sampling.seed);
        rng.set_stream(choice as u64);
        let (transcript, record) = (Transcript::new(request), Record::default());
        Self { choice, transcript, rng, record, drafts: Vec::new(), foreseen: Vec::new() }
    }

    /// Drafts up to `most` tokens to follow `tokens`, while the chance that all are right is above
    /// `chance_needed`. It leaves `tokens` as they were.
    pub fn draft(
        &mut self,
        (request, vocabulary): (&Request, &Vocabulary),
        drafter: &Drafter,
        tokens: &mut Vec<u32>,
        (most, chance_needed): (usize, f32),
    ) {
        let known = tokens.len();
        let mut chance_of_all = 1.0;
        self.foreseen.clear();
        while self.foreseen.len() < most {
            let before = self.foreseen.last().unwrap_or(&self.transcript);
            let next = drafter.next(request, tokens, before.allowed(), &self.record);
            let Some((token, chance)) = next else { break };
            chance_of_all *= chance;
            if chance_of_all <= chance_needed {
                break;
            }
            let mut after = before.clone();
            // Nothing is drawn after an answer's last token, so that one needs no row.
            if after.push(request, vocabulary, token, None).finish.is_some() {
                break;
            }
            tokens.push(token);
            self.foreseen.push(after);
        }
        self.drafts = tokens.split_off(known);
    }

    /// The draw of the next token, and then one to follow each draft, from neighbouring rows. The
    /// last step's picks must have been accepted, since penalties and grammars depend on them.
    pub fn draws<'a>(&'a mut self, request: &'a Request, first_row: usize) -> Vec<Draw<'a>> {
        let foreseen = &self.foreseen[..self.drafts.len()];
        let transcripts = std::iter::once(&self.transcript).chain(foreseen);
        let rng = &mut self.rng;
        let draw = |(row, transcript): (usize, &'a Transcript)| {
            // A token's random number depends on its position, so that a wasted draw uses none up.
            rng.set_word_pos(transcript.generated as u128);
            Draw {
                row,
                adjustments: transcript.adjustments(request),
                filters: request.sampling.filters(rng),
                top_logprobs: request.sampling.top_logprobs,
            }
        };
        (first_row..).zip(transcripts).map(draw).collect()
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
        let pick = self.draws(request, 0)[0].pick(outputs.swap_remove(0).logits);
        self.accept(request, vocabulary, pick)
    }
}
