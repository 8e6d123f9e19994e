//! NEON with the dot-product extension. `sdot` adds four products of signed bytes into each 32-bit lane, so a run needs
//! no narrow form. Nibbles are valid signed bytes as they are; 8-bit levels are centred first.
//!
//! Six rows take 12 of the 32 registers for a k-block's integer accumulators, and 12 for the f32 ones.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::ops::{Isa, intrinsics};

#[derive(Clone, Copy)]
pub struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

#[target_feature(enable = "neon,dotprod")]
fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

/// `vdotq_s32`, which stable Rust lacks.
#[target_feature(enable = "neon,dotprod")]
#[inline]
fn sdot(mut acc: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction is enabled here, and touches only these registers.
    unsafe {
        asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
            inout(vreg) acc,
            in(vreg) a,
            in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    acc
}

impl Isa for Neon {
    const NAME: &str = "neon";
    const LANES: usize = 4;
    const QUANTIZED_ROWS: usize = 6;
    const DENSE_ROWS: usize = 6;
    const BYTE_BIAS: i32 = 128;

    type Floats = float32x4_t;
    type Ints = int32x4_t;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves that the features exist.
        unsafe { enabled(kernel) }
    }

    intrinsics! {
        fn prefetch(address: *const u8) =
            asm!("prfm pldl1keep, [{0}]", in(reg) address, options(readonly, nostack, preserves_flags));

        unsafe fn load(from: *const f32) -> float32x4_t = vld1q_f32(from);
        unsafe fn load_f16(from: *const u16) -> float32x4_t = vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
        unsafe fn load_bf16(from: *const u16) -> float32x4_t = vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(from)));
        unsafe fn load_i8(from: *const i8) -> float32x4_t = {
            let bytes = vcreate_s8(from.cast::<u32>().read_unaligned().into());
            vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(bytes))))
        };
        unsafe fn load_ints(from: *const i32) -> int32x4_t = vld1q_s32(from);
        unsafe fn load_bytes(from: *const u8) -> int32x4_t = {
            let bytes = vcreate_u8(from.cast::<u32>().read_unaligned().into());
            vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(vmovl_u8(bytes))))
        };
        unsafe fn store(to: *mut f32, values: float32x4_t) = vst1q_f32(to, values);
        unsafe fn store_bytes(to: *mut i8, values: int32x4_t) = {
            let shorts = vmovn_s32(values);
            let bytes = vmovn_s16(vcombine_s16(shorts, shorts));
            to.cast::<i32>().write_unaligned(vget_lane_s32::<0>(vreinterpret_s32_s8(bytes)))
        };

        fn splat(value: f32) -> float32x4_t = vdupq_n_f32(value);
        fn add(a: float32x4_t, b: float32x4_t) -> float32x4_t = vaddq_f32(a, b);
        fn mul(a: float32x4_t, b: float32x4_t) -> float32x4_t = vmulq_f32(a, b);
        fn div(a: float32x4_t, b: float32x4_t) -> float32x4_t = vdivq_f32(a, b);
        fn mul_add(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t = vfmaq_f32(c, a, b);
        // Neither `fmax` nor `fmaxnm` gives `b` for a NaN on both sides.
        fn max(a: float32x4_t, b: float32x4_t) -> float32x4_t = vbslq_f32(vcgtq_f32(a, b), a, b);
        fn min(a: float32x4_t, b: float32x4_t) -> float32x4_t = vbslq_f32(vcltq_f32(a, b), a, b);
        fn reduce_sum(values: float32x4_t) -> f32 = vaddvq_f32(values);
        fn reduce_max(values: float32x4_t) -> f32 = vmaxnmvq_f32(values);

        fn round(values: float32x4_t) -> int32x4_t = vcvtnq_s32_f32(values);
        fn to_floats(values: int32x4_t) -> float32x4_t = vcvtq_f32_s32(values);
        fn exp2(powers: int32x4_t) -> float32x4_t =
            vreinterpretq_f32_s32(vshlq_n_s32::<23>(vaddq_s32(powers, vdupq_n_s32(127))));

        fn splat_int(value: i32) -> int32x4_t = vdupq_n_s32(value);
        fn add_ints(a: int32x4_t, b: int32x4_t) -> int32x4_t = vaddq_s32(a, b);
        fn mul_shorts(a: int32x4_t, b: int32x4_t) -> int32x4_t = vmull_s16(vmovn_s32(a), vmovn_s32(b));
        fn nibbles(bytes: int32x4_t) -> [int32x4_t; 2] = {
            let bytes = vreinterpretq_u8_s32(bytes);
            [vreinterpretq_s32_u8(vandq_u8(bytes, vdupq_n_u8(15))), vreinterpretq_s32_u8(vshrq_n_u8::<4>(bytes))]
        };

        fn dot_nibbles(runs: [int32x4_t; 2], levels: [int32x4_t; 2], inputs: int32x4_t) -> [int32x4_t; 2] =
            [sdot(runs[0], levels[0], inputs), sdot(runs[1], levels[1], inputs)];
        fn dot_bytes(acc: int32x4_t, levels: int32x4_t, inputs: int32x4_t) -> int32x4_t =
            sdot(acc, veorq_s32(levels, vreinterpretq_s32_s8(vdupq_n_s8(i8::MIN))), inputs);
    }

    #[inline(always)]
    fn begin_run(self, acc: int32x4_t) -> int32x4_t {
        acc
    }

    #[inline(always)]
    fn end_run(self, _acc: int32x4_t, run: int32x4_t) -> int32x4_t {
        run
    }
}
