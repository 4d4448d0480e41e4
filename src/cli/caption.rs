//! `pti caption`.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::builder::PossibleValue;

use super::catalog::CatalogArgs;
use super::engine::EngineArgs;
use super::loaded::Loaded;
use super::model::{ModelArgs, fraction};
use super::overwrite::OverwriteArg;
use crate::caption::{CaptionFile, Captioner, Sidecar, Sidecars, find_pictures};
use crate::eval::answering::Strategy;
use crate::prompt::{Detail, Message};
use crate::service::{Limit, Preferences, SamplingSettings, Steering, Switch};
use crate::storage::files::read_schema;
use crate::support::wording::plain_error;
use crate::verify::{self, Action};

/// The exit code of a run that described some photos, and not all.
pub const INCOMPLETE: u8 = 3;

/// So that a photo always gets the same caption, even from a checkpoint that samples.
const SEED: u64 = 0;

#[derive(clap::Args)]
pub struct Args {
    /// Photos, PDF files, or folders that are searched for them
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,

    /// A .csv or .jsonl file to add the captions of new and changed photos to [default: print the captions]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,

    /// Also write each caption for other tools, beside its photo. A file from elsewhere is never replaced
    #[arg(long, value_name = "KIND,KIND", value_delimiter = ',')]
    sidecar: Vec<Sidecar>,

    #[command(flatten)]
    replacing: OverwriteArg,

    /// The question about each photo [default: "Please help me describe the image in detail.", or one that names the schema's properties]
    #[arg(long, value_name = "TEXT")]
    prompt: Option<String>,

    /// A JSON schema for each answer. A .csv file then gets a column and a confidence for each field
    #[arg(long, value_name = "FILE")]
    schema: Option<PathBuf>,

    /// The shift, as a request's `pti` field: false for none, or an object such as {"value": 0.5} [default: the default directions]
    #[arg(long, value_name = "JSON", value_parser = steering)]
    pti: Option<Steering>,

    /// What to do about claims that the model doubts when it is asked about them
    #[arg(long, default_value = "mark")]
    verify: Check,

    /// A claim with less confidence is doubted [default: 0.8, or 0.6 for rewrite]
    #[arg(long, value_name = "SHARE", value_parser = fraction)]
    threshold: Option<f64>,

    /// How finely the photos are read
    #[arg(long, default_value = "auto")]
    detail: Detail,

    /// As in a request. 0 is greedy [default: the checkpoint's, or else 0]
    #[arg(long, value_name = "T")]
    temperature: Option<f32>,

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

#[derive(Clone, Copy, clap::ValueEnum)]
enum Check {
    /// Point them out
    Mark,
    /// Leave doubted objects out, and read doubted fields again
    Rewrite,
    /// Ask nothing
    Off,
}

impl clap::ValueEnum for Sidecar {
    fn value_variants<'a>() -> &'a [Self] {
        &[Self::Text, Self::Xmp, Self::Metadata]
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        let (name, help) = match self {
            Self::Text => ("txt", "NAME.txt, for training"),
            Self::Xmp => ("xmp", "NAME.jpg.xmp, with a description and keywords for photo tools"),
            Self::Metadata => {
                ("metadata", "A folder's metadata.jsonl, for Hugging Face's imagefolder")
            }
        };
        Some(PossibleValue::new(name).help(help))
    }
}

fn steering(text: &str) -> Result<Steering, String> {
    let field = text.parse().unwrap_or_default();
    Steering::parse(field).map_err(|cause| plain_error(&cause))
}

pub fn run(args: Args) -> Result<ExitCode> {
    let photos = find_pictures(&args.paths)?;
    let schema = args.schema.as_deref().map(read_schema).transpose()?;
    let overwrites = args.replacing.overwrite;
    args.out.iter().try_for_each(|path| CaptionFile::check(path, overwrites))?;
    let loaded = Loaded::new(&args.model, &args.catalog, &args.engine)?;
    let action = match args.verify {
        Check::Mark => Some(Action::Mark),
        Check::Rewrite => Some(Action::Rewrite),
        Check::Off => None,
    };
    let threshold = args.threshold;
    let verify =
        action.map(|action| verify::Settings { threshold, ..verify::Settings::of(action) });
    let preferences = Preferences {
        steering: args.pti,
        verify: Some(Switch::exactly(verify)),
        limit: args.max_tokens.map(|count| Limit::Tokens(count.get() as usize)),
        detail: Some(args.detail),
        sampling: SamplingSettings { temperature: args.temperature, ..SamplingSettings::default() },
        seed: Some(SEED),
        ..Preferences::default()
    };
    let service = loaded.service.clone();
    let prompt = args.prompt.or(schema.as_ref().map(Message::extract));
    let prompt = prompt.unwrap_or(Message::DESCRIBE.into());
    let grammar = schema.as_ref().map(|schema| service.grammar_of(schema)).transpose()?;
    let captioner = Captioner { service, prompt, preferences, schema: schema.zip(grammar) };
    let mut settings = captioner.settings()?;
    let open = |path| {
        settings.extend(loaded.settings(Strategy::Served { seed: SEED })?);
        CaptionFile::open(path, settings, overwrites)
    };
    let sidecars = Sidecars { kinds: &args.sidecar, roots: &args.paths };
    match captioner.describe_all(&photos, args.out.map(open).transpose()?, &sidecars)? {
        (0, _) => Ok(ExitCode::SUCCESS),
        (failed, count) => {
            tracing::warn!("{failed} of {count} files or pages could not be described");
            Ok(INCOMPLETE.into())
        }
    }
}
