//! What a check of an answer against its picture asks, and what it reports. `service` runs it.

mod calibration;
pub mod claims;
mod finder;
mod names;
mod regression;
mod report;
mod sentences;
mod settings;
mod words;

use serde_json::json;

use crate::storage::files::digest;
pub use calibration::{Calibration, Curve, Signals, Weights, log_odds_of_yes};
pub use finder::{Finder, Mention};
pub use names::{Name, Names};
pub use regression::logit;
pub use report::{
    Checked, CheckedDetail, CheckedField, CheckedPremise, DetailKind, Place, Status, Tally,
    Verdict, Verification, summary,
};
pub use sentences::ends_sentence;
pub use settings::{Action, Settings, Verify};

/// What checks need of a loaded model.
pub struct Checks {
    /// The operator's own names, from `--verify-objects`.
    pub names: Names,
    pub calibration: Calibration,
}

impl Checks {
    /// A digest of the questions and the calibration, which with the model decide each object's
    /// confidence.
    pub fn digest(&self) -> String {
        let questions = [&self.names, Names::built_in()].map(Names::questions);
        digest(json!([questions, self.calibration.objects]).to_string().as_bytes())
    }

    /// The same for a JSON answer.
    pub fn digest_with_fields(&self) -> String {
        digest(json!([self.digest(), self.calibration.fields]).to_string().as_bytes())
    }
}
