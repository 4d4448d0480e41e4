//! Describes many photos with a model in this process.

mod output;
mod photos;
mod table;
mod terminal;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokio::sync::Semaphore;

use crate::prompt::Message;
use crate::service::{self, Answer, Form, Options, Preferences, Service};
use crate::storage::files::digest;
use crate::support::parallel::in_parallel;
use crate::support::progress::Progress;
use crate::verify::Verification;
pub use output::Output;
pub use photos::find_photos;

pub struct Captioner {
    pub service: Arc<Service>,
    pub model_settings: Map<String, Value>,
    pub prompt: String,
    pub preferences: Preferences,
}

/// What is said of one file.
#[derive(Clone, Default, Deserialize, Serialize)]
struct Row {
    file: String,
    caption: String,
    /// Empty if nothing was checked.
    #[serde(flatten)]
    verification: Verification,
    /// Why there is no caption.
    error: Option<String>,
}

impl Captioner {
    /// Returns how many files have no caption.
    pub fn describe_all(&self, photos: &[PathBuf], output: Output) -> Result<usize> {
        let settings = self.settings()?.to_string();
        let progress = Progress::new(photos.len(), "photos");
        let permits = Semaphore::new(Service::READ_AT_ONCE);
        let numbered = Vec::from_iter(photos.iter().enumerate());
        in_parallel(&numbered, self.service.most_sequences(), |&(index, path)| {
            let row = service::wait_for(self.row(path, &settings, &output, &permits))?;
            progress.hidden(|| output.add(index, row))?;
            progress.advance();
            Ok(())
        })?;
        drop(progress);
        output.finish()
    }

    /// All that decides a caption, besides its photo.
    fn settings(&self) -> Result<Value> {
        let Options { shift, detail, limit, verify, .. } = self.options()?;
        let shift = shift.map(|shift| (shift.directions.digest(), shift.strengths));
        let checks = self.service.catalog().checks.digest();
        Ok(json!([self.model_settings, shift, checks, self.prompt, detail, limit, verify]))
    }

    fn options(&self) -> Result<Options> {
        Ok(self.service.catalog().settle(self.preferences.clone(), None, Form::Free)?)
    }

    /// A fault in the file goes into its row. A failure of the engine would hit every photo, and so
    /// ends the run.
    async fn row(
        &self,
        path: &Path,
        settings: &str,
        output: &Output,
        permits: &Semaphore,
    ) -> Result<Row> {
        let file = path.display().to_string();
        let failed =
            |cause: String| Row { file: file.clone(), error: Some(cause), ..Row::default() };
        let permit = permits.acquire().await;
        let photo = match photos::read(path) {
            Ok(photo) => photo,
            Err(error) => return Ok(failed(error.to_string())),
        };
        let input = [digest(&photo), digest(settings.as_bytes())].concat();
        if let Some(saved) = output.saved(&input) {
            return Ok(Row { file, ..saved.clone() });
        }
        let answer = match self.start(photo) {
            Ok(answer) => answer,
            Err(error) => return Ok(failed(error.to_string())),
        };
        drop(permit);

        let said =
            answer.gather().await.with_context(|| format!("no caption of {file}"))?.remove(0);
        let verification = said.verification.unwrap_or_default();
        let row = Row { file, caption: said.text, verification, error: None };
        output.save(input, &row)?;
        Ok(row)
    }

    fn start(&self, photo: Vec<u8>) -> Result<Answer> {
        let options = self.options()?;
        let message = Message::about_file(photo, &self.prompt)?;
        let conversation = self.service.read(vec![message], &options)?;
        Ok(self.service.prepare(&conversation, options, &self.service.catalog())?.start_alone())
    }
}
