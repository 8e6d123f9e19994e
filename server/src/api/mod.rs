//! The routes under `/v1`.

mod anthropic;
mod blocks;
mod body;
mod chat;
mod completions;
mod delivery;
mod endpoint;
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
mod tools;
mod vocabulary;

pub use anthropic::{Messages, count_tokens, reshape_errors};
pub use chat::Chat;
pub use completions::Completions;
pub use generate::generate;
pub use models::{model, models};
pub use render::render;
pub use responses::{Responses, delete_response, get_response};
pub use vocabulary::encode;
