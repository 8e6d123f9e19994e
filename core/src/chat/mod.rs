//! The one chat layer. A [`ChatRequest`] becomes an engine's request, and its events become [`Delta`]s.
//!
//! Every front end only decodes its callers' requests into the first, and encodes the second and [`Problem`]s for them.

// A build without grammars never plans a reply, and so reads all answers as plain text.
#![cfg_attr(not(feature = "grammar"), allow(dead_code))]

mod answer;
mod calls;
mod chatml;
mod delta;
mod dialect;
#[cfg(feature = "grammar")]
mod grammar;
mod history;
mod images;
mod message;
mod options;
mod problem;
mod prompter;
mod reply;
mod request;
mod schema;
mod thinking;
mod tools;

pub use answer::Answer;
pub use delta::{Delta, Finish};
pub use dialect::call_syntax_names;
#[cfg(feature = "grammar")]
pub use grammar::{Grammar, GrammarCompiler, Matcher, too_complex};
pub use images::{Content, ImageProcessor};
pub use message::Message;
pub use options::GenerateOptions;
pub use problem::{Hint, Problem, Subject};
pub use prompter::Prompter;
pub use reply::ReplyPlan;
pub use request::{ChatRequest, Ending};
pub use schema::Schema;
pub use thinking::Effort;
pub use tools::{Tool, ToolCall, ToolChoice, Tools};
