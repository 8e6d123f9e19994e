//! Compiles and follows the grammars of clients' schemas, within limits on what each may cost.

mod compiler;
mod guide;
mod trial;

pub use compiler::Grammars;
pub use guide::Guide;
pub use trial::{TRIAL_COMMAND, find_fault, run_trial, set_launcher};
