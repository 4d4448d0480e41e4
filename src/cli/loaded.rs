//! A model in this process, for the commands that ask it questions themselves.

use std::sync::Arc;

use anyhow::Result;
use serde_json::Map;

use super::catalog::CatalogArgs;
use super::engine::EngineArgs;
use super::model::ModelArgs;
use crate::eval::answering::{Asking, Local, Strategy};
use crate::model::Identity;
use crate::service::{Preferences, SamplingSettings, Service};
use crate::storage::files::digest_of_files;
use crate::storage::{MODEL_FILES, Settings};

pub struct Loaded {
    pub service: Arc<Service>,
    pub model: Identity,
    usual_sampling: SamplingSettings,
    /// The settings that are known without reading the model's files again.
    description: Settings,
}

impl Loaded {
    pub fn new(args: &ModelArgs, catalog: &CatalogArgs, engine: &EngineArgs) -> Result<Self> {
        let (model, mut prompter) = args.load()?;
        let identity = model.identity.clone();
        let mut description = Map::new();
        description.insert("model".into(), args.describe()?);
        description.insert("weights".into(), identity.fingerprint.values.clone().into());
        description.insert("dtype".into(), model.dtype_name.into());
        let usual_sampling = args.usual_sampling();
        let catalog = catalog.load(&identity, Preferences::default(), usual_sampling)?;
        let (engine, _) = engine.start(model, &mut prompter, args.gpu_memory_fraction)?;
        Ok(Self {
            service: Service::new(prompter, catalog, engine),
            model: identity,
            usual_sampling,
            description,
        })
    }

    /// Also returns the settings that a run records.
    pub fn answering(self, asking: Asking) -> Result<(Local, Settings)> {
        let mut settings = asking.settings()?;
        settings.extend(self.settings(asking.strategy)?);
        let Self { service, model, .. } = self;
        let catalog = service.catalog();
        if asking.is_model_judged {
            settings.insert("checks".into(), catalog.checks.digest().into());
        }
        Ok((Local { service, catalog, model, vti_digest: None, asking }, settings))
    }

    /// What its answers depend on, so that a resumed run can tell that it is the same. This reads
    /// every file of the model again.
    pub fn settings(&self, strategy: Strategy) -> Result<Settings> {
        let mut settings = self.description.clone();
        settings.insert(MODEL_FILES.into(), digest_of_files(&self.model.files)?.into());
        if let Strategy::Served { .. } = strategy {
            let mut usual = serde_json::to_string(&self.usual_sampling)?.parse::<Map<_, _>>()?;
            usual.retain(|_, value| !value.is_null());
            settings.insert("checkpoint's sampling".into(), usual.into());
        }
        Ok(settings)
    }
}
