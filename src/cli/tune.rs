//! `pti tune`.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Value, json};

use super::trial::{self, ChairArgs, TrialArgs, check_unique};
use crate::eval::answering::{Answerer, Arm, ArmSpec, Local, collect};
use crate::eval::benchmarks::{Chair, Truth};
use crate::eval::tuning::Halving;
use crate::eval::{Begun, FEWEST_PHOTOS, Finding, Item, Marks, Report, Run, check_photos};
use crate::steering::{Directions, SCORES, Settings, Strengths, TUNING, TUNING_PHOTOS};
use crate::storage::files;
use crate::verify::Calibration;

struct Grid<'a> {
    keys: &'a [f64],
    values: &'a [f64],
}

const GRID: Grid = Grid { keys: &[0.0, 0.1, 0.2], values: &[0.0, 0.1, 0.2, 0.4, 0.6] };

/// Weighted directions were fitted at strengths of one.
const WEIGHTED_GRID: Grid = Grid { keys: &[0.5, 1.0], values: &[0.5, 0.75, 1.0, 1.25] };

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

    /// The direction file to write, or with --calibrate the calibration [default: the one given to --directions]
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,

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
    #[arg(long, value_name = "POINTS", default_value_t = 1.0)]
    max_f1_loss: f64,

    #[command(flatten)]
    trial: TrialArgs,
}

pub fn run(args: Args) -> Result<()> {
    let (truth, items) = args.chair.read()?;
    // Called only so that a faulty arm is refused before the model loads.
    args.specs(GRID)?;
    let save = args.save()?;
    let (mut items, _) = args.trial.draw(&items, ChairArgs::PHOTOS);
    check_photos(&mut items)?;
    trial::make_folder(&args.out)?;
    let begun = Begun::of_run(&args.out);
    let asking = args.trial.asking(None, matches!(truth, Truth::Model), begun.as_ref())?;
    let (local, mut settings) = args.trial.start(asking, begun.as_ref())?;
    settings.insert("benchmark".into(), truth.benchmark_name().into());
    let mut run = Run::open(&args.out, settings)?;
    let library = &local.catalog.library;
    // With no --directions, tune the built-in extracted file, since a fitted one needs no tuning.
    let name = library.find(|own| !own.is_weighted || !args.trial.catalog.directions.is_empty());
    let default = name.map(|name| library.shift(&Settings::with_directions(name))).transpose()?;
    let is_weighted = default.as_ref().is_some_and(|shift| shift.directions.is_weighted);
    ensure!(
        !is_weighted || args.save.is_some(),
        "say where to write with --save. A fitted file is not tuned in place, since a search that fails stores zeros"
    );
    let specs = args.specs(if is_weighted { WEIGHTED_GRID } else { GRID })?;
    let specs = Vec::from_iter(specs.iter().map(|spec| spec.or_directions(name)));
    let arms = local.arms(&specs, &items[0])?;
    if let (true, Truth::Labels(chair)) = (args.calibrate, &truth) {
        return calibrate(chair, &items, &arms[1], &local, run, save);
    }
    trial::leave_out_made_from(&mut items, &arms, &local)?;
    ensure!(
        items.len() >= 2 * FEWEST_PHOTOS,
        "it needs {FEWEST_PHOTOS} photos to choose on and as many to report on, and has {} in all",
        items.len()
    );

    let (for_choice, for_report) = split(&mut items, &arms)?;
    let halving = Halving { truth: &truth, items: for_choice, most_f1_loss: args.max_f1_loss };
    let chosen = halving.choose(&arms, |items, arms| collect(&local, &mut run, items, arms))?;

    let random = chosen.as_ref().and_then(|arm| local.with_random_directions(arm));
    let finalists =
        Vec::from_iter([Some(Arm::unsteered()), chosen.clone(), random].into_iter().flatten());
    tracing::info!("reporting on the other {} photos", for_report.len());
    let answers = collect(&local, &mut run, for_report, &finalists)?;
    let scorer = truth.scorer(for_report, &answers);
    let report = Report::new(&*scorer, for_report, &answers, run.settings());
    report.write(&args.out)?;

    let tried = format!("{} arms on {} photos", specs.len(), for_choice.len());
    let rows = &report.comparison.rows;
    let is_confirmed = |_: &Arm| {
        report.comparison.verdicts[0].finding == Finding::Helps
            && -rows[1].minus(&rows[0], Chair::F1).value <= args.max_f1_loss
    };
    let (shift, outcome) = match chosen.clone().filter(is_confirmed).and_then(|arm| arm.shift) {
        Some(shift) => (
            shift,
            format!("The best of {tried} beat the controls on {} others.", for_report.len()),
        ),
        None => {
            let why = if chosen.is_some() {
                format!("the best was not confirmed on {} others", for_report.len())
            } else {
                "none was ahead without looping or losing F1".into()
            };
            let shift = default.context("there are no directions")?;
            (
                shift.at(Strengths::default()),
                format!("Nothing beat the controls: of {tried}, {why}."),
            )
        }
    };
    let outcome = match truth {
        Truth::Labels(_) => outcome,
        Truth::Model => outcome + " The scores are model-judged.",
    };
    let mut directions =
        Directions { strengths: shift.strengths, ..Directions::clone(&shift.directions) };
    let scores = report.figures();
    let mut chosen_on = BTreeSet::from_iter(shift.directions.photos(TUNING_PHOTOS));
    chosen_on.extend(for_choice.iter().map(|item| &*item.digest));
    directions.provenance.extend([
        (TUNING_PHOTOS.into(), Vec::from_iter(chosen_on).join(" ")),
        (TUNING.into(), outcome.clone()),
        (SCORES.into(), json!({"settings": run.settings(), "arms": scores}).to_string()),
    ]);
    directions.write(save)?;

    let mut out = std::io::stdout();
    if chosen.is_some() {
        writeln!(out, "{report}")?;
    }
    Ok(writeln!(out, "{outcome}\n{} now stores {}.", save.display(), shift.strengths)?)
}

/// Splits the photos into halves, to choose on and to report on. Photos that an earlier search
/// chose on all go to the first.
fn split<'a>(items: &'a mut [Item], arms: &[Arm]) -> Result<(&'a [Item], &'a [Item])> {
    let earlier = trial::tuning_photos(arms);
    let is_new = |item: &Item| !earlier.contains(&*item.digest);
    items.sort_by_key(is_new);
    let first_new = items.partition_point(|item| !is_new(item));
    let (for_choice, for_report) = items.split_at(first_new.max(items.len() / 2));
    ensure!(
        for_report.len() >= FEWEST_PHOTOS,
        "it needs {FEWEST_PHOTOS} photos that no earlier search chose on, and has {}",
        for_report.len()
    );
    Ok((for_choice, for_report))
}

/// Fits a calibration to the labels, from the confidences of `arm`, which must ask for `mark`.
fn calibrate(
    chair: &Chair,
    items: &[Item],
    arm: &Arm,
    local: &Local,
    mut run: Run,
    save: &Path,
) -> Result<()> {
    let answers = collect(local, &mut run, items, std::slice::from_ref(arm))?;
    let marks = Marks::new(chair, items, &answers[0]).expect("the arm marks");
    let old = local.catalog.checks.calibration;
    let samples = Vec::from_iter(
        marks.confidences().map(|(confidence, is_real)| (old.log_odds(confidence), is_real)),
    );
    let new = Calibration::fit(&samples).context("cannot calibrate")?;
    let provenance =
        json!({"photos": items.len(), "objects": samples.len(), "settings": run.settings()});
    new.write(save, &local.model, provenance)?;
    Ok(writeln!(
        std::io::stdout(),
        "With the slope {:.3} and intercept {:.3} that were in use:\n{marks}\n\n\
         {} now stores the slope {:.3} and intercept {:.3}. Give it to --calibration.",
        old.slope,
        old.intercept,
        save.display(),
        new.slope,
        new.intercept
    )?)
}

impl Args {
    fn specs(&self, usual: Grid) -> Result<Vec<ArmSpec>> {
        if self.calibrate {
            return Ok(vec![
                r#"marked={"pti": false, "verify": "mark"}"#.parse().expect("it is an arm"),
            ]);
        }
        let keys = self.keys.as_deref().unwrap_or(usual.keys);
        let values = self.values.as_deref().unwrap_or(usual.values);
        let pairs = keys.iter().flat_map(|&key| values.iter().map(move |&value| (key, value)));
        let grid = pairs.filter(|&pair| pair != (0.0, 0.0)).map(|(key, value)| {
            format!(r#"{{"key": {key}, "value": {value}}}"#)
                .parse()
                .map_err(|cause: String| anyhow!(cause))
        });
        let specs: Vec<ArmSpec> = if self.trial.arm.is_empty() {
            grid.collect::<Result<_>>()?
        } else {
            self.trial.arm.clone()
        };
        ensure!(!specs.is_empty(), "the grid has only zeros");
        ensure!(
            specs.iter().all(|spec| spec.extras.is_empty()),
            "a direction file cannot store `decoding` or `verify`. Compare those with `pti eval`"
        );
        check_unique("arms", specs.iter().map(|spec| &spec.name))?;
        Ok(specs)
    }

    fn save(&self) -> Result<&PathBuf> {
        let keeps_vectors =
            self.trial.arm.iter().all(|arm| arm.fields.get("layers").is_none_or(Value::is_null));
        let path = match (&self.save, &self.trial.catalog.directions[..]) {
            (Some(path), _) => path,
            (None, [only]) if only.is_file() && keeps_vectors => only,
            _ => bail!(
                "say where to write with --save. Only a single --directions file is tuned in place, and not with `layers`"
            ),
        };
        files::check_writable(path).map(|()| path)
    }
}
