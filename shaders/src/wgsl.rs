//! The WebGPU kernels. WGSL has no includes, so a module is a list of files.

/// The optional features that kernels use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Variant {
    /// `gemm` stages its tiles as f16.
    pub f16: bool,
    /// `gemv` reduces by subgroup shuffles.
    pub subgroups: bool,
}

impl Variant {
    /// Every variant, slowest first.
    pub const ALL: [Self; 4] = [
        Self { f16: false, subgroups: false },
        Self { f16: true, subgroups: false },
        Self { f16: false, subgroups: true },
        Self { f16: true, subgroups: true },
    ];

    /// The variant's name, as `--wgpu-kernels` takes it.
    pub fn name(self) -> &'static str {
        match (self.f16, self.subgroups) {
            (false, false) => "baseline",
            (true, false) => "f16",
            (false, true) => "subgroups",
            (true, true) => "f16-subgroups",
        }
    }
}

/// A shader module, named after the file with its entry points.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "each file says what it does")]
pub enum Module {
    Attention,
    Embed,
    Gather,
    Gemv,
    Gemm,
    Map,
    Pack,
    Probe,
    Rope,
    Screen,
    Sample,
}

macro_rules! files {
    ($($name:literal)+) => { concat!($(include_str!(concat!("../wgsl/", $name, ".wgsl"))),+) };
}

/// Browsers want subgroups enabled by name, and naga refuses that.
const ENABLE_SUBGROUPS: &str = if cfg!(target_arch = "wasm32") { "enable subgroups;\n" } else { "" };

impl Module {
    /// The module's whole source.
    pub fn source(self, variant: Variant) -> String {
        let lanes = if variant.subgroups {
            [ENABLE_SUBGROUPS, files!("variants/subgroups")]
        } else {
            ["", files!("variants/shared_memory")]
        };
        let tiles = if variant.f16 { ["enable f16;\n", files!("variants/f16")] } else { ["", files!("variants/f32")] };
        let step = files!("step");
        let matrix = files!("matrix");
        let weights = files!("weights");
        let matmul = files!("matmul");
        let cache = files!("cache");
        let reduce = files!("reduce");
        match self {
            Self::Attention => [step, cache, files!("attention")].concat(),
            Self::Embed => [step, matrix, weights, files!("embed")].concat(),
            Self::Gather => [step, files!("gather")].concat(),
            Self::Gemv => [&lanes.concat(), step, matrix, weights, matmul, files!("gemv")].concat(),
            Self::Gemm => [&tiles.concat(), step, matrix, weights, matmul, files!("gemm")].concat(),
            Self::Map => [step, reduce, files!("map")].concat(),
            Self::Pack => [matrix, files!("pack")].concat(),
            Self::Probe => lanes.concat() + files!("probe"),
            Self::Rope => [step, cache, reduce, files!("rope")].concat(),
            Self::Screen => [matrix, weights, files!("screen")].concat(),
            Self::Sample => [step, matrix, weights, reduce, files!("shortlist" "sample")].concat(),
        }
    }
}
