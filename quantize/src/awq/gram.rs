//! All that rounding needs to know of a matrix's inputs `x`: the sum of `x xᵀ`. Its size does not depend on how many
//! there are. Work is cut by the width alone, so the result does not depend on the threads.

use halfbyte_core::Result;
use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayView2, Axis, s};
use rayon::prelude::*;

use super::factor::Factor;

pub struct Gram {
    /// Only the lower triangle is kept up.
    products: Array2<f32>,
    /// The sum of `x dᵀ`, where `d` is what the output lacks. It has no columns if that is not measured.
    drift: Array2<f32>,
    rows: usize,
}

impl Gram {
    pub fn new(inputs: usize, drifting_outputs: usize) -> Self {
        Self { products: Array2::zeros((inputs, inputs)), drift: Array2::zeros((inputs, drifting_outputs)), rows: 0 }
    }

    pub fn add(&mut self, inputs: &[f32], drift: &[f32]) {
        let (width, outputs) = self.drift.dim();
        let rows = inputs.len() / width;
        let [inputs, drift] = [(inputs, width), (drift, outputs)]
            .map(|(numbers, width)| ArrayView2::from_shape((rows, width), numbers).expect("taps have whole rows"));
        let band = (width / 8).next_multiple_of(32).clamp(32, 512);
        let bands =
            self.products.axis_chunks_iter_mut(Axis(0), band).zip(self.drift.axis_chunks_iter_mut(Axis(0), band));
        Vec::from_iter(bands).into_par_iter().with_max_len(1).enumerate().for_each(
            |(index, (mut products, mut sums))| {
                let end = index * band + products.nrows();
                let own = inputs.slice(s![.., index * band..end]).reversed_axes();
                general_mat_mul(1.0, &own, &inputs.slice(s![.., ..end]), 1.0, &mut products.slice_mut(s![.., ..end]));
                general_mat_mul(1.0, &own, &drift, 1.0, &mut sums);
            },
        );
        self.rows += rows;
    }

    /// The factor, and the share of the drift to act on. The fewer rows there were for each input, the more of what
    /// they show is chance, and the less either is trusted.
    pub fn factor(mut self, group: usize) -> Result<(Factor, Array2<f32>)> {
        let scarcity = self.products.nrows() as f32 / self.rows as f32;
        self.drift *= (1.0 + 4.0 * scarcity).recip();
        Ok((Factor::new(self.products, group, 0.01 + 0.25 * scarcity)?, self.drift))
    }
}
