//! OpenAI's HTTP API over one model.
//!
//! A request is checked and tokenized on a blocking thread (`api`), runs as one task for each sequence (`choices`), and
//! is dropped, with its pages, when its connection closes.

mod api;
mod choices;
mod error;
mod format;
mod grammar;
mod http;
mod metrics;
mod record;
mod reply;
mod served;

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use halfbyte::{Error, Model, Result};

/// The stack of the threads that render templates and compile schemas, both of which recurse. The deepest schema
/// allowed takes over 32 MiB. Only what is used takes memory.
const STACK_BYTES: usize = 256 << 20;
const MAX_BLOCKING_THREADS: usize = 32;

/// How to serve.
pub struct Settings {
    /// The model's id in the API.
    pub name: String,
    /// Bearer tokens. With none, no request needs one.
    pub api_keys: Vec<String>,
    /// The origins whose pages may call the API. `*` is any.
    pub origins: Vec<String>,
    /// The hosts that images may be fetched from.
    pub media_hosts: Vec<String>,
    /// The most sequences that run or wait.
    pub most_sequences: usize,
    /// How long a client may take over its headers, its body or its linked images, or go without reading.
    pub client_timeout: Duration,
    /// How long a step may take before the engine counts as hung.
    pub step_timeout: Duration,
    /// How long requests get to finish after SIGTERM.
    pub drain_timeout: Duration,
    /// Whether requests that go well are logged too.
    pub logs_routine: bool,
    /// Takes each line of the log.
    pub log: fn(&str),
}

/// Serves until a signal has been drained, or until the engine fails.
pub fn serve(listener: TcpListener, model: Model, settings: Settings) -> Result<()> {
    let cannot = |cause: std::io::Error| Error::Backend(format!("the server cannot run: {cause}"));
    // Few, because the CPU backend wants the cores, and these threads only move small pieces of text.
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime
        .worker_threads(2)
        .max_blocking_threads(MAX_BLOCKING_THREADS)
        .thread_stack_size(STACK_BYTES)
        .enable_all()
        .build()
        .map_err(cannot)?;
    let served = Arc::new(served::Served::new(model, settings));
    let outcome = runtime.block_on(http::run(listener, &served)).map_err(cannot);
    runtime.shutdown_background();
    // Dropping the model waits for its step, which may never end.
    std::mem::forget(served);
    outcome?
}
