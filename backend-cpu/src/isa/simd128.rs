//! WebAssembly's 128-bit SIMD, two registers to a vector so that each broadcast input feeds sixteen outputs.
//!
//! Plain SIMD has no byte products and no fused multiply-add, so even and odd bytes are widened in place and meet in
//! 16-bit dot products. Relaxed SIMD has both. A module that uses it does not load in an engine that lacks it, so there
//! the npm package overwrites those instructions with traps, and runs only `Simd128<false>`.

use std::arch::wasm32::*;

use super::ops::Isa;

#[derive(Clone, Copy)]
pub struct Simd128<const RELAXED: bool>;

type Pair = [v128; 2];

/// Implements [`Isa`] methods that do the same to each register of their arguments.
macro_rules! halves {
    ($(fn $name:ident($($argument:ident),*) = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: Pair),*) -> Pair {
            [{ $(let $argument = $argument[0];)* $body }, { $(let $argument = $argument[1];)* $body }]
        }
    )*};
}

/// Implements [`Isa`] loads from how the `$half`-th four elements at `$from` load.
macro_rules! loads {
    ($(fn $name:ident($from:ident: $element:ty) = |$half:ident| $body:expr;)*) => {$(
        #[inline(always)]
        unsafe fn $name(self, $from: *const $element) -> Pair {
            // SAFETY: the caller vouches for eight elements, and wasm's loads take any alignment.
            unsafe { [{ let $half = 0; $body }, { let $half = 1; $body }] }
        }
    )*};
}

#[target_feature(enable = "relaxed-simd")]
fn with_relaxed_simd<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

/// Widens sign-extended f16. Moved into an f32's fields, each is 2¹¹² too small, subnormals included.
#[inline(always)]
fn widen_f16(halves: v128) -> v128 {
    let moved = v128_and(i32x4_shl(halves, 13), u32x4_splat(0x8FFF_E000));
    let scaled = f32x4_mul(moved, u32x4_splat(0x7780_0000));
    let not_finite = f32x4_ge(f32x4_abs(scaled), f32x4_splat(65536.0));
    v128_or(scaled, v128_and(not_finite, u32x4_splat(0x7F80_0000)))
}

#[inline(always)]
fn dot(acc: v128, levels: v128, inputs: v128) -> v128 {
    let even = i32x4_dot_i16x8(v128_and(levels, u16x8_splat(0xFF)), i16x8_shr(i16x8_shl(inputs, 8), 8));
    let odd = i32x4_dot_i16x8(u16x8_shr(levels, 8), i16x8_shr(inputs, 8));
    i32x4_add(acc, i32x4_add(even, odd))
}

#[inline(always)]
fn reduce(values: Pair, join: impl Fn(v128, v128) -> v128) -> f32 {
    let four = join(values[0], values[1]);
    let two = join(four, i32x4_shuffle::<2, 3, 2, 3>(four, four));
    f32x4_extract_lane::<0>(join(two, i32x4_shuffle::<1, 1, 1, 1>(two, two)))
}

impl<const RELAXED: bool> Simd128<RELAXED> {
    halves! {
        // The relaxed product is defined only if its second operand has seven bits, which nibbles do and bytes do not.
        fn add_nibbles(run, levels, inputs) =
            if RELAXED { i32x4_relaxed_dot_i8x16_i7x16_add(inputs, levels, run) } else { dot(run, levels, inputs) };
    }
}

impl<const RELAXED: bool> Isa for Simd128<RELAXED> {
    const NAME: &str = if RELAXED { "wasm-simd-relaxed" } else { "wasm-simd" };
    const LANES: usize = 8;
    const QUANTIZED_ROWS: usize = 2;
    const DENSE_ROWS: usize = 2;
    const BYTE_BIAS: i32 = 0;

    type Floats = Pair;
    type Ints = Pair;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        if RELAXED { with_relaxed_simd(kernel) } else { kernel() }
    }

    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

    loads! {
        fn load(from: f32) = |half| v128_load(from.add(4 * half).cast());
        fn load_f16(from: u16) = |half| widen_f16(i32x4_load_extend_i16x4(from.add(4 * half).cast()));
        fn load_bf16(from: u16) = |half| i32x4_shl(u32x4_load_extend_u16x4(from.add(4 * half)), 16);
        fn load_i8(from: i8) = |half| {
            let shorts = i16x8_extend_low_i8x16(v128_load32_zero(from.add(4 * half).cast()));
            f32x4_convert_i32x4(i32x4_extend_low_i16x8(shorts))
        };
        fn load_ints(from: i32) = |half| v128_load(from.add(4 * half).cast());
        fn load_bytes(from: u8) =
            |half| u32x4_extend_low_u16x8(u16x8_extend_low_u8x16(v128_load32_zero(from.add(4 * half).cast())));
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, values: Pair) {
        // SAFETY: the caller vouches for eight elements.
        unsafe { to.cast::<Pair>().write_unaligned(values) }
    }

    #[inline(always)]
    unsafe fn store_bytes(self, to: *mut i8, values: Pair) {
        let shorts = i16x8_narrow_i32x4(values[0], values[1]);
        // SAFETY: the caller vouches for eight elements.
        unsafe { v128_store64_lane::<0>(i8x16_narrow_i16x8(shorts, shorts), to.cast()) }
    }

    halves! {
        fn add(a, b) = f32x4_add(a, b);
        fn mul(a, b) = f32x4_mul(a, b);
        fn div(a, b) = f32x4_div(a, b);
        fn mul_add(a, b, c) = if RELAXED { f32x4_relaxed_madd(a, b, c) } else { f32x4_add(f32x4_mul(a, b), c) };
        fn max(a, b) = f32x4_pmax(b, a);
        fn min(a, b) = f32x4_pmin(b, a);

        fn round(values) = i32x4_trunc_sat_f32x4(f32x4_nearest(values));
        fn to_floats(values) = f32x4_convert_i32x4(values);
        fn exp2(powers) = i32x4_shl(i32x4_add(powers, i32x4_splat(127)), 23);
        fn add_ints(a, b) = i32x4_add(a, b);
        fn mul_shorts(a, b) = i32x4_dot_i16x8(a, b);

        fn begin_run(acc) = acc;
        fn dot_bytes(acc, levels, inputs) = dot(acc, levels, inputs);
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Pair {
        [f32x4_splat(value); 2]
    }

    #[inline(always)]
    fn splat_int(self, value: i32) -> Pair {
        [i32x4_splat(value); 2]
    }

    #[inline(always)]
    fn reduce_sum(self, values: Pair) -> f32 {
        reduce(values, |a, b| f32x4_add(a, b))
    }

    #[inline(always)]
    fn reduce_max(self, values: Pair) -> f32 {
        reduce(values, |a, b| f32x4_pmax(a, b))
    }

    #[inline(always)]
    fn nibbles(self, [left, right]: Pair) -> [Pair; 2] {
        let low = |bytes| v128_and(bytes, u8x16_splat(15));
        [[low(left), low(right)], [low(u16x8_shr(left, 4)), low(u16x8_shr(right, 4))]]
    }

    #[inline(always)]
    fn dot_nibbles(self, runs: [Pair; 2], levels: [Pair; 2], inputs: Pair) -> [Pair; 2] {
        [self.add_nibbles(runs[0], levels[0], inputs), self.add_nibbles(runs[1], levels[1], inputs)]
    }

    #[inline(always)]
    fn end_run(self, _acc: Pair, run: Pair) -> Pair {
        run
    }
}
