//! AVX-512. With VNNI, one instruction multiplies 64 pairs of bytes and adds them to 32-bit lanes. Without it, products
//! accumulate in 16-bit lanes, as they do in [`super::avx2`].

use std::arch::x86_64::*;

use super::ops::{Isa, intrinsics};

#[derive(Clone, Copy)]
pub struct Avx512<const VNNI: bool>(());

impl<const VNNI: bool> Avx512<VNNI> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && (!VNNI || is_x86_feature_detected!("avx512vnni"));
        present.then_some(Self(()))
    }
}

#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
fn enabled_with_vnni<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

#[target_feature(enable = "avx512f,avx512bw,avx512vl")]
fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

/// An optimization barrier against spills, like AVX2's `opaque`.
#[target_feature(enable = "avx512f")]
#[inline]
fn opaque(mut acc: __m512i) -> __m512i {
    // SAFETY: the assembly is empty.
    unsafe { std::arch::asm!("/* {0} */", inout(zmm_reg) acc, options(nomem, nostack, preserves_flags)) };
    acc
}

/// `_mm512_dpwssd_epi32`, which the compiler would split into a multiplication and an addition.
#[target_feature(enable = "avx512f,avx512vnni")]
#[inline]
fn dpwssd(mut acc: __m512i, a: __m512i, b: __m512i) -> __m512i {
    // SAFETY: the instruction is enabled here, and touches only these registers.
    unsafe {
        std::arch::asm!(
            "vpdpwssd {0}, {1}, {2}",
            inout(zmm_reg) acc,
            in(zmm_reg) a,
            in(zmm_reg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    acc
}

impl<const VNNI: bool> Isa for Avx512<VNNI> {
    const NAME: &str = if VNNI { "avx512-vnni" } else { "avx512" };
    const LANES: usize = 16;
    const QUANTIZED_ROWS: usize = 6;
    const DENSE_ROWS: usize = 6;
    const BYTE_BIAS: i32 = if VNNI { 0 } else { 128 };
    const ZERO_POWER: f32 = -200.0;
    const MULTIPLIES_SHORTS: bool = true;
    const HAS_VNNI: bool = VNNI;

    type Floats = __m512;
    type Ints = __m512i;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves that the features exist.
        unsafe { if VNNI { enabled_with_vnni(kernel) } else { enabled(kernel) } }
    }

    intrinsics! {
        fn prefetch(address: *const u8) = _mm_prefetch::<_MM_HINT_T0>(address.cast());

        unsafe fn load(from: *const f32) -> __m512 = _mm512_loadu_ps(from);
        unsafe fn load_f16(from: *const u16) -> __m512 = _mm512_cvtph_ps(_mm256_loadu_si256(from.cast()));
        unsafe fn load_bf16(from: *const u16) -> __m512 =
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()))));
        unsafe fn load_i8(from: *const i8) -> __m512 =
            _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast())));
        unsafe fn load_ints(from: *const i32) -> __m512i = _mm512_loadu_si512(from.cast());
        unsafe fn load_bytes(from: *const u8) -> __m512i = _mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast()));
        unsafe fn store(to: *mut f32, values: __m512) = _mm512_storeu_ps(to, values);
        unsafe fn store_bytes(to: *mut i8, values: __m512i) = _mm_storeu_si128(to.cast(), _mm512_cvtepi32_epi8(values));

        fn splat(value: f32) -> __m512 = _mm512_set1_ps(value);
        fn add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        fn mul(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        fn div(a: __m512, b: __m512) -> __m512 = _mm512_div_ps(a, b);
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        fn max(a: __m512, b: __m512) -> __m512 = _mm512_max_ps(a, b);
        fn min(a: __m512, b: __m512) -> __m512 = _mm512_min_ps(a, b);
        fn reduce_sum(values: __m512) -> f32 = _mm512_reduce_add_ps(values);
        fn reduce_max(values: __m512) -> f32 = _mm512_reduce_max_ps(values);

        fn round(values: __m512) -> __m512i = _mm512_cvtps_epi32(values);
        fn to_floats(values: __m512i) -> __m512 = _mm512_cvtepi32_ps(values);
        fn exp2(powers: __m512i) -> __m512 =
            _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_add_epi32(powers, _mm512_set1_epi32(127))));
        fn nearest(values: __m512) -> __m512 = _mm512_roundscale_ps::<_MM_FROUND_NO_EXC>(values);
        fn ldexp(values: __m512, powers: __m512) -> __m512 = _mm512_scalef_ps(values, powers);

        fn splat_int(value: i32) -> __m512i = _mm512_set1_epi32(value);
        fn add_ints(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi32(a, b);
        fn mul_shorts(a: __m512i, b: __m512i) -> __m512i = _mm512_madd_epi16(a, b);
        fn nibbles(bytes: __m512i) -> [__m512i; 2] = {
            let mask = _mm512_set1_epi8(15);
            [_mm512_and_si512(bytes, mask), _mm512_and_si512(_mm512_srli_epi16::<4>(bytes), mask)]
        };

        fn begin_run(acc: __m512i) -> __m512i = if VNNI { acc } else { _mm512_setzero_si512() };
        fn dot_nibbles(runs: [__m512i; 2], levels: [__m512i; 2], inputs: __m512i) -> [__m512i; 2] = if VNNI {
            [_mm512_dpbusd_epi32(runs[0], levels[0], inputs), _mm512_dpbusd_epi32(runs[1], levels[1], inputs)]
        } else {
            let left = opaque(_mm512_add_epi16(runs[0], _mm512_maddubs_epi16(levels[0], inputs)));
            [left, opaque(_mm512_add_epi16(runs[1], _mm512_maddubs_epi16(levels[1], inputs)))]
        };
        fn end_run(acc: __m512i, run: __m512i) -> __m512i =
            if VNNI { run } else { _mm512_add_epi32(acc, _mm512_madd_epi16(run, _mm512_set1_epi16(1))) };
        fn dot_bytes(acc: __m512i, levels: __m512i, inputs: __m512i) -> __m512i = if VNNI {
            _mm512_dpbusd_epi32(acc, levels, inputs)
        } else {
            let centred = _mm512_xor_si512(levels, _mm512_set1_epi8(i8::MIN));
            let signed = _mm512_mask_sub_epi8(inputs, _mm512_movepi8_mask(centred), _mm512_setzero_si512(), inputs);
            let pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(centred), signed);
            opaque(_mm512_add_epi32(acc, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1))))
        };

        fn dot_shorts(acc: [__m512i; 2], a: [__m512i; 2], b: __m512i) -> [__m512i; 2] = if VNNI {
            [dpwssd(acc[0], a[0], b), dpwssd(acc[1], a[1], b)]
        } else {
            let left = opaque(_mm512_add_epi32(acc[0], _mm512_madd_epi16(a[0], b)));
            [left, opaque(_mm512_add_epi32(acc[1], _mm512_madd_epi16(a[1], b)))]
        };
        fn through_f16(values: __m512) -> __m512 = _mm512_cvtph_ps(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values));
        fn join_shorts(low: __m512i, high: __m512i) -> __m512i =
            _mm512_mask_blend_epi16(0xAAAA_AAAA, low, _mm512_slli_epi32::<16>(high));
        fn join_bytes(low: __m512i, high: __m512i) -> __m512i =
            _mm512_mask_blend_epi8(0xAAAA_AAAA_AAAA_AAAA, low, _mm512_slli_epi16::<8>(high));
        unsafe fn store_ints(to: *mut i32, values: __m512i) = _mm512_storeu_si512(to.cast(), values);
    }
}
