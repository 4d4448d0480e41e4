//! Gets each arm's answers from a model, here or behind a URL.

mod arm;
mod client;
mod local;
mod remote;

use std::num::NonZeroU32;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::{Answers, Item, Reply, Run};
use crate::prompt::Detail;
use crate::service::{Limit, Preferences, SamplingSettings};
use crate::storage::Settings;
use crate::support::parallel::in_parallel;
use crate::support::progress::Progress;
use crate::verify::Verify;
pub use arm::{Arm, ArmSpec, Extras};
pub use client::Client;
pub use local::Local;
pub use remote::Remote;

/// How every arm of a run is asked.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Asking {
    pub detail: Detail,
    pub max_tokens: Option<usize>,
    #[serde(rename = "decoding")]
    pub strategy: Strategy,
    /// Whether every answer is checked, in place of labels. The benchmark's name records it.
    #[serde(skip)]
    pub is_model_judged: bool,
}

/// How each token is picked.
#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Strategy {
    /// As for a request with no sampling field.
    Served {
        seed: u64,
    },
    Greedy,
    Nucleus {
        temperature: f64,
        top_p: f64,
        seed: u64,
    },
    Beam {
        beams: usize,
    },
}

impl Asking {
    /// As a request with no settings is answered.
    pub fn served(seed: u64) -> Self {
        let strategy = Strategy::Served { seed };
        Self { detail: Detail::Auto, max_tokens: None, strategy, is_model_judged: false }
    }

    /// With those of the two that are given.
    pub fn with(self, detail: Option<Detail>, max_tokens: Option<NonZeroU32>) -> Self {
        let max_tokens = max_tokens.map(|count| count.get() as usize).or(self.max_tokens);
        Self { detail: detail.unwrap_or(self.detail), max_tokens, ..self }
    }

    pub fn settings(&self) -> Result<Settings> {
        Ok(serde_json::from_value(serde_json::to_value(self)?)?)
    }

    /// All that the arms have in common.
    pub fn preferences(&self, item: &Item) -> Preferences {
        let only = |temperature: f64, top_p: f64| SamplingSettings {
            temperature: Some(temperature as f32),
            top_p: Some(top_p as f32),
            ..SamplingSettings::NEUTRAL
        };
        let (sampling, beams) = match self.strategy {
            Strategy::Served { .. } => (SamplingSettings::default(), None),
            Strategy::Greedy => (only(0.0, 1.0), None),
            Strategy::Nucleus { temperature, top_p, .. } => (only(temperature, top_p), None),
            Strategy::Beam { beams } => (only(0.0, 1.0), Some(beams)),
        };
        Preferences {
            sampling,
            beams,
            seed: Some(self.seed(item)),
            limit: self.max_tokens.map(Limit::Tokens),
            detail: Some(self.detail),
            ..Preferences::default()
        }
    }

    /// `scores_fields` is whether the answer is JSON whose confidences are to be scored too.
    fn verify(&self, arm: &Arm, scores_fields: bool) -> Option<Verify> {
        let is_needed = self.is_model_judged || scores_fields;
        arm.extras.verify.clone().or(is_needed.then(Verify::default))
    }

    /// An item's seed is the same for every arm, so that the arms differ by steering alone.
    fn seed(&self, item: &Item) -> u64 {
        let seed = match self.strategy {
            Strategy::Served { seed } | Strategy::Nucleus { seed, .. } => seed,
            Strategy::Greedy | Strategy::Beam { .. } => 0,
        };
        let hash =
            blake3::Hasher::new().update(&seed.to_le_bytes()).update(item.id.as_bytes()).finalize();
        u64::from_le_bytes(hash.as_bytes().as_chunks().0[0]) >> 1
    }
}

pub trait Answerer: Sync {
    /// The unsteered arm, then those asked for. With none asked for, the second is the default
    /// steering, if there is any. `sample` is a question with which to probe a server.
    fn arms(&self, specs: &[ArmSpec], sample: &Item) -> Result<Vec<Arm>>;

    /// The same arm with random directions, as its control. `None` if the arm has no shift, or the
    /// server has no random directions.
    fn with_random_directions(&self, arm: &Arm) -> Option<Arm>;

    /// The name by which to ask for the directions that an arm's definition records.
    fn directions_name<'a>(&'a self, recorded: &'a str) -> Option<&'a str> {
        Some(recorded)
    }

    /// The digests of the photos that the arm's directions are known to list under this key of their
    /// provenance.
    fn photos_behind(&self, arm: &Arm, key: &str) -> Result<Vec<String>>;

    /// How many items to ask about in parallel to keep the model busy, if each has `arms` arms.
    fn at_once(&self, arms: usize) -> usize;

    fn answer(
        &self,
        item: &Item,
        arms: &[&Arm],
        save: &dyn Fn(&Arm, Reply) -> Result<()>,
    ) -> Result<()>;
}

/// Asks for the answers that the run does not have yet.
pub fn collect(
    answerer: &dyn Answerer,
    run: &mut Run,
    items: &[Item],
    arms: &[Arm],
) -> Result<Vec<Answers>> {
    run.declare(arms.iter().map(|arm| (&*arm.name, &arm.definition)))?;
    let mut jobs = Vec::new();
    // A photo's questions go together, so that they find it in the cache.
    for item in super::by_photo(items).concat().into_iter().map(|index| &items[index]) {
        let mut missing = Vec::new();
        for arm in arms {
            missing.extend(run.answer(&arm.name, item)?.is_none().then_some(arm));
        }
        jobs.extend((!missing.is_empty()).then_some((item, missing)));
    }
    let count = jobs.iter().map(|(_, arms)| arms.len()).sum();
    if count < items.len() * arms.len() {
        tracing::info!(
            "{} answers are saved, and {count} remain",
            items.len() * arms.len() - count
        );
    }
    let progress = Progress::new(count, "answers");
    in_parallel(
        &jobs,
        answerer.at_once(count.div_ceil(jobs.len().max(1)).max(1)),
        |(item, arms)| {
            let save =
                |arm: &Arm, reply| run.save(&arm.name, item, reply).map(|()| progress.advance());
            (answerer.answer(item, arms, &save))
                .with_context(|| format!("no answer about {}", item.photo.display()))
        },
    )?;
    let answers = |arm: &Arm| {
        let replies =
            items.iter().map(|item| run.answer(&arm.name, item)?.context("an answer is missing"));
        let replies = replies.collect::<Result<Vec<_>>>()?;
        let texts = replies.iter().map(|reply| reply.text.clone()).collect();
        Ok(Answers {
            arm: arm.name.clone(),
            steering: arm.steering(),
            texts,
            verifications: replies.into_iter().map(Reply::into_verification).collect(),
            is_marking: arm.extras.marks(),
        })
    };
    arms.iter().map(answers).collect()
}
