//! The routes of the APIs. Each decodes its requests and encodes its answers; what they mean is the chat layer's job.

mod anthropic;
mod blocks;
mod body;
mod chat;
mod completions;
mod conversation;
mod delivery;
mod embeddings;
mod endpoint;
mod envelope;
mod fields;
mod generate;
mod images;
mod lazy_json;
mod messages;
mod models;
mod opaque;
mod options;
mod parts;
mod render;
mod responses;
mod tokenize;
mod tools;
mod vocabulary;

pub use anthropic::{Messages, count_tokens, reshape_errors};
pub use chat::Chat;
pub use completions::Completions;
pub use embeddings::embeddings;
pub use generate::generate;
pub use models::{model, models};
pub use render::{render_chat, render_completions};
pub use responses::{Responses, delete_response, get_response};
pub use tokenize::{detokenize, tokenize};
pub use vocabulary::encode;
