//! Learns directions by gradient, with the model frozen. In each round the model captions some
//! photos under the directions so far, which are then changed to favour real objects over invented
//! ones, and to end an answer once nothing new is likely.

mod adam;
mod documents;
mod endings;
mod exercises;
mod learner;
mod material;
mod rewards;
mod rounds;
mod teacher;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use candle_core::Tensor;

use crate::eval::answering::{Extras, Local};
use crate::eval::benchmarks::Truth;
use crate::eval::{Begun, Conclusion, Run, USUAL_F1_LOSS};
use crate::prompt::Prompt;
use crate::steering::Shift;
use crate::storage::{Output, Settings};
use endings::Ending;
pub use learner::Learner;
pub use material::Material;
use rewards::Reward;
use rounds::Rounds;
use teacher::Teacher;

/// In a fit's folder, what it resumes from.
const STATE: &str = "state.json";

/// An answer that the model gave, with what is to change in it.
pub struct Lesson {
    prompt: Arc<Prompt>,
    /// The tower's encodings of the prompt's tiles, if the image cache still had them all.
    encodings: Option<Vec<Tensor>>,
    /// The whole answer.
    text: String,
    /// As much of it as is learned from, which is at least one token.
    answer: Vec<u32>,
    rewards: Vec<Reward>,
    endings: Vec<Ending>,
    turn_end: u32,
    /// The weight, in the loss, of diverging from the plain model.
    pull: f64,
}

pub struct Fit<'a> {
    pub local: &'a Local,
    pub learner: &'a Learner,
    pub truth: &'a Truth,
    pub material: &'a Material,
    pub rounds: usize,
}

impl Fit<'_> {
    /// `None` unless the folder holds a fit.
    pub fn begun_in(folder: &Path) -> Option<Begun> {
        Begun::read(&folder.join(STATE))
    }

    /// Learns, confirms and stores the directions. `settings` are those of the model and of asking
    /// it. Returns what to print.
    pub fn run(&self, folder: &Path, mut settings: Settings, output: &Output) -> Result<String> {
        let &Self { local, learner, truth, material, rounds } = self;
        let Material { photos, held_back, documents, start, seed } = material;
        if let Some(start) = start {
            let shape = local.model.shape;
            ensure!(
                start.shape == shape,
                "--from is for {}, and the model has {shape}",
                start.shape
            );
        }
        let labels = match truth {
            Truth::Labels(chair) => Some(&**chair),
            Truth::Model => None,
        };
        settings.insert("benchmark".into(), truth.benchmark_name().into());
        settings.insert("checks".into(), local.catalog.checks.digest().into());
        settings.insert("rounds".into(), rounds.into());
        settings.extend(material.settings(labels)?);
        let mut run = Run::open(folder, settings.clone())?;

        tracing::info!("learning from {} photos, in {rounds} rounds", photos.len());
        let teacher = Teacher { service: &local.service, labels, asking: local.asking, documents };
        let rounds =
            Rounds { teacher, learner, photos, start: start.as_ref(), count: rounds, seed: *seed };
        let directions = rounds.run(&folder.join(STATE), settings)?;

        let learned_from = rounds.learned_from();
        let unreached = photos.iter().filter(|item| !learned_from.contains(&*item.digest));
        let unseen = Vec::from_iter(held_back.iter().chain(unreached).cloned());
        let shift = Shift::stored("fitted".into(), directions.clone());
        let arm = local.arm(shift.name.clone(), Some(shift), Extras::default());
        let conclusion =
            Conclusion::reach(local, &mut run, truth, &unseen, Some(&arm), USUAL_F1_LOSS)?;
        let outcome = match conclusion.shortfall {
            None => format!("The fit beat the controls on {} other photos.", unseen.len()),
            Some(why) => {
                format!("The fit was not confirmed on {} other photos: {why}.", unseen.len())
            }
        };
        conclusion.store(directions, outcome, output)
    }
}
