//! Everything here talks only to loopback servers that the test itself starts.

mod cache;
mod fixture;
mod mending;
mod network;
mod offline;
mod parsing;
mod selection;
mod server;
mod transfer;
