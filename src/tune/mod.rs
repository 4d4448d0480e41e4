//! `pti tune`: the search for strengths, and the calibration of the check.

mod calibration;
mod halving;

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, ensure};

use crate::eval::answering::{Answerer, ArmSpec, Local, collect};
use crate::eval::benchmarks::Truth;
use crate::eval::photos::{self, Split};
use crate::eval::{Conclusion, Item, Run, check_unique};
use crate::steering::{Directions, Shift, TUNING_PHOTOS};
use crate::storage::Output;
pub use calibration::Calibrator;
use halving::Halving;

/// The strengths of keys and of values that are tried unless the user says.
const GRID: [&[f64]; 2] = [&[0.0, 0.1, 0.2], &[0.0, 0.1, 0.2, 0.4, 0.6]];

/// Weighted directions were fitted at strengths of one.
const WEIGHTED_GRID: [&[f64]; 2] = [&[0.5, 1.0], &[0.5, 0.75, 1.0, 1.25]];

/// What the user wants tried: `arms`, or if there are none, every pair of a key and a value.
pub struct Candidates<'a> {
    pub arms: &'a [ArmSpec],
    pub keys: Option<&'a [f64]>,
    pub values: Option<&'a [f64]>,
}

pub struct Search<'a> {
    pub local: &'a Local,
    pub truth: &'a Truth,
    pub candidates: Candidates<'a>,
    /// Whether the loaded directions are the user's, and not the model's built-in ones.
    pub has_own_directions: bool,
    pub most_f1_loss: f64,
}

impl Candidates<'_> {
    /// So that a faulty arm is refused before the model loads.
    pub fn check(&self) -> Result<()> {
        self.specs(GRID).map(drop)
    }

    /// Whether the directions' vectors stay as they are, whichever arm wins.
    pub fn keep_vectors(&self) -> bool {
        self.arms.iter().all(|arm| arm.fields.get("layers").is_none_or(|layers| layers.is_null()))
    }

    fn specs(&self, [keys, values]: [&[f64]; 2]) -> Result<Vec<ArmSpec>> {
        let values = self.values.unwrap_or(values);
        let pairs = self
            .keys
            .unwrap_or(keys)
            .iter()
            .flat_map(|&key| values.iter().map(move |&value| (key, value)));
        let grid = pairs.filter(|&pair| pair != (0.0, 0.0)).map(|(key, value)| {
            format!(r#"{{"key": {key}, "value": {value}}}"#)
                .parse()
                .map_err(|cause: String| anyhow!(cause))
        });
        let specs: Vec<ArmSpec> =
            if self.arms.is_empty() { grid.collect::<Result<_>>()? } else { self.arms.into() };
        ensure!(!specs.is_empty(), "the grid has only zeros");
        ensure!(
            specs.iter().all(|spec| spec.extras.is_empty()),
            "a direction file cannot store `decoding` or `verify`. Compare those with `pti eval`"
        );
        check_unique("arms", specs.iter().map(|spec| &spec.name))?;
        Ok(specs)
    }
}

impl Search<'_> {
    /// Chooses on half of the photos, and confirms on the rest. Returns what to print.
    pub fn run(&self, mut items: Vec<Item>, mut run: Run, output: &Output) -> Result<String> {
        let &Self { local, truth, most_f1_loss, .. } = self;
        let tuned = self.tuned_file()?;
        let specs =
            self.candidates.specs(if tuned.directions.is_fitted { WEIGHTED_GRID } else { GRID })?;
        let specs = Vec::from_iter(specs.iter().map(|spec| spec.or_directions(Some(&tuned.name))));
        let arms = local.arms(&specs, &items[0])?;
        photos::leave_out_made_from(&mut items, &arms, local)?;
        photos::drop_copies(&mut items);
        // The first half of the draw is chosen on, so that a search with more photos can reuse it.
        items.reverse();
        let half = items.len().div_ceil(2);
        let Split { mut used, held_back } =
            photos::split(items, half, &photos::behind(&arms, local, TUNING_PHOTOS)?)?;
        used.reverse();

        let halving = Halving { truth, items: &used, most_f1_loss };
        let chosen = halving.choose(&arms, |items, arms| collect(local, &mut run, items, arms))?;
        let conclusion =
            Conclusion::reach(local, &mut run, truth, &held_back, chosen.as_ref(), most_f1_loss)?;

        let tried = format!("{} arms on {} photos", specs.len(), used.len());
        let others = held_back.len();
        let (shift, outcome) = match (chosen.and_then(|arm| arm.shift), conclusion.shortfall) {
            (Some(shift), None) => {
                (shift, format!("The best of {tried} beat the controls on {others} others."))
            }
            (Some(_), Some(why)) => (
                tuned,
                format!(
                    "Nothing beat the controls: of {tried}, the best was not confirmed on {others} others, since {why}."
                ),
            ),
            (None, _) => (
                tuned,
                format!(
                    "Nothing beat the controls: of {tried}, none was ahead without looping or losing F1."
                ),
            ),
        };
        conclusion.store(as_chosen_on(&shift, &used), outcome, output)
    }

    /// The user's first file, or else the built-in extracted one, since a fitted one needs no tuning.
    fn tuned_file(&self) -> Result<Shift> {
        let mut files = self.local.catalog.library.files().iter();
        let file = files.find(|file| self.has_own_directions || !file.directions.is_fitted);
        file.cloned().context("there are no directions to tune. Name some with --directions")
    }
}

/// The shift as a file, which lists the photos that its strengths were chosen on.
fn as_chosen_on(shift: &Shift, items: &[Item]) -> Directions {
    let mut directions =
        Directions { strengths: shift.strengths, ..Directions::clone(&shift.directions) };
    let mut digests = BTreeSet::from_iter(shift.directions.photos(TUNING_PHOTOS));
    digests.extend(items.iter().map(|item| &*item.digest));
    directions.provenance.insert(TUNING_PHOTOS.into(), Vec::from_iter(digests).join(" "));
    directions
}
