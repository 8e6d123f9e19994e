//! Arrays of `N` lanes in plain Rust, which the compiler vectorizes as far as the target allows.

use bytemuck::{cast_slice, cast_slice_mut};

use super::ops::Isa;

#[derive(Clone, Copy)]
pub struct Portable<const N: usize>;

/// Like `std::array::from_fn`, which is not always inlined.
#[inline(always)]
fn from_fn<T: Copy + Default, const N: usize>(lane: impl Fn(usize) -> T) -> [T; N] {
    let mut lanes = [T::default(); N];
    for (at, slot) in lanes.iter_mut().enumerate() {
        *slot = lane(at);
    }
    lanes
}

/// Implements [`Isa`] methods lane by lane. `at` is the lane's index.
macro_rules! lanewise {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $lane:ty = |$at:pat_param| $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> [$lane; N] {
            from_fn(|$at| $body)
        }
    )*};
}

/// Implements [`Isa`] loads from how one element widens.
macro_rules! loads {
    ($(fn $name:ident($element:ty) -> $lane:ty = $widen:expr;)*) => {$(
        #[inline(always)]
        unsafe fn $name(self, from: *const $element) -> [$lane; N] {
            // SAFETY: the caller vouches for `N` elements.
            let elements = unsafe { from.cast::<[$element; N]>().read_unaligned() };
            from_fn(|at| $widen(elements[at]))
        }
    )*};
}

/// As on AVX2, a run is kept in 16-bit halves: every vector unit can multiply those.
#[inline(always)]
fn add_in_halves<const N: usize>(mut run: [i32; N], levels: [i32; N], inputs: [i32; N]) -> [i32; N] {
    let [even, odd] = byte_products(levels, inputs);
    let sums = cast_slice_mut::<_, i16>(&mut run);
    let even = halves(&even);
    let odd = halves(&odd);
    for at in 0..2 * N {
        sums[at] = sums[at].wrapping_add(even[at]).wrapping_add(odd[at]);
    }
    run
}

impl<const N: usize> Isa for Portable<N> {
    const NAME: &str = "portable";
    const LANES: usize = N;
    // At 16 lanes these are AVX-512's tiles, which tests rely on.
    const QUANTIZED_ROWS: usize = if N == 16 { 6 } else { 2 };
    const DENSE_ROWS: usize = if N == 16 { 6 } else { 2 };
    const BYTE_BIAS: i32 = 0;

    type Floats = [f32; N];
    type Ints = [i32; N];

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

    loads! {
        fn load(f32) -> f32 = f32::from;
        fn load_f16(u16) -> f32 = widen_f16;
        fn load_bf16(u16) -> f32 = |bits| f32::from_bits(u32::from(bits) << 16);
        fn load_i8(i8) -> f32 = f32::from;
        fn load_ints(i32) -> i32 = i32::from;
        fn load_bytes(u8) -> i32 = i32::from;
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, values: [f32; N]) {
        // SAFETY: the caller vouches for `N` elements.
        unsafe { to.cast::<[f32; N]>().write_unaligned(values) }
    }

    #[inline(always)]
    unsafe fn store_bytes(self, to: *mut i8, values: [i32; N]) {
        // SAFETY: the caller vouches for `N` elements.
        unsafe { to.cast::<[i8; N]>().write(from_fn(|at| values[at] as i8)) }
    }

    lanewise! {
        fn splat(value: f32) -> f32 = |_| value;
        fn add(a: [f32; N], b: [f32; N]) -> f32 = |at| a[at] + b[at];
        fn mul(a: [f32; N], b: [f32; N]) -> f32 = |at| a[at] * b[at];
        fn div(a: [f32; N], b: [f32; N]) -> f32 = |at| a[at] / b[at];
        fn mul_add(a: [f32; N], b: [f32; N], c: [f32; N]) -> f32 = |at| a[at] * b[at] + c[at];
        fn max(a: [f32; N], b: [f32; N]) -> f32 = |at| if a[at] > b[at] { a[at] } else { b[at] };
        fn min(a: [f32; N], b: [f32; N]) -> f32 = |at| if a[at] < b[at] { a[at] } else { b[at] };

        fn round(values: [f32; N]) -> i32 = |at| round(values[at]);
        fn to_floats(values: [i32; N]) -> f32 = |at| values[at] as f32;
        fn exp2(powers: [i32; N]) -> f32 = |at| f32::from_bits((powers[at].wrapping_add(127) as u32) << 23);

        fn splat_int(value: i32) -> i32 = |_| value;
        fn add_ints(a: [i32; N], b: [i32; N]) -> i32 = |at| a[at].wrapping_add(b[at]);
        fn mul_shorts(a: [i32; N], b: [i32; N]) -> i32 = |at| i32::from(a[at] as i16) * i32::from(b[at] as i16);
        fn begin_run(_acc: [i32; N]) -> i32 = |_| 0;
        fn end_run(acc: [i32; N], run: [i32; N]) -> i32 = |at| acc[at].wrapping_add(sum_of_halves(run[at]));
    }

    #[inline(always)]
    fn dot_nibbles(self, runs: [[i32; N]; 2], levels: [[i32; N]; 2], inputs: [i32; N]) -> [[i32; N]; 2] {
        [add_in_halves(runs[0], levels[0], inputs), add_in_halves(runs[1], levels[1], inputs)]
    }

    #[inline(always)]
    fn dot_bytes(self, acc: [i32; N], levels: [i32; N], inputs: [i32; N]) -> [i32; N] {
        let [even, odd] = byte_products(levels, inputs);
        self.end_run(self.end_run(acc, even), odd)
    }

    #[inline(always)]
    fn reduce_sum(self, values: [f32; N]) -> f32 {
        values.into_iter().sum()
    }

    #[inline(always)]
    fn reduce_max(self, values: [f32; N]) -> f32 {
        values.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    #[inline(always)]
    fn nibbles(self, bytes: [i32; N]) -> [[i32; N]; 2] {
        [from_fn(|at| bytes[at] & 0x0F0F_0F0F), from_fn(|at| (bytes[at] >> 4) & 0x0F0F_0F0F)]
    }
}

#[inline(always)]
fn halves(lanes: &[i32]) -> &[i16] {
    cast_slice(lanes)
}

#[inline(always)]
fn sum_of_halves(lane: i32) -> i32 {
    (lane >> 16) + i32::from(lane as i16)
}

/// The 16-bit products of unsigned `levels` and signed `inputs`: those of the even bytes, and those of the odd.
#[inline(always)]
fn byte_products<const N: usize>(levels: [i32; N], inputs: [i32; N]) -> [[i32; N]; 2] {
    let levels = halves(&levels);
    let inputs = halves(&inputs);
    let mut even = [0; N];
    let mut odd = [0; N];
    for at in 0..2 * N {
        cast_slice_mut::<_, i16>(&mut even)[at] = (levels[at] & 0xFF).wrapping_mul(inputs[at] << 8 >> 8);
        cast_slice_mut::<_, i16>(&mut odd)[at] = (levels[at] >> 8 & 0xFF).wrapping_mul(inputs[at] >> 8);
    }
    [even, odd]
}

/// Adding 1.5 × 2²³ leaves a small number's nearest integer in the low bits. Unlike the library call, it vectorizes.
#[inline(always)]
fn round(value: f32) -> i32 {
    const SHIFTER: f32 = 12_582_912.0;
    (value + SHIFTER).to_bits().wrapping_sub(SHIFTER.to_bits()).cast_signed()
}

/// Moves the fields into place and rebiases the exponent by a multiplication, which also handles subnormals.
#[inline(always)]
fn widen_f16(bits: u16) -> f32 {
    let sign = u32::from(bits & 0x8000) << 16;
    let magnitude = u32::from(bits & 0x7FFF) << 13;
    let not_finite = if bits & 0x7C00 == 0x7C00 { f32::INFINITY.to_bits() } else { 0 };
    f32::from_bits((f32::from_bits(magnitude) * f32::from_bits((127 + 112) << 23)).to_bits() | not_finite | sign)
}

#[test]
fn every_f16_widens_as_the_half_crate_widens_it() {
    for bits in 0..=u16::MAX {
        let ours = widen_f16(bits);
        let theirs = half::f16::from_bits(bits).to_f32();
        assert!(ours.to_bits() == theirs.to_bits() || ours.is_nan() && theirs.is_nan(), "{bits:#x}");
    }
}
