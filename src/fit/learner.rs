//! How the directions should change, for one lesson.

use std::collections::BTreeSet;

use candle_core::{D, Device, Result, Tensor, Var};
use candle_nn::ops::{log_softmax, softmax};

use super::Lesson;
use crate::kernels::{Continuation, Push, moved, nudge};
use crate::model::{Model, Stem};
use crate::prompt::Prompt;

/// Rewards are weighted by the tokens' probabilities at this temperature. It is below 1 because the
/// directions are meant above all for greedy answers.
const TEMPERATURE: f64 = 0.7;

/// A token whose logit is always this far below the best is left out of the loss.
const NEGLIGIBLE: f32 = 7.0;

/// Keeps the logarithm of a chance finite.
const LEAST_CHANCE: f64 = 1e-4;

/// A model on [`crate::kernels::differentiable`] kernels.
pub struct Learner(pub Model);

impl Learner {
    /// The gradient of the lesson's loss. Both it and `weights` are the four weighted tensors of a
    /// direction file, one after another.
    pub fn gradient(&self, lesson: &Lesson, weights: &[f32]) -> Result<Vec<f32>> {
        let directions = Var::from_tensor(&self.directions(weights)?)?;
        let gradients = self.loss(lesson, &directions)?.backward()?;
        gradients.get(&directions).expect("the loss depends on them").flatten_all()?.to_vec1()
    }

    /// `[image or text, key or value, layers, kv_heads, head_dim]`
    pub(super) fn directions(&self, weights: &[f32]) -> Result<Tensor> {
        let [layers, kv_heads, head_dim] = self.0.identity.shape.dims();
        self.upload(Tensor::from_slice(weights, (2, 2, layers, kv_heads, head_dim), &Device::Cpu)?)
    }

    /// The pull toward the plain model and the cost of ending wrongly, less the reward that the
    /// shifted model can expect.
    pub(super) fn loss(&self, lesson: &Lesson, directions: &Tensor) -> Result<Tensor> {
        let Lesson { prompt, answer, rewards, turn_end, pull, .. } = lesson;
        let Stem { keys, values, states } = self.0.read_stem(prompt, &self.encodings(lesson)?)?;
        let stem = by_layer(&keys, &values)?;
        let logits = |stem| self.0.answer_logits(prompt, answer, stem, &states);
        let shifted = logits(self.shift(&stem, prompt, directions)?)?;
        let plain = logits(stem)?;

        let mut tokens = BTreeSet::from_iter(rewards.iter().map(|reward| reward.token));
        tokens.insert(*turn_end);
        tokens.extend(likely_tokens(&plain)?);
        tokens.extend(likely_tokens(&shifted)?);
        let tokens = Vec::from_iter(tokens);
        let mut table = vec![0f32; answer.len() * tokens.len()];
        for reward in rewards {
            let column = tokens.binary_search(&reward.token).expect("it was added");
            table[reward.place * tokens.len() + column] += reward.amount;
        }
        let table = self.upload(Tensor::from_vec(table, (answer.len(), ()), &Device::Cpu)?)?;
        let columns = self.0.upload_ids(&tokens)?;
        let plain = plain.index_select(&columns, 1)?;
        let shifted = shifted.index_select(&columns, 1)?;

        let chances = softmax(&(&shifted / TEMPERATURE)?, D::Minus1)?;
        let expected_reward = (chances * table)?.sum_all()?;
        let end_column = tokens.binary_search(turn_end).expect("it was added");
        let ends = log_softmax(&shifted, D::Minus1)?.get_on_dim(1, end_column)?;
        (divergence(&shifted, &plain)? * *pull)? + self.ending_loss(lesson, &ends)?
            - expected_reward
    }

    /// A cross-entropy, from each place's log-probability of ending. A reward would not do: its
    /// gradient vanishes with the token's probability, and in mid-answer ending has next to none.
    fn ending_loss(&self, lesson: &Lesson, ends: &Tensor) -> Result<Tensor> {
        let weights = |should_end: bool| {
            let mut weights = vec![0f32; lesson.answer.len()];
            for ending in lesson.endings.iter().filter(|ending| ending.should_end == should_end) {
                weights[ending.place] = ending.weight;
            }
            self.upload(Tensor::new(weights, &Device::Cpu)?)
        };
        let goes_on = (1.0 + LEAST_CHANCE - ends.exp()?)?.log()?;
        ((ends * weights(true)?)? + (goes_on * weights(false)?)?)?.sum_all()?.neg()
    }

    fn encodings(&self, lesson: &Lesson) -> Result<Vec<Tensor>> {
        let Some(known) = &lesson.encodings else { return self.0.encode_all(&lesson.prompt) };
        // The engine opened the device separately from the learner, so its tensors are copied by
        // way of the host.
        known.iter().map(|encoding| self.upload(moved(encoding, &Device::Cpu)?)).collect()
    }

    /// Candle's own operations use one core, so on a CPU a second lesson keeps the others busy.
    pub fn lessons_at_once(&self) -> usize {
        if self.0.kernels().device().is_cpu() { 2 } else { 1 }
    }

    /// What [`crate::steering::Shift::apply`] does to a cache, at strengths of one.
    fn shift(
        &self,
        stem: &Continuation,
        prompt: &Prompt,
        directions: &Tensor,
    ) -> Result<Continuation> {
        const IMAGE: u32 = 0;
        const TEXT: u32 = 1;
        const NEITHER: u32 = 2;
        let mut kinds = vec![NEITHER; prompt.stem_len()];
        kinds[prompt.stem_len() - 1] = TEXT;
        prompt.image_positions().for_each(|position| kinds[position] = IMAGE);
        let kinds = self.0.upload_ids(&kinds)?;
        let by_kind = directions.pad_with_zeros(0, 0, 1)?;

        let mut layers = Vec::new();
        for (layer, parts) in stem.0.iter().enumerate() {
            let of_layer = by_kind.get_on_dim(2, layer)?;
            let nudged = |part: usize| {
                let toward = of_layer.get_on_dim(1, part)?.contiguous()?.index_select(&kinds, 0)?;
                nudge(&parts[part], &toward, Push::Weighted(1.0))
            };
            layers.push([nudged(0)?, nudged(1)?]);
        }
        Ok(Continuation(layers))
    }

    fn upload(&self, tensor: Tensor) -> Result<Tensor> {
        self.0.kernels().upload(&tensor)
    }
}

fn by_layer(keys: &Tensor, values: &Tensor) -> Result<Continuation> {
    let layers = (0..keys.dim(0)?).map(|layer| Ok([keys.get(layer)?, values.get(layer)?]));
    layers.collect::<Result<_>>().map(Continuation)
}

fn likely_tokens(logits: &Tensor) -> Result<Vec<u32>> {
    let mut tokens = Vec::new();
    for row in logits.to_vec2::<f32>()? {
        let floor = row.iter().copied().fold(f32::MIN, f32::max) - NEGLIGIBLE;
        tokens.extend((0..).zip(row).filter(|&(_, logit)| logit > floor).map(|(token, _)| token));
    }
    Ok(tokens)
}

/// The mean of the two Kullback–Leibler divergences, summed over the rows of logits.
fn divergence(one: &Tensor, other: &Tensor) -> Result<Tensor> {
    let one = log_softmax(one, D::Minus1)?;
    let other = log_softmax(other, D::Minus1)?;
    ((one.exp()? - other.exp()?)? * (one - other)?)?.sum_all()? / 2.0
}
