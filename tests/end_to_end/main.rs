//! Tests that cross crates. They use the binary and the Rust API as a user would, on the tiny checkpoints.

mod api;
mod chat;
mod chats;
mod command_line;
mod folder;
mod invariance;
mod loading;
mod numbers;
mod program;
mod ranks;
mod text;
mod upstream;
mod vision;
