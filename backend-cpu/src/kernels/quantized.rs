//! The W4A8 and W8A8 microkernel: int4 and int8 weights times int8 activations. Decode is bound by memory, and prefill
//! by byte multiplications.
//!
//! A tile is a panel (see [`super::panels`]) by up to six rows, and a lane owns one output. Each loaded word of levels
//! meets four broadcast activations of every row. Weights are never dequantized: within a k-block the accumulator is an
//! exact integer, which starts from the zero point's correction, and one multiply-add then scales it into f32.

use halfbyte_core::weights::{Bits, WeightSpec};

use super::activations::ByteRows;
use super::matmul::{Epilogue, Grouped, Matmul, Turn, matmul};
use super::panels::{Panels, RUN};
use super::prefetch::Prefetcher;
use super::unpacked::{self, Unpacked, load_nibbles};
use crate::isa::Isa;
use crate::pool::Pool;

impl Panels {
    pub fn matmul<I: Isa>(&self, isa: I, pool: &mut Pool, rows: &ByteRows, grouped: &Grouped, epilogue: Epilogue) {
        assert!(rows.blocking == self.layout.blocking && self.layout.width == 2 * I::LANES);
        match self.layout.bits {
            Bits::Four if I::UNPACKS_PANELS && grouped.mean_rows() >= unpacked::MIN_ROWS => {
                matmul(isa, pool, &Operands::<4, true> { weights: self, rows }, grouped, epilogue)
            }
            Bits::Four => matmul(isa, pool, &Operands::<4> { weights: self, rows }, grouped, epilogue),
            Bits::Eight => matmul(isa, pool, &Operands::<8> { weights: self, rows }, grouped, epilogue),
        }
    }
}

struct Panel<'a> {
    stored: &'a [u8],
    unpacked: Option<Unpacked>,
}

struct Operands<'a, const BITS: usize, const UNPACKS: bool = false> {
    weights: &'a Panels,
    rows: &'a ByteRows,
}

/// A k-block's integer accumulators, `[row][half of the panel]`.
type IntAcc<I, const R: usize> = [[<I as Isa>::Ints; 2]; R];

impl<'a, I: Isa, const BITS: usize, const UNPACKS: bool> Matmul<I> for Operands<'a, BITS, UNPACKS> {
    const TILE_ROWS: usize = I::QUANTIZED_ROWS;

    type Panel = Panel<'a>;

    fn spec(&self) -> &WeightSpec {
        &self.weights.spec
    }

    #[inline(always)]
    fn panel(&self, isa: I, index: usize) -> Panel<'a> {
        let layout = &self.weights.layout;
        let stored = &self.weights.bytes[index * layout.panel_bytes()..][..layout.panel_bytes()];
        Panel { stored, unpacked: UNPACKS.then(|| Unpacked::new(isa, layout, stored)) }
    }

    #[inline(always)]
    fn tile<const R: usize>(&self, isa: I, panel: &Panel, first_row: usize, turn: Turn) -> [[I::Floats; 2]; R] {
        let layout = &self.weights.layout;
        let k_blocks = layout.blocking.k_blocks;
        let runs = layout.blocking.padded / RUN;
        let row_stride = k_blocks * runs * RUN;
        let mut weights = match &panel.unpacked {
            Some(unpacked) if UNPACKS => unpacked.bytes().as_ptr(),
            _ => panel.stored.as_ptr(),
        };
        let growth = if UNPACKS { 2 } else { 1 };
        let mut inputs = self.rows.levels[first_row * row_stride..][..R * row_stride].as_ptr();
        let input_scales = self.rows.scales[first_row * k_blocks..][..R * k_blocks].as_ptr();
        let bias = isa.splat_int(if BITS == 8 { -I::BYTE_BIAS } else { 0 });
        let mut prefetcher = Prefetcher::new(panel.stored.as_ptr(), panel.stored.len(), turn);

        let mut acc = [[isa.splat(0.0); 2]; R];
        for k_block in 0..k_blocks {
            // SAFETY: the slices above span the panel and the rows, and the pointers walk them as `Layout`, `Unpacked`
            // and `ByteRows` lay them out. `Panels::matmul` checked that all have this blocking and this vector width.
            unsafe {
                // A k-block opens with 2 × LANES f16 scales and as many byte zero points.
                let scales = weights.cast::<u16>();
                let zeros = weights.add(4 * I::LANES);
                prefetcher.advance(isa, 6 * I::LANES);
                weights = weights.add(growth * 6 * I::LANES);

                let mut int_acc = [[bias; 2]; R];
                for half in 0..2 {
                    let zeros = isa.add_ints(isa.load_bytes(zeros.add(half * I::LANES)), bias);
                    for row in 0..R {
                        let minus_sum = (*input_scales.add(row * k_blocks + k_block)).minus_sum;
                        int_acc[row][half] = isa.mul_shorts(zeros, isa.splat_int(minus_sum));
                    }
                }
                for _ in 0..runs {
                    let run_bytes = 2 * I::LANES * RUN * BITS / 8;
                    prefetcher.advance(isa, run_bytes);
                    match BITS {
                        4 => add_int4_run::<I, R, UNPACKS>(isa, &mut int_acc, weights.cast(), inputs, row_stride),
                        _ => add_int8_run(isa, &mut int_acc, weights.cast(), inputs, row_stride),
                    }
                    weights = weights.add(growth * run_bytes);
                    inputs = inputs.add(RUN);
                }
                for half in 0..2 {
                    let scales = isa.load_f16(scales.add(half * I::LANES));
                    for row in 0..R {
                        let scales = isa.mul(scales, isa.splat((*input_scales.add(row * k_blocks + k_block)).scale));
                        acc[row][half] = isa.mul_add(isa.to_floats(int_acc[row][half]), scales, acc[row][half]);
                    }
                }
            }
        }
        acc
    }
}

/// Accumulates one run of int4 levels.
///
/// # Safety
/// `words` must hold a panel's levels for `RUN` inputs, `UNPACKED` or not, and `inputs` as many bytes in each of `R` rows.
#[inline(always)]
unsafe fn add_int4_run<I: Isa, const R: usize, const UNPACKED: bool>(
    isa: I,
    int_acc: &mut IntAcc<I, R>,
    words: *const i32,
    inputs: *const i8,
    row_stride: usize,
) {
    let mut runs = *int_acc;
    for row in 0..R {
        runs[row] = [isa.begin_run(int_acc[row][0]), isa.begin_run(int_acc[row][1])];
    }
    // The compiler would keep a loop here, and with it the additions that start a run from zero.
    const { assert!(RUN == 4 * 8) };
    // SAFETY: the caller vouches for both ranges.
    unsafe {
        add_int4_word::<I, R, UNPACKED>(isa, &mut runs, words, inputs, row_stride, 0);
        add_int4_word::<I, R, UNPACKED>(isa, &mut runs, words, inputs, row_stride, 1);
        add_int4_word::<I, R, UNPACKED>(isa, &mut runs, words, inputs, row_stride, 2);
        add_int4_word::<I, R, UNPACKED>(isa, &mut runs, words, inputs, row_stride, 3);
    }
    for row in 0..R {
        int_acc[row] = [isa.end_run(int_acc[row][0], runs[row][0]), isa.end_run(int_acc[row][1], runs[row][1])];
    }
}

/// Accumulates the eight levels in one `word` of a run.
///
/// # Safety
/// As for [`add_int4_run`].
#[inline(always)]
unsafe fn add_int4_word<I: Isa, const R: usize, const UNPACKED: bool>(
    isa: I,
    runs: &mut IntAcc<I, R>,
    words: *const i32,
    inputs: *const i8,
    row_stride: usize,
    word: usize,
) {
    // SAFETY: the caller vouches for both ranges.
    unsafe {
        let left = load_nibbles::<I, UNPACKED>(isa, words, 2 * word);
        let right = load_nibbles::<I, UNPACKED>(isa, words, 2 * word + 1);
        for nibble in 0..2 {
            for row in 0..R {
                let four = inputs.add(row * row_stride + 8 * word + 4 * nibble).cast::<i32>().read_unaligned();
                runs[row] = isa.dot_nibbles(runs[row], [left[nibble], right[nibble]], isa.splat_int(four));
            }
        }
    }
}

/// Accumulates one run of int8 levels.
///
/// # Safety
/// As for [`add_int4_run`].
#[inline(always)]
unsafe fn add_int8_run<I: Isa, const R: usize>(
    isa: I,
    int_acc: &mut IntAcc<I, R>,
    words: *const i32,
    inputs: *const i8,
    row_stride: usize,
) {
    for word in 0..RUN / 4 {
        // SAFETY: the caller vouches for both ranges.
        unsafe {
            let left = isa.load_ints(words.add(2 * word * I::LANES));
            let right = isa.load_ints(words.add((2 * word + 1) * I::LANES));
            for row in 0..R {
                let broadcast = isa.splat_int(inputs.add(row * row_stride + 4 * word).cast::<i32>().read_unaligned());
                int_acc[row] =
                    [isa.dot_bytes(int_acc[row][0], left, broadcast), isa.dot_bytes(int_acc[row][1], right, broadcast)];
            }
        }
    }
}
