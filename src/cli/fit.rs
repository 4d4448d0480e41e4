//! `pti fit`.

use std::collections::HashSet;
use std::io::Write;
use std::num::{NonZeroU16, NonZeroU32};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use serde_json::{Map, Value, json};

use super::catalog::CatalogArgs;
use super::engine::EngineArgs;
use super::loaded::Loaded;
use super::model::ModelArgs;
use super::trial::{self, ChairArgs};
use crate::eval::answering::{Answerer, Arm, Asking, Extras, Local, Strategy, collect};
use crate::eval::benchmarks::{Chair, Truth};
use crate::eval::{Comparison, FEWEST_PHOTOS, Finding, Item, Report, Run, check_photos};
use crate::files;
use crate::fit::{Fit, Learner, Teacher};
use crate::kernels::differentiable;
use crate::prompt::{Detail, unpack_picture};
use crate::steering::{Directions, SCORES, Shift, Strengths, TUNING};

/// Directions are not confirmed if they lose more points of F1 than this, or keep a smaller share
/// of the unsteered length.
const MOST_F1_LOSS: f64 = 1.0;
const LEAST_LENGTH: f64 = 0.85;

/// The part of `--gpu-memory-fraction` for the weights and the KV cache. The rest is for gradients.
const SHARE_FOR_WEIGHTS_AND_CACHE: f64 = 0.75;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    chair: ChairArgs,

    /// The direction file to write. Its work and its report go in the folder FILE.fit, from which a killed fit resumes
    #[arg(long, value_name = "FILE")]
    out: PathBuf,

    /// Each round captions 80 photos, and learns from them
    #[arg(long, value_name = "N", default_value = "24")]
    rounds: NonZeroU16,

    /// The photos that are kept apart to confirm on [default: a quarter, up to 500]
    #[arg(long, value_name = "N")]
    held_back: Option<usize>,

    /// The seed of that draw, and of the photos' order
    #[arg(long, value_name = "N", default_value_t = 1994)]
    seed: u64,

    /// How finely the photos are read. While learning, one in 13 is read at auto
    #[arg(long, default_value = "low")]
    detail: Detail,

    /// The longest caption
    #[arg(long, value_name = "N", default_value = "192")]
    max_tokens: NonZeroU32,

    #[command(flatten)]
    catalog: CatalogArgs,

    #[command(flatten, next_help_heading = "The model")]
    model: ModelArgs,

    #[command(flatten)]
    engine: EngineArgs,
}

pub fn run(args: Args) -> Result<()> {
    files::check_writable(&args.out)?;
    if !args.catalog.directions.is_empty() {
        tracing::warn!("a fit starts from no shift, so --directions has no effect on it");
    }
    let (truth, items) = args.chair.read()?;
    let (photos, held_back) = args.split(items)?;
    let labels = match &truth {
        Truth::Labels(chair) => Some(&**chair),
        Truth::Model => None,
    };
    let folder = args.out.with_added_extension("fit");
    trial::make_folder(&folder)?;

    let learner = Learner(args.model.load_on(differentiable)?.0);
    let (local, mut settings) = args.start(&truth)?;
    let Asking { detail, max_tokens, .. } = local.asking;
    let fit = Fit {
        teacher: Teacher { service: &local.service, labels, detail, max_tokens },
        learner: &learner,
        photos: &photos,
        rounds: args.rounds.get().into(),
        seed: args.seed,
    };
    let known =
        |item: &Item| json!([item.digest, item.question, labels.map(|own| own.present(item))]);
    let known = Value::from_iter(photos.iter().map(known)).to_string();
    settings.insert("photos, labels or prompt".into(), files::digest(known.as_bytes()).into());
    let mut run = Run::open(&folder, settings.clone())?;
    tracing::info!("learning from {} photos, in {} rounds", photos.len(), fit.rounds);
    let mut directions = fit.run(&folder.join("state.json"), settings)?;

    tracing::info!("confirming on the other {} photos", held_back.len());
    let answers = collect(&local, &mut run, &held_back, &arms(&local, &directions))?;
    let scorer = truth.scorer(&held_back, &answers);
    let report = Report::new(&*scorer, &held_back, &answers, run.settings());
    report.write(&folder)?;

    let mut outcome = match shortfall(&report.comparison) {
        None => format!("The fit beat the controls on {} other photos.", held_back.len()),
        Some(why) => {
            directions.strengths = Strengths::default();
            format!("The fit was not confirmed on {} other photos: {why}.", held_back.len())
        }
    };
    if labels.is_none() {
        outcome += " The scores are model-judged.";
    }
    let scores = json!({"settings": run.settings(), "arms": report.figures()});
    directions.provenance.insert(TUNING.into(), outcome.clone());
    directions.provenance.insert(SCORES.into(), scores.to_string());
    directions.write(&args.out)?;
    let file = args.out.display();
    let strengths = directions.strengths;
    Ok(writeln!(std::io::stdout(), "{report}\n{outcome}\n{file} stores {strengths}.")?)
}

fn check_picture(photo: &Path) -> Result<()> {
    unpack_picture(&std::fs::read(photo)?)?;
    Ok(())
}

/// The arms that confirm a fit: unsteered, fitted, and the fitted one's random control.
fn arms(local: &Local, directions: &Directions) -> Vec<Arm> {
    let shift = Shift::stored("fitted".into(), directions.clone());
    let fitted = local.arm(shift.name.clone(), Some(shift), Extras::default());
    let random = local.with_random_directions(&fitted).expect("it has a shift");
    vec![Arm::unsteered(), fitted, random]
}

fn shortfall(comparison: &Comparison) -> Option<&'static str> {
    let [plain, fitted] = [0, 1].map(|row| move |score| comparison.rows[row].estimate(score).value);
    if comparison.verdicts[0].finding != Finding::Helps {
        Some("it did not beat the controls")
    } else if fitted(Chair::F1) < plain(Chair::F1) - MOST_F1_LOSS {
        Some("it lost too much F1")
    } else if fitted(Chair::LENGTH) < LEAST_LENGTH * plain(Chair::LENGTH) {
        Some("its captions were too short")
    } else {
        None
    }
}

impl Args {
    /// Splits the photos into those to learn from and those to confirm on.
    fn split(&self, mut items: Vec<Item>) -> Result<(Vec<Item>, Vec<Item>)> {
        // A damaged photo would otherwise end the fit hours from now.
        items.retain(|item| match check_picture(&item.photo) {
            Ok(()) => true,
            Err(cause) => {
                tracing::warn!("leaving out {}: {cause}", item.photo.display());
                false
            }
        });
        check_photos(&mut items)?;
        // Drop duplicates: a photo on both sides would confirm what was merely learned by heart.
        let mut seen = HashSet::new();
        items.retain(|item| seen.insert(item.digest.clone()));
        items.shuffle(&mut ChaCha8Rng::seed_from_u64(self.seed));
        let usual = (items.len() / 4).clamp(FEWEST_PHOTOS, ChairArgs::PHOTOS);
        let count = self.held_back.unwrap_or(usual);
        ensure!(count >= FEWEST_PHOTOS, "--held-back must be at least {FEWEST_PHOTOS}");
        ensure!(
            items.len().saturating_sub(count) >= FEWEST_PHOTOS,
            "it needs {FEWEST_PHOTOS} photos to learn from and {count} to confirm on, and has {} different ones",
            items.len()
        );
        let photos = items.split_off(count);
        Ok((photos, items))
    }

    /// Loads the model that answers. With it come the settings that decide the fit.
    fn start(&self, truth: &Truth) -> Result<(Local, Map<String, Value>)> {
        let mut model = self.model.clone();
        model.gpu_memory_fraction *= SHARE_FOR_WEIGHTS_AND_CACHE;
        let loaded = Loaded::new(&model, &self.catalog, &self.engine)?;
        let mut settings = loaded.settings()?;
        let Loaded { service, model, .. } = loaded;
        let asking = Asking {
            detail: self.detail,
            max_tokens: self.max_tokens.get() as usize,
            strategy: Strategy::Greedy,
            is_model_judged: matches!(truth, Truth::Model),
        };
        let catalog = service.catalog();
        settings.extend(trial::settings(asking)?);
        settings.insert("benchmark".into(), truth.benchmark_name().into());
        settings.insert("checks".into(), catalog.checks.digest().into());
        settings.insert("rounds".into(), self.rounds.get().into());
        settings.insert("seed".into(), self.seed.into());
        Ok((Local { service, catalog, model, vti_digest: None, asking }, settings))
    }
}
