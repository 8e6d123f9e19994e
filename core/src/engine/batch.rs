//! A step in the making, and what comes of it.

use super::vision::ImageSlice;
use crate::step::{RowOutput, Step};

/// What the scheduler hands the engine to submit.
#[derive(Default)]
pub struct Batch {
    /// Counts the model's steps from 0.
    pub number: u64,
    pub step: Step,
    /// The rows of `step` that the vision encoder must feed.
    pub image_slices: Vec<ImageSlice>,
}

/// What one sequence may add to a [`Batch`].
#[derive(Clone, Copy)]
pub struct Budget {
    pub rows: usize,
    pub output_rows: usize,
    /// Of those rows, how many may be a draft's.
    pub draft_rows: usize,
}

/// What a step gave for each of its output rows.
pub enum Results {
    Sampled(Vec<RowOutput>),
    /// An embedding model's vectors. One that is not finite is `None`.
    Pooled(Vec<Option<Vec<f32>>>),
}

impl Results {
    pub fn rows(&self) -> usize {
        match self {
            Self::Sampled(rows) => rows.len(),
            Self::Pooled(rows) => rows.len(),
        }
    }
}
