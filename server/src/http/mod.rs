//! Connections and routes.

mod connection;
mod guard;
mod lifetime;
mod page;
mod routes;

pub use lifetime::run;
