//! Describes many photos with a model in this process.

mod audit;
mod columns;
mod file;
mod given;
mod output;
mod photos;
mod record;
mod sidecars;
mod subject;
mod table;
mod terminal;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokio::sync::Semaphore;

use crate::grammar::Grammar;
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
pub use photos::{find_photos, find_pictures};
pub use sidecars::{Sidecar, Sidecars};
use subject::{Contents, Subject};

pub struct Captioner {
    pub service: Arc<Service>,
    pub prompt: String,
    pub preferences: Preferences,
    /// Set if each answer is to be JSON.
    pub schema: Option<(Map<String, Value>, Grammar)>,
}

/// What is said of one subject.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Row {
    file: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    page: Option<usize>,
    caption: String,
    /// The caption as JSON, if it has a schema.
    #[serde(skip_serializing_if = "Option::is_none")]
    values: Option<Value>,
    /// Empty if nothing was checked.
    #[serde(flatten)]
    verification: Verification,
    /// As in a response, so `length` if the caption was cut short.
    #[serde(skip_serializing_if = "Option::is_none")]
    finish_reason: Option<String>,
    /// Why there is no caption.
    error: Option<String>,
}

impl Row {
    fn supported_objects(&self) -> Vec<String> {
        let objects = self.verification.objects.iter();
        let supported = objects.filter(|object| object.verdict.supported == Some(true));
        supported.map(|object| object.text.clone()).collect()
    }
}

/// What comes of one photo.
enum Outcome {
    /// With the photo's digest.
    Described(Row, String),
    Failed(Row),
    /// The file has its caption already, and the row has no more than that.
    UpToDate(Row, String),
}

/// A page's tiles take some 10 MB until it is answered, so a long PDF has only this many under way.
const PAGES_AT_ONCE: usize = 16;

struct Permits {
    reading: Semaphore,
    pages: Semaphore,
}

impl Captioner {
    /// With no `file`, the captions are printed. Returns how many rows have none, and how many there
    /// are.
    pub fn describe_all(
        &self,
        paths: &[PathBuf],
        file: Option<CaptionFile>,
        sidecars: &Sidecars,
    ) -> Result<(usize, usize)> {
        let subjects = Vec::from_iter(paths.iter().flat_map(|path| Subject::all_in(path)));
        let output = Output::new(file);
        let progress = Progress::new(subjects.len(), "pictures");
        let permits = Permits {
            reading: Semaphore::new(Service::READ_AT_ONCE),
            pages: Semaphore::new(PAGES_AT_ONCE),
        };
        let numbered = Vec::from_iter(subjects.iter().enumerate());
        // Each thread keeps some of what it frees, so no more start than can be busy.
        let photos = subjects.iter().filter(|subject| subject.page().is_none()).count();
        let threads = self.service.most_sequences().min(photos + PAGES_AT_ONCE);
        in_parallel(&numbered, threads, |&(index, subject)| {
            let outcome =
                service::wait_for(self.describe(subject, output.file.as_ref(), &permits))?;
            progress.hidden(|| output.add(index, outcome))?;
            progress.advance();
            Ok(())
        })?;
        drop(progress);
        Ok((output.finish(&subjects, sidecars)?, subjects.len()))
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
        subject: &Subject<'_>,
        out: Option<&CaptionFile>,
        permits: &Permits,
    ) -> Result<Outcome> {
        let (path, page) = (subject.path, subject.page());
        let row = |digest: Option<&str>| {
            let file = out.map_or(photos::spelt(path), |out| out.name(path, digest));
            Row { file, page, ..Row::default() }
        };
        let failed = |row, cause: anyhow::Error| {
            Ok(Outcome::Failed(Row { error: Some(cause.to_string()), ..row }))
        };
        let _under_way = permits.pages.acquire_many(page.is_some().into()).await;
        let permit = permits.reading.acquire().await;
        let (contents, digest) = match subject.read() {
            Ok(read) => read,
            Err(cause) => return failed(row(None), cause),
        };
        let row = row(Some(&digest));
        if let Some(caption) = out.and_then(|out| out.current(&row.file, page, &digest)) {
            return Ok(Outcome::UpToDate(Row { caption: caption.into(), ..row }, digest));
        }
        if let Some(saved) = out.and_then(|out| out.saved(&digest, page)) {
            return Ok(Outcome::Described(Row { file: row.file, ..saved.clone() }, digest));
        }
        let answer = match self.start(contents) {
            Ok(answer) => answer,
            Err(cause) => return failed(row, cause),
        };
        drop(permit);

        let said =
            answer.gather().await.with_context(|| format!("no caption of {}", row.file))?.remove(0);
        let Ok(values) = self.schema.as_ref().map(|_| said.text.parse()).transpose() else {
            return failed(row, anyhow!("the answer looped, or was longer than --max-tokens"));
        };
        let row = Row {
            caption: said.text,
            verification: said.verification.unwrap_or_default(),
            finish_reason: said.finish.map(|reason| reason.name().into()),
            values,
            ..row
        };
        out.map(|out| out.save(&digest, &row)).transpose()?;
        Ok(Outcome::Described(row, digest))
    }

    fn start(&self, contents: Contents) -> Result<Answer> {
        let options = self.options()?;
        let message = contents.into_message(&self.prompt)?;
        let conversation = self.service.read(vec![message], &options)?;
        Ok(self.service.prepare(&conversation, options, &self.service.catalog())?.start_alone())
    }
}
