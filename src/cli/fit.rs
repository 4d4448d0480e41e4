//! `pti fit`.

use std::collections::HashSet;
use std::io::Write;
use std::num::{NonZeroU16, NonZeroU32};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use serde_json::{Map, Value, json};

use super::catalog::CatalogArgs;
use super::engine::EngineArgs;
use super::loaded::Loaded;
use super::model::ModelArgs;
use super::trial::{self, ChairArgs};
use crate::caption::find_photos;
use crate::eval::answering::{Asking, Local, collect};
use crate::eval::benchmarks::Truth;
use crate::eval::{Begun, FEWEST_PHOTOS, Item, Report, Run, check_photos};
use crate::fit::{Fit, Learner, Teacher, confirmation};
use crate::prompt::{Detail, unpack_picture};
use crate::steering::{self, Directions, PHOTOS, SCORES, Strengths, TUNING};
use crate::storage::files;

/// The part of `--gpu-memory-fraction` for the weights and the KV cache. The rest is for gradients.
const SHARE_FOR_WEIGHTS_AND_CACHE: f64 = 0.75;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    chair: ChairArgs,

    /// The direction file to write. Its work and its report go in the folder FILE.fit, from which a killed fit resumes
    #[arg(long, value_name = "FILE")]
    out: PathBuf,

    /// Fitted directions to go on from, as a file or a built-in name [default: no shift]
    #[arg(long, value_name = "FILE")]
    from: Option<PathBuf>,

    /// Pages, receipts or screenshots whose reading must not change, besides those that the fit draws
    #[arg(long, value_name = "DIR")]
    leave_alone: Option<PathBuf>,

    /// Each round captions 80 photos, and learns from them
    #[arg(long, value_name = "N", default_value = "24")]
    rounds: NonZeroU16,

    /// The photos that are kept apart to confirm on, besides any that the rounds do not reach [default: a quarter, up to 500]
    #[arg(long, value_name = "N")]
    held_back: Option<usize>,

    /// The seed of that draw, and of the photos' order
    #[arg(long, value_name = "N", default_value_t = 1994)]
    seed: u64,

    /// How finely the photos are read. While learning, one in 7 is read otherwise [default: auto]
    #[arg(long)]
    detail: Option<Detail>,

    /// The longest caption [default: no limit, but a loop is ended]
    #[arg(long, value_name = "N")]
    max_tokens: Option<NonZeroU32>,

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
        tracing::warn!(
            "--directions has no effect on a fit. To go on from a file, give it to --from"
        );
    }
    let (truth, items) = args.chair.read()?;
    let start = args.start_directions()?;
    let documents = args.documents()?;
    let (photos, mut unseen) = args.split(items, start.as_ref())?;
    let labels = match &truth {
        Truth::Labels(chair) => Some(&**chair),
        Truth::Model => None,
    };
    let folder = args.out.with_added_extension("fit");
    trial::make_folder(&folder)?;

    let state = folder.join("state.json");
    let begun = Begun::read(&state);
    let model = args.model.resuming(begun.as_ref());
    let learner = Learner(model.load_differentiable()?);
    let (local, mut settings) = args.load(model, &truth, begun.as_ref())?;
    if let Some(start) = &start {
        let shape = local.model.shape;
        ensure!(start.shape == shape, "--from is for {}, and the model has {shape}", start.shape);
        settings.insert("from".into(), start.digest().into());
    }
    if !documents.is_empty() {
        settings.insert("left alone".into(), files::digest_of_files(&documents)?.into());
    }
    let fit = Fit {
        teacher: Teacher {
            service: &local.service,
            labels,
            asking: local.asking,
            documents: &documents,
        },
        start: start.as_ref(),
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
    let mut directions = fit.run(&state, settings)?;

    let learned_from = fit.learned_from();
    unseen.extend(photos.iter().filter(|item| !learned_from.contains(&*item.digest)).cloned());
    tracing::info!("confirming on the other {} photos", unseen.len());
    let answers = collect(&local, &mut run, &unseen, &confirmation::arms(&local, &directions))?;
    let scorer = truth.scorer(&unseen, &answers);
    let report = Report::new(&*scorer, &unseen, &answers, run.settings());
    report.write(&folder)?;

    let mut outcome = match confirmation::shortfall(&report.comparison) {
        None => format!("The fit beat the controls on {} other photos.", unseen.len()),
        Some(why) => {
            directions.strengths = Strengths::default();
            format!("The fit was not confirmed on {} other photos: {why}.", unseen.len())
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

impl Args {
    fn start_directions(&self) -> Result<Option<Directions>> {
        let start = self.from.as_deref().map(steering::open).transpose()?;
        ensure!(
            start.as_ref().is_none_or(|start| start.is_weighted),
            "--from takes fitted directions, and these are extracted"
        );
        Ok(start)
    }

    fn documents(&self) -> Result<Vec<PathBuf>> {
        let Some(folder) = &self.leave_alone else { return Ok(Vec::new()) };
        let documents = find_photos(std::slice::from_ref(folder))?;
        for path in &documents {
            check_picture(path).with_context(|| format!("cannot use {}", path.display()))?;
        }
        Ok(documents)
    }

    /// Splits the photos into those to learn from and those that are held back. None that `start`
    /// learned from is held back.
    fn split(
        &self,
        mut items: Vec<Item>,
        start: Option<&Directions>,
    ) -> Result<(Vec<Item>, Vec<Item>)> {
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
        let known = HashSet::<&str>::from_iter(start.iter().flat_map(|start| start.photos(PHOTOS)));
        let is_new = |item: &Item| !known.contains(&*item.digest);
        items.sort_by_key(|item| !is_new(item));
        let new = items.partition_point(is_new);
        let needed = self.held_back.unwrap_or(FEWEST_PHOTOS);
        ensure!(
            new >= needed,
            "it needs {needed} photos to confirm on that --from did not learn from, and has {new}"
        );
        let photos = items.split_off(count.min(new));
        Ok((photos, items))
    }

    /// Loads the model that answers. With it come the settings that decide the fit.
    fn load(
        &self,
        mut model: ModelArgs,
        truth: &Truth,
        begun: Option<&Begun>,
    ) -> Result<(Local, Map<String, Value>)> {
        model.gpu_memory_fraction *= SHARE_FOR_WEIGHTS_AND_CACHE;
        let loaded = Loaded::new(&model, &self.catalog, &self.engine)?;
        let usual = begun.map_or(Asking::served(self.seed), |begun| begun.asking);
        let is_model_judged = matches!(truth, Truth::Model);
        let asking = Asking { is_model_judged, ..usual.with(self.detail, self.max_tokens) };
        let mut settings = loaded.settings(asking.strategy)?;
        let Loaded { service, model, .. } = loaded;
        let catalog = service.catalog();
        settings.extend(trial::settings(asking)?);
        settings.insert("benchmark".into(), truth.benchmark_name().into());
        settings.insert("checks".into(), catalog.checks.digest().into());
        settings.insert("rounds".into(), self.rounds.get().into());
        settings.insert("seed".into(), self.seed.into());
        Ok((Local { service, catalog, model, vti_digest: None, asking }, settings))
    }
}
