//! Accepts connections, and lets go of clients that stall.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes, HttpBody};
use axum::serve::Listener;
use futures_util::StreamExt;
use hyper::body::{Frame, Incoming, SizeHint};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_io_timeout::TimeoutWriter;

use super::{App, Phase, router};

/// How long the rest of a refused body is read and discarded.
const LINGER: Duration = Duration::from_secs(30);

/// Lets shutdown wait for connections. Each one made before draining began holds a receiver.
pub struct Connections(watch::Sender<()>);

impl Connections {
    /// Accepting goes on while the server drains, so that probes and clients get a 503.
    pub fn accept(mut listener: TcpListener, app: Arc<App>) -> Self {
        let open = watch::Sender::new(());
        let routes = router(app.clone());
        let connections = Self(open.clone());
        tokio::spawn(async move {
            loop {
                let (stream, _) = Listener::accept(&mut listener).await;
                let awaited = (*app.phase.borrow() == Phase::Open).then(|| open.subscribe());
                tokio::spawn(serve(stream, routes.clone(), app.clone(), awaited));
            }
        });
        connections
    }

    /// Waits until those connections have closed, which each does after sending its last answer.
    pub async fn closed(&self) {
        self.0.closed().await;
    }
}

async fn serve(
    stream: TcpStream,
    routes: Router,
    app: Arc<App>,
    awaited: Option<watch::Receiver<()>>,
) {
    // A token is a small packet, and should not wait for the next.
    let _ = stream.set_nodelay(true);
    let mut stream = TimeoutWriter::new(stream);
    stream.set_timeout(Some(app.settings.request_timeout));
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(|request: hyper::Request<Incoming>| {
        routes.call(request.map(|body| Lingering(Body::new(body))))
    });
    let mut connection = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(app.settings.request_timeout)
            .keep_alive(awaited.is_some())
            .serve_connection(TokioIo::new(Box::pin(stream)), service)
    );
    let mut phase = app.phase.subscribe();
    tokio::select! {
        _ = &mut connection => return,
        _ = phase.wait_for(|&phase| phase != Phase::Open), if awaited.is_some() => {}
    }
    connection.as_mut().graceful_shutdown();
    let _ = connection.await;
}

/// A request's body that, when dropped, reads and discards what is left. Most clients send the
/// whole body before they read, and would otherwise see a broken pipe in place of the refusal.
struct Lingering(Body);

impl HttpBody for Lingering {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        Pin::new(&mut self.0).poll_frame(context)
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}

impl Drop for Lingering {
    fn drop(&mut self) {
        if !self.0.is_end_stream() {
            let rest = std::mem::take(&mut self.0).into_data_stream();
            tokio::spawn(tokio::time::timeout(
                LINGER,
                rest.any(|chunk| std::future::ready(chunk.is_err())),
            ));
        }
    }
}
