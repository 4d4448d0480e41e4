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

use crate::files::digest;
use crate::parallel::in_parallel;
use crate::progress::Progress;
use crate::prompt::{Detail, Message, Picture, decode_picture};
use crate::service::{self, Conversation, Options, Said, Service};
use crate::verify::{Verification, Verify};
pub use output::Output;
pub use photos::find_photos;

pub struct Captioner {
    pub service: Arc<Service>,
    pub model_settings: Map<String, Value>,
    pub prompt: String,
    pub detail: Detail,
    pub max_tokens: usize,
    pub verify: Option<Verify>,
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
    /// Returns how many files could not be read.
    pub fn describe_all(&self, photos: &[PathBuf], output: Output) -> Result<usize> {
        let settings = self.settings().to_string();
        let progress = Progress::new(photos.len(), "photos");
        // The other half of the sequences is for the checks' questions.
        let at_once = self.service.most_sequences().div_ceil(2);
        in_parallel(&Vec::from_iter(photos.iter().enumerate()), at_once, |&(index, path)| {
            let row = self.row(path, &settings, &output)?;
            progress.hidden(|| output.add(index, row))?;
            progress.advance();
            Ok(())
        })?;
        drop(progress);
        output.finish()
    }

    /// All that decides a caption, besides its photo.
    fn settings(&self) -> Value {
        let catalog = self.service.catalog();
        let shift = catalog.library.default_shift();
        let shift = shift.map(|shift| (shift.directions.digest(), shift.strengths));
        let Self { model_settings, prompt, detail, max_tokens, verify, .. } = self;
        json!([model_settings, shift, catalog.checks.digest(), prompt, detail, max_tokens, verify])
    }

    /// A fault of the file goes into its row. Any other would hit every photo, and so ends the run.
    fn row(&self, path: &Path, settings: &str, output: &Output) -> Result<Row> {
        let empty = Row { file: path.display().to_string(), ..Row::default() };
        let unreadable = |cause: String| Ok(Row { error: Some(cause), ..empty.clone() });
        let bytes = match photos::read(path) {
            Ok(bytes) => bytes,
            Err(error) => return unreadable(error.to_string()),
        };
        let input = [digest(&bytes), digest(settings.as_bytes())].concat();
        if let Some(saved) = output.saved(&input) {
            return Ok(Row { file: empty.file, ..saved.clone() });
        }
        let conversation = match self.read(&bytes) {
            Ok(conversation) => conversation,
            Err(error) => return unreadable(error.to_string()),
        };
        let said = self
            .describe(&conversation)
            .with_context(|| format!("no caption of {}", empty.file))?;
        let row = Row {
            caption: said.text,
            verification: said.verification.unwrap_or_default(),
            ..empty
        };
        output.save(input, &row)?;
        Ok(row)
    }

    fn read(&self, photo: &[u8]) -> Result<Conversation> {
        let picture = Picture::Pixels(decode_picture(photo)?);
        Ok(self.service.read(vec![Message::about(picture, self.detail, &self.prompt)])?)
    }

    /// Steered as the server steers a request that does not say.
    fn describe(&self, conversation: &Conversation) -> Result<Said> {
        let catalog = self.service.catalog();
        let options = Options {
            shift: catalog.library.default_shift(),
            verify: self.verify.clone(),
            ..Options::GREEDY
        };
        let answer =
            self.service.prepare(conversation, options, &catalog)?.start_up_to(self.max_tokens)?;
        service::wait_for(async { Ok(answer.gather().await?.remove(0)) })
    }
}
