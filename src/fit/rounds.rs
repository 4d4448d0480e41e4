//! The rounds of a fit, each of which makes lessons and learns from them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use super::adam::Adam;
use super::teacher::{Sitting, Teacher};
use super::{Learner, Lesson};
use crate::eval::Item;
use crate::eval::benchmarks::Chair;
use crate::service::{self, Service};
use crate::steering::{Directions, FINGERPRINT, PHOTOS, Shift, Strengths};
use crate::storage::{Settings, check_settings, files};
use crate::support::parallel::map_in_parallel;
use crate::support::progress::Progress;

const PHOTOS_IN_A_ROUND: usize = 80;
const PHOTOS_IN_A_STEP: usize = 3;

/// The rate holds for the first third of the rounds, and then falls evenly toward zero.
pub const LEARNING_RATE: f32 = 0.004;

const STATE_VERSION: u32 = 1;

pub struct Rounds<'a> {
    pub teacher: Teacher<'a>,
    pub learner: &'a Learner,
    pub photos: &'a [Item],
    /// Weighted directions to go on from, in place of zeros.
    pub start: Option<&'a Directions>,
    pub count: usize,
    pub seed: u64,
}

/// All that a killed fit needs to go on.
#[derive(Deserialize, Serialize)]
struct SavedFit {
    format_version: u32,
    settings: Settings,
    rounds_done: usize,
    adam: Adam,
}

impl Rounds<'_> {
    /// Saves the state at `path` after each round, and resumes a saved one with the same
    /// `settings`.
    pub fn run(&self, path: &Path, settings: Settings) -> Result<Directions> {
        let mut state = self.resume(path, settings)?;
        let rounds_left = self.count.saturating_sub(state.rounds_done);
        // Each photo counts twice: once when it is captioned, and once when it is learned from.
        let progress = Progress::new(2 * rounds_left * self.round_size(), "passes over a photo");
        while state.rounds_done < self.count {
            let by_photo = self.lessons(state.rounds_done, &state.adam, &progress)?;
            progress.hidden(|| self.log_scores(state.rounds_done, &by_photo));
            self.learn(&by_photo, self.rate(state.rounds_done), &mut state.adam, &progress)?;
            state.rounds_done += 1;
            files::write(path, &serde_json::to_vec(&state)?)?;
        }
        Ok(self.directions(&state.adam))
    }

    /// The photos that the rounds reach. If they are too few for one pass, some are left over.
    pub fn learned_from(&self) -> BTreeSet<&str> {
        let count = (self.count * self.round_size()).min(self.photos.len());
        let reached = self.order(0).into_iter().take(count).map(|item| &*item.digest);
        reached.chain(self.start.iter().flat_map(|start| start.photos(PHOTOS))).collect()
    }

    fn resume(&self, path: &Path, settings: Settings) -> Result<SavedFit> {
        let shape = self.learner.0.identity.shape;
        if !path.exists() {
            let mut adam = Adam::new(shape);
            if let Some(start) = self.start {
                adam.weights = start.vectors.concat();
            }
            return Ok(SavedFit { format_version: STATE_VERSION, settings, rounds_done: 0, adam });
        }
        let state: SavedFit = files::read_json(path)?;
        let file = path.display();
        ensure!(state.format_version == STATE_VERSION, "{file} is from a later release");
        check_settings(path, state.settings, &settings)?;
        ensure!(state.adam.fits(shape), "{file} is damaged");
        tracing::info!("{} of {} rounds are saved", state.rounds_done, self.count);
        Ok(SavedFit { settings, ..state })
    }

    fn round_size(&self) -> usize {
        PHOTOS_IN_A_ROUND.min(self.photos.len())
    }

    fn rate(&self, round: usize) -> f32 {
        let share_left = 1.0 - round as f32 / self.count as f32;
        LEARNING_RATE * (1.5 * share_left).min(1.0)
    }

    /// The round's photos, each with how many came before it in the whole fit.
    fn photos_of(&self, round: usize) -> impl Iterator<Item = (usize, &Item)> {
        let all = (0..).flat_map(|pass| self.order(pass)).enumerate();
        all.skip(round * self.round_size()).take(self.round_size())
    }

    /// The photos come in a new order on each pass over them.
    fn order(&self, pass: usize) -> Vec<&Item> {
        let mut order = Vec::from_iter(self.photos);
        order.shuffle(&mut ChaCha8Rng::seed_from_u64(self.seed.wrapping_add(pass as u64)));
        order
    }

    /// The round's lessons, grouped by photo. Photos are asked about in parallel, so that the
    /// engine can batch them.
    fn lessons(&self, round: usize, adam: &Adam, progress: &Progress) -> Result<Vec<Vec<Lesson>>> {
        let shift = &Shift::stored("fitted".into(), self.directions(adam));
        let sittings = self.photos_of(round).map(|(number, item)| Sitting { item, number, shift });
        let teacher = &self.teacher;
        let permits = Semaphore::new(Service::READ_AT_ONCE);
        let at_once = teacher.service.most_sequences();
        map_in_parallel(&Vec::from_iter(sittings), at_once, |sitting| {
            let photo = sitting.item.photo.display();
            let lessons = service::wait_for(teacher.lessons(sitting, &permits));
            progress.advance();
            lessons.with_context(|| format!("cannot learn from {photo}"))
        })
    }

    /// Shows a fit that goes astray long before it is confirmed.
    fn log_scores(&self, round: usize, by_photo: &[Vec<Lesson>]) {
        let Some(chair) = self.teacher.labels else { return };
        let captions = self.photos_of(round).zip(by_photo).map(|((_, item), lessons)| {
            tracing::debug!("{}: {:?}", item.id, lessons[0].text);
            chair.caption(item, &lessons[0].text)
        });
        let captions = Vec::from_iter(captions);
        let scores = chair.cut(&captions, &Vec::from_iter(0..captions.len()), usize::MAX);
        let shown = [
            Chair::SENTENCES,
            Chair::RECALL,
            Chair::LENGTH,
            Chair::UNDERCOUNT,
            Chair::OVERCOUNT,
            Chair::VAGUE,
        ];
        let shown =
            scores.iter().filter(|(name, score)| shown.contains(&&**name) && !score.is_nan());
        let scores = Vec::from_iter(shown.map(|(name, score)| format!("{name} {score:.0}")));
        tracing::info!("round {} begins with {}", round + 1, scores.join(", "));
    }

    fn learn(
        &self,
        by_photo: &[Vec<Lesson>],
        rate: f32,
        adam: &mut Adam,
        progress: &Progress,
    ) -> Result<()> {
        for photos in by_photo.chunks(PHOTOS_IN_A_STEP) {
            let mut lessons = Vec::from_iter(photos.iter().flatten());
            // The longest go first, so that the threads finish together.
            lessons.sort_by_key(|lesson| {
                Reverse(lesson.prompt.tokens.len() + 3 * lesson.answer.len())
            });
            let gradients = map_in_parallel(&lessons, self.learner.lessons_at_once(), |lesson| {
                Ok(self.learner.gradient(lesson, &adam.weights)?)
            })?;
            let mut sum = vec![0.0; adam.weights.len()];
            for gradient in gradients {
                sum.iter_mut().zip(gradient).for_each(|(sum, slope)| *sum += slope);
            }
            photos.iter().for_each(|_| progress.advance());
            let Learner(model) = self.learner;
            adam.step(&sum, rate, model.identity.shape, model.rotated_pairs());
        }
        Ok(())
    }

    fn directions(&self, adam: &Adam) -> Directions {
        let model = &self.learner.0.identity;
        let size = adam.weights.len() / 4;
        let digests = Vec::from_iter(self.learned_from());
        let method = if self.teacher.labels.is_some() { "fit" } else { "fit, with no labels" };
        Directions {
            shape: model.shape,
            vectors: std::array::from_fn(|index| adam.weights[index * size..][..size].into()),
            is_fitted: true,
            strengths: Strengths::ONES,
            model: model.name.clone(),
            provenance: BTreeMap::from_iter(
                [
                    (FINGERPRINT.into(), model.fingerprint.to_string()),
                    (PHOTOS.into(), digests.join(" ")),
                    ("method".into(), method.into()),
                    ("rounds".into(), self.count.to_string()),
                ]
                .into_iter()
                .chain(self.start.map(|start| ("from".into(), start.digest()))),
            ),
        }
    }
}
