//! Connections and routes.

mod guard;
mod lifetime;
mod page;
mod routes;

pub use lifetime::run;
