//! Turns what the model says of a claim into the chance that the claim is true.

use std::path::Path;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::regression::{self, logistic, logit};
use crate::model::Identity;
use crate::storage::files;

const FORMAT_VERSION: u32 = 1;

const BUILT_IN: [&str; 3] = [
    include_str!("calibrations/smolvlm-500m.json"),
    include_str!("calibrations/smolvlm-256m.json"),
    include_str!("calibrations/smolvlm2-500m.json"),
];

/// A reply whose yes and no are together less likely than this is neither.
const LEAST_CHANCE_OF_AN_ANSWER: f64 = 0.01;

/// A token counts as no surer than this, and as no less sure than its opposite.
const SUREST: f64 = 0.9999;

#[derive(Clone, Copy)]
pub struct Calibration {
    /// For tags and booleans too.
    pub objects: Curve,
    /// For premises too.
    pub details: Curve,
    pub fields: Weights,
}

/// The confidence's log-odds are `slope` times the model's own, plus `intercept`.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Curve {
    pub slope: f64,
    pub intercept: f64,
}

/// What is known of a value that was read.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Signals {
    /// The log-odds of its least likely token.
    pub sureness: f64,
    /// The probability of the least likely token of a second reading, which is negative if that
    /// gives another value. Zero with no second reading.
    pub agreement: f64,
    /// The log-odds that it is written in the picture.
    pub written: f64,
}

/// The confidence's log-odds are the sum of each signal times its weight, plus `intercept`.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Weights {
    #[serde(flatten)]
    pub of: Signals,
    pub intercept: f64,
}

#[derive(Deserialize, Serialize)]
struct File {
    format_version: u32,
    model: String,
    /// The fingerprint of the model's weights.
    weights: String,
    #[serde(flatten)]
    objects: Curve,
    details: Option<Curve>,
    fields: Option<Weights>,
    /// What the calibration was fitted on. It is only for people to read.
    #[serde(default)]
    provenance: Value,
}

impl File {
    fn is_for(&self, model: &Identity) -> bool {
        self.model.eq_ignore_ascii_case(&model.name) || model.fingerprint.matches(&self.weights)
    }

    fn over(&self, base: Calibration) -> Calibration {
        Calibration {
            objects: self.objects,
            details: self.details.unwrap_or(base.details),
            fields: self.fields.unwrap_or(base.fields),
        }
    }
}

impl Calibration {
    /// For a model that nobody has calibrated. Certainty is tempered. Even odds stay even for an
    /// object, and give a detail four to one.
    const DEFAULT: Self = Self {
        objects: Curve { slope: 0.5, intercept: 0.0 },
        details: Curve { slope: 0.5, intercept: 1.4 },
        fields: Weights {
            of: Signals { sureness: 0.3, agreement: 1.4, written: 0.1 },
            intercept: 0.2,
        },
    };

    /// The model's built-in calibration, or else the default.
    pub fn of(model: &Identity) -> Self {
        let files = BUILT_IN.map(|text| serde_json::from_str::<File>(text).expect("it is ours"));
        files
            .iter()
            .find(|file| file.is_for(model))
            .map_or(Self::DEFAULT, |file| file.over(Self::DEFAULT))
    }

    /// What the file leaves out is as in [`Calibration::of`].
    pub fn read(path: &Path, model: &Identity) -> Result<Self> {
        let file = files::read_with(path, |text| {
            let file: File = serde_json::from_str(text)?;
            let version = file.format_version;
            ensure!(
                version == FORMAT_VERSION,
                "it has format version {version}, and this release reads version {FORMAT_VERSION}"
            );
            let lowest = file.details.unwrap_or(file.objects).slope.min(file.objects.slope);
            ensure!(lowest > 0.0, "its `slope` must be above 0");
            Ok(file)
        })?;
        if !file.is_for(model) {
            tracing::warn!("{} was made with another model, {}", path.display(), file.model);
        }
        Ok(file.over(Self::of(model)))
    }

    pub fn write(self, path: &Path, model: &Identity, provenance: Value) -> Result<()> {
        let file = File {
            format_version: FORMAT_VERSION,
            model: model.name.clone(),
            weights: model.fingerprint.to_string(),
            objects: self.objects,
            details: Some(self.details),
            fields: Some(self.fields),
            provenance,
        };
        files::write(path, (serde_json::to_string_pretty(&file)? + "\n").as_bytes())
    }
}

impl Curve {
    pub fn confidence(self, log_odds: f64) -> f64 {
        logistic(self.slope * log_odds + self.intercept)
    }

    /// The model's own log-odds behind one of this curve's confidences.
    pub fn log_odds(self, confidence: f64) -> f64 {
        (logit(confidence.clamp(f64::EPSILON, 1.0 - f64::EPSILON)) - self.intercept) / self.slope
    }

    /// A sample is the model's log-odds for an object, and whether the object was there.
    pub fn fit(samples: &[(f64, bool)]) -> Result<Self> {
        let samples = samples.iter().map(|&(log_odds, is_real)| ([log_odds], is_real));
        let ([slope], intercept) = regression::fit(&Vec::from_iter(samples))?;
        ensure!(
            slope > 0.0,
            "the model says yes no more often to real objects than to invented ones"
        );
        Ok(Self { slope, intercept })
    }
}

impl Signals {
    pub fn sureness_of(logprob: f32) -> f64 {
        logit(f64::from(logprob).exp().clamp(1.0 - SUREST, SUREST))
    }

    fn listed(self) -> [f64; 3] {
        [self.sureness, self.agreement, self.written]
    }
}

impl Weights {
    pub fn confidence(self, signals: Signals) -> f64 {
        let products = self.of.listed().into_iter().zip(signals.listed()).map(|(a, b)| a * b);
        logistic(products.sum::<f64>() + self.intercept)
    }

    /// A sample is a value's signals, and whether the value was right.
    pub fn fit(samples: &[(Signals, bool)]) -> Result<Self> {
        let samples = samples.iter().map(|&(signals, is_right)| (signals.listed(), is_right));
        let ([sureness, agreement, written], intercept) =
            regression::fit(&Vec::from_iter(samples))?;
        Ok(Self { of: Signals { sureness, agreement, written }, intercept })
    }
}

/// `tokens` are the likeliest first tokens of a reply, with their log-probabilities. A token counts
/// for "yes" or "no" if it is a prefix of that word, so "Not" does not count. A word with no such
/// token gets the chance of the least likely token. `None` if the reply is neither.
pub fn log_odds_of_yes(tokens: &[(String, f32)]) -> Option<f64> {
    let least = tokens.iter().map(|&(_, logprob)| logprob).fold(0.0, f32::min);
    let chance = |word: &str| {
        let begins = |text: &str| !text.is_empty() && word.starts_with(&text.to_lowercase());
        let spellings = tokens.iter().filter(|(text, _)| begins(text.trim()));
        spellings.map(|&(_, logprob)| f64::from(logprob).exp()).sum::<f64>()
    };
    let [yes, no] = ["yes", "no"].map(chance);
    let log = |chance: f64| chance.ln().max(least.into());
    (yes + no >= LEAST_CHANCE_OF_AN_ANSWER).then(|| log(yes) - log(no))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fit_gives_each_group_its_share_of_real_objects() {
        let group = |log_odds, real| (0..1000).map(move |index| (log_odds, index < real));
        let fitted = Curve::fit(&Vec::from_iter(group(-1.0, 200).chain(group(5.0, 900))));
        let [low, high] = [-1.0, 5.0].map(|log_odds| fitted.as_ref().unwrap().confidence(log_odds));
        assert!((low - 0.2).abs() < 0.002 && (high - 0.9).abs() < 0.002, "{low} and {high}");

        let perfect = Curve::fit(&Vec::from_iter(group(-3.0, 0).chain(group(3.0, 1000))));
        assert!(perfect.unwrap().slope < 3.0);
        assert!(Curve::fit(&Vec::from_iter(group(1.0, 995))).is_err());
    }

    #[test]
    fn every_spelling_of_yes_and_no_counts() {
        let odds = |tokens: &[(&str, f32)]| {
            let tokens = tokens.iter().map(|&(text, chance)| (text.into(), chance.ln()));
            log_odds_of_yes(&Vec::from_iter(tokens)).map_or(f64::NAN, f64::exp)
        };
        let both = [(" Yes", 0.5), ("Not", 0.2), ("no", 0.1), ("yes", 0.1), (" ", 0.05)];
        assert!((odds(&both) - 6.0).abs() < 1e-5);
        assert!((odds(&[("Yes", 0.9), ("It", 0.01)]) - 90.0).abs() < 1e-3);
        assert!(odds(&[("It", 0.9), ("No", 0.005)]).is_nan());
    }
}
