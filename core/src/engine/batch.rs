//! A step in the making, and what comes of it.

use super::pooler::Pooler;
use crate::step::{RowOutput, Step};

/// What the scheduler hands the engine to submit.
#[derive(Default)]
pub struct Batch {
    /// Counts the model's steps from 0.
    pub number: u64,
    pub step: Step,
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
pub struct Results<'a> {
    /// Empty if the model has no head.
    pub sampled: Vec<RowOutput>,
    /// An embedding model's rows before the final norm, with what makes vectors of them.
    pub tapped: Option<(Vec<f32>, &'a Pooler)>,
    /// For an MTP head, every row of the step before the final norm.
    pub hidden: Option<Vec<f32>>,
}

impl Results<'_> {
    /// An output row's vector, if it is finite. It is made on demand, since most rows of a step may be generating.
    pub fn embedding(&self, output_row: usize) -> Option<Vec<f32>> {
        self.tapped.as_ref().and_then(|(tap, pooler)| pooler.pool(tap, output_row))
    }
}
