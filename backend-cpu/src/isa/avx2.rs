//! AVX2 with FMA and F16C. It has no byte dot product, so nibble products accumulate in 16-bit lanes and are widened
//! once per run: eight pairs of 15 × 127 come to 30,480, which just fits.

use std::arch::asm;
use std::arch::x86_64::*;

use super::ops::{Isa, intrinsics};

#[derive(Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c"))
            .then_some(Self(()))
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

/// An optimization barrier that returns `acc`. Without it, the compiler reorders a tile's integer additions so that all
/// the products are live at once, and spills them.
#[target_feature(enable = "avx2")]
#[inline]
fn opaque(mut acc: __m256i) -> __m256i {
    // SAFETY: the assembly is empty.
    unsafe { asm!("/* {0} */", inout(ymm_reg) acc, options(nomem, nostack, preserves_flags)) };
    acc
}

/// [`opaque`] for two vectors. It puts two products ahead of their two additions, an order that Zen 3 runs faster.
#[target_feature(enable = "avx2")]
#[inline]
fn opaque_pair(mut left: __m256i, mut right: __m256i) -> [__m256i; 2] {
    // SAFETY: the assembly is empty.
    unsafe {
        asm!("/* {0} {1} */", inout(ymm_reg) left, inout(ymm_reg) right, options(nomem, nostack, preserves_flags));
    }
    [left, right]
}

impl Isa for Avx2 {
    const NAME: &str = "avx2";
    const LANES: usize = 8;
    const QUANTIZED_ROWS: usize = 4;
    const DENSE_ROWS: usize = 3;
    const BYTE_BIAS: i32 = 128;
    const MULTIPLIES_SHORTS: bool = true;
    const UNPACKS_PANELS: bool = true;

    type Floats = __m256;
    type Ints = __m256i;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves that the features exist.
        unsafe { enabled(kernel) }
    }

    intrinsics! {
        fn prefetch(address: *const u8) = _mm_prefetch::<_MM_HINT_T0>(address.cast());

        unsafe fn load(from: *const f32) -> __m256 = _mm256_loadu_ps(from);
        unsafe fn load_f16(from: *const u16) -> __m256 = _mm256_cvtph_ps(_mm_loadu_si128(from.cast()));
        unsafe fn load_bf16(from: *const u16) -> __m256 =
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()))));
        unsafe fn load_i8(from: *const i8) -> __m256 =
            _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast())));
        unsafe fn load_ints(from: *const i32) -> __m256i = _mm256_loadu_si256(from.cast());
        unsafe fn load_bytes(from: *const u8) -> __m256i = _mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast()));
        unsafe fn store(to: *mut f32, values: __m256) = _mm256_storeu_ps(to, values);
        unsafe fn store_bytes(to: *mut i8, values: __m256i) = {
            let shorts = _mm_packs_epi32(_mm256_castsi256_si128(values), _mm256_extracti128_si256::<1>(values));
            _mm_storel_epi64(to.cast(), _mm_packs_epi16(shorts, shorts))
        };

        fn splat(value: f32) -> __m256 = _mm256_set1_ps(value);
        fn add(a: __m256, b: __m256) -> __m256 = _mm256_add_ps(a, b);
        fn mul(a: __m256, b: __m256) -> __m256 = _mm256_mul_ps(a, b);
        fn div(a: __m256, b: __m256) -> __m256 = _mm256_div_ps(a, b);
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 = _mm256_fmadd_ps(a, b, c);
        fn max(a: __m256, b: __m256) -> __m256 = _mm256_max_ps(a, b);
        fn min(a: __m256, b: __m256) -> __m256 = _mm256_min_ps(a, b);
        fn reduce_sum(values: __m256) -> f32 = {
            let four = _mm_add_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps::<1>(values));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        };
        fn reduce_max(values: __m256) -> f32 = {
            let four = _mm_max_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps::<1>(values));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        };

        fn round(values: __m256) -> __m256i = _mm256_cvtps_epi32(values);
        fn to_floats(values: __m256i) -> __m256 = _mm256_cvtepi32_ps(values);
        fn exp2(powers: __m256i) -> __m256 =
            _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_add_epi32(powers, _mm256_set1_epi32(127))));
        fn nearest(values: __m256) -> __m256 = _mm256_round_ps::<_MM_FROUND_NO_EXC>(values);

        fn splat_int(value: i32) -> __m256i = _mm256_set1_epi32(value);
        fn add_ints(a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi32(a, b);
        fn mul_shorts(a: __m256i, b: __m256i) -> __m256i = _mm256_madd_epi16(a, b);
        fn nibbles(bytes: __m256i) -> [__m256i; 2] = {
            let mask = _mm256_set1_epi8(15);
            [_mm256_and_si256(bytes, mask), _mm256_and_si256(_mm256_srli_epi16::<4>(bytes), mask)]
        };

        fn begin_run(_acc: __m256i) -> __m256i = _mm256_setzero_si256();
        fn dot_nibbles(runs: [__m256i; 2], levels: [__m256i; 2], inputs: __m256i) -> [__m256i; 2] = {
            let products = opaque_pair(_mm256_maddubs_epi16(levels[0], inputs), _mm256_maddubs_epi16(levels[1], inputs));
            opaque_pair(_mm256_add_epi16(runs[0], products[0]), _mm256_add_epi16(runs[1], products[1]))
        };
        fn end_run(acc: __m256i, run: __m256i) -> __m256i =
            _mm256_add_epi32(acc, _mm256_madd_epi16(run, _mm256_set1_epi16(1)));
        // A pair of 255 × 127 would saturate 16 bits, so levels are centred and their signs move to the inputs.
        fn dot_bytes(acc: __m256i, levels: __m256i, inputs: __m256i) -> __m256i = {
            let centred = _mm256_xor_si256(levels, _mm256_set1_epi8(i8::MIN));
            let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(centred), _mm256_sign_epi8(inputs, centred));
            opaque(_mm256_add_epi32(acc, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))))
        };

        fn dot_shorts(acc: [__m256i; 2], a: [__m256i; 2], b: __m256i) -> [__m256i; 2] = {
            let products = opaque_pair(_mm256_madd_epi16(a[0], b), _mm256_madd_epi16(a[1], b));
            opaque_pair(_mm256_add_epi32(acc[0], products[0]), _mm256_add_epi32(acc[1], products[1]))
        };
        fn through_f16(values: __m256) -> __m256 = _mm256_cvtph_ps(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values));
        fn join_shorts(low: __m256i, high: __m256i) -> __m256i =
            _mm256_blend_epi16::<0xAA>(low, _mm256_slli_epi32::<16>(high));
        unsafe fn store_ints(to: *mut i32, values: __m256i) = _mm256_storeu_si256(to.cast(), values);
    }
}
