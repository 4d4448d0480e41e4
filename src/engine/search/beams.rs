//! Beam search as transformers defines it, with `early_stopping` off.

use std::sync::Arc;

use super::{Next, Progress, Search};
use crate::engine::transcript::{Token, Transcript};
use crate::engine::{Output, Request};
use crate::kernels::{Logprobs, Scored, best, log_softmax};
use crate::prompt::Vocabulary;

#[derive(Clone, Copy)]
pub struct Beams {
    /// At least the request's number of choices.
    pub count: usize,
    /// A finished answer's score is divided by its length to this power.
    pub length_penalty: f32,
}

#[derive(Clone)]
struct Beam {
    transcript: Transcript,
    tokens: Vec<Arc<Token>>,
    /// The sum of its tokens' log-probabilities, after bias and penalties.
    total: f32,
}

#[derive(Clone)]
pub struct BeamSearch {
    settings: Beams,
    /// Both lists are best first. The running beams are the sequence's branches.
    running: Vec<Beam>,
    finished: Vec<Beam>,
}

impl BeamSearch {
    pub fn new(request: &Request, settings: Beams) -> Self {
        let root = Beam { transcript: Transcript::new(request), tokens: Vec::new(), total: 0.0 };
        Self { settings, running: vec![root], finished: Vec::new() }
    }

    /// The likeliest tokens that the request allows a running beam.
    pub fn allowed(
        &self,
        request: &Request,
        beam: usize,
        scores: &[f32],
        count: usize,
    ) -> Vec<Scored> {
        let mut scores = scores.to_vec();
        self.running[beam].transcript.adjustments(request).apply(&mut scores);
        best(&scores, count).into_iter().filter(|&(_, score)| score > f32::NEG_INFINITY).collect()
    }

    /// The best ways to go on, as a running beam's index, a token and the new total. There are
    /// enough to fill every beam even if each stop token is among each beam's best.
    fn candidates(&self, request: &Request, logprobs: &[Vec<f32>]) -> Vec<(usize, u32, f32)> {
        let count = (1 + request.stopping.tokens.len()).clamp(2, 64) * self.settings.count;
        let mut candidates = Vec::new();
        for (index, (beam, logprobs)) in self.running.iter().zip(logprobs).enumerate() {
            let allowed = self.allowed(request, index, logprobs, count).into_iter();
            candidates.extend(allowed.map(|(token, score)| (index, token, beam.total + score)));
        }
        candidates.sort_by(|a, b| b.2.total_cmp(&a.2));
        candidates.truncate(count);
        candidates
    }

    /// Whether the search is over. As in transformers, the best running beam is assumed to score no
    /// better than if it ended now.
    fn is_settled(&self) -> bool {
        let Some(best) = self.running.first() else { return true };
        let worst = self.finished.get(self.settings.count - 1);
        worst.is_some_and(|worst| self.settings.score(best) <= self.settings.score(worst))
    }
}

impl Beams {
    fn score(self, beam: &Beam) -> f32 {
        beam.total / (beam.transcript.generated as f32).powf(self.length_penalty)
    }
}

impl Search for BeamSearch {
    fn step(
        &mut self,
        request: &Request,
        vocabulary: &Vocabulary,
        outputs: Vec<Output>,
    ) -> Progress {
        let settings = self.settings;
        let logprobs = Vec::from_iter(outputs.iter().map(|output| log_softmax(&output.logits)));
        let mut running = Vec::new();
        let mut branches = Vec::new();
        for (rank, (parent, id, total)) in
            self.candidates(request, &logprobs).into_iter().enumerate()
        {
            if running.len() == settings.count {
                break;
            }
            let mut beam = Beam { total, ..self.running[parent].clone() };
            let reported = request
                .sampling
                .top_logprobs
                .map(|count| Logprobs::new(&logprobs[parent], id, count));
            let token = beam.transcript.push(request, vocabulary, id, reported);
            let goes_on = token.finish.is_none();
            beam.tokens.push(Arc::new(token));
            if goes_on {
                running.push(beam);
                branches.push((parent, id));
            } else if rank < settings.count {
                self.finished.push(beam);
            }
        }
        self.running = running;
        self.finished.sort_by(|a, b| settings.score(b).total_cmp(&settings.score(a)));
        self.finished.truncate(settings.count);
        if !self.is_settled() {
            return Progress { next: Next::Grow(branches), settled: Vec::new() };
        }
        // A grammar may allow fewer answers than were asked for.
        let answers = self.finished.iter().cycle().take(request.choices).enumerate();
        let tokens = answers.flat_map(|(choice, beam)| {
            beam.tokens.iter().map(move |token| (choice, Token::clone(token)))
        });
        Progress { next: Next::End, settled: tokens.collect() }
    }
}
