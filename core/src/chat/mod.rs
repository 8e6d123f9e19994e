//! The one chat layer. A [`ChatRequest`] becomes an engine's request, and its events become [`Delta`]s.
//!
//! Every front end only decodes its callers' requests into the first, and encodes the second and [`Problem`]s for them.

// Some of what schemas and syntaxes hold is read only by grammars.
#![cfg_attr(not(feature = "grammar"), allow(dead_code))]

mod answer;
mod calls;
mod chatml;
mod constraints;
mod delta;
mod dialect;
mod embedder;
#[cfg(feature = "grammar")]
mod grammar;
mod history;
mod images;
mod logprobs;
mod message;
mod options;
mod plan;
mod problem;
mod prompter;
mod reply;
mod request;
mod schema;
mod thinking;
mod tools;

pub use answer::Answer;
pub use constraints::{Constraints, Vocabulary};
pub use delta::{Delta, Finish};
pub use dialect::call_syntax_names;
pub use embedder::{Embedder, VectorShape};
#[cfg(feature = "grammar")]
pub use grammar::{Grammar, GrammarCompiler, Matcher, too_complex};
pub use images::{Content, ImageProcessor};
pub use logprobs::{logprobs_entry, token_text};
pub use message::Message;
pub use options::GenerateOptions;
pub use problem::{Hint, Problem, Subject};
pub use prompter::Prompter;
pub use reply::{Check, ReplyPlan};
pub use request::{ChatRequest, Ending};
pub use schema::Schema;
pub use thinking::Effort;
pub use tools::{Tool, ToolCall, ToolChoice, Tools};
