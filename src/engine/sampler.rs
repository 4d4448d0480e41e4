//! A request's sampling settings, and what its penalties count.

use std::collections::{BTreeSet, HashMap};
use std::ops::RangeInclusive;
use std::sync::{Arc, OnceLock};

use rand::Rng;

use crate::kernels::{Bias, Filters, Penalty};

/// Subtracted from a token that would repeat a run. It is finite, so that a grammar which allows no
/// other token can go on.
const PROHIBITIVE: f32 = 1e4;

#[derive(Clone, Debug)]
pub struct Sampling {
    /// Zero is greedy.
    pub temperature: f32,
    pub top_p: f32,
    pub top_k: Option<usize>,
    pub min_p: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// Unlike the other two, it counts the prompt's tokens as well.
    pub repetition_penalty: f32,
    /// How many of the latest tokens that penalty counts, if not all.
    pub repetition_window: Option<usize>,
    /// No run of this many tokens may come twice, in the prompt and the answer together.
    pub unrepeatable_run: Option<usize>,
    /// No token is named twice.
    pub logit_bias: Vec<Bias>,
    pub seed: u64,
    /// How many alternatives to report, if log-probabilities are wanted at all.
    pub top_logprobs: Option<usize>,
}

impl Sampling {
    /// The most alternatives that a token's log-probabilities may have, as in OpenAI's API.
    pub const MOST_ALTERNATIVES: usize = 20;

    pub const REPETITION_PENALTIES: RangeInclusive<f32> = 0.01..=100.0;

    pub const PLAIN: Self = Self {
        temperature: 1.0,
        top_p: 1.0,
        top_k: None,
        min_p: 0.0,
        presence_penalty: 0.0,
        frequency_penalty: 0.0,
        repetition_penalty: 1.0,
        repetition_window: None,
        unrepeatable_run: None,
        logit_bias: Vec::new(),
        seed: 1,
        top_logprobs: None,
    };

    pub const GREEDY: Self = {
        let mut sampling = Self::PLAIN;
        sampling.temperature = 0.0;
        sampling
    };

    pub fn filters(&self, rng: &mut impl Rng) -> Filters {
        let Self { temperature, top_p, min_p, .. } = *self;
        let top_k = self.top_k.and_then(|count| count.try_into().ok()).unwrap_or(0);
        Filters { top_k, temperature, top_p, min_p, uniform: rng.random() }
    }

    /// Gives these tokens a bias of -100, the lowest that the API allows.
    pub fn rule_out(&mut self, tokens: BTreeSet<u32>) {
        self.logit_bias.retain(|bias| !tokens.contains(&bias.token));
        self.logit_bias.extend(tokens.into_iter().map(|token| Bias { token, added: -100.0 }));
    }
}

/// The tokens that have been generated.
#[derive(Clone, Default)]
pub struct History {
    generated: Vec<u32>,
    counts: HashMap<u32, u32>,
    /// The prompt's distinct tokens. They are found at the first draw, so that a waiting request
    /// takes no memory for them.
    of_prompt: Arc<OnceLock<Box<[u32]>>>,
}

impl History {
    pub fn record(&mut self, token: u32) {
        self.generated.push(token);
        *self.counts.entry(token).or_default() += 1;
    }

    pub fn penalties(&self, sampling: &Sampling, prompt: &[u32]) -> Vec<Penalty> {
        let mut penalties = HashMap::new();
        let none = |token| Penalty { token, factor: 1.0, subtracted: 0.0 };
        if (sampling.presence_penalty, sampling.frequency_penalty) != (0.0, 0.0) {
            for (&token, &count) in &self.counts {
                let subtracted =
                    sampling.presence_penalty + sampling.frequency_penalty * count as f32;
                penalties.insert(token, Penalty { subtracted, ..none(token) });
            }
        }
        if sampling.repetition_penalty != 1.0 {
            for token in self.latest(sampling.repetition_window, prompt) {
                penalties.entry(token).or_insert(none(token)).factor = sampling.repetition_penalty;
            }
        }
        if let Some(size) = sampling.unrepeatable_run {
            for token in repeating(&[prompt, &self.generated].concat(), size) {
                penalties.entry(token).or_insert(none(token)).subtracted = PROHIBITIVE;
            }
        }
        penalties.into_values().collect()
    }

    /// The tokens among the last `window` of the prompt and the answer, perhaps with repeats.
    fn latest(&self, window: Option<usize>, prompt: &[u32]) -> Vec<u32> {
        let Some(window) = window else {
            let distinct = || BTreeSet::from_iter(prompt).into_iter().copied().collect();
            return self
                .of_prompt
                .get_or_init(distinct)
                .iter()
                .chain(self.counts.keys())
                .copied()
                .collect();
        };
        prompt.iter().chain(&self.generated).rev().take(window).copied().collect()
    }
}

/// The tokens that, if they came next, would complete a run of `size` that is in `tokens` already.
fn repeating(tokens: &[u32], size: usize) -> impl Iterator<Item = u32> {
    let start = &tokens[(tokens.len() + 1).saturating_sub(size)..];
    let runs = tokens.windows(size).filter(move |run| run.starts_with(start));
    runs.map(move |run| run[size - 1])
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use rand_chacha::ChaCha8Rng;

    use super::*;
    use crate::kernels::{Adjustments, Logprobs, log_softmax};

    const PLAIN: Sampling = Sampling::PLAIN;
    const PROBABILITIES: [f32; 4] = [0.1, 0.4, 0.2, 0.3];

    fn logits() -> Vec<f32> {
        PROBABILITIES.map(|p| p.ln() + 5.0).to_vec()
    }

    #[test]
    fn draws_follow_the_filtered_distribution() {
        let cases = [
            (PLAIN, [1.0, 4.0, 2.0, 3.0]),
            (Sampling { temperature: 0.5, ..PLAIN }, [1.0, 16.0, 4.0, 9.0]),
            (Sampling { temperature: 0.0, ..PLAIN }, [0.0, 1.0, 0.0, 0.0]),
            (Sampling { temperature: 1e-40, ..PLAIN }, [0.0, 1.0, 0.0, 0.0]),
            (Sampling { top_k: Some(3), ..PLAIN }, [0.0, 4.0, 2.0, 3.0]),
            (Sampling { top_p: 0.65, ..PLAIN }, [0.0, 4.0, 0.0, 3.0]),
            (Sampling { top_p: 0.75, ..PLAIN }, [0.0, 4.0, 2.0, 3.0]),
            (Sampling { top_p: 0.0, ..PLAIN }, [0.0, 1.0, 0.0, 0.0]),
            (Sampling { min_p: 0.6, ..PLAIN }, [0.0, 4.0, 0.0, 3.0]),
            (Sampling { top_k: Some(2), top_p: 0.55, ..PLAIN }, [0.0, 1.0, 0.0, 0.0]),
            (
                Sampling {
                    logit_bias: vec![
                        Bias { token: 0, added: 3f32.ln() },
                        Bias { token: 1, added: -100.0 },
                    ],
                    ..PLAIN
                },
                [3.0, 0.0, 2.0, 3.0],
            ),
        ];
        for (sampling, weights) in cases {
            let mut rng = ChaCha8Rng::seed_from_u64(1);
            let mut logits = logits();
            let mut counts = [0.0; 4];
            Adjustments { biases: &sampling.logit_bias, ..Default::default() }.apply(&mut logits);
            for _ in 0..20_000 {
                counts[sampling.filters(&mut rng).pick(&logits) as usize] += 1.0 / 20_000.0;
            }
            for (seen, weight) in counts.into_iter().zip(weights) {
                let expected: f64 = weight / weights.iter().sum::<f64>();
                let slack = if weight == 0.0 { 0.0 } else { 0.015 };
                assert!((seen - expected).abs() <= slack, "{sampling:?} drew {counts:?}");
            }
        }
    }

    #[test]
    fn penalties_follow_their_definitions() {
        let sampling = Sampling {
            presence_penalty: 0.5,
            frequency_penalty: 0.25,
            repetition_penalty: 2.0,
            ..PLAIN
        };
        let mut counts = History::default();
        counts.record(2);
        counts.record(2);
        let mut logits = [4.0, -4.0, 4.0, 4.0];
        let penalties = counts.penalties(&sampling, &[0, 1, 1, 2]);
        Adjustments { penalties, ..Default::default() }.apply(&mut logits);
        assert_eq!(logits, [2.0, -8.0, 2.0 - 0.5 - 2.0 * 0.25, 4.0]);
    }

    #[test]
    fn logprobs_are_normalised_and_best_first() {
        let Logprobs { chosen, top } = Logprobs::new(&log_softmax(&logits()), 0, 2);
        assert_eq!([chosen.0, top[0].0, top[1].0], [0, 1, 3]);
        for (token, logprob) in [chosen, top[0], top[1]] {
            assert!((logprob.exp() - PROBABILITIES[token as usize]).abs() < 1e-6);
        }
    }
}
