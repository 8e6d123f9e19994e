//! GPTQ's Hessian: the sum of `x xᵀ` over a matrix's input activations `x`. Its size does not depend on how many there
//! are. The backend sums it.

use halfbyte_core::Result;
use halfbyte_core::backend::{Backend, Gram};
use ndarray::Array2;

use super::cholesky::{Cholesky, Damping};
use super::gram::{STAGED_ROWS, add_as_matmul};

/// Every input is taken to be as strong as the median one in so many more rows.
const PRIOR_ROWS: f32 = 8.0;

pub struct Hessian {
    inputs: usize,
    /// The lower triangle of the sum of `x xᵀ`, and below it the sum of `e xᵀ`, where `e` is the target less the output.
    sums: Vec<f32>,
    /// Rows that are not yet in `sums`.
    staged: Vec<f32>,
    rows: usize,
}

/// How far the calibration text speaks for the text that the model will see.
#[derive(Clone, Copy)]
pub struct Trust {
    /// The share by which the Hessian's diagonal grows.
    damping: f32,
    /// The share of the measured error that is corrected.
    correction: f32,
}

impl Trust {
    /// For text that the user chose.
    pub const TYPICAL: Self = Self { damping: 0.01, correction: 1.0 };
    /// For the model's own text. Much of a close fit to it does harm on any other.
    pub const STAND_IN: Self = Self { damping: 0.15, correction: 0.33 };
}

/// A [`Hessian`] that has all its rows.
pub struct Summed(Hessian);

impl Hessian {
    /// `error_width` is the matrix's outputs if their error is measured, and otherwise 0.
    pub fn new(inputs: usize, error_width: usize) -> Self {
        Self { inputs, sums: vec![0.0; (inputs + error_width) * inputs], staged: Vec::new(), rows: 0 }
    }

    /// The numbers in a row.
    pub fn width(&self) -> usize {
        self.sums.len() / self.inputs
    }

    /// Each row is an `x`, and then its `e`.
    pub fn add(&mut self, backend: &mut dyn Backend, rows: &[f32]) -> Result<()> {
        let width = self.width();
        self.rows += rows.len() / width;
        if !backend.add_gram(Gram { rows, width, sums: &mut self.sums }) {
            self.staged.extend(rows);
        }
        if self.staged.len() >= STAGED_ROWS * width { self.flush(backend) } else { Ok(()) }
    }

    fn flush(&mut self, backend: &mut dyn Backend) -> Result<()> {
        let rows = std::mem::take(&mut self.staged);
        let width = self.width();
        if rows.is_empty() { Ok(()) } else { add_as_matmul(backend, Gram { rows: &rows, width, sums: &mut self.sums }) }
    }

    pub fn finish(mut self, backend: &mut dyn Backend) -> Result<Summed> {
        self.flush(backend)?;
        Ok(Summed(self))
    }
}

impl Summed {
    /// The damped Hessian's Cholesky factor, and the share of the error products to correct, as `[output][input]`. The
    /// fewer rows there were for each input, the more of what they show is chance, and the less either sum is trusted.
    pub fn factor(self, group: usize, trust: Trust) -> Result<(Cholesky, Array2<f32>)> {
        let Hessian { inputs, mut sums, rows, .. } = self.0;
        let matrix = |numbers: Vec<f32>| {
            Array2::from_shape_vec((numbers.len() / inputs, inputs), numbers).expect("the sums are whole rows")
        };
        let inputs_per_row = inputs as f32 / rows as f32;
        let shrinkage = trust.correction / (1.0 + 4.0 * inputs_per_row);
        let of_own = trust.damping + 0.25 * inputs_per_row;
        let damping = Damping { of_own, of_median: 0.01 + (1.0 + of_own) * PRIOR_ROWS / rows as f32 };
        let error_products = matrix(sums.split_off(inputs * inputs)) * shrinkage;
        sums.shrink_to_fit();
        Ok((Cholesky::new(matrix(sums), group, damping)?, error_products))
    }
}
