//! The two ways to run the API: on a port, and within the program. Either way the program must have
//! [`crate::TRIAL_COMMAND`].

use std::fmt::Display;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes, to_bytes};
use axum::http::{Method, Request, StatusCode, Uri};
use halfbyte::{Error, Model, Result};
use tokio::runtime::{Builder, Runtime};
use tokio::time::sleep;

use crate::http::{Gate, Port};
use crate::light_pool::LightPool;
use crate::record::REQUEST_ID;
use crate::settings::Settings;
use crate::state::AppState;
use crate::threads::{MAX_BLOCKING_THREADS, MAX_LIGHT_THREADS, STACK_BYTES};
use crate::warm_up::warm_up;

/// How long an offline request waits after a 429, which others cause by the images that they hold.
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// A port that is open while its model loads.
pub struct Server {
    runtime: Runtime,
    port: Port,
    settings: Settings,
}

impl Server {
    /// From now on `/health` answers 503, and other requests wait for [`Self::serve`].
    pub fn listen(listener: TcpListener, settings: Settings) -> Result<Self> {
        let runtime = runtime()?;
        let port = runtime.block_on(Port::open(listener, &settings)).map_err(cannot_run)?;
        Ok(Self { runtime, port, settings })
    }

    /// Serves until a signal has been drained, or until the engine fails.
    pub fn serve(self, model: Model) -> Result<()> {
        let Self { runtime, port, settings } = self;
        let outcome =
            start(model, settings).and_then(|state| runtime.block_on(port.serve(&state)).map_err(cannot_run)?);
        runtime.shutdown_background();
        outcome
    }
}

/// The same routes, with no socket.
pub struct Offline {
    runtime: Runtime,
    gate: Gate,
    state: Arc<AppState>,
}

/// A whole response.
pub struct Reply {
    /// HTTP's.
    pub status: u16,
    /// As in `x-request-id`.
    pub request_id: String,
    /// One line of JSON, unless the request asked for a stream.
    pub body: Vec<u8>,
}

impl Offline {
    /// Fails if the model cannot run a step.
    pub fn start(model: Model, settings: Settings) -> Result<Self> {
        let state = start(model, settings)?;
        let gate = Gate::default();
        gate.open(&state);
        Ok(Self { runtime: runtime()?, gate, state })
    }

    /// Starts a request, and calls `done` on another thread.
    pub fn post(&self, path: &'static str, body: Vec<u8>, done: impl FnOnce(Result<Reply>) + Send + 'static) {
        let request = self.runtime.spawn(post(self.gate.clone(), path, body.into()));
        self.runtime.spawn(async move { done(request.await.map_err(cannot_run).flatten()) });
    }

    /// Fails once the engine has failed or hung. Replies from then on say nothing of their requests.
    pub fn check(&self) -> Result<()> {
        self.state.failure().map_or(Ok(()), Err)
    }
}

async fn post(gate: Gate, path: &'static str, body: Bytes) -> Result<Reply> {
    loop {
        let mut request = Request::new(Body::from(body.clone()));
        *request.method_mut() = Method::POST;
        *request.uri_mut() = Uri::from_static(path);
        let (head, body) = gate.answer(request).await.into_parts();
        if head.status != StatusCode::TOO_MANY_REQUESTS {
            let request_id = String::from_utf8_lossy(head.headers[REQUEST_ID].as_bytes()).into_owned();
            let body = to_bytes(body, usize::MAX).await.map_err(cannot_run)?;
            return Ok(Reply { status: head.status.as_u16(), request_id, body: body.into() });
        }
        sleep(RETRY_AFTER).await;
    }
}

fn runtime() -> Result<Runtime> {
    Builder::new_multi_thread()
        // Workers are few, because the CPU backend wants the cores, and they only move small pieces of text.
        .worker_threads(2)
        .max_blocking_threads(MAX_BLOCKING_THREADS)
        .thread_stack_size(STACK_BYTES)
        .enable_all()
        .build()
        .map_err(cannot_run)
}

fn start(model: Model, settings: Settings) -> Result<Arc<AppState>> {
    if let Some(name) = settings.names().find(|name| model.summary().adapter(name).is_some()) {
        return Err(Error::Request(format!(
            "the model and an adapter are both called `{name}`; give each its own name"
        )));
    }
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let light_pool = LightPool::new(cores.min(MAX_LIGHT_THREADS), STACK_BYTES).map_err(cannot_run)?;
    let state = Arc::new(AppState::new(model, settings, light_pool));
    // The model is never dropped, because that waits for its step, which may never end.
    std::mem::forget(Arc::clone(&state));
    warm_up(&state).map(|()| state)
}

fn cannot_run(cause: impl Display) -> Error {
    Error::Backend(format!("the server cannot run: {cause}"))
}
