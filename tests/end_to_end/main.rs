//! Tests that cross crates. They use the binary and the Rust API as a user would, on the tiny checkpoints.

mod adapter_flags;
mod adapters;
mod agreement;
mod answers;
mod api;
mod chat;
mod command_line;
mod embeddings;
mod families;
mod formats;
mod gguf;
mod int8_cache;
mod invariance;
mod large_images;
mod loading;
mod numbers;
mod pixels;
mod ranks;
#[cfg(unix)]
mod saved_chats;
mod speculation;
mod states;
#[cfg(unix)]
mod terminal;
mod text;
mod upstream;
mod vision;
mod windows;
