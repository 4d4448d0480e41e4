//! Checks captions that were made elsewhere, and lists the most doubtful first.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use tokio::sync::Semaphore;

use super::given::Given;
use super::table::Table;
use super::{Row, photos, terminal};
use crate::prompt::Message;
use crate::service::{self, Answer, Preferences, Said, Service};
use crate::storage::{Output, files};
use crate::support::parallel::map_in_parallel;
use crate::support::progress::Progress;
use crate::support::wording::plain_error;
use crate::verify::Status;

pub struct Auditor {
    pub service: Arc<Service>,
    /// They must ask for a check.
    pub preferences: Preferences,
}

impl Auditor {
    /// Refuses a name that says no format. Called before the model loads.
    pub fn check(out: &Path) -> Result<()> {
        Table::empty(out).map(drop)
    }

    /// With no `out`, the rows are printed. Returns how many captions could not be checked.
    pub fn audit(&self, captions: &[Given], out: Option<&Output>) -> Result<usize> {
        let progress = Progress::new(captions.len(), "captions");
        let permits = Semaphore::new(Service::READ_AT_ONCE);
        // A caption has several questions in the engine at once, so a few keep it busy.
        let at_once = self.service.most_sequences().div_ceil(4);
        let mut rows = map_in_parallel(captions, at_once, |given| {
            service::wait_for(self.row(given, &permits)).inspect(|_| progress.advance())
        })?;
        drop(progress);
        let failed = rows.iter().filter(|row| row.error.is_some()).count();
        if let Some(Row { file, error: Some(error), .. }) =
            rows.first().filter(|_| failed == rows.len())
        {
            bail!("no caption could be checked. {file}: {error}");
        }
        rows.sort_by(|a, b| trust(a).total_cmp(&trust(b)));
        match out {
            None => rows.iter().try_for_each(terminal::print).context("cannot print a caption")?,
            Some(out) => {
                let mut table = Table::empty(&out.path)?;
                rows.iter().try_for_each(|row| table.push(row))?;
                out.write_with(|path| files::write(path, &table.bytes()?))?;
            }
        }
        let count =
            |status| rows.iter().filter(|row| row.verification.status == Some(status)).count();
        let [doubted, unchecked, supported] =
            [Status::Doubted, Status::Unchecked, Status::Supported].map(count);
        tracing::info!("{doubted} doubted, {unchecked} unchecked and {supported} supported");
        Ok(failed)
    }

    async fn row(&self, given: &Given, permits: &Semaphore) -> Result<Row> {
        let caption = given.caption.as_deref().unwrap_or_default().to_owned();
        let row = Row { file: given.file.clone(), caption, ..Row::default() };
        let permit = permits.acquire().await;
        let answer = match self.start(given) {
            Ok(answer) => answer,
            Err(cause) => return Ok(Row { error: Some(cause.to_string()), ..row }),
        };
        drop(permit);
        let said =
            answer.gather().await.with_context(|| format!("cannot check {}", row.file))?.remove(0);
        Ok(Row { verification: said.verification.unwrap_or_default(), ..row })
    }

    fn start(&self, Given { photo, caption, .. }: &Given) -> Result<Answer> {
        let text = caption.as_ref().map_err(|cause| anyhow!(plain_error(cause)))?.clone();
        let catalog = self.service.catalog();
        let options = catalog.settle(self.preferences.clone(), None)?;
        let message = Message::about_file(photos::read(photo)?, Message::DESCRIBE)?;
        let conversation = self.service.read(vec![message], &options)?;
        let job = self.service.prepare(&conversation, options, &catalog)?;
        Ok(job.verify(Said { text, ..Said::default() }, Arc::new(()))?)
    }
}

/// Doubted captions come first, by their lowest confidence. Those that failed or are unchecked come
/// next, since nothing speaks for them.
fn trust(Row { verification, .. }: &Row) -> f64 {
    let lowest =
        verification.claims().filter_map(|(_, verdict)| verdict.confidence).fold(1.0, f64::min);
    match verification.status {
        Some(Status::Doubted) => lowest,
        None | Some(Status::Unchecked) => 1.0,
        Some(Status::Supported) => 2.0 + lowest,
    }
}
