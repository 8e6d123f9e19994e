//! The sets of optional features that the kernels are built for.

/// The optional features that kernels use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Variant {
    /// `gemm` stages its tiles as f16, unless it multiplies with `dot4`.
    pub f16: bool,
    /// `gemv` reduces by subgroup shuffles.
    pub subgroups: bool,
    /// Matmuls round activations to int8, and multiply quantized weights with `dot4I8Packed`.
    pub dot4: bool,
}

impl Variant {
    /// Every variant, slowest first.
    pub const ALL: [Self; 8] = [
        Self { f16: false, subgroups: false, dot4: false },
        Self { f16: true, subgroups: false, dot4: false },
        Self { f16: false, subgroups: true, dot4: false },
        Self { f16: true, subgroups: true, dot4: false },
        Self { f16: false, subgroups: false, dot4: true },
        Self { f16: true, subgroups: false, dot4: true },
        Self { f16: false, subgroups: true, dot4: true },
        Self { f16: true, subgroups: true, dot4: true },
    ];

    /// The variant's name, as `--wgpu-kernels` takes it.
    pub fn name(self) -> &'static str {
        match (self.f16, self.subgroups, self.dot4) {
            (false, false, false) => "baseline",
            (true, false, false) => "f16",
            (false, true, false) => "subgroups",
            (true, true, false) => "f16-subgroups",
            (false, false, true) => "dot4",
            (true, false, true) => "f16-dot4",
            (false, true, true) => "subgroups-dot4",
            (true, true, true) => "f16-subgroups-dot4",
        }
    }
}
