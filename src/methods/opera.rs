//! OPERA (arXiv 2311.17911): a beam search that penalises leaning on one earlier token, and goes
//! back to choose again when the beams keep doing so.

use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use candle_core::{Device, Result, Tensor};
use candle_nn::ops::softmax_last_dim;
use half::f16;
use serde::{Deserialize, Serialize};

use super::{Subject, within};
use crate::engine::{BeamSearch, Method, Next, Output, Progress, Request, Search, Strand};
use crate::kernels::{OpenAttention, likeliest, moved};
use crate::model::{Hook, Notes};
use crate::prompt::{Prompt, Vocabulary};

/// This many tokens at an answer's start are judged by their attention on the image. A rollback
/// never goes back to them.
const OPENING: usize = 10;

/// The most tokens that a rollback can go back.
const HISTORY: usize = 512;

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Opera {
    scale: f32,
    candidates: usize,
    penalty: f32,
    threshold: usize,
}

impl Default for Opera {
    fn default() -> Self {
        Self { scale: 50.0, candidates: 5, penalty: 1.0, threshold: 15 }
    }
}

impl Opera {
    pub fn check(&self) -> anyhow::Result<()> {
        within("scale", self.scale, 0.0..=1000.0)?;
        within("candidates", self.candidates, 1..=16)?;
        within("penalty", self.penalty, 0.0..=100.0)?;
        within("threshold", self.threshold, 2..=100_000)
    }

    pub fn beams(&self) -> Option<usize> {
        (self.penalty > 0.0).then_some(5)
    }

    pub fn start(self, subject: &Subject, layers: usize) -> impl Method + use<> {
        Watching { settings: self, prompt: subject.prompt.clone(), last_layer: layers - 1 }
    }
}

#[derive(Clone)]
struct Watching {
    settings: Opera,
    prompt: Arc<Prompt>,
    last_layer: usize,
}

impl Method for Watching {
    fn strands(&self) -> Vec<Strand> {
        vec![if self.settings.penalty > 0.0 {
            Strand::hooked(&self.prompt, self.clone())
        } else {
            Strand::plain(&self.prompt)
        }]
    }

    fn search(&self, request: &Request) -> Option<Box<dyn Search>> {
        let beams = request.beams.filter(|_| self.settings.penalty > 0.0)?;
        let now = Fork {
            search: BeamSearch::new(request, beams),
            trails: vec![Trail::default()],
            leaned_on: Vec::new(),
            tried: Vec::new(),
        };
        Some(Box::new(Retrospect {
            settings: self.settings,
            now,
            past: VecDeque::new(),
            rollbacks: HashMap::new(),
            branches: Branches::Beams,
        }))
    }

    fn branches_per_beam(&self) -> usize {
        if self.settings.penalty > 0.0 { self.settings.candidates } else { 1 }
    }
}

impl Hook for Watching {
    /// Notes the last row's greatest weight on each position, over the heads, scaled to sum to one.
    fn attention(&self, attention: &OpenAttention, notes: &mut Notes) -> Result<Option<Tensor>> {
        if attention.layer == self.last_layer {
            let weights = softmax_last_dim(&attention.last_scores()?)?.max(0)?;
            notes.push(moved(&weights.broadcast_div(&weights.sum_all()?)?, &Device::Cpu)?);
        }
        Ok(None)
    }
}

/// An answer so far.
#[derive(Clone, Default)]
struct Trail {
    tokens: Vec<u32>,
    /// For each token, the product of the scaled attention on it, from itself and all that follow.
    columns: Vec<f32>,
    /// The last token's attention on the image.
    on_image: f32,
}

impl Trail {
    fn attend(&mut self, output: &Output, prompt: &Prompt, scale: f32) {
        let row: Vec<f32> = output.notes[0].to_vec1().expect("the hook noted it");
        self.columns.resize(self.tokens.len(), 1.0);
        self.columns
            .iter_mut()
            .zip(&row[prompt.tokens.len()..])
            .for_each(|(product, weight)| *product *= scale * weight);
        self.on_image = prompt.image_positions().map(|position| row[position]).sum();
    }

    /// The index of the token that the answer leans on most, and the answer's penalty. The authors
    /// keep the scores in f16, whose rounding decides ties.
    fn judge(&self) -> (usize, f32) {
        let (column, score) = likeliest(&Vec::from_iter(
            self.columns.iter().map(|product| f16::from_f32(1e-7 * product).to_f32()),
        ));
        (
            column as usize,
            if self.tokens.len() <= OPENING {
                -self.on_image
            } else {
                score.clamp(0.0, f16::MAX.to_f32())
            },
        )
    }

    fn then(&self, token: u32) -> Self {
        Self { tokens: [&self.tokens[..], &[token]].concat(), ..self.clone() }
    }
}

/// The search, as it is about to choose one token.
struct Fork {
    search: BeamSearch,
    trails: Vec<Trail>,
    /// For each beam, the index of the answer token that most of its candidates lean on.
    leaned_on: Vec<usize>,
    /// The beams and tokens that have been chosen here.
    tried: Vec<(usize, u32)>,
}

/// What the sequence's branches stand for.
enum Branches {
    /// The beams, whose last tokens are new.
    Beams,
    /// Each is a beam's index, a token that the beam may take, and that token's logit.
    Candidates(Vec<(usize, u32, f32)>),
    /// The beams of a position that has been gone back to.
    Revisited,
}

struct Retrospect {
    settings: Opera,
    now: Fork,
    /// The last [`HISTORY`] positions.
    past: VecDeque<Fork>,
    /// How often the search has gone back to each position.
    rollbacks: HashMap<usize, usize>,
    branches: Branches,
}

impl Search for Retrospect {
    fn step(
        &mut self,
        request: &Request,
        vocabulary: &Vocabulary,
        mut outputs: Vec<Output>,
    ) -> Progress {
        match std::mem::replace(&mut self.branches, Branches::Beams) {
            Branches::Beams => {
                for (trail, output) in self.now.trails.iter_mut().zip(&outputs) {
                    trail.attend(output, &request.prompt, self.settings.scale);
                }
                self.look_ahead(request, vocabulary, &outputs, &Vec::from_iter(0..outputs.len()))
            }
            Branches::Candidates(candidates) => {
                self.weigh(request, vocabulary, &candidates, &outputs)
            }
            Branches::Revisited => {
                for &(beam, token) in &self.now.tried {
                    // Finite, since a grammar may allow nothing else.
                    outputs[beam].logits[token as usize] = -1e4;
                }
                self.choose(request, vocabulary, outputs)
            }
        }
    }
}

impl Retrospect {
    /// Grows each beam's branch by each of its candidates.
    fn look_ahead(
        &mut self,
        request: &Request,
        vocabulary: &Vocabulary,
        outputs: &[Output],
        branches: &[usize],
    ) -> Progress {
        let mut candidates = Vec::new();
        for (beam, logits) in branches.iter().map(|&branch| &outputs[branch].logits).enumerate() {
            let allowed = self.now.search.allowed(request, beam, logits, self.settings.candidates);
            candidates.extend(
                allowed.into_iter().map(|(token, _)| (beam, token, logits[token as usize])),
            );
        }
        if candidates.is_empty() {
            return self.choose(request, vocabulary, Vec::new());
        }
        let next = Next::Grow(
            candidates.iter().map(|&(beam, token, _)| (branches[beam], token)).collect(),
        );
        self.branches = Branches::Candidates(candidates);
        Progress { next, settled: Vec::new() }
    }

    fn weigh(
        &mut self,
        request: &Request,
        vocabulary: &Vocabulary,
        candidates: &[(usize, u32, f32)],
        outputs: &[Output],
    ) -> Progress {
        let ruled_out =
            Output { logits: vec![f32::NEG_INFINITY; outputs[0].logits.len()], notes: Vec::new() };
        let mut scores = vec![ruled_out; self.now.trails.len()];
        let mut columns = vec![Vec::new(); self.now.trails.len()];
        let mut trails = Vec::new();
        for (&(beam, token, logit), output) in candidates.iter().zip(outputs) {
            let mut trail = self.now.trails[beam].then(token);
            trail.attend(output, &request.prompt, self.settings.scale);
            let (column, penalty) = trail.judge();
            scores[beam].logits[token as usize] = logit - self.settings.penalty * penalty;
            columns[beam].push(column);
            trails.push(trail);
        }
        self.now.leaned_on = columns.iter().map(|column| mode(column)).collect();
        if let Some(index) = self.rollback() {
            self.past.truncate(index + 1);
            self.now = self.past.pop_back().expect("it is in the past");
            self.branches = Branches::Revisited;
            return Progress {
                next: Next::Rewind(
                    self.now.trails.iter().map(|trail| trail.tokens.clone()).collect(),
                ),
                settled: Vec::new(),
            };
        }
        match self.choose(request, vocabulary, scores) {
            // The new beams have been computed already, as candidates.
            Progress { next: Next::Grow(chosen), .. } => {
                let branch = |&pair| {
                    candidates
                        .iter()
                        .position(|&(beam, token, _)| (beam, token) == pair)
                        .expect("the rest are ruled out")
                };
                let branches = Vec::from_iter(chosen.iter().map(branch));
                self.now.trails = branches.iter().map(|&branch| trails[branch].clone()).collect();
                self.look_ahead(request, vocabulary, outputs, &branches)
            }
            end => end,
        }
    }

    /// An ordinary step of the beam search.
    fn choose(
        &mut self,
        request: &Request,
        vocabulary: &Vocabulary,
        scores: Vec<Output>,
    ) -> Progress {
        let mut search = self.now.search.clone();
        let progress = search.step(request, vocabulary, scores);
        if let Next::Grow(chosen) = &progress.next {
            let trails =
                chosen.iter().map(|&(beam, token)| self.now.trails[beam].then(token)).collect();
            self.now.tried.extend(chosen);
            self.past.push_back(std::mem::replace(
                &mut self.now,
                Fork { search, trails, leaned_on: Vec::new(), tried: Vec::new() },
            ));
            self.past.drain(..self.past.len().saturating_sub(HISTORY));
        }
        progress
    }

    /// The index in `past` to go back to, if every beam has leaned on one token too often. It is
    /// the position after that token, or the token's own once that has used up its rollbacks.
    fn rollback(&mut self) -> Option<usize> {
        let Opera { candidates, threshold, .. } = self.settings;
        let column = mode(&self.now.leaned_on);
        let times = |beam| {
            self.past
                .iter()
                .chain([&self.now])
                .filter(|at| at.leaned_on.get(beam) == Some(&column))
                .count()
        };
        let forgotten = self.now.trails[0].tokens.len() - self.past.len();
        if column < OPENING.max(forgotten)
            || (0..self.now.trails.len()).any(|beam| times(beam) <= threshold)
        {
            return None;
        }
        let position = [column + 1, column]
            .into_iter()
            .find(|position| self.rollbacks.get(position) != Some(&candidates))?;
        *self.rollbacks.entry(position).or_default() += 1;
        Some(position - forgotten)
    }
}

/// The least of the most frequent, as PyTorch picks it.
fn mode(values: &[usize]) -> usize {
    let rank =
        |&value: &usize| (values.iter().filter(|&&other| other == value).count(), Reverse(value));
    values.iter().copied().max_by_key(rank).unwrap_or(0)
}
