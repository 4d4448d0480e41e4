//! Describes many photos with a model in this process.

mod audit;
mod columns;
mod file;
mod given;
mod output;
mod photos;
mod record;
mod table;
mod terminal;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokio::sync::Semaphore;

use crate::grammar::Grammar;
use crate::prompt::Message;
use crate::service::{self, Answer, Limit, Options, Preferences, Service};
use crate::storage::Settings;
use crate::storage::files::digest;
use crate::support::parallel::in_parallel;
use crate::support::progress::Progress;
use crate::verify::Verification;
pub use audit::Auditor;
pub use file::CaptionFile;
pub use given::read_captions;
use output::Output;
pub use photos::find_photos;

pub struct Captioner {
    pub service: Arc<Service>,
    pub prompt: String,
    pub preferences: Preferences,
    /// Set if each answer is to be JSON.
    pub schema: Option<(Map<String, Value>, Grammar)>,
}

/// What is said of one file.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Row {
    file: String,
    caption: String,
    /// The caption as JSON, if it has a schema.
    #[serde(skip_serializing_if = "Option::is_none")]
    values: Option<Value>,
    /// Empty if nothing was checked.
    #[serde(flatten)]
    verification: Verification,
    /// Why there is no caption.
    error: Option<String>,
}

/// What comes of one photo.
enum Outcome {
    /// With the photo's digest.
    Described(Row, String),
    Failed(Row),
    /// The file has its caption already.
    UpToDate {
        file: String,
        digest: String,
    },
}

impl Captioner {
    /// With no `file`, the captions are printed. Returns how many photos have none.
    pub fn describe_all(&self, photos: &[PathBuf], file: Option<CaptionFile>) -> Result<usize> {
        let output = Output::new(file);
        let progress = Progress::new(photos.len(), "photos");
        let permits = Semaphore::new(Service::READ_AT_ONCE);
        let numbered = Vec::from_iter(photos.iter().enumerate());
        in_parallel(&numbered, self.service.most_sequences(), |&(index, path)| {
            let outcome = service::wait_for(self.describe(path, output.file.as_ref(), &permits))?;
            progress.hidden(|| output.add(index, outcome))?;
            progress.advance();
            Ok(())
        })?;
        drop(progress);
        output.finish(photos)
    }

    /// All that decides a caption, besides its photo and the model.
    pub fn settings(&self) -> Result<Settings> {
        let Options { shift, detail, limit, verify, .. } = self.options()?;
        let shift = shift.map(
            |shift| json!({"directions": shift.directions.digest(), "strengths": shift.strengths}),
        );
        let catalog = self.service.catalog();
        let checks = verify.as_ref().map(|_| match self.schema {
            Some(_) => catalog.checks.digest_with_fields(),
            None => catalog.checks.digest(),
        });
        let mut settings: Settings = serde_json::from_value(json!({
            "prompt": self.prompt, "pti": shift, "detail": detail, "max_tokens": limit.and_then(Limit::tokens),
            "temperature": self.preferences.sampling.temperature.map(|value| value.to_string()),
            "verify": verify, "checks": checks,
        }))?;
        let schema =
            self.schema.as_ref().map(|(schema, _)| digest(json!(schema).to_string().as_bytes()));
        settings.insert("schema".into(), schema.into());
        Ok(settings)
    }

    fn options(&self) -> Result<Options> {
        let grammar = self.schema.as_ref().map(|(_, grammar)| grammar.clone());
        Ok(Options { grammar, ..self.service.catalog().settle(self.preferences.clone(), None)? })
    }

    /// A fault in the file goes into its row. A failure of the engine would hit every photo, and so
    /// ends the run.
    async fn describe(
        &self,
        path: &Path,
        out: Option<&CaptionFile>,
        permits: &Semaphore,
    ) -> Result<Outcome> {
        let name = |digest: Option<&str>| {
            out.map_or(path.display().to_string(), |out| out.name(path, digest))
        };
        let failed = |file, cause: anyhow::Error| {
            Ok(Outcome::Failed(Row { file, error: Some(cause.to_string()), ..Row::default() }))
        };
        let permit = permits.acquire().await;
        let photo = match photos::read(path) {
            Ok(photo) => photo,
            Err(cause) => return failed(name(None), cause),
        };
        let digest = digest(&photo);
        let file = name(Some(&digest));
        if out.is_some_and(|out| out.is_up_to_date(&file, &digest)) {
            return Ok(Outcome::UpToDate { file, digest });
        }
        if let Some(saved) = out.and_then(|out| out.saved(&digest)) {
            return Ok(Outcome::Described(Row { file, ..saved.clone() }, digest));
        }
        let answer = match self.start(photo) {
            Ok(answer) => answer,
            Err(cause) => return failed(file, cause),
        };
        drop(permit);

        let said =
            answer.gather().await.with_context(|| format!("no caption of {file}"))?.remove(0);
        let Ok(values) = self.schema.as_ref().map(|_| said.text.parse()).transpose() else {
            return failed(file, anyhow!("the answer looped, or was longer than --max-tokens"));
        };
        let verification = said.verification.unwrap_or_default();
        let row = Row { file, caption: said.text, values, verification, error: None };
        out.map(|out| out.save(&digest, &row)).transpose()?;
        Ok(Outcome::Described(row, digest))
    }

    fn start(&self, photo: Vec<u8>) -> Result<Answer> {
        let options = self.options()?;
        let message = Message::about_file(photo, &self.prompt)?;
        let conversation = self.service.read(vec![message], &options)?;
        Ok(self.service.prepare(&conversation, options, &self.service.catalog())?.start_alone())
    }
}
