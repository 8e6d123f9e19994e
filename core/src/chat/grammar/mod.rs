//! Grammars that hold an answer to a JSON schema or to tool calls, enforced by llguidance.

mod enforce;
mod lark;
mod matcher;

pub use lark::Grammar;
pub use matcher::{GrammarCompiler, Matcher, too_complex};
