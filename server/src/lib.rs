//! OpenAI's and Anthropic's HTTP APIs over one model.
//!
//! A request is checked and tokenized on a blocking thread (`api`), runs as one task for each sequence (`choices`), and
//! is dropped, with its pages, when its connection closes.

mod admission;
mod api;
mod arenas;
mod backlog;
mod choices;
mod error;
mod grammar;
mod http;
mod image_source;
mod light_pool;
mod metrics;
mod presence;
mod record;
mod settings;
mod state;
mod store;
mod threads;
mod unknown_fields;
mod warm_up;

use std::net::TcpListener;
use std::sync::Arc;

use halfbyte::{Error, Model, Result};

pub use arenas::limit_arenas;
pub use error::advise;
pub use grammar::{TRIAL_COMMAND, run_trial};
use light_pool::LightPool;
pub use settings::Settings;
use state::AppState;
use threads::{MAX_BLOCKING_THREADS, MAX_LIGHT_THREADS, STACK_BYTES};
use warm_up::warm_up;

/// Serves until a signal has been drained, or until the engine fails. The program must have [`TRIAL_COMMAND`].
pub fn serve(listener: TcpListener, model: Model, settings: Settings) -> Result<()> {
    let cannot = |cause: std::io::Error| Error::Backend(format!("the server cannot run: {cause}"));
    let runtime = tokio::runtime::Builder::new_multi_thread()
        // Workers are few, because the CPU backend wants the cores, and they only move small pieces of text.
        .worker_threads(2)
        .max_blocking_threads(MAX_BLOCKING_THREADS)
        .thread_stack_size(STACK_BYTES)
        .enable_all()
        .build()
        .map_err(cannot)?;
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let light_pool = LightPool::new(cores.min(MAX_LIGHT_THREADS), STACK_BYTES).map_err(cannot)?;
    let state = Arc::new(AppState::new(model, settings, light_pool));
    let outcome = warm_up(&state).and_then(|()| runtime.block_on(http::run(listener, &state)).map_err(cannot)?);
    runtime.shutdown_background();
    // Dropping the model waits for its step, which may never end.
    std::mem::forget(state);
    outcome
}
