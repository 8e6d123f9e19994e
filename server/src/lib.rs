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
mod log;
mod metrics;
mod presence;
mod record;
mod server;
mod settings;
mod state;
mod store;
mod threads;
mod unknown_fields;
mod warm_up;

pub use arenas::limit_arenas;
pub use error::advise;
pub use grammar::{TRIAL_COMMAND, find_fault, run_trial, set_launcher};
pub use log::{Entry, RequestEntry, timestamp};
pub use server::{Offline, Reply, Server};
pub use settings::Settings;
pub use threads::STACK_BYTES;
