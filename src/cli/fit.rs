//! `pti fit`.

use std::io::Write;
use std::num::{NonZeroU16, NonZeroU32};
use std::path::PathBuf;

use anyhow::Result;

use super::catalog::CatalogArgs;
use super::engine::EngineArgs;
use super::loaded::Loaded;
use super::model::ModelArgs;
use super::overwrite::OverwriteArg;
use super::trial::ChairArgs;
use crate::caption::find_photos;
use crate::eval::Run;
use crate::eval::answering::Asking;
use crate::eval::benchmarks::Truth;
use crate::fit::{Fit, Learner, Material};
use crate::prompt::Detail;
use crate::steering;

/// The part of `--gpu-memory-fraction` for the weights and the KV cache. The rest is for gradients.
const SHARE_FOR_WEIGHTS_AND_CACHE: f64 = 0.75;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    chair: ChairArgs,

    /// The direction file to write. Its work and its report go in the folder FILE.fit, from which a killed fit resumes
    #[arg(long, value_name = "FILE")]
    out: PathBuf,

    #[command(flatten)]
    replacing: OverwriteArg,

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
    let folder = args.out.with_added_extension("fit");
    let output = args.replacing.claim(&args.out, Some(&folder))?;
    if !args.catalog.directions.is_empty() {
        tracing::warn!(
            "--directions has no effect on a fit. To go on from a file, give it to --from"
        );
    }
    let (truth, items) = args.chair.read()?;
    let start = args.from.as_deref().map(steering::open).transpose()?;
    let documents = args.leave_alone.map(|folder| find_photos(&[folder])).transpose()?;
    let material =
        Material::new(items, args.held_back, documents.unwrap_or_default(), start, args.seed)?;
    Run::prepare(&folder)?;

    let begun = Fit::begun_in(&folder);
    let usual = begun.as_ref().map_or(Asking::served(args.seed), |begun| begun.asking);
    let is_model_judged = matches!(truth, Truth::Model);
    let asking = Asking { is_model_judged, ..usual.with(args.detail, args.max_tokens) };
    let mut model = args.model.resuming(begun.as_ref());
    let learner = Learner(model.load_differentiable()?);
    model.gpu_memory_fraction *= SHARE_FOR_WEIGHTS_AND_CACHE;
    let (local, settings) = Loaded::new(&model, &args.catalog, &args.engine)?.answering(asking)?;

    let rounds = args.rounds.get().into();
    let fit = Fit { local: &local, learner: &learner, truth: &truth, material: &material, rounds };
    Ok(writeln!(std::io::stdout(), "{}", fit.run(&folder, settings, &output)?)?)
}
