//! Gets each arm's answers from a model, here or behind a URL.

mod arm;
mod client;
mod local;
mod remote;

use anyhow::{Context, Result};
use serde::Serialize;

use super::{Answers, Item, Reply, Run};
use crate::parallel::in_parallel;
use crate::progress::Progress;
use crate::prompt::Detail;
use crate::verify::Verify;
pub use arm::{Arm, ArmSpec, Extras};
pub use client::Client;
pub use local::Local;
pub use remote::Remote;

/// How every arm of a run is asked.
#[derive(Clone, Copy, Serialize)]
pub struct Asking {
    pub detail: Detail,
    pub max_tokens: usize,
    #[serde(rename = "decoding")]
    pub strategy: Strategy,
    /// Whether every answer is checked, in place of labels. The benchmark's name records it.
    #[serde(skip)]
    pub is_model_judged: bool,
}

/// How each token is picked.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Strategy {
    Greedy,
    Nucleus { temperature: f64, top_p: f64, seed: u64 },
    Beam { beams: usize },
}

impl Asking {
    fn verify(&self, arm: &Arm) -> Option<Verify> {
        arm.extras.verify.clone().or(self.is_model_judged.then(Verify::default))
    }

    /// An item's seed is the same for every arm, so that the arms differ by steering alone.
    fn seed(&self, item: &Item) -> u64 {
        let seed = if let Strategy::Nucleus { seed, .. } = self.strategy { seed } else { 0 };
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

    /// The digests of the photos that the arm's directions are known to have been made from.
    fn photos_behind<'a>(&'a self, _: &'a Arm) -> Vec<&'a str> {
        Vec::new()
    }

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
            verifications: replies.into_iter().map(|reply| reply.verification).collect(),
            is_marking: arm.extras.marks(),
        })
    };
    arms.iter().map(answers).collect()
}
