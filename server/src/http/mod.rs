//! Connections and routes.

mod connection;
mod gate;
mod guard;
mod lifetime;
mod page;
mod routes;

pub use gate::Gate;
pub use lifetime::Port;
