//! The Cholesky factor of a Gram matrix, made in place.
//!
//! With errors `e` in an output's weights, each times its input's magnitude, the output is off by `‖e L‖`. Column `k` of
//! that involves only errors from `k` on, so rounding goes from the last input to the first, and each weight can cancel
//! its column. The inputs are sorted for that: the strongest groups last, and in each the strongest inputs last.

use std::ops::Range;

use halfbyte_core::{Error, Result};
use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayView2, Axis, s};
use rayon::prelude::*;

const BLOCK: usize = 128;

pub struct Factor {
    /// The input at each place. A group's inputs stay together.
    pub order: Vec<usize>,
    /// By input. Never zero.
    pub magnitudes: Vec<f32>,
    /// `L`, by place. Above the diagonal is anything.
    pub lower: Array2<f32>,
    /// The inverse of each block on the diagonal.
    inverses: Vec<Array2<f32>>,
}

impl Factor {
    /// `damping` is the share by which the diagonal grows.
    pub fn new(mut gram: Array2<f32>, group: usize, damping: f32) -> Result<Self> {
        let mut energies = gram.diag().to_vec();
        let typical = *energies.clone().select_nth_unstable_by(gram.nrows() / 2, f32::total_cmp).1;
        // An input that the text never woke may still matter to another text.
        energies.iter_mut().for_each(|energy| *energy = *energy * (1.0 + damping) + (0.01 * typical).max(1e-12));

        let strength = |inputs: &Range<usize>| energies[inputs.clone()].iter().sum::<f32>();
        let mut groups = Vec::from_iter((0..energies.len()).step_by(group).map(|first| first..first + group));
        groups.sort_by(|one, other| strength(one).total_cmp(&strength(other)));
        let mut order = Vec::from_iter(groups.into_iter().flatten());
        order
            .chunks_mut(group)
            .for_each(|inputs| inputs.sort_by(|&one, &other| energies[one].total_cmp(&energies[other])));

        let magnitudes = Vec::from_iter(energies.iter().map(|energy| energy.sqrt()));
        if let Some(numbers) = gram.as_slice_mut() {
            mirror(numbers, order.len());
            correlate(numbers, &order, &magnitudes);
        }
        let inverses = cholesky(&mut gram).ok_or_else(|| {
            Error::Backend("the model's activations overflow on this text; use --calib-samples 0 or --w-bits 8".into())
        })?;
        Ok(Self { order, magnitudes, lower: gram, inverses })
    }

    /// By input: the part of its magnitude that the inputs rounded after it cannot stand in for.
    pub fn pivots(&self) -> Vec<f32> {
        let mut pivots = self.magnitudes.clone();
        self.order.iter().zip(self.lower.diag()).for_each(|(&input, share)| pivots[input] *= share);
        pivots
    }

    /// Replaces `columns` with `L⁻¹ columns`.
    pub fn solve(&self, columns: &mut Array2<f32>) {
        for (start, inverse) in (0..).step_by(BLOCK).zip(&self.inverses) {
            let places = start..start + inverse.nrows();
            let mut rest = columns.slice(s![places.clone(), ..]).to_owned();
            general_mat_mul(
                -1.0,
                &self.lower.slice(s![places.clone(), ..start]),
                &columns.slice(s![..start, ..]),
                1.0,
                &mut rest,
            );
            general_mat_mul(1.0, inverse, &rest, 0.0, &mut columns.slice_mut(s![places, ..]));
        }
    }
}

/// Copies the lower triangle over the upper, in tiles that stay in the cache.
fn mirror(matrix: &mut [f32], width: usize) {
    const TILE: usize = 32;
    for (top, left) in (0..width).step_by(TILE).flat_map(|top| (0..=top).step_by(TILE).map(move |left| (top, left))) {
        for row in top..width.min(top + TILE) {
            (left..row.min(left + TILE)).for_each(|column| matrix[column * width + row] = matrix[row * width + column]);
        }
    }
}

/// Divides by both inputs' magnitudes, which keeps f32 accurate whatever their range, and puts them in `order`.
fn correlate(matrix: &mut [f32], order: &[usize], magnitudes: &[f32]) {
    let width = order.len();
    matrix.par_chunks_mut(width).enumerate().for_each(|(own, row)| {
        let correlation =
            |other: usize| if other == own { 1.0 } else { row[other] / (magnitudes[own] * magnitudes[other]) };
        let sorted = Vec::from_iter(order.iter().copied().map(correlation));
        row.copy_from_slice(&sorted);
    });
    for place in 0..width {
        // The wanted row may have been swapped away from an earlier place.
        let from =
            std::iter::successors(Some(order[place]), |&earlier| Some(order[earlier])).find(|&from| from >= place);
        if let Some(from) = from.filter(|&from| from > place) {
            let (before, after) = matrix.split_at_mut(from * width);
            before[place * width..][..width].swap_with_slice(&mut after[..width]);
        }
    }
}

/// Returns the inverses of the diagonal's blocks, or `None` if the matrix is not positive.
fn cholesky(matrix: &mut Array2<f32>) -> Option<Vec<Array2<f32>>> {
    let (width, mut inverses) = (matrix.nrows(), Vec::new());
    for start in (0..width).step_by(BLOCK) {
        let end = width.min(start + BLOCK);
        let (mut own, mut below) = matrix.slice_mut(s![start.., ..end]).split_at(Axis(0), end - start);
        let (done, mut corner) = own.view_mut().split_at(Axis(1), start);
        general_mat_mul(-1.0, &done, &done.t(), 1.0, &mut corner);
        let lower = small_cholesky(corner.view())?;
        corner.assign(&lower.mapv(|number| number as f32));
        let inverse = invert(&lower);
        let bands = Vec::from_iter(below.axis_chunks_iter_mut(Axis(0), 2 * BLOCK));
        bands.into_par_iter().for_each(|band| {
            let (left, mut panel) = band.split_at(Axis(1), start);
            let mut rest = panel.to_owned();
            general_mat_mul(-1.0, &left, &done.t(), 1.0, &mut rest);
            general_mat_mul(1.0, &rest, &inverse.t(), 0.0, &mut panel);
        });
        inverses.push(inverse);
    }
    Some(inverses)
}

fn small_cholesky(matrix: ArrayView2<f32>) -> Option<Array2<f64>> {
    let mut lower = Array2::zeros(matrix.dim());
    for row in 0..matrix.nrows() {
        for column in 0..=row {
            let known: f64 = (0..column).map(|at| lower[[row, at]] * lower[[column, at]]).sum();
            let rest = f64::from(matrix[[row, column]]) - known;
            lower[[row, column]] =
                if row == column { (rest > 0.0).then(|| rest.sqrt())? } else { rest / lower[[column, column]] };
        }
    }
    Some(lower)
}

fn invert(lower: &Array2<f64>) -> Array2<f32> {
    let mut inverse = Array2::<f64>::eye(lower.nrows());
    for row in 0..lower.nrows() {
        for column in 0..=row {
            let known: f64 = (column..row).map(|at| lower[[row, at]] * inverse[[at, column]]).sum();
            inverse[[row, column]] = (inverse[[row, column]] - known) / lower[[row, row]];
        }
    }
    inverse.mapv(|number| number as f32)
}
