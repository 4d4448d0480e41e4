//! Turns a conversation and its options into engine requests, and their tokens into an answer.
//! Every front end goes through it, so that what is measured is what is served.

mod answer;
mod calls;
mod catalog;
mod check;
mod job;
mod options;
mod preferences;
mod restater;
mod sampling;

use std::sync::Arc;

use anyhow::Context;
use serde_json::{Map, Value};
use tokio::sync::watch;

use crate::engine::{Engine, Load, StepWatcher};
use crate::executor::SharedImageCache;
use crate::grammar::{Grammar, Grammars, Values};
use crate::prompt::Prompter;
pub use answer::{Answer, Failure, Said, Update};
pub use calls::CallPart;
pub use catalog::{Catalog, Sources};
pub use check::CheckWork;
pub use job::{Conversation, Job, Refusal};
pub use options::Options;
pub use preferences::{Limit, Preferences, Steering, Switch};
pub use sampling::{OutOfRange, SamplingSettings, count_or_all, within};

/// What comes with a loaded model.
pub struct Service {
    pub prompter: Prompter,
    pub grammars: Grammars,
    catalog: watch::Sender<Arc<Catalog>>,
    engine: Engine,
}

impl Service {
    /// A photo takes far more memory at its own size than as tiles, so few should be read at once.
    pub const READ_AT_ONCE: usize = 4;

    pub fn new(prompter: Prompter, catalog: Catalog, engine: Engine) -> Arc<Self> {
        let grammars = Grammars::new(prompter.vocabulary.clone());
        Arc::new(Self {
            catalog: watch::Sender::new(Arc::new(catalog)),
            prompter,
            grammars,
            engine,
        })
    }

    /// The present catalog. A request keeps the one that it began with, even after a reload.
    pub fn catalog(&self) -> Arc<Catalog> {
        self.catalog.borrow().clone()
    }

    pub fn replace_catalog(&self, catalog: Catalog) {
        self.catalog.send_replace(Arc::new(catalog));
    }

    /// For an answer about a picture that is to fit this JSON schema.
    pub fn grammar_of(&self, schema: &Map<String, Value>) -> anyhow::Result<Grammar> {
        let matcher = self.grammars.json(schema.clone(), Values::AsPrinted);
        Ok(Grammar::of_text(matcher.context("the schema cannot be enforced")?))
    }

    pub fn load(&self) -> Load {
        self.engine.load()
    }

    /// Only the first watcher counts.
    pub fn watch_steps(&self, watcher: StepWatcher) {
        let _ = self.engine.step_watcher.set(watcher);
    }

    pub fn image_cache(&self) -> &SharedImageCache {
        &self.engine.image_cache
    }

    pub fn cache_blocks(&self) -> usize {
        self.engine.cache_blocks()
    }

    pub fn most_sequences(&self) -> usize {
        self.engine.most_sequences()
    }
}

/// Lets a thread with no runtime of its own wait for answers.
pub fn wait_for<T>(answers: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Builder::new_current_thread().build()?.block_on(answers)
}
