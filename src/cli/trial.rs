//! The flags that say how a benchmark's questions are asked, shared by `eval` and `tune`.

use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::catalog::CatalogArgs;
use super::engine::EngineArgs;
use super::labels::LabelArgs;
use super::loaded::Loaded;
use super::model::{ModelArgs, fraction};
use crate::caption::find_photos;
use crate::eval::answering::{ArmSpec, Asking, Local, Strategy};
use crate::eval::benchmarks::{Chair, Reader, Truth};
use crate::eval::photos::{self, Drawn};
use crate::eval::{Begun, Item};
use crate::labels::Objects;
use crate::prompt::{Detail, Message};
use crate::storage::Settings;
use crate::storage::files::{check_folder, digest};

#[derive(clap::Args)]
pub struct ChairArgs {
    #[command(flatten)]
    pub labels: LabelArgs,

    /// CHAIR's own synonyms.txt, to score as its scorer does [default: our own names]
    #[arg(long, value_name = "FILE", requires = "source")]
    synonyms: Option<PathBuf>,

    /// The question about each photo [default: "Please help me describe the image in detail."]
    #[arg(long, value_name = "TEXT")]
    pub prompt: Option<String>,
}

impl ChairArgs {
    pub fn read(&self) -> Result<(Truth, Vec<Item>)> {
        let prompt = self.prompt.as_deref().unwrap_or(Message::DESCRIBE);
        if let Some(folder) = self.labels.bare_folder() {
            check_folder(folder)?;
            let item = |(index, photo): (_, PathBuf)| {
                let id = photo.strip_prefix(folder).unwrap_or(&photo).display().to_string();
                Item::new(id, photo, prompt, index)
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
        let (chair, items) = Chair::new(&labels, reader, prompt)?;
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

    pub fn draw(&self, items: &[Item], usual_photos: usize) -> Result<Drawn> {
        photos::draw(items, self.samples.map_or(usual_photos, NonZeroUsize::get), self.seed)
    }

    /// Loads the model. With it come the settings that a run records.
    pub fn start(
        &self,
        asking: Asking,
        items: &[Item],
        begun: Option<&Begun>,
    ) -> Result<(Local, Settings)> {
        let loaded = Loaded::new(&self.model.resuming(begun), &self.catalog, &self.engine)?;
        let (local, mut settings) = loaded.answering(asking)?;
        if items.iter().any(|item| item.schema.is_some()) {
            settings.insert("checks".into(), local.catalog.checks.digest_with_fields().into());
        }
        let vti_file = self.catalog.vti_directions.as_ref().map(std::fs::read).transpose()?;
        Ok((Local { vti_digest: vti_file.as_deref().map(digest), ..local }, settings))
    }
}
