//! Finds import cycles, and imports that go against a given order. `tests/workspace.rs` holds the project's rules.
//!
//! A module imports what it names in a `use` or in a path, macros' and attributes' arguments included. A re-exported
//! name also counts against the module that defines it. Test code and doc links do not count; all other `cfg`s do.
//! A module and its own ancestors may use each other freely.

mod crates;
mod imports;
mod modules;
mod rules;
mod scope;

pub use crates::check_dependencies;
pub use modules::ModuleTree;
pub use rules::{check_order, find_cycles};
