//! One file for each command.

pub mod batch;
pub mod bench;
pub mod chat;
pub mod doctor;
pub mod eval;
pub mod inspect;
pub mod list;
pub mod pull;
pub mod quantize;
pub mod rm;
pub mod run;
pub mod serve;
