//! Turns a conversation and its options into engine requests, and their tokens into an answer.
//! Every front end goes through it, so that what is measured is what is served.

mod answer;
mod asker;
mod calls;
mod checker;
mod defaults;
mod job;
mod marker;
mod rewriter;

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::watch;

use crate::engine::{Engine, Grammars, Load};
use crate::executor::SharedImageCache;
use crate::methods::Methods;
use crate::prompt::Prompter;
use crate::steering::Library;
use crate::verify::Checks;
pub use answer::{Answer, Failure, Said, Update};
pub use asker::CheckWork;
pub use calls::CallPart;
pub use defaults::{Defaults, OutOfRange, SamplingSettings, within};
pub use job::{Conversation, Options, Refusal};

/// What comes with a loaded model.
pub struct Service {
    pub prompter: Prompter,
    pub grammars: Grammars,
    catalog: watch::Sender<Arc<Catalog>>,
    engine: Engine,
}

/// What a request can choose from.
pub struct Catalog {
    pub library: Library,
    pub methods: Methods,
    pub checks: Checks,
    /// The server's defaults for requests. Only requests over HTTP get them.
    pub defaults: Defaults,
    pub preset_defaults: BTreeMap<String, Defaults>,
}

impl Catalog {
    /// `alias` may name a preset.
    pub fn defaults_for(&self, alias: Option<&str>) -> Defaults {
        let preset = alias.and_then(|name| self.preset_defaults.get(name));
        preset.unwrap_or(&self.defaults).over(&self.defaults)
    }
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

    pub fn load(&self) -> Load {
        self.engine.load()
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
