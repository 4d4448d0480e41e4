//! What a request can choose from, and the one place that settles what it has chosen.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};

use super::{Options, Preferences, Refusal, Steering, Switch, within};
use crate::engine::{Beams, Sampling};
use crate::methods::{Methods, Spec};
use crate::steering::{self, Library, Shift};
use crate::verify::{self, Action, Checks, Verify};

/// The preset that stands for `rewrite`, unless the operator has one of this name.
const VERIFIED: &str = "verified";

pub struct Catalog {
    pub library: Library,
    pub methods: Methods,
    pub checks: Checks,
    /// By the name that follows the colon of the model's. Each direction file has one too.
    presets: Vec<(String, Preferences)>,
    /// The flags, and then the checkpoint.
    defaults: [Preferences; 2],
}

/// What the operator and the checkpoint prefer.
#[derive(Default)]
pub struct Sources {
    pub presets: BTreeMap<String, Preferences>,
    pub flags: Preferences,
    pub checkpoint: Preferences,
}

impl Catalog {
    pub fn new(
        library: Library,
        methods: Methods,
        checks: Checks,
        Sources { mut presets, flags, checkpoint }: Sources,
    ) -> anyhow::Result<Self> {
        let steered = |steering| Preferences { steering: Some(steering), ..Preferences::default() };
        let of_file = |name: &str| {
            (name.to_owned(), steered(Steering::Loaded(steering::Settings::with_directions(name))))
        };
        let mut all = vec![(Library::OFF.to_owned(), steered(Steering::Off))];
        all.extend(library.names().map(of_file));
        if library.names().all(|name| name != VERIFIED) {
            let verify = Some(Switch::On(verify::Settings::of(Action::Rewrite)));
            presets
                .entry(VERIFIED.into())
                .or_insert(Preferences { verify, ..Preferences::default() });
        }
        for (name, preset) in presets {
            ensure!(
                all.iter().all(|(taken, _)| *taken != name),
                "the preset `{name}` needs another name, because that is taken"
            );
            all.push((name, preset));
        }
        let catalog =
            Self { library, methods, checks, presets: all, defaults: [flags, checkpoint] };
        for name in catalog.preset_names() {
            let settled = catalog.settle(Preferences::default(), Some(name));
            settled.with_context(|| format!("cannot use the preset `{name}`"))?;
        }
        Ok(catalog)
    }

    pub fn preset_names(&self) -> impl Iterator<Item = &str> {
        self.presets.iter().map(|(name, _)| name.as_str())
    }

    /// Each part is taken from the first that has it: what is `asked`, the preset, the flags, and
    /// the checkpoint.
    pub fn settle(&self, asked: Preferences, preset: Option<&str>) -> Result<Options, Refusal> {
        let asking_to_sample = asked.sampling.asking_to_sample();
        let preset = self.presets.iter().filter(|(name, _)| Some(name.as_str()) == preset);
        let sources = preset.map(|(_, preferences)| preferences).chain(&self.defaults);
        let chosen = sources.fold(asked, Preferences::over);

        let method = chosen.method.clone().and_then(Switch::on);
        if let Some(spec) = &method {
            self.methods.check(spec).map_err(|cause| Refusal::of("decoding", cause))?;
        }
        let choices = within("n", chosen.choices.unwrap_or(1), 1..=128)?;
        let beams = beams(&chosen, method.as_ref())?;
        if let (Some(_), Some(name)) = (beams, asking_to_sample) {
            return Err(Refusal::of(name, "beam search does not sample, so leave this out"));
        }
        if beams.is_some_and(|beams| choices > beams.count) {
            return Err(Refusal::of("n", "it cannot be more than `num_beams`"));
        }
        let seed = chosen.seed.unwrap_or_else(rand::random);
        let is_shift_for_photos = chosen.steering.is_none()
            && self.library.default_shift().is_some_and(|shift| shift.directions.is_fitted);
        Ok(Options {
            shift: self.shift(chosen.steering)?,
            is_shift_for_photos,
            verify: chosen.verify.and_then(Switch::on).map(Verify::from),
            sampling: Sampling { seed, ..chosen.sampling.sampling(choices)? },
            limit: chosen.limit,
            detail: chosen.detail.unwrap_or_default(),
            system_prompt: chosen.system_prompt.filter(|text| !text.is_empty()),
            method,
            choices,
            beams,
            answer_start: None,
            cache_salt: None,
            grammar: None,
            thought_tokens: None,
        })
    }

    fn shift(&self, steering: Option<Steering>) -> Result<Option<Shift>, Refusal> {
        Ok(match steering {
            None => self.library.default_shift(),
            Some(Steering::Off) => None,
            Some(Steering::Loaded(settings)) => {
                Some(self.library.shift(&settings).map_err(|cause| Refusal::of("pti", cause))?)
            }
            Some(Steering::Given(shift)) => Some(shift),
        })
    }
}

fn beams(chosen: &Preferences, method: Option<&Spec>) -> Result<Option<Beams>, Refusal> {
    let of_method = method.and_then(Spec::beams);
    let count = within("num_beams", chosen.beams.or(of_method).unwrap_or(1), 1..=16)?;
    let length_penalty =
        within("length_penalty", chosen.length_penalty.unwrap_or(1.0), -10.0..=10.0)?;
    match (count, of_method, length_penalty) {
        (1, None, 1.0) => Ok(None),
        (1, None, _) => Err(Refusal::of("length_penalty", "it needs `num_beams` above 1")),
        _ => Ok(Some(Beams { count, length_penalty })),
    }
}
