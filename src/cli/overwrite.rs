//! The one flag that lets a command replace a file.

use std::path::Path;

use anyhow::Result;

use crate::storage::Output;

#[derive(clap::Args)]
pub struct OverwriteArg {
    /// Replace the output file, even if it holds something else
    #[arg(long)]
    pub overwrite: bool,
}

impl OverwriteArg {
    pub fn claim(&self, path: &Path, job: Option<&Path>) -> Result<Output> {
        Output::claim(path, job, self.overwrite)
    }
}
