//! Turns a model's yes or no into the chance that the object is there.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use nalgebra::{Matrix2, Vector2};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::model::Identity;
use crate::storage::files;

const FORMAT_VERSION: u32 = 1;

const BUILT_IN: [&str; 3] = [
    include_str!("calibrations/smolvlm-500m.json"),
    include_str!("calibrations/smolvlm-256m.json"),
    include_str!("calibrations/smolvlm2-500m.json"),
];

/// With fewer real or invented objects than this, a fit is mostly noise.
const FEWEST_OF_A_KIND: usize = 10;

/// The confidence's log-odds are `slope` times the model's own, plus `intercept`.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Calibration {
    pub slope: f64,
    pub intercept: f64,
}

#[derive(Deserialize, Serialize)]
struct File {
    format_version: u32,
    model: String,
    /// The fingerprint of the model's weights.
    weights: String,
    #[serde(flatten)]
    calibration: Calibration,
    /// What the calibration was fitted on. It is only for people to read.
    #[serde(default)]
    provenance: Value,
}

impl File {
    fn is_for(&self, model: &Identity) -> bool {
        self.model.eq_ignore_ascii_case(&model.name) || self.weights == model.fingerprint
    }
}

impl Calibration {
    /// For a model that nobody has calibrated: even odds stay even, and certainty is tempered.
    pub const DEFAULT: Self = Self { slope: 0.5, intercept: 0.0 };

    pub fn built_in(model: &Identity) -> Option<Self> {
        let files = BUILT_IN.map(|text| serde_json::from_str::<File>(text).expect("it is ours"));
        files.into_iter().find(|file| file.is_for(model)).map(|file| file.calibration)
    }

    pub fn read(path: &Path, model: &Identity) -> Result<Self> {
        let file = files::read_with(path, |text| {
            let file: File = serde_json::from_str(text)?;
            let version = file.format_version;
            ensure!(
                version == FORMAT_VERSION,
                "it has format version {version}, and this release reads version {FORMAT_VERSION}"
            );
            ensure!(file.calibration.slope > 0.0, "its `slope` must be above 0");
            Ok(file)
        })?;
        if !file.is_for(model) {
            tracing::warn!("{} was made with another model, {}", path.display(), file.model);
        }
        Ok(file.calibration)
    }

    pub fn write(self, path: &Path, model: &Identity, provenance: Value) -> Result<()> {
        let file = File {
            format_version: FORMAT_VERSION,
            model: model.name.clone(),
            weights: model.fingerprint.clone(),
            calibration: self,
            provenance,
        };
        files::write(path, (serde_json::to_string_pretty(&file)? + "\n").as_bytes())
    }

    pub fn confidence(self, log_odds: f64) -> f64 {
        1.0 / (1.0 + (-self.slope * log_odds - self.intercept).exp())
    }

    /// The model's own log-odds behind one of this calibration's confidences.
    pub fn log_odds(self, confidence: f64) -> f64 {
        let confidence = confidence.clamp(f64::EPSILON, 1.0 - f64::EPSILON);
        ((confidence / (1.0 - confidence)).ln() - self.intercept) / self.slope
    }

    /// Logistic regression by Newton's method. A sample is the model's log-odds for an object, and
    /// whether the object was there.
    pub fn fit(samples: &[(f64, bool)]) -> Result<Self> {
        let real = samples.iter().filter(|(_, is_real)| *is_real).count();
        let invented = samples.len() - real;
        ensure!(
            real.min(invented) >= FEWEST_OF_A_KIND,
            "it needs {FEWEST_OF_A_KIND} real and {FEWEST_OF_A_KIND} invented objects, and the captions name {real} and {invented}. Use more photos"
        );
        // Platt's targets stop just short of 0 and 1, so that a perfect model has a finite slope.
        let target = |is_real| match is_real {
            true => (real + 1) as f64 / (real + 2) as f64,
            false => 1.0 / (invented + 2) as f64,
        };
        let mut fitted = Self { slope: 0.0, intercept: 0.0 };
        for _ in 0..50 {
            let mut gradient = Vector2::zeros();
            let mut curvature = Matrix2::zeros();
            for &(log_odds, is_real) in samples {
                let inputs = Vector2::new(log_odds, 1.0);
                let chance = fitted.confidence(log_odds);
                gradient += inputs * (target(is_real) - chance);
                curvature += inputs * inputs.transpose() * chance * (1.0 - chance);
            }
            let step =
                curvature.try_inverse().context("every object got the same answer")? * gradient;
            fitted = Self { slope: fitted.slope + step.x, intercept: fitted.intercept + step.y };
        }
        ensure!(
            fitted.slope > 0.0,
            "the model says yes no more often to real objects than to invented ones"
        );
        Ok(fitted)
    }
}

/// `tokens` are the likeliest first tokens of a reply, with their log-probabilities. A token counts
/// for "yes" or "no" if it is a prefix of that word, so "Not" does not count. A word with no such
/// token gets the chance of the least likely token.
pub fn log_odds_of_yes(tokens: &[(String, f32)]) -> f64 {
    let least = tokens.iter().map(|&(_, logprob)| logprob).fold(0.0, f32::min);
    let log_chance = |word: &str| {
        let begins = |text: &str| !text.is_empty() && word.starts_with(&text.to_lowercase());
        let own = tokens.iter().filter(|(text, _)| begins(text.trim()));
        let chance: f64 = own.map(|&(_, logprob)| f64::from(logprob).exp()).sum();
        chance.ln().max(least.into())
    };
    log_chance("yes") - log_chance("no")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fit_gives_each_group_its_share_of_real_objects() {
        let group = |log_odds, real| (0..1000).map(move |index| (log_odds, index < real));
        let fitted = Calibration::fit(&Vec::from_iter(group(-1.0, 200).chain(group(5.0, 900))));
        let [low, high] = [-1.0, 5.0].map(|own| fitted.as_ref().unwrap().confidence(own));
        assert!((low - 0.2).abs() < 0.002 && (high - 0.9).abs() < 0.002, "{low} and {high}");

        let perfect = Calibration::fit(&Vec::from_iter(group(-3.0, 0).chain(group(3.0, 1000))));
        assert!(perfect.unwrap().slope < 3.0);
        assert!(Calibration::fit(&Vec::from_iter(group(1.0, 995))).is_err());
    }

    #[test]
    fn every_spelling_of_yes_and_no_counts() {
        let odds = |tokens: &[(&str, f32)]| {
            let tokens = tokens.iter().map(|&(text, chance)| (text.into(), chance.ln()));
            log_odds_of_yes(&Vec::from_iter(tokens)).exp()
        };
        let both = [(" Yes", 0.5), ("Not", 0.2), ("no", 0.1), ("yes", 0.1), (" ", 0.05)];
        assert!((odds(&both) - 6.0).abs() < 1e-5);
        assert!((odds(&[("Yes", 0.9), ("It", 0.01)]) - 90.0).abs() < 1e-3);
    }
}
