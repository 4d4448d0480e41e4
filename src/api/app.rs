//! What every route shares.

use std::sync::{Arc, OnceLock};

use axum::http::StatusCode;
use tokio::sync::watch;

use super::admission::Admission;
use super::error::ApiError;
use super::images::Fetcher;
use super::metrics::Metrics;
use super::prepare::Queues;
use super::responses::Store;
use super::{Settings, unix_time};
use crate::engine::Load;
use crate::service::Service;

pub struct App {
    /// Empty while the model loads.
    pub service: OnceLock<Arc<Service>>,
    pub phase: watch::Sender<Phase>,
    pub(super) settings: Settings,
    pub(super) model_name: String,
    pub(super) started: u64,
    pub(super) admission: Arc<Admission>,
    pub(super) fetcher: Fetcher,
    pub(super) queues: Queues,
    pub(super) store: Arc<Store>,
    pub(super) metrics: Metrics,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Open,
    /// Open requests go on, and new ones are refused.
    Draining,
    /// Open requests end with an error.
    Closed,
}

impl App {
    pub fn new(settings: Settings, model_name: String) -> anyhow::Result<Self> {
        Ok(Self {
            service: OnceLock::new(),
            phase: watch::Sender::new(Phase::Open),
            started: unix_time(),
            admission: Arc::new(Admission::new(&settings)),
            fetcher: Fetcher::new(settings.fetching.clone()),
            queues: Queues::default(),
            store: Arc::new(Store::new(settings.max_stored_bytes)),
            metrics: Metrics::new(&model_name)?,
            settings,
            model_name,
        })
    }

    /// From now on, requests are answered.
    pub fn serve(&self, service: Arc<Service>) {
        let step_tokens = self.metrics.step_tokens.clone();
        service.watch_steps(Box::new(move |tokens| step_tokens.observe(tokens as f64)));
        self.service.get_or_init(|| service);
    }

    pub(super) fn loaded(&self) -> Result<&Arc<Service>, ApiError> {
        let loading =
            || ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the model is still loading");
        self.service.get().ok_or_else(loading)
    }

    /// The service, if it takes new requests.
    pub(super) fn admitting(&self) -> Result<&Arc<Service>, ApiError> {
        if *self.phase.borrow() == Phase::Open { self.loaded() } else { Err(ApiError::stopping()) }
    }

    pub(super) fn load(&self) -> Load {
        self.service.get().map(|service| service.load()).unwrap_or_default()
    }
}
