//! A case of the op suite, and how far from the reference it may be.

use super::rig::Rig;
use crate::backend::Precision;

pub struct Case {
    pub name: String,
    pub rig: Rig,
    /// The width of the rows that are compared.
    pub width: usize,
    pub tolerance: Tolerance,
}

/// The largest error that passes, by what a backend's matmuls round activations to.
#[derive(Clone, Copy)]
pub struct Tolerance {
    f32: f64,
    f16: f64,
    int8: f64,
}

impl Tolerance {
    /// For copies.
    pub const EXACT: Self = Self::always(0.0);
    /// Room for f32 sums in another order, and no more.
    pub const F32: Self = Self::always(1e-5);
    /// Rounding both operands to f16 costs about 3e-4, and SwiGLU or a softmax magnifies that.
    pub const MATMUL: Self = Self { f16: 2e-3, ..Self::F32 };
    /// A key that differs in its last f32 bit can round to the next f16 in the cache.
    pub const ATTENTION: Self = Self { f16: Self::MATMUL.f16, ..Self::always(5e-4) };
    /// A rotated key that differs in its last f32 bit can round to the next int8 level, or move its head's grid and a
    /// few levels with it. Rounding all of them otherwise, or not at all, costs more than this.
    pub const INT8_ATTENTION: Self = Self::always(3e-3);
    /// Rounding evenly spread activations to the nearest of ±127 steps costs 1 / 254, or 3.9e-3. Truncating doubles that.
    pub const ROUNDED_MATMUL: Self = Self { int8: 5e-3, ..Self::MATMUL };

    /// Rounding a SwiGLU's results, a few of which are far larger than the rest, costs several times as much.
    pub const EXPERTS: Self = Self { int8: 1.5e-2, ..Self::MATMUL };
    /// In blocks of 128 the largest is larger still: ideal rounding, with f64 sums, is 1.8e-2 to 2.5e-2 from exact.
    pub const EXPERTS_IN_LONG_BLOCKS: Self = Self { int8: 3e-2, ..Self::MATMUL };
    /// A state carries its f32 rounding from token to token, and chunks sum in another order.
    pub const DELTA_NET: Self = Self { f16: Self::MATMUL.f16, ..Self::always(5e-5) };

    const fn always(limit: f64) -> Self {
        Self { f32: limit, f16: limit, int8: limit }
    }

    pub fn limit(self, activations: Precision) -> f64 {
        match activations {
            Precision::F32 => self.f32,
            Precision::F16 => self.f16,
            Precision::Int8 => self.int8,
            Precision::F16OrInt8 => self.f16.max(self.int8),
        }
    }
}
