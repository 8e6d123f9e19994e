//! Grammars that hold an answer to a JSON schema or to tool calls, enforced by llguidance.

mod compiler;
mod guide;
mod lark;
mod parser;
mod trial;

pub use compiler::{Grammar, Grammars};
pub use guide::Guide;
pub use lark::{GrammarSpec, Schema};
pub use trial::{TRIAL_COMMAND, run_trial};
