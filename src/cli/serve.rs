//! `pti serve`: its start, its signals and its end.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::catalog::CatalogArgs;
use super::config;
use super::defaults::DefaultArgs;
use super::engine::EngineArgs;
use super::logging::LogFormat;
use super::model::ModelArgs;
use crate::api::{self, App, Connections, Phase};
use crate::engine::Ended;
use crate::model::Identity;
use crate::service::{Catalog, SamplingSettings, Service};
use crate::steering::{Shift, Strengths, TUNING};

/// How long requests that cannot finish get to send their errors.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// Compiling a schema recurses as deep as its limits allow. Untouched pages cost nothing.
const STACK_BYTES: usize = 64 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// A TOML file with a key for any of these flags. A flag or a variable overrides it
    #[arg(long, env = "PTI_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,

    #[command(flatten)]
    model: ModelArgs,

    #[command(flatten)]
    pub catalog: CatalogArgs,

    /// The address to listen on
    #[arg(long, env = "PTI_HOST", default_value = "127.0.0.1")]
    host: String,

    /// The port to listen on. 0 takes any free one
    #[arg(long, env = "PTI_PORT", default_value_t = 8000)]
    port: u16,

    /// The model's name in the API [default: as given to --model]
    #[arg(long, env = "PTI_SERVED_MODEL_NAME", value_name = "NAME")]
    served_model_name: Option<String>,

    /// How the log is written
    #[arg(long, env = "PTI_LOG_FORMAT", default_value = "text")]
    pub log_format: LogFormat,

    #[command(flatten)]
    engine: EngineArgs,

    #[command(flatten)]
    api: api::Settings,

    #[command(flatten)]
    defaults: DefaultArgs,
}

/// What a catalog needs to know of the loaded model.
struct Served {
    identity: Identity,
    usual_sampling: SamplingSettings,
}

pub fn run(args: Args) -> Result<()> {
    // Called only so that a faulty default is refused before the model loads.
    args.defaults.preferences()?;
    // Each waiting request has a socket, and the usual soft limit is 1024.
    let _ = rlimit::increase_nofile_limit(u64::MAX);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        .thread_stack_size(STACK_BYTES)
        .build()?;
    let outcome = runtime.block_on(serve(Arc::new(args)));
    // A download or a model that is still loading is not waited for.
    runtime.shutdown_background();
    outcome
}

async fn serve(args: Arc<Args>) -> Result<()> {
    let mut stop = Stop([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]);
    let hangup = signal(SignalKind::hangup())?;
    // Bound first, so that a port in use is reported before a long download.
    let listener = (TcpListener::bind((args.host.as_str(), args.port)).await).map_err(|error| {
        let advice = match error.kind() {
            ErrorKind::AddrInUse => "Stop what is using it, or choose another with --port",
            _ => "Check --host and --port",
        };
        anyhow!("cannot listen on {}, port {}: {error}. {advice}", args.host, args.port)
    })?;
    let address = listener.local_addr()?;
    args.api.check_listening_on(address)?;
    let name = args.served_model_name.as_ref().unwrap_or(&args.model.model);
    let app = Arc::new(App::new(args.api.clone(), name.clone())?);
    let connections = Connections::accept(listener, app.clone());

    let loading = spawn_blocking({
        let args = args.clone();
        move || args.load()
    });
    let (service, served, ended) = tokio::select! {
        loaded = loading => loaded??,
        () = stop.asked() => return Ok(()),
    };
    app.serve(service);
    tokio::spawn(reload_on(hangup, args.clone(), app.clone(), served));
    tracing::info!("listening on http://{address}");

    let outcome = tokio::select! {
        failure = ended => match failure {
            Ok(failure) => failure.context("the engine failed"),
            Err(_) => Err(anyhow!("the engine panicked")),
        },
        () = drain(&mut stop, &app, &connections, args.api.grace_period) => Ok(()),
    };
    app.phase.send_replace(Phase::Closed);
    let _ = timeout(LAST_WORDS, connections.closed()).await;
    outcome
}

/// SIGTERM, or Ctrl-C.
struct Stop([Signal; 2]);

impl Stop {
    async fn asked(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

async fn drain(stop: &mut Stop, app: &App, connections: &Connections, grace: Duration) {
    stop.asked().await;
    app.phase.send_replace(Phase::Draining);
    tracing::info!("stopping once open requests finish, or in {grace:?}, or at a second signal");
    tokio::select! {
        () = connections.closed() => return,
        () = sleep(grace) => {}
        () = stop.asked() => {}
    }
    tracing::warn!("ending the requests that are still open");
}

async fn reload_on(mut hangup: Signal, args: Arc<Args>, app: Arc<App>, served: Served) {
    while hangup.recv().await.is_some() {
        let catalog = tokio::task::block_in_place(|| match &args.config {
            Some(path) => config::parse_with(path)?.catalog(&served),
            None => args.catalog(&served),
        });
        match catalog {
            Ok(catalog) => {
                app.service.wait().replace_catalog(catalog);
                tracing::info!("reloaded the directions and presets");
            }
            Err(error) => {
                let cause = crate::support::wording::plain_error(&error);
                tracing::error!("keeping the old directions and presets: {cause}");
            }
        }
    }
}

impl Args {
    fn load(&self) -> Result<(Arc<Service>, Served, Ended)> {
        let (model, mut prompter) = self.model.load()?;
        let served = Served {
            identity: model.identity.clone(),
            usual_sampling: self.model.usual_sampling(),
        };
        let catalog = self.catalog(&served)?;
        let (engine, ended) =
            self.engine.start(model, &mut prompter, self.model.gpu_memory_fraction)?;
        Ok((Service::new(prompter, catalog, engine), served, ended))
    }

    fn catalog(&self, served: &Served) -> Result<Catalog> {
        let flags = self.defaults.preferences()?;
        let catalog = self.catalog.load(&served.identity, flags, served.usual_sampling)?;
        match catalog.library.default_shift() {
            Some(Shift { name, directions, strengths, .. })
                if strengths == Strengths::default() =>
            {
                let tuning = directions.provenance.get(TUNING);
                let why = tuning.map_or("They have not been tuned.", String::as_str);
                let helpful =
                    catalog.library.find(|directions| directions.strengths != Strengths::default());
                let advice = match helpful {
                    Some(other) => {
                        format!("To steer every answer, put {other} first in --directions")
                    }
                    None => "To learn a shift that helps, run `pti fit --images PHOTOS --out \
                             fitted.safetensors` with this server's --model, and then serve with \
                             --directions fitted.safetensors"
                        .into(),
                };
                tracing::info!(
                    "answers are the plain model's unless a request sets strengths, since those \
                     stored with {name} are zero. {} {advice}. \
                     To have answers checked now, send \"verify\": \"rewrite\"",
                    why.escape_debug()
                )
            }
            Some(shift) => {
                tracing::info!("steering by default with {}: {}", shift.name, shift.strengths)
            }
            None => {
                tracing::warn!(
                    "there are no directions for this model, so it is served unsteered. `pti fit` can learn some"
                )
            }
        }
        Ok(catalog)
    }
}
