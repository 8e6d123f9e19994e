//! Sums of outer products, for the quantizer's Hessians. Bound by multiplications.
//!
//! Rows are cut into panels of two vectors of columns, and nothing is transposed: a tile broadcasts a few columns of one
//! panel, and multiplies another. A word holds one column of `N` rows, in the narrowest numbers that multiply faster, and
//! each column of a block has its own scale. Both sides are the same levels, so the sum stays positive semidefinite. Bytes
//! add about a thousandth to its diagonal, which is far less than the quantizer's damping does.
//!
//! ```text
//! words: [panel][word][2 × LANES]
//! ```

use halfbyte_core::backend::Gram;

use super::activations::{Line, lines_of};
use super::lanes::{round_lanes, scales_of};
use super::math::{load_some, store_some};
use super::shorts::{BYTES, FULL_LENGTH, SHORTS, dot_words};
use crate::isa::{Isa, MAX_LANES};
use crate::pool::Pool;

/// Two panels of this many rows stay in the nearest cache.
const BLOCK_ROWS: usize = 256;
/// The numbers in a word that is an f32.
const FLOAT: usize = 1;
/// Added to one side's bytes, which must be unsigned.
const BIAS: i32 = 128;

pub fn add<I: Isa>(isa: I, pool: &mut Pool, gram: Gram) {
    if I::HAS_VNNI {
        add_in::<I, BYTES>(isa, pool, gram);
    } else if I::MULTIPLIES_SHORTS {
        add_in::<I, SHORTS>(isa, pool, gram);
    } else {
        add_in::<I, FLOAT>(isa, pool, gram);
    }
}

fn add_in<I: Isa, const N: usize>(isa: I, pool: &mut Pool, Gram { rows, width, sums }: Gram) {
    let panel_width = 2 * I::LANES;
    let columns = sums.len() / width;
    assert!(width.is_multiple_of(Gram::ALIGNMENT) && columns.is_multiple_of(Gram::ALIGNMENT));
    let mut panels = vec![Panel::default(); width / panel_width];
    for rows in rows.chunks(BLOCK_ROWS * width) {
        pool.run_chunks(&mut panels, 1, 1, |index, panel| {
            isa.enter(
                #[inline(always)]
                || panel[0].pack::<I, N>(isa, &rows[index * panel_width..], width),
            );
        });
        pool.run_chunks(sums, panel_width * columns, 1, |band, sums| {
            for (index, other) in panels[..(band + 1).min(columns / panel_width)].iter().enumerate() {
                let sums = &mut sums[index * panel_width..];
                isa.enter(
                    #[inline(always)]
                    || match I::LANES {
                        // Either takes half of the registers.
                        MAX_LANES => add_products::<I, N, 8>(isa, &panels[band], other, sums, columns),
                        _ => add_products::<I, N, 4>(isa, &panels[band], other, sums, columns),
                    },
                );
            }
        });
    }
}

#[derive(Clone, Default)]
struct Panel {
    words: Vec<Line>,
    /// The same with [`BIAS`], if they are bytes.
    unsigned_words: Vec<Line>,
    length: usize,
    /// By column.
    scales: [f32; 2 * MAX_LANES],
    /// By column: what takes the other side's bias out of a dot product.
    offsets: [i32; 2 * MAX_LANES],
}

impl Panel {
    /// Takes the first columns of `rows`, which are `stride` apart.
    #[inline(always)]
    fn pack<I: Isa, const N: usize>(&mut self, isa: I, rows: &[f32], stride: usize) {
        let panel_width = 2 * I::LANES;
        let count = rows.len().div_ceil(stride);
        self.length = count.div_ceil(N) * panel_width;
        let words = lines_of(&mut self.words, self.length);
        if N == FLOAT {
            for (row, words) in rows.chunks(stride).zip(words.chunks_exact_mut(panel_width)) {
                words.copy_from_slice(bytemuck::cast_slice(&row[..panel_width]));
            }
            return self.scales.fill(1.0);
        }
        for first in [0, I::LANES] {
            let mut vectors = [isa.splat(0.0); BLOCK_ROWS];
            for (vector, row) in vectors.iter_mut().zip(rows.chunks(stride)) {
                *vector = load_some(isa, &row[first..]);
            }
            let vectors = &vectors[..count.next_multiple_of(N)];
            let scale = scales_of::<I, N>(isa, vectors, FULL_LENGTH);
            let level_sums = round_lanes::<I, N>(isa, vectors, scale, 0, &mut words[first..], panel_width);
            store_some(isa, &mut self.scales[first..], scale);
            if N == BYTES {
                let unsigned_words = &mut lines_of(&mut self.unsigned_words, self.length)[first..];
                round_lanes::<I, N>(isa, vectors, scale, BIAS, unsigned_words, panel_width);
                let offsets = isa.round(isa.mul(level_sums, isa.splat(-BIAS as f32)));
                // SAFETY: the slice has `LANES` words.
                unsafe { isa.store_ints(self.offsets[first..][..I::LANES].as_mut_ptr(), offsets) };
            }
        }
    }
}

/// Adds to the square of `sums` that has a row, `stride` apart, for each column of `band`.
#[inline(always)]
fn add_products<I: Isa, const N: usize, const R: usize>(
    isa: I,
    band: &Panel,
    other: &Panel,
    sums: &mut [f32],
    stride: usize,
) {
    for first in (0..2 * I::LANES).step_by(R) {
        // The next square's sums come from memory.
        for vector in 0..2 * R {
            isa.prefetch(
                sums.as_ptr().wrapping_add((first + vector / 2) * stride + (2 + vector % 2) * I::LANES).cast(),
            );
        }
        let products = products::<I, N, R>(isa, band, first, other);
        for row in 0..R {
            for half in 0..2 {
                let scales = load_some(isa, &other.scales[half * I::LANES..]);
                let scales = isa.mul(scales, isa.splat(band.scales[first + row]));
                let sums = &mut sums[(first + row) * stride + half * I::LANES..][..I::LANES];
                store_some(isa, sums, isa.mul_add(products[row][half], scales, load_some(isa, sums)));
            }
        }
    }
}

/// The dot products of `R` columns of `band`, from `first`, with each column of `other`.
#[inline(always)]
fn products<I: Isa, const N: usize, const R: usize>(
    isa: I,
    band: &Panel,
    first: usize,
    other: &Panel,
) -> [[I::Floats; 2]; R] {
    let panel_width = 2 * I::LANES;
    let mut products = [[isa.splat(0.0); 2]; R];
    if N != FLOAT {
        let panel =
            &bytemuck::cast_slice(if N == BYTES { &other.unsigned_words } else { &other.words })[..other.length];
        let dots = dot_words::<I, N, R>(isa, panel, &bytemuck::cast_slice(&band.words)[first..], [1, panel_width]);
        for row in 0..R {
            for half in 0..2 {
                products[row][half] =
                    isa.to_floats(isa.add_ints(dots[row][half], isa.splat_int(band.offsets[first + row])));
            }
        }
        return products;
    }
    let [factors, panel] = [band, other].map(|panel| &bytemuck::cast_slice::<_, f32>(&panel.words)[..panel.length]);
    for (numbers, factors) in panel.chunks_exact(panel_width).zip(factors.chunks_exact(panel_width)) {
        let numbers = [load_some(isa, numbers), load_some(isa, &numbers[I::LANES..])];
        for (products, &factor) in products.iter_mut().zip(&factors[first..][..R]) {
            for half in 0..2 {
                products[half] = isa.mul_add(numbers[half], isa.splat(factor), products[half]);
            }
        }
    }
    products
}
