//! How far a narrower number type strays from f32, over real captions.

use std::fmt;

use anyhow::Result;
use candle_core::DType;

use crate::kernels::{BLOCK_TOKENS, BlockId, Segment, StateId, likeliest, log_softmax};
use crate::model::{Batch, Cache, Model};
use crate::prompt::Prompt;
use crate::steering::Shift;

#[derive(Default)]
pub struct Fidelity {
    positions: usize,
    same_top: usize,
    divergence: f64,
}

impl Fidelity {
    /// Both models read the captions that `reference` writes greedily.
    pub fn add(
        &mut self,
        [reference, other]: [&Model; 2],
        prompts: &[Prompt],
        shift: Option<&Shift>,
        ends: &[u32],
        most_tokens: usize,
    ) -> Result<()> {
        let longest = prompts.iter().map(|prompt| prompt.tokens.len()).max().unwrap_or(0);
        let each = (longest + most_tokens).div_ceil(BLOCK_TOKENS);
        let blocks = Vec::from_iter(0..(each * prompts.len()) as BlockId);
        let caption = |((prompt, blocks), state)| Caption::new(prompt, blocks, state);
        let mut captions =
            Vec::from_iter(prompts.iter().zip(blocks.chunks(each)).zip(0..).map(caption));
        let cache = |model: &Model| model.cache(blocks.len(), prompts.len());
        let mut caches = [cache(reference)?, cache(other)?];
        for (model, cache) in [reference, other].into_iter().zip(&mut caches) {
            for Caption { prompt, blocks, state, .. } in &captions {
                model.prefill_stem(prompt, &model.encode_all(prompt)?, blocks, *state, cache)?;
                shift.map_or(Ok(()), |shift| shift.apply(&mut *cache.kv, prompt, blocks))?;
            }
        }
        for _ in 0..most_tokens {
            let expected = next_logits(reference, &mut caches[0], &captions)?;
            let actual = next_logits(other, &mut caches[1], &captions)?;
            for ((caption, expected), actual) in captions.iter_mut().zip(expected).zip(actual) {
                caption.tokens.push(likeliest(&expected).0);
                self.count(&expected, &actual);
            }
            captions.retain(|caption| !ends.iter().any(|&end| caption.tokens.ends_with(&[end])));
            if captions.is_empty() {
                break;
            }
        }
        Ok(())
    }

    fn count(&mut self, expected: &[f32], actual: &[f32]) {
        self.positions += 1;
        self.same_top += usize::from(likeliest(expected).0 == likeliest(actual).0);
        let pairs = log_softmax(expected).into_iter().zip(log_softmax(actual));
        self.divergence += pairs.map(|(p, q)| f64::from(p.exp() * (p - q))).sum::<f64>();
    }
}

impl fmt::Display for Fidelity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { positions, same_top, divergence } = *self;
        let share = same_top as f64 / positions as f64;
        let mean = divergence / positions as f64;
        write!(
            f,
            "same top token at {:.1}% of {positions} positions, mean KL {mean:.5}",
            100.0 * share
        )
    }
}

struct Caption<'a> {
    prompt: &'a Prompt,
    blocks: &'a [BlockId],
    state: StateId,
    tokens: Vec<u32>,
}

impl<'a> Caption<'a> {
    fn new(prompt: &'a Prompt, blocks: &'a [BlockId], state: StateId) -> Self {
        Self { prompt, blocks, state, tokens: prompt.tokens.clone() }
    }
}

fn next_logits(model: &Model, cache: &mut Cache, captions: &[Caption]) -> Result<Vec<Vec<f32>>> {
    let last_tokens =
        Vec::from_iter(captions.iter().flat_map(|caption| caption.tokens.last().copied()));
    let mut batch = Batch::new(model.upload_ids(&last_tokens)?);
    for Caption { prompt, blocks, state, tokens } in captions {
        let last = tokens.len() - 1..tokens.len();
        let rows = batch.add(prompt, Segment { tokens: last, blocks, state: *state });
        batch.logit_rows.push(rows.start as u32);
    }
    let logits = model.forward(&batch, cache)?.expect("every row wants logits");
    Ok(model.kernels().download(&logits)?()?.to_dtype(DType::F32)?.to_vec2()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_averages_the_divergence_from_the_reference() {
        let mut fidelity = Fidelity::default();
        let logits = |p: [f32; 2]| p.map(|p| p.ln() + 3.0);
        fidelity.count(&logits([0.8, 0.2]), &logits([0.4, 0.6]));
        fidelity.count(&logits([0.3, 0.7]), &logits([0.3, 0.7]));
        // (0.8 ln 2 + 0.2 ln 1/3) / 2
        assert_eq!(fidelity.to_string(), "same top token at 50.0% of 2 positions, mean KL 0.16740");
    }
}
