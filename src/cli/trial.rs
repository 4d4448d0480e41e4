//! The flags that say how a benchmark's questions are asked, shared by `eval` and `tune`.

use std::collections::HashSet;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use serde_json::{Map, Value, json};

use super::catalog::CatalogArgs;
use super::engine::EngineArgs;
use super::labels::LabelArgs;
use super::loaded::Loaded;
use super::model::{ModelArgs, fraction};
use crate::caption::find_photos;
use crate::eval::answering::{Answerer, Arm, ArmSpec, Asking, Local, Strategy};
use crate::eval::benchmarks::{Chair, Reader, Truth};
use crate::eval::{Begun, Item, by_photo, check_photos};
use crate::labels::Objects;
use crate::prompt::{Detail, Message};
use crate::steering::TUNING_PHOTOS;
use crate::storage::files::check_folder;

#[derive(clap::Args)]
pub struct ChairArgs {
    #[command(flatten)]
    pub labels: LabelArgs,

    /// CHAIR's own synonyms.txt, to score as its scorer does [default: our own names]
    #[arg(long, value_name = "FILE", requires = "source")]
    synonyms: Option<PathBuf>,

    /// The question about each photo
    #[arg(long, default_value = Message::DESCRIBE)]
    prompt: String,
}

impl ChairArgs {
    pub const PHOTOS: usize = 500;

    pub fn read(&self) -> Result<(Truth, Vec<Item>)> {
        if let Some(folder) = self.labels.bare_folder() {
            check_folder(folder)?;
            let item = |(index, photo): (_, PathBuf)| {
                let id = photo.strip_prefix(folder).unwrap_or(&photo).display().to_string();
                Item::new(id, photo, &self.prompt, index)
            };
            let photos = find_photos(std::slice::from_ref(folder))?;
            tracing::info!("read {} photos, with no labels", photos.len());
            return Ok((Truth::Model, photos.into_iter().enumerate().map(item).collect()));
        }
        let labels = self.labels.read()?;
        let objects = self
            .synonyms
            .as_deref()
            .map_or_else(|| Ok(Objects::only(&labels.categories)), Objects::read)?;
        let reader = Reader { objects, is_official: self.synonyms.is_some() };
        let (chair, items) = Chair::new(&labels, reader, &self.prompt)?;
        let captions = labels.photos.iter().flat_map(|photo| &photo.captions);
        chair.warn_if_seldom_named(&Vec::from_iter(captions), "the labels' captions");
        Ok((Truth::Labels(chair.into()), items))
    }
}

#[derive(clap::Args)]
pub struct TrialArgs {
    /// A way to steer, as a request's `pti` object with optional "decoding" and "verify". With "pti": false, those run unshifted. Repeat it for more
    #[arg(long, value_name = "[NAME=]JSON")]
    pub arm: Vec<ArmSpec>,

    /// Use this many photos, drawn at random [default: 500 for CHAIR, or else all]
    #[arg(long, value_name = "N")]
    samples: Option<NonZeroUsize>,

    /// The seed of that draw, and of sampling
    #[arg(long, value_name = "N", default_value_t = 1994)]
    seed: u64,

    /// How finely the photos are read [default: auto]
    #[arg(long)]
    detail: Option<Detail>,

    /// The longest answer [default: 32 for POPE and MME, or else no limit]
    #[arg(long, value_name = "N")]
    max_tokens: Option<NonZeroU32>,

    /// How tokens are picked [default: served]
    #[arg(long)]
    decoding: Option<StrategyName>,

    /// For nucleus sampling [default: 0.9]
    #[arg(long, value_name = "SHARE", value_parser = fraction)]
    top_p: Option<f64>,

    /// For nucleus sampling [default: 1]
    #[arg(long, value_name = "T")]
    temperature: Option<f64>,

    /// For beam search [default: 5]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(2..=16))]
    beams: Option<u8>,

    #[command(flatten)]
    pub catalog: CatalogArgs,

    #[command(flatten, next_help_heading = "The model")]
    model: ModelArgs,

    #[command(flatten)]
    engine: EngineArgs,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum StrategyName {
    /// As for a request with no sampling field
    Served,
    Greedy,
    Nucleus,
    Beam,
}

impl TrialArgs {
    /// What the flags leave out is as in the run that has `begun`, if there is one.
    pub fn asking(
        &self,
        usual_tokens: Option<usize>,
        is_model_judged: bool,
        begun: Option<&Begun>,
    ) -> Result<Asking> {
        ensure!(
            !is_model_judged || self.arm.iter().all(|arm| arm.extras.verify.is_none()),
            "with no labels `verify` is the judge, so it cannot be an arm too. Give --instances or --labels"
        );
        ensure!(
            self.decoding == Some(StrategyName::Nucleus)
                || self.temperature.or(self.top_p).is_none(),
            "--temperature and --top-p go with --decoding nucleus"
        );
        ensure!(
            self.decoding == Some(StrategyName::Beam) || self.beams.is_none(),
            "--beams goes with --decoding beam"
        );
        let temperature = self.temperature.unwrap_or(1.0);
        let top_p = self.top_p.unwrap_or(0.9);
        ensure!((0.0..=2.0).contains(&temperature), "--temperature must be from 0 to 2");
        let strategy = |name| match name {
            StrategyName::Served => Strategy::Served { seed: self.seed },
            StrategyName::Greedy => Strategy::Greedy,
            StrategyName::Nucleus => Strategy::Nucleus { temperature, top_p, seed: self.seed },
            StrategyName::Beam => Strategy::Beam { beams: self.beams.unwrap_or(5).into() },
        };
        let usual = Asking { max_tokens: usual_tokens, ..Asking::served(self.seed) };
        let usual = begun.map_or(usual, |begun| begun.asking);
        Ok(Asking {
            strategy: self.decoding.map_or(usual.strategy, strategy),
            is_model_judged,
            ..usual.with(self.detail, self.max_tokens)
        })
    }

    /// Draws photos at random. Returns the questions about those, and then the spare photos'
    /// questions, grouped by photo. A larger `--samples` keeps the earlier draw, so a run can grow.
    pub fn draw(&self, items: &[Item], usual_photos: usize) -> (Vec<Item>, Vec<Vec<Item>>) {
        let questions = |photo: Vec<usize>| photo.into_iter().map(|at| items[at].clone()).collect();
        let mut photos: Vec<Vec<Item>> = by_photo(items).into_iter().map(questions).collect();
        photos.shuffle(&mut ChaCha8Rng::seed_from_u64(self.seed));
        let wanted = self.samples.map_or(usual_photos, NonZeroUsize::get);
        let spare = photos.split_off(wanted.min(photos.len()));
        (photos.concat(), spare)
    }

    /// Loads the model. With it come the settings that a run records.
    pub fn start(
        &self,
        asking: Asking,
        begun: Option<&Begun>,
    ) -> Result<(Local, Map<String, Value>)> {
        let loaded = Loaded::new(&self.model.resuming(begun), &self.catalog, &self.engine)?;
        let mut settings = settings(asking)?;
        settings.extend(loaded.settings(asking.strategy)?);
        let Loaded { service, model, .. } = loaded;
        if asking.is_model_judged {
            settings.insert("checks".into(), service.catalog().checks.digest().into());
        }
        let vti_file = self.catalog.vti_directions.as_ref().map(std::fs::read).transpose()?;
        let vti_digest = vti_file.as_deref().map(crate::storage::files::digest);
        Ok((Local { catalog: service.catalog(), service, model, vti_digest, asking }, settings))
    }
}

pub fn settings(asking: Asking) -> Result<Map<String, Value>> {
    Ok(serde_json::from_value(json!(asking))?)
}

pub fn make_folder(folder: &Path) -> Result<()> {
    std::fs::create_dir_all(folder)
        .with_context(|| format!("cannot make the folder {}", folder.display()))
}

pub fn check_unique<'a>(what: &str, mut names: impl Iterator<Item = &'a String>) -> Result<()> {
    let mut seen = HashSet::new();
    match names.find(|name| !seen.insert(*name)) {
        Some(name) => bail!("two {what} are named `{name}`"),
        None => Ok(()),
    }
}

/// Leaves out the photos that the arms' directions were made from, which would flatter them.
pub fn leave_out_made_from(
    items: &mut Vec<Item>,
    arms: &[Arm],
    answerer: &dyn Answerer,
) -> Result<()> {
    let digests: HashSet<_> = arms.iter().flat_map(|arm| answerer.photos_behind(arm)).collect();
    let before = items.len();
    items.retain(|item| !digests.contains(&*item.digest));
    ensure!(!items.is_empty(), "the directions were made from these photos. Score them on others");
    if items.len() < before {
        tracing::warn!(
            "leaving out {} questions about photos that the directions were made from",
            before - items.len()
        );
    }
    Ok(())
}

/// The digests of the photos that `pti tune` chose the arms' stored strengths on.
pub fn tuning_photos(arms: &[Arm]) -> HashSet<&str> {
    let shifts = arms.iter().filter_map(|arm| arm.shift.as_ref());
    shifts.flat_map(|shift| shift.directions.photos(TUNING_PHOTOS)).collect()
}

/// Replaces the photos that `pti tune` chose on with `spare` ones, since the best of many strengths
/// looks better on them than it is. `tune` draws as `eval` does, so merely dropping them could
/// leave none.
pub fn replace_tuning_photos(
    items: &mut Vec<Item>,
    spare: Vec<Vec<Item>>,
    arms: &[Arm],
) -> Result<()> {
    let digests = tuning_photos(arms);
    let drawn = by_photo(items).len();
    items.retain(|item| !digests.contains(&*item.digest));
    let mut missing = drawn - by_photo(items).len();
    if missing > 0 {
        tracing::warn!("leaving out {missing} photos that the strengths were chosen on");
    }
    let mut spare = spare.into_iter();
    while missing > 0
        && let Some(mut questions) = spare.next()
    {
        check_photos(&mut questions)?;
        if !digests.contains(&*questions[0].digest) {
            items.extend(questions);
            missing -= 1;
        }
    }
    ensure!(!items.is_empty(), "the strengths were chosen on these photos. Score them on others");
    Ok(())
}
