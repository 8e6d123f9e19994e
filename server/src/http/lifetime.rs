//! Accepts connections until a signal or a failed engine ends the server.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use axum::http::StatusCode;
use halfbyte::{Error, Result};
use socket2::SockRef;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::connection;
use super::gate::Gate;
use crate::error::ApiError;
use crate::log::Entry;
use crate::settings::Settings;
use crate::state::AppState;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long a server whose engine has failed goes on saying so, for probes and for the requests in flight.
const LINGER: Duration = Duration::from_secs(2);
/// How long the clients whose requests are cut off get to read their error.
const LAST_WORDS: Duration = Duration::from_secs(1);
/// Open files beyond one for each request: idle and refused connections, devices, downloads and trials.
const SPARE_FILES: usize = 1024;

/// A port that takes connections.
pub struct Port {
    address: SocketAddr,
    gate: Gate,
    accepting: JoinHandle<()>,
    /// Each connection holds a receiver until it has closed.
    closing: watch::Sender<()>,
}

impl Port {
    pub async fn open(listener: std::net::TcpListener, settings: &Settings) -> io::Result<Self> {
        make_room_for_connections(&listener, settings)?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let gate = Gate::default();
        let closing = watch::Sender::new(());
        let accepting =
            accept(TcpListener::from_std(listener)?, gate.clone(), settings.client_timeout, closing.clone());
        Ok(Self { address, gate, accepting: tokio::spawn(accepting), closing })
    }

    /// The outer error is the system's, and the inner one the engine's.
    pub async fn serve(self, state: &Arc<AppState>) -> io::Result<Result<()>> {
        // Until here a signal ends the program at once, since there is nothing to finish.
        let mut signals = Signals::new()?;
        let log = |line: &str| (state.settings.log)(Entry::Info(line));
        self.gate.open(state);
        log(&format!("serving {} at http://{}", state.settings.name, self.address));
        tokio::select! {
            failure = failed(state) => return Ok(Err(failure)),
            () = signals.next() => {}
        }

        self.accepting.abort();
        self.accepting.await.ok();
        state.draining.store(true, Ordering::Relaxed);
        self.closing.send_replace(());
        let limit = state.settings.drain_timeout;
        log(&format!("finishing the requests in flight, for at most {limit:?}; a second signal stops at once"));
        tokio::select! {
            () = self.closing.closed() => return Ok(Ok(())),
            failure = failed(state) => return Ok(Err(failure)),
            () = signals.next() => log("stopped with requests in flight"),
            () = sleep(limit) => log("stopped with requests in flight, after --drain-timeout"),
        }
        let problem = "the server shut down before the answer was whole; send the request again";
        state.cut_off.set(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, problem)).ok();
        timeout(LAST_WORDS, self.closing.closed()).await.ok();
        Ok(Ok(()))
    }
}

/// Lets as many clients connect at once as may wait. The usual backlog is 128, and the usual limit 1,024 open files.
fn make_room_for_connections(listener: &std::net::TcpListener, settings: &Settings) -> io::Result<()> {
    let wanted = settings.max_sequences + SPARE_FILES;
    SockRef::from(listener).listen(wanted.try_into().unwrap_or(i32::MAX))?;
    let allowed = rlimit::increase_nofile_limit(wanted as u64)?;
    if allowed < wanted as u64 {
        let advice = format!("raise `ulimit -Hn` to {wanted}, or lower --max-concurrent-requests");
        let warning = format!("only {allowed} files may be open, so clients may wait to be accepted; {advice}");
        (settings.log)(Entry::Warning(&warning));
    }
    Ok(())
}

async fn accept(listener: TcpListener, gate: Gate, client_timeout: Duration, closing: watch::Sender<()>) {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // The process is most likely out of file descriptors, until some connection ends.
            sleep(POLL_INTERVAL).await;
            continue;
        };
        tokio::spawn(connection::serve(stream, gate.clone(), client_timeout, closing.subscribe()));
    }
}

/// Waits until the engine has failed or hung, and the server has said so.
async fn failed(state: &AppState) -> Error {
    loop {
        if let Some(failure) = state.failure() {
            // A hung engine tells its requests nothing, and no engine knows of those that are being prepared.
            state.cut_off.set(failure.clone().into()).ok();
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
