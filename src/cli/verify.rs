//! `pti verify`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use super::caption::INCOMPLETE;
use super::catalog::CatalogArgs;
use super::engine::EngineArgs;
use super::loaded::Loaded;
use super::model::{ModelArgs, fraction};
use super::overwrite::OverwriteArg;
use crate::caption::{Auditor, read_captions};
use crate::prompt::Detail;
use crate::service::{Preferences, Switch};
use crate::verify::{self, Verify};

#[derive(clap::Args)]
pub struct Args {
    /// A .csv or .jsonl file of captions, or a folder whose photos have .txt files beside them
    #[arg(value_name = "PATH")]
    captions: PathBuf,

    /// The folder of the photos that the file names [default: the file's own]
    #[arg(long, value_name = "DIR")]
    images: Option<PathBuf>,

    /// A .csv or .jsonl file to write [default: print the captions]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,

    #[command(flatten)]
    replacing: OverwriteArg,

    /// A claim with less confidence is doubted
    #[arg(long, value_name = "SHARE", default_value_t = Verify::default().threshold, value_parser = fraction)]
    threshold: f64,

    /// How finely the photos are read
    #[arg(long, default_value = "auto")]
    detail: Detail,

    #[command(flatten)]
    catalog: CatalogArgs,

    #[command(flatten, next_help_heading = "The model")]
    model: ModelArgs,

    #[command(flatten)]
    engine: EngineArgs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let captions = read_captions(&args.captions, args.images.as_deref())?;
    args.out.as_deref().map(Auditor::check).transpose()?;
    let out = args.out.as_ref().map(|path| args.replacing.claim(path, None)).transpose()?;
    let Loaded { service, .. } = Loaded::new(&args.model, &args.catalog, &args.engine)?;
    let verify =
        verify::Settings { threshold: Some(args.threshold), ..verify::Settings::default() };
    let preferences = Preferences {
        verify: Some(Switch::On(verify)),
        detail: Some(args.detail),
        ..Preferences::default()
    };
    match (Auditor { service, preferences }).audit(&captions, out.as_ref())? {
        0 => Ok(ExitCode::SUCCESS),
        failed => {
            tracing::warn!("{failed} of {} captions could not be checked", captions.len());
            Ok(INCOMPLETE.into())
        }
    }
}
