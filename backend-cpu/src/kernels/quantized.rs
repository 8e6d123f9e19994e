//! int4 and int8 weights times int8 activations. One row is bound by memory, many rows by byte multiplications.
//!
//! A tile is a panel (see [`super::panels`]) by up to six rows. Each loaded word of levels meets four broadcast
//! activations of every row. Within a block the sum is an exact integer, which starts from the zero point's share;
//! one multiply-add per block then scales it into f32.

use halfbyte_core::weights::{Bits, WeightSpec};

use super::activations::ByteRows;
use super::matmul::{Epilogue, Matmul, matmul};
use super::panels::{Panels, RUN};
use crate::isa::Isa;
use crate::pool::Pool;

/// How far ahead of the loads weights are fetched. Hardware prefetchers stop at each 4 KiB page; this does not.
const PREFETCH_BYTES: usize = 2048;

impl Panels {
    pub fn matmul<I: Isa>(&self, isa: I, pool: &mut Pool, rows: &ByteRows, epilogue: Epilogue) {
        assert!(rows.blocking == self.layout.blocking && self.layout.width == 2 * I::LANES);
        match self.layout.bits {
            Bits::Four => matmul(isa, pool, &Operands::<4> { weights: self, rows }, epilogue),
            Bits::Eight => matmul(isa, pool, &Operands::<8> { weights: self, rows }, epilogue),
        }
    }
}

struct Operands<'a, const BITS: usize> {
    weights: &'a Panels,
    rows: &'a ByteRows,
}

type Totals<I, const R: usize> = [[<I as Isa>::Ints; 2]; R];

impl<I: Isa, const BITS: usize> Matmul<I> for Operands<'_, BITS> {
    const TILE_ROWS: usize = I::QUANTIZED_ROWS;

    fn spec(&self) -> &WeightSpec {
        &self.weights.spec
    }

    fn rows(&self) -> usize {
        self.rows.count
    }

    #[inline(always)]
    fn tile<const R: usize>(&self, isa: I, panel: usize, first: usize) -> [[I::Floats; 2]; R] {
        let layout = &self.weights.layout;
        let (blocks, runs) = (layout.blocking.blocks, layout.blocking.padded / RUN);
        let stride = blocks * runs * RUN;
        let mut weights = self.weights.bytes[panel * layout.panel_bytes()..][..layout.panel_bytes()].as_ptr();
        let mut inputs = self.rows.levels[first * stride..][..R * stride].as_ptr();
        let input_scales = self.rows.scales[first * blocks..][..R * blocks].as_ptr();
        let bias = isa.splat_int(if BITS == 8 { -I::BYTE_BIAS } else { 0 });

        let mut sums = [[isa.splat(0.0); 2]; R];
        for block in 0..blocks {
            // SAFETY: the three slices above span the panel and the rows, and the pointers walk them as `Layout` and
            // `ByteRows` lay them out. `Panels::matmul` checked that both have this blocking and this vector width.
            unsafe {
                let (scales, zeros) = (weights.cast::<u16>(), weights.add(4 * I::LANES));
                fetch_ahead(isa, weights, 6 * I::LANES);
                weights = weights.add(6 * I::LANES);

                let mut totals = [[bias; 2]; R];
                for half in 0..2 {
                    let zeros = isa.add_ints(isa.load_bytes(zeros.add(half * I::LANES)), bias);
                    for row in 0..R {
                        let minus_sum = (*input_scales.add(row * blocks + block)).minus_sum;
                        totals[row][half] = isa.mul_shorts(zeros, isa.splat_int(minus_sum));
                    }
                }
                for _ in 0..runs {
                    let run_bytes = 2 * I::LANES * RUN * BITS / 8;
                    fetch_ahead(isa, weights, run_bytes);
                    match BITS {
                        4 => add_nibble_run(isa, &mut totals, weights.cast(), inputs, stride),
                        _ => add_byte_run(isa, &mut totals, weights.cast(), inputs, stride),
                    }
                    (weights, inputs) = (weights.add(run_bytes), inputs.add(RUN));
                }
                for half in 0..2 {
                    let scales = isa.load_f16(scales.add(half * I::LANES));
                    for row in 0..R {
                        let scales = isa.mul(scales, isa.splat((*input_scales.add(row * blocks + block)).scale));
                        sums[row][half] = isa.mul_add(isa.to_floats(totals[row][half]), scales, sums[row][half]);
                    }
                }
            }
        }
        sums
    }
}

#[inline(always)]
fn fetch_ahead<I: Isa>(isa: I, weights: *const u8, bytes: usize) {
    for line in 0..bytes.div_ceil(64) {
        isa.prefetch(weights.wrapping_add(PREFETCH_BYTES + 64 * line));
    }
}

/// # Safety
/// `words` must hold a panel's levels for `RUN` inputs, and `inputs` as many bytes in each of `R` rows.
#[inline(always)]
unsafe fn add_nibble_run<I: Isa, const R: usize>(
    isa: I,
    totals: &mut Totals<I, R>,
    words: *const i32,
    inputs: *const i8,
    stride: usize,
) {
    let mut runs = *totals;
    for row in 0..R {
        runs[row] = [isa.begin_run(totals[row][0]), isa.begin_run(totals[row][1])];
    }
    for word in 0..RUN / 8 {
        // SAFETY: the caller vouches for both ranges.
        unsafe {
            let left = isa.nibbles(isa.load_ints(words.add(2 * word * I::LANES)));
            let right = isa.nibbles(isa.load_ints(words.add((2 * word + 1) * I::LANES)));
            for nibble in 0..2 {
                for row in 0..R {
                    let four =
                        isa.splat_int(inputs.add(row * stride + 8 * word + 4 * nibble).cast::<i32>().read_unaligned());
                    runs[row] = [
                        isa.dot_nibbles(runs[row][0], left[nibble], four),
                        isa.dot_nibbles(runs[row][1], right[nibble], four),
                    ];
                }
            }
        }
    }
    for row in 0..R {
        totals[row] = [isa.end_run(totals[row][0], runs[row][0]), isa.end_run(totals[row][1], runs[row][1])];
    }
}

/// # Safety
/// As for [`add_nibble_run`].
#[inline(always)]
unsafe fn add_byte_run<I: Isa, const R: usize>(
    isa: I,
    totals: &mut Totals<I, R>,
    words: *const i32,
    inputs: *const i8,
    stride: usize,
) {
    for word in 0..RUN / 4 {
        // SAFETY: the caller vouches for both ranges.
        unsafe {
            let left = isa.load_ints(words.add(2 * word * I::LANES));
            let right = isa.load_ints(words.add((2 * word + 1) * I::LANES));
            for row in 0..R {
                let four = isa.splat_int(inputs.add(row * stride + 4 * word).cast::<i32>().read_unaligned());
                totals[row] = [isa.dot_bytes(totals[row][0], left, four), isa.dot_bytes(totals[row][1], right, four)];
            }
        }
    }
}
