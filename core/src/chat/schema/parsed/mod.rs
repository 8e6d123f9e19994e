//! What a schema means: how it is read, and which values meet it. The grammar and the final check both build on this.

pub mod budget;
pub mod evaluate;
mod formats;
pub mod fuel;
pub mod graph;
pub mod pattern;
pub mod read;
mod references;
pub mod value;
