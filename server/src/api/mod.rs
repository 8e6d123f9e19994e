//! The routes under `/v1`.

mod body;
mod chat;
mod completions;
mod delivery;
mod embeddings;
mod endpoint;
mod fields;
mod generate;
mod images;
mod lazy_json;
mod messages;
mod models;
mod options;
mod render;
mod tools;
mod vocabulary;

pub use chat::Chat;
pub use completions::Completions;
pub use embeddings::embeddings;
pub use generate::generate;
pub use models::{model, models};
pub use render::render;
pub use vocabulary::encode;
