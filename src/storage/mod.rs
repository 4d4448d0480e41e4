//! Users' files: how they are read, written, resumed and replaced.

pub mod files;
pub mod journal;
mod output;
mod settings;

pub use output::Output;
pub use settings::{MODEL_FILES, Settings, check_same, check_settings};
