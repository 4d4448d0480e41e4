//! `pti tune`.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::overwrite::OverwriteArg;
use super::trial::{ChairArgs, TrialArgs};
use crate::eval::benchmarks::{Benchmark, Fields, Truth};
use crate::eval::{Begun, Item, Run, USUAL_F1_LOSS, photos};
use crate::storage::Output;
use crate::tune::{Calibrator, Candidates, Search};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    chair: ChairArgs,

    /// The folder for answers and reports. A search that is there already is resumed
    #[arg(long, value_name = "DIR")]
    out: PathBuf,

    /// Fit `verify`'s confidences to the labels, and search for nothing. --save names the file
    #[arg(long, requires_all = ["save", "source"], conflicts_with_all = ["arm", "keys", "values", "max_f1_loss"])]
    calibrate: bool,

    /// Calibrate the confidences of fields: JSON lines, each with a picture's `file` and its `fields`
    #[arg(long, value_name = "FILE", group = "source", requires = "calibrate", conflicts_with_all = ["captions", "synonyms"])]
    fields: Option<PathBuf>,

    /// The JSON schema of an answer [default: every labelled field, with its label's type]
    #[arg(long, value_name = "FILE", requires = "fields")]
    schema: Option<PathBuf>,

    /// The direction file to write, or with --calibrate the calibration [default: the one given to --directions]
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,

    #[command(flatten)]
    replacing: OverwriteArg,

    /// The key strengths of the grid. --arm replaces the grid [default: 0,0.1,0.2, or 0.5,1 for fitted directions]
    #[arg(
        long,
        value_name = "S,S",
        value_delimiter = ',',
        allow_hyphen_values = true,
        conflicts_with = "arm"
    )]
    keys: Option<Vec<f64>>,

    /// The value strengths of the grid [default: 0,0.1,0.2,0.4,0.6, or 0.5,0.75,1,1.25 for fitted directions]
    #[arg(
        long,
        value_name = "S,S",
        value_delimiter = ',',
        allow_hyphen_values = true,
        conflicts_with = "arm"
    )]
    values: Option<Vec<f64>>,

    /// The most points of F1 that an arm may lose
    #[arg(long, value_name = "POINTS", default_value_t = USUAL_F1_LOSS)]
    max_f1_loss: f64,

    #[command(flatten)]
    trial: TrialArgs,
}

/// What the answers are held against.
enum Labels {
    OfObjects(Truth),
    OfFields(Fields),
}

pub fn run(args: Args) -> Result<()> {
    let (labels, items) = args.read()?;
    let candidates = Candidates {
        arms: &args.trial.arm,
        keys: args.keys.as_deref(),
        values: args.values.as_deref(),
    };
    candidates.check()?;
    let items = args.trial.draw(&items, photos::USUAL_COUNT)?.items;
    Run::prepare(&args.out)?;
    let output = args.output(&candidates)?;
    let begun = Begun::of_run(&args.out);
    let is_model_judged = matches!(labels, Labels::OfObjects(Truth::Model));
    let asking = args.trial.asking(None, is_model_judged, begun.as_ref())?;
    let (local, mut settings) = args.trial.start(asking, &items, begun.as_ref())?;
    let benchmark = match &labels {
        Labels::OfObjects(truth) => truth.benchmark_name(),
        Labels::OfFields(fields) => fields.name(),
    };
    settings.insert("benchmark".into(), benchmark.into());
    let run = Run::open(&args.out, settings)?;
    let calibrator = Calibrator { local: &local, items: &items, output: &output };
    let printed = match &labels {
        Labels::OfFields(fields) => calibrator.fit_fields(fields, run),
        Labels::OfObjects(Truth::Labels(chair)) if args.calibrate => {
            calibrator.fit_objects(chair, run)
        }
        Labels::OfObjects(truth) => {
            let has_own_directions = !args.trial.catalog.directions.is_empty();
            let most_f1_loss = args.max_f1_loss;
            Search { local: &local, truth, candidates, has_own_directions, most_f1_loss }
                .run(items, run, &output)
        }
    };
    Ok(writeln!(std::io::stdout(), "{}", printed?)?)
}

impl Args {
    fn read(&self) -> Result<(Labels, Vec<Item>)> {
        let Some(fields) = &self.fields else {
            return self.chair.read().map(|(truth, items)| (Labels::OfObjects(truth), items));
        };
        let images = self.chair.labels.images.as_deref().unwrap_or(Path::new("."));
        let (fields, items) =
            Fields::read(fields, images, self.schema.as_deref(), self.chair.prompt.as_deref())?;
        Ok((Labels::OfFields(fields), items))
    }

    fn output(&self, candidates: &Candidates) -> Result<Output> {
        match (&self.save, &self.trial.catalog.directions[..]) {
            (Some(path), _) => self.replacing.claim(path, Some(&self.out)),
            (None, [only]) if only.is_file() && candidates.keep_vectors() => {
                Output::claim(only, None, true)
            }
            _ => bail!(
                "say where to write with --save. Only a single --directions file is tuned in place, and not with `layers`"
            ),
        }
    }
}
