//! The Cholesky factor `L` of a Hessian, made in place.
//!
//! With errors `e` in an output's weights, each times its input's norm, the output is off by `‖e L‖`. Column `k` of
//! that involves only errors from `k` on, so rounding goes from the last input to the first, and each weight can cancel
//! its column. The inputs are sorted for that, as in GPTQ's act-order with static groups: the strongest groups last,
//! and in each the strongest inputs last. A *position* is an index in that order.

use std::ops::Range;

use halfbyte_core::{Error, Result};
use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayView2, Axis, s};
use rayon::prelude::*;

const BLOCK: usize = 128;

/// The shares of two numbers that are added to each one of the diagonal.
#[derive(Clone, Copy)]
pub struct Damping {
    pub of_own: f32,
    /// An input that is weak or dead on this text may still matter to another.
    pub of_median: f32,
}

pub struct Cholesky {
    /// The input at each position. A group's inputs stay together.
    pub order: Vec<usize>,
    /// Each input's activation norm: the square root of the damped diagonal. Never zero.
    pub norms: Vec<f32>,
    /// `L`, by position. What lies above the diagonal has no meaning.
    pub lower: Array2<f32>,
    /// The inverse of each block on the diagonal of `L`.
    block_inverses: Vec<Array2<f32>>,
}

impl Cholesky {
    pub fn new(mut hessian: Array2<f32>, group: usize, damping: Damping) -> Result<Self> {
        let diagonal = damped_diagonal(&hessian, damping);
        let order = act_order(&diagonal, group);
        let norms = Vec::from_iter(diagonal.iter().map(|square| square.sqrt()));
        if let Some(matrix) = hessian.as_slice_mut() {
            symmetrize(matrix, order.len());
            normalize_and_permute_columns(matrix, &order, &norms);
            permute_rows(matrix, &order);
        }
        let block_inverses = factor_in_blocks(&mut hessian).ok_or_else(|| {
            Error::Backend("the model's activations overflow on this text; use --calib-samples 0 or --w-bits 8".into())
        })?;
        Ok(Self { order, norms, lower: hessian, block_inverses })
    }

    /// For each input, the part of its norm that the inputs rounded after it cannot compensate for.
    pub fn pivots(&self) -> Vec<f32> {
        let mut pivots = self.norms.clone();
        for (&input, diagonal) in self.order.iter().zip(self.lower.diag()) {
            pivots[input] *= diagonal;
        }
        pivots
    }

    /// Replaces `columns` with `L⁻¹ columns`, by forward substitution in blocks.
    pub fn solve(&self, columns: &mut Array2<f32>) {
        for (start, inverse) in (0..).step_by(BLOCK).zip(&self.block_inverses) {
            let positions = start..start + inverse.nrows();
            let left = self.lower.slice(s![positions.clone(), ..start]);
            let mut remainder = columns.slice(s![positions.clone(), ..]).to_owned();
            general_mat_mul(-1.0, &left, &columns.slice(s![..start, ..]), 1.0, &mut remainder);
            general_mat_mul(1.0, inverse, &remainder, 0.0, &mut columns.slice_mut(s![positions, ..]));
        }
    }
}

fn damped_diagonal(hessian: &Array2<f32>, damping: Damping) -> Vec<f32> {
    let diagonal = hessian.diag().to_vec();
    let median = *diagonal.clone().select_nth_unstable_by(hessian.nrows() / 2, f32::total_cmp).1;
    let floor = (damping.of_median * median).max(1e-12);
    diagonal.iter().map(|square| square * (1.0 + damping.of_own) + floor).collect()
}

/// The inputs from the weakest group to the strongest, and likewise within each group.
fn act_order(diagonal: &[f32], group: usize) -> Vec<usize> {
    let strength = |inputs: &Range<usize>| diagonal[inputs.clone()].iter().sum::<f32>();
    let mut groups = Vec::from_iter((0..diagonal.len()).step_by(group).map(|first| first..first + group));
    groups.sort_by(|one, other| strength(one).total_cmp(&strength(other)));
    let mut order = Vec::from_iter(groups.into_iter().flatten());
    for inputs in order.chunks_mut(group) {
        inputs.sort_by(|&one, &other| diagonal[one].total_cmp(&diagonal[other]));
    }
    order
}

/// Copies the lower triangle over the upper, in tiles that stay in the cache.
fn symmetrize(matrix: &mut [f32], width: usize) {
    const TILE: usize = 32;
    for top in (0..width).step_by(TILE) {
        for left in (0..=top).step_by(TILE) {
            for row in top..width.min(top + TILE) {
                for column in left..row.min(left + TILE) {
                    matrix[column * width + row] = matrix[row * width + column];
                }
            }
        }
    }
}

/// Divides each entry by both inputs' norms, which keeps f32 accurate whatever their range, and puts columns in
/// `order`.
fn normalize_and_permute_columns(matrix: &mut [f32], order: &[usize], norms: &[f32]) {
    matrix.par_chunks_mut(order.len()).enumerate().for_each(|(input, row)| {
        let correlation = |other: usize| if other == input { 1.0 } else { row[other] / (norms[input] * norms[other]) };
        let permuted = Vec::from_iter(order.iter().copied().map(correlation));
        row.copy_from_slice(&permuted);
    });
}

/// Puts the rows in `order` by swaps, so that no second matrix is needed.
fn permute_rows(matrix: &mut [f32], order: &[usize]) {
    let width = order.len();
    for position in 0..width {
        // The wanted row may have been swapped away from an earlier position.
        let mut from = order[position];
        while from < position {
            from = order[from];
        }
        if from > position {
            let (before, after) = matrix.split_at_mut(from * width);
            before[position * width..][..width].swap_with_slice(&mut after[..width]);
        }
    }
}

/// A left-looking blocked Cholesky factorization. Returns the inverses of the diagonal's blocks, or `None` if the
/// matrix is not positive definite.
fn factor_in_blocks(matrix: &mut Array2<f32>) -> Option<Vec<Array2<f32>>> {
    let width = matrix.nrows();
    let mut inverses = Vec::new();
    for start in (0..width).step_by(BLOCK) {
        let end = width.min(start + BLOCK);
        let (mut block_row, mut below) = matrix.slice_mut(s![start.., ..end]).split_at(Axis(0), end - start);
        let (factored, mut diagonal_block) = block_row.view_mut().split_at(Axis(1), start);
        general_mat_mul(-1.0, &factored, &factored.t(), 1.0, &mut diagonal_block);
        let lower = factor_block(diagonal_block.view())?;
        diagonal_block.assign(&lower.mapv(|number| number as f32));
        let inverse = invert_lower(&lower);
        let bands = Vec::from_iter(below.axis_chunks_iter_mut(Axis(0), 2 * BLOCK));
        bands.into_par_iter().for_each(|band| {
            let (left, mut panel) = band.split_at(Axis(1), start);
            let mut remainder = panel.to_owned();
            general_mat_mul(-1.0, &left, &factored.t(), 1.0, &mut remainder);
            general_mat_mul(1.0, &remainder, &inverse.t(), 0.0, &mut panel);
        });
        inverses.push(inverse);
    }
    Some(inverses)
}

fn factor_block(matrix: ArrayView2<f32>) -> Option<Array2<f64>> {
    let mut lower = Array2::zeros(matrix.dim());
    for row in 0..matrix.nrows() {
        for column in 0..=row {
            let known: f64 = (0..column).map(|at| lower[[row, at]] * lower[[column, at]]).sum();
            let remainder = f64::from(matrix[[row, column]]) - known;
            lower[[row, column]] = if row != column {
                remainder / lower[[column, column]]
            } else if remainder > 0.0 {
                remainder.sqrt()
            } else {
                return None;
            };
        }
    }
    Some(lower)
}

fn invert_lower(lower: &Array2<f64>) -> Array2<f32> {
    let mut inverse = Array2::<f64>::eye(lower.nrows());
    for row in 0..lower.nrows() {
        for column in 0..=row {
            let known: f64 = (column..row).map(|at| lower[[row, at]] * inverse[[at, column]]).sum();
            inverse[[row, column]] = (inverse[[row, column]] - known) / lower[[row, row]];
        }
    }
    inverse.mapv(|number| number as f32)
}
