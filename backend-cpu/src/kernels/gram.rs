//! Sums of outer products, for the quantizer's Hessians. Bound by multiplications.
//!
//! Rows are cut into panels of two vectors of columns, and nothing is transposed: a tile broadcasts a few columns of one
//! panel, and multiplies another. Where int16 is faster, a word holds one column of two rows, and each column is scaled as
//! in [`super::shorts`]. Both sides are the same levels, so the sum stays positive semidefinite.
//!
//! ```text
//! words: [panel][word][2 × LANES]
//! ```

use halfbyte_core::backend::Gram;

use super::activations::lines_of;
use super::math::{load_some, store_some};
use super::shorts::{FULL_LENGTH, SHORTS, dot_words, scale_to};
use crate::isa::{Isa, MAX_LANES};
use crate::pool::{Disjoint, Pool};

/// Two panels of this many rows stay in the nearest cache.
const BLOCK_ROWS: usize = 256;

pub fn add<I: Isa>(isa: I, pool: &mut Pool, Gram { rows, width, sums }: Gram) {
    let panel_width = 2 * I::LANES;
    let columns = sums.len() / width;
    assert!(width.is_multiple_of(Gram::ALIGNMENT) && columns.is_multiple_of(Gram::ALIGNMENT));
    let mut lines = Vec::new();
    let mut scales = vec![0.0; width];
    for rows in rows.chunks(BLOCK_ROWS * width) {
        let word_count = (rows.len() / width).div_ceil(if I::MULTIPLIES_SHORTS { SHORTS } else { 1 });
        let panel_length = word_count * panel_width;
        let words = &mut lines_of(&mut lines, word_count * width)[..word_count * width];
        let shared_scales = Disjoint::new(&mut scales);
        pool.run_chunks(words, panel_length, 1, |panel, words| {
            // SAFETY: each panel's index comes up once.
            let scales = unsafe { shared_scales.part(panel * panel_width, panel_width) };
            isa.enter(
                #[inline(always)]
                || pack(isa, &rows[panel * panel_width..], width, words, scales),
            );
        });

        let panel = |index: usize| Panel {
            words: &words[index * panel_length..][..panel_length],
            scales: &scales[index * panel_width..][..panel_width],
        };
        pool.run_chunks(sums, panel_width * columns, 1, |band, sums| {
            for other in 0..(band + 1).min(columns / panel_width) {
                let sums = &mut sums[other * panel_width..];
                isa.enter(
                    #[inline(always)]
                    || match I::LANES {
                        // Either takes half of the registers.
                        MAX_LANES => add_products::<I, 8>(isa, panel(band), panel(other), sums, columns),
                        _ => add_products::<I, 4>(isa, panel(band), panel(other), sums, columns),
                    },
                );
            }
        });
    }
}

#[derive(Clone, Copy)]
struct Panel<'a> {
    words: &'a [i32],
    scales: &'a [f32],
}

/// Fills a panel from the first columns of `rows`, which are `stride` apart.
#[inline(always)]
fn pack<I: Isa>(isa: I, rows: &[f32], stride: usize, words: &mut [i32], scales: &mut [f32]) {
    let panel_width = 2 * I::LANES;
    if !I::MULTIPLIES_SHORTS {
        for (row, words) in rows.chunks(stride).zip(words.chunks_exact_mut(panel_width)) {
            words.copy_from_slice(bytemuck::cast_slice(&row[..panel_width]));
        }
        return scales.fill(1.0);
    }
    let mut squares = [isa.splat(0.0); 2];
    for row in rows.chunks(stride) {
        for half in 0..2 {
            let numbers = load_some(isa, &row[half * I::LANES..]);
            squares[half] = isa.mul_add(numbers, numbers, squares[half]);
        }
    }
    for (half, scales) in scales.chunks_exact_mut(I::LANES).enumerate() {
        store_some(isa, scales, squares[half]);
        scales.iter_mut().for_each(|scale| *scale = scale_to(FULL_LENGTH, *scale));
        let inverse_scale = isa.div(isa.splat(1.0), load_some(isa, scales));
        for (pair, words) in rows.chunks(SHORTS * stride).zip(words.chunks_exact_mut(panel_width)) {
            let low = load_some(isa, &pair[half * I::LANES..]);
            let high = load_some(isa, pair.get(stride + half * I::LANES..).unwrap_or_default());
            let joined =
                isa.join_shorts(isa.round(isa.mul(low, inverse_scale)), isa.round(isa.mul(high, inverse_scale)));
            // SAFETY: the slice has `LANES` words.
            unsafe { isa.store_ints(words[half * I::LANES..][..I::LANES].as_mut_ptr(), joined) };
        }
    }
}

/// Adds to the square of `sums` that has a row, `stride` apart, for each column of `band`.
#[inline(always)]
fn add_products<I: Isa, const R: usize>(isa: I, band: Panel, other: Panel, sums: &mut [f32], stride: usize) {
    for first in (0..2 * I::LANES).step_by(R) {
        for vector in 0..2 * R {
            isa.prefetch(sums[(first + vector / 2) * stride + vector % 2 * I::LANES..].as_ptr().cast());
        }
        let products = products::<I, R>(isa, other.words, &band.words[first..]);
        for row in 0..R {
            for half in 0..2 {
                let scales =
                    isa.mul(load_some(isa, &other.scales[half * I::LANES..]), isa.splat(band.scales[first + row]));
                let sums = &mut sums[(first + row) * stride + half * I::LANES..][..I::LANES];
                store_some(isa, sums, isa.mul_add(products[row][half], scales, load_some(isa, sums)));
            }
        }
    }
}

/// The dot products of each column of `panel` with the first `R` of `columns`.
#[inline(always)]
fn products<I: Isa, const R: usize>(isa: I, panel: &[i32], columns: &[i32]) -> [[I::Floats; 2]; R] {
    let panel_width = 2 * I::LANES;
    let mut products = [[isa.splat(0.0); 2]; R];
    if I::MULTIPLIES_SHORTS {
        let dots = dot_words::<I, SHORTS, R>(isa, panel, columns, [1, panel_width]);
        for row in 0..R {
            products[row] = [isa.to_floats(dots[row][0]), isa.to_floats(dots[row][1])];
        }
        return products;
    }
    let [panel, columns] = [panel, columns].map(bytemuck::cast_slice::<i32, f32>);
    for (numbers, factors) in panel.chunks_exact(panel_width).zip(columns.chunks(panel_width)) {
        let numbers = [load_some(isa, numbers), load_some(isa, &numbers[I::LANES..])];
        for (products, &factor) in products.iter_mut().zip(&factors[..R]) {
            for half in 0..2 {
                products[half] = isa.mul_add(numbers[half], isa.splat(factor), products[half]);
            }
        }
    }
    products
}
