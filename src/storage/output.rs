//! The file that a command makes. It replaces nothing but that same job's earlier result, unless the
//! user says so.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::files;

/// In a job's folder, the digest of what it last wrote.
const RECEIPT: &str = "output.digest";

pub struct Output {
    pub path: PathBuf,
    receipt: Option<PathBuf>,
    may_overwrite: bool,
}

impl Output {
    /// Called before the work starts. `job` is the folder from which that work resumes, if it has one.
    pub fn claim(path: &Path, job: Option<&Path>, may_overwrite: bool) -> Result<Self> {
        files::check_writable(path)?;
        let output = Self {
            path: path.into(),
            receipt: job.map(|folder| folder.join(RECEIPT)),
            may_overwrite,
        };
        output.check().map(|()| output)
    }

    fn check(&self) -> Result<()> {
        ensure!(
            self.may_overwrite || !files::has_contents(&self.path) || self.is_this_jobs(),
            "{} exists. Choose another name, or replace it with --overwrite",
            self.path.display()
        );
        Ok(())
    }

    pub fn write_with(&self, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        // Hours may have passed since the claim.
        self.check()?;
        write(&self.path)?;
        let Some(receipt) = &self.receipt else { return Ok(()) };
        files::write(receipt, self.digest()?.as_bytes())
    }

    fn is_this_jobs(&self) -> bool {
        let recorded = self.receipt.as_ref().and_then(|path| std::fs::read_to_string(path).ok());
        recorded.is_some_and(|recorded| self.digest().is_ok_and(|digest| digest == recorded))
    }

    fn digest(&self) -> Result<String> {
        files::digest_of_files(std::slice::from_ref(&self.path))
    }
}
