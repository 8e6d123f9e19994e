//! Flags that several commands share.

mod adapters;
mod answer;
mod defaults;
mod hub;
mod json;
mod load;
mod model;
mod sampling;
mod serving;
mod speculation;

use clap::builder::RangedU64ValueParser;

pub use answer::{AnswerFlags, check_thinking_switch};
pub use hub::{CacheFlags, HubFlags};
pub use json::{Object, read_schema};
pub use load::{BackendFlags, LoadFlags, load_engine, open_folder};
pub use model::ModelFlags;
pub use sampling::SamplingFlags;
pub use serving::ServingFlags;

/// A mistake in the command line that the parser cannot see.
#[derive(Debug)]
pub struct Usage(pub String);

impl std::fmt::Display for Usage {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

/// Parses a whole number from 1 to `max`.
pub fn count(max: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=max)
}
