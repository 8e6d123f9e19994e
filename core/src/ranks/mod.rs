//! Tensor parallelism: which part of a model each rank has, and how ranks meet.

mod member;
mod share;

pub use member::Member;
pub use share::Share;
