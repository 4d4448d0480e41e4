//! The log, on standard error. A line that cannot be written is dropped.

use std::io::{IsTerminal, Write, stderr};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Duration;

use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::writer::BoxMakeWriter;

use crate::support::wording::plain_error;

/// A server's lines wait for a reader that is slow, up to this many.
const MOST_WAITING: usize = 1 << 14;

/// How long those lines hold up the exit.
const LAST_WORDS: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    /// One object a line
    Json,
}

/// Dropping it writes the lines that still wait.
pub struct Log {
    format: LogFormat,
    /// A server's queue, and a channel that closes once it has been written out.
    queue: Option<(Arc<Queue>, Receiver<()>)>,
}

/// Lines for another thread to write, so that no request waits for the log. `None` ends it.
struct Queue(SyncSender<Option<Vec<u8>>>);

impl Write for &Queue {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        let _ = self.0.try_send(Some(line.into()));
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Log {
    pub fn of_command() -> Self {
        LogFormat::Text.start(BoxMakeWriter::new(stderr));
        Self { format: LogFormat::Text, queue: None }
    }

    pub fn of_server(format: LogFormat) -> Self {
        let (sender, lines) = sync_channel::<Option<Vec<u8>>>(MOST_WAITING);
        let (writing, written) = sync_channel(0);
        std::thread::spawn(move || {
            lines.iter().map_while(|line| line).for_each(|line| _ = stderr().write_all(&line));
            drop(writing);
        });
        let queue = Arc::new(Queue(sender));
        format.start(BoxMakeWriter::new(queue.clone()));
        // A picture can make its decoder panic. Rust's own report could block, and is not JSON.
        std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
        Self { format, queue: Some((queue, written)) }
    }

    /// The error that ends the process.
    pub fn report(&self, error: &anyhow::Error) {
        let message = plain_error(error);
        let line = format!("error: {message}\n");
        match (self.format, &self.queue) {
            (LogFormat::Json, _) => tracing::error!("{message}"),
            (LogFormat::Text, Some((queue, _))) => _ = (&**queue).write_all(line.as_bytes()),
            (LogFormat::Text, None) => _ = stderr().write_all(line.as_bytes()),
        }
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        if let Some((queue, written)) = &self.queue {
            let _ = queue.0.try_send(None);
            let _ = written.recv_timeout(LAST_WORDS);
        }
    }
}

impl LogFormat {
    fn start(self, writer: BoxMakeWriter) {
        let filter = std::env::var("RUST_LOG").unwrap_or_else(|_| "error,pti_server=info".into());
        let log = tracing_subscriber::fmt()
            .with_env_filter(EnvFilter::new(filter))
            .with_writer(writer)
            // It would report a failure to write by writing, and panic when that fails too.
            .log_internal_errors(false)
            .with_target(false);
        let _ = match self {
            Self::Text => log.with_ansi(stderr().is_terminal()).try_init(),
            Self::Json => log.json().flatten_event(true).try_init(),
        };
    }
}
