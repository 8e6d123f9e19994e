//! Accepts connections until a signal or a failed engine ends the server.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use halfbyte::{Error, Result};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::time::sleep;
use tokio_io_timeout::TimeoutStream;

use super::routes::router;
use crate::state::AppState;

const MAX_HEADER_BYTES: usize = 64 << 10;
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long a server whose engine has failed goes on saying so, for probes and for the requests in flight.
const LINGER: Duration = Duration::from_secs(2);

/// The outer error is the system's, and the inner one the engine's.
pub async fn run(listener: std::net::TcpListener, state: &Arc<AppState>) -> io::Result<Result<()>> {
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    let connections = GracefulShutdown::new();
    let mut signals = Signals::new()?;
    let log = state.settings.log;
    log(&format!("serving {} at http://{}", state.settings.name, listener.local_addr()?));
    tokio::select! {
        () = accept(listener, state, &connections) => {}
        failure = failed(state) => return Ok(Err(failure)),
        () = signals.next() => {}
    }

    state.draining.store(true, Ordering::Relaxed);
    let limit = state.settings.drain_timeout;
    log(&format!("finishing the requests in flight, for at most {limit:?}; a second signal stops at once"));
    tokio::select! {
        () = connections.shutdown() => {}
        failure = failed(state) => return Ok(Err(failure)),
        () = signals.next() => log("stopped with requests in flight"),
        () = sleep(limit) => log("stopped with requests in flight, after --drain-timeout"),
    }
    Ok(Ok(()))
}

async fn accept(listener: TcpListener, state: &Arc<AppState>, connections: &GracefulShutdown) {
    let router = router(state);
    let client_timeout = state.settings.client_timeout;
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // The process is most likely out of file descriptors, until some connection ends.
            sleep(POLL_INTERVAL).await;
            continue;
        };
        stream.set_nodelay(true).ok();
        let mut stream = TimeoutStream::new(stream);
        stream.set_write_timeout(Some(client_timeout));
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(client_timeout)
            .max_buf_size(MAX_HEADER_BYTES)
            .serve_connection(TokioIo::new(Box::pin(stream)), TowerToHyperService::new(router.clone()));
        tokio::spawn(connections.watch(connection));
    }
}

/// Waits until the engine has failed or hung.
async fn failed(state: &AppState) -> Error {
    loop {
        if let Some(failure) = state.failure() {
            sleep(LINGER).await;
            return failure;
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// Ctrl-C, and SIGTERM where there is one.
struct Signals {
    #[cfg(unix)]
    streams: [tokio::signal::unix::Signal; 2],
}

impl Signals {
    #[cfg(unix)]
    fn new() -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self { streams: [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?] })
    }

    #[cfg(unix)]
    async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.streams;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }

    #[cfg(not(unix))]
    fn new() -> io::Result<Self> {
        Ok(Self {})
    }

    #[cfg(not(unix))]
    async fn next(&mut self) {
        tokio::signal::ctrl_c().await.ok();
    }
}
