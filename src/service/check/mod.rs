//! Runs a check: finds the claims of a text, has the model judge each, and reports.

mod asker;
mod checker;
mod fields;
mod marker;
mod mender;
mod rewriter;

pub use asker::{Asker, CheckWork};
pub use checker::{Checker, Subject};
pub use marker::{Marker, Treatment};
pub use rewriter::Rewriter;
