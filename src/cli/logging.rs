//! The log, on standard error.

use std::io::IsTerminal;

use tracing_subscriber::EnvFilter;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    /// One object a line
    Json,
}

impl LogFormat {
    pub fn start(self) {
        let filter = std::env::var("RUST_LOG").unwrap_or_else(|_| "error,pti_server=info".into());
        let log = tracing_subscriber::fmt()
            .with_env_filter(EnvFilter::new(filter))
            .with_writer(std::io::stderr)
            .with_target(false);
        let _ = match self {
            Self::Text => log.with_ansi(std::io::stderr().is_terminal()).try_init(),
            Self::Json => {
                // A picture can make its decoder panic, and Rust's own report is not JSON.
                std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
                log.json().flatten_event(true).try_init()
            }
        };
    }

    /// The error that ends the process.
    pub fn report(self, error: &anyhow::Error) {
        let message = crate::support::wording::plain_error(error);
        match self {
            Self::Text => eprintln!("error: {message}"),
            Self::Json => tracing::error!("{message}"),
        }
    }
}
