//! GPTQ's Hessian: the sum of `x xᵀ` over a matrix's input activations `x`. Its size does not depend on how many there
//! are. Work is cut by the width alone, so the result does not depend on the threads.

use halfbyte_core::Result;
use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayView2, Axis, s};
use rayon::prelude::*;

use super::cholesky::Cholesky;

pub struct Hessian {
    /// The sum of `x xᵀ`. Only the lower triangle is kept up.
    products: Array2<f32>,
    /// The sum of `x eᵀ`, where `e` is the target less the output. It has no columns if that error is not measured.
    error_products: Array2<f32>,
    rows: usize,
}

impl Hessian {
    /// `error_width` is the matrix's outputs if their error is measured, and otherwise 0.
    pub fn new(inputs: usize, error_width: usize) -> Self {
        Self {
            products: Array2::zeros((inputs, inputs)),
            error_products: Array2::zeros((inputs, error_width)),
            rows: 0,
        }
    }

    pub fn add(&mut self, activations: &[f32], errors: &[f32]) {
        let (inputs, error_width) = self.error_products.dim();
        let rows = activations.len() / inputs;
        let activations = ArrayView2::from_shape((rows, inputs), activations).expect("taps have whole rows");
        let errors = ArrayView2::from_shape((rows, error_width), errors).expect("taps have whole rows");
        let band_rows = (inputs / 8).next_multiple_of(32).clamp(32, 512);
        let product_bands = self.products.axis_chunks_iter_mut(Axis(0), band_rows);
        let error_bands = self.error_products.axis_chunks_iter_mut(Axis(0), band_rows);
        let bands = Vec::from_iter(product_bands.zip(error_bands)).into_par_iter().with_max_len(1);
        bands.enumerate().for_each(|(index, (mut products, mut error_products))| {
            let start = index * band_rows;
            let end = start + products.nrows();
            let band = activations.slice(s![.., start..end]).reversed_axes();
            general_mat_mul(1.0, &band, &activations.slice(s![.., ..end]), 1.0, &mut products.slice_mut(s![.., ..end]));
            general_mat_mul(1.0, &band, &errors, 1.0, &mut error_products);
        });
        self.rows += rows;
    }

    /// The damped Hessian's Cholesky factor, and the share of the error products to correct. The fewer rows there were
    /// for each input, the more of what they show is chance, and the less either sum is trusted.
    pub fn factor(mut self, group: usize) -> Result<(Cholesky, Array2<f32>)> {
        let inputs_per_row = self.products.nrows() as f32 / self.rows as f32;
        let shrinkage = (1.0 + 4.0 * inputs_per_row).recip();
        let damping = 0.01 + 0.25 * inputs_per_row;
        self.error_products *= shrinkage;
        Ok((Cholesky::new(self.products, group, damping)?, self.error_products))
    }
}
