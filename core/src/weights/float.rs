//! Arrays of f32, f16 or bf16, kept as the little-endian bytes that files hold.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// A floating-point type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Float {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an f32.
    Bf16,
}

impl Float {
    /// The size of one number.
    pub fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }
}

impl std::fmt::Display for Float {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
        })
    }
}

/// An array of floats.
#[derive(Clone, Debug)]
pub struct Floats {
    /// Their type.
    pub float: Float,
    /// Their little-endian bytes, at any alignment.
    pub bytes: Vec<u8>,
}

impl Floats {
    /// Rounds `values` to `float`.
    pub fn from_f32(float: Float, values: &[f32]) -> Self {
        let bytes = match float {
            Float::F32 => bytemuck::cast_slice(values).to_vec(),
            Float::F16 => values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect(),
            Float::Bf16 => values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()).collect(),
        };
        Self { float, bytes }
    }

    /// Widens every number, which is exact.
    pub fn to_f32(&self) -> Vec<f32> {
        match self.float {
            Float::F32 => bytemuck::pod_collect_to_vec(&self.bytes),
            Float::F16 => bytemuck::pod_collect_to_vec::<u8, f16>(&self.bytes).to_f32_vec(),
            Float::Bf16 => {
                self.bytes.as_chunks().0.iter().map(|&[low, high]| f32::from_le_bytes([0, 0, low, high])).collect()
            }
        }
    }

    /// Whether there is no NaN and no infinity. It folds with no early exit, so that it vectorizes.
    pub fn all_finite(&self) -> bool {
        let halves_below = |infinity: u16| {
            let magnitudes = self.bytes.as_chunks().0.iter().map(|&bytes| i16::from_le_bytes(bytes) & i16::MAX);
            magnitudes.fold(0, i16::max) < infinity.cast_signed()
        };
        match self.float {
            Float::F32 => self.bytes.as_chunks().0.iter().fold(true, |all, &x| all & f32::from_le_bytes(x).is_finite()),
            Float::F16 => halves_below(f16::INFINITY.to_bits()),
            Float::Bf16 => halves_below(bf16::INFINITY.to_bits()),
        }
    }
}
