//! The tokens that a conversion is calibrated on, and those that it is scored on.

mod chats;
mod corpus;
pub mod file;
pub mod generated;
#[cfg(feature = "hub")]
mod hub;
#[cfg(not(feature = "hub"))]
#[path = "no_hub.rs"]
mod hub;
mod limits;
#[cfg(feature = "hub")]
mod parquet;
mod pool;
mod records;

pub use corpus::Corpus;
pub use limits::{HELD_OUT_LENGTH, HELD_OUT_WINDOWS, max_file_bytes, max_gathering_bytes, needed_tokens};
