//! The WebGPU kernels. WGSL has no includes, so a module is a list of files.
//!
//! The host specialises a module by writing constants into its source. Safari 26 refuses pipelines with `override`s that
//! their entry point does not use, or that are computed from others.

mod variant;

pub use variant::Variant;

/// A shader module, named after the file with its entry points.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "each file says what it does")]
pub enum Module {
    Attention,
    DeltaChunked,
    DeltaRecurrent,
    Embed,
    Experts,
    Gather,
    Gemv,
    Gemm,
    Lora,
    Map,
    Pack,
    Probe,
    Rope,
    Screen,
    Sample,
    Shortlist,
}

/// The value of a constant that the host defines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Constant {
    /// A `u32`.
    Number(usize),
    /// A `bool`.
    Flag(bool),
}

impl From<usize> for Constant {
    fn from(number: usize) -> Self {
        Self::Number(number)
    }
}

impl From<bool> for Constant {
    fn from(flag: bool) -> Self {
        Self::Flag(flag)
    }
}

/// A module with its constants: one source for a compiler.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Shader {
    module: Module,
    variant: Variant,
    is_routed: bool,
    constants: Vec<(&'static str, Constant)>,
}

/// A file of `wgsl/`, as the build script left it.
macro_rules! wgsl {
    ($name:literal) => {
        include_str!(concat!(env!("OUT_DIR"), "/", $name, ".wgsl"))
    };
}

/// Browsers want subgroups enabled by name, and naga refuses that.
const ENABLE_SUBGROUPS: &str = if cfg!(target_arch = "wasm32") { "enable subgroups;\n" } else { "" };

impl Shader {
    /// With no optional feature and no constant yet.
    pub fn new(module: Module) -> Self {
        Self { module, variant: Variant::default(), is_routed: false, constants: Vec::new() }
    }

    /// Uses these features, where the module has a use for them.
    pub fn in_variant(self, variant: Variant) -> Self {
        Self { variant, ..self }
    }

    /// Whether a matmul takes its tiles from the routes to a stack of experts.
    pub fn routed(self, is_routed: bool) -> Self {
        Self { is_routed, ..self }
    }

    /// Defines a constant.
    pub fn with(mut self, name: &'static str, value: impl Into<Constant>) -> Self {
        self.constants.push((name, value.into()));
        self
    }

    /// The whole source.
    pub fn source(&self) -> String {
        let mut source = self.files().concat();
        for (name, value) in &self.constants {
            source += &match value {
                Constant::Number(number) => format!("const {name} = {number}u;\n"),
                Constant::Flag(flag) => format!("const {name} = {flag};\n"),
            };
        }
        source
    }

    fn files(&self) -> Vec<&'static str> {
        let Variant { f16, subgroups, dot4 } = self.variant;
        let (enable_lanes, lanes) =
            if subgroups { (ENABLE_SUBGROUPS, wgsl!("subgroups")) } else { ("", wgsl!("shared_memory")) };
        let (enable_tiles, tiles) = if f16 { ("enable f16;\n", wgsl!("f16")) } else { ("", wgsl!("f32")) };
        let [rounding, products] = if dot4 { [wgsl!("dot4"), wgsl!("dot4_gemv")] } else { ["", wgsl!("floats")] };
        let step = wgsl!("step");
        let matrix = wgsl!("matrix");
        let weights = wgsl!("weights");
        let routes = wgsl!("routes");
        let placing = if self.is_routed { [routes, wgsl!("expert_tiles")] } else { ["", wgsl!("dense_tiles")] };
        let matmul = |own: &[_]| [own, &[step, matrix, weights, wgsl!("matmul")], &placing].concat();
        let delta_net = wgsl!("delta_net");
        let cache = wgsl!("cache");
        let heads = wgsl!("heads");
        let reduce = wgsl!("reduce");
        let sampling = wgsl!("sampling");
        match self.module {
            Module::Attention => vec![step, cache, heads, wgsl!("attention")],
            Module::DeltaChunked => vec![step, delta_net, wgsl!("delta_chunked")],
            Module::DeltaRecurrent => vec![step, delta_net, wgsl!("delta_recurrent")],
            Module::Embed => vec![step, matrix, weights, wgsl!("embed")],
            Module::Experts => vec![step, reduce, routes, wgsl!("experts")],
            Module::Gather => vec![step, wgsl!("gather")],
            Module::Gemv => matmul(&[enable_lanes, lanes, rounding, products, wgsl!("gemv")]),
            Module::Gemm if dot4 => matmul(&[rounding, wgsl!("dot4_gemm")]),
            Module::Gemm => matmul(&[enable_tiles, tiles, wgsl!("gemm")]),
            Module::Lora => vec![step, matrix, weights, wgsl!("lora")],
            Module::Map => vec![step, reduce, wgsl!("map")],
            Module::Pack => vec![matrix, wgsl!("pack")],
            Module::Probe => vec![enable_lanes, lanes, wgsl!("probe")],
            Module::Rope => vec![step, cache, heads, wgsl!("rope")],
            Module::Screen => vec![matrix, weights, wgsl!("screen")],
            Module::Sample => vec![step, matrix, weights, sampling, wgsl!("rescore"), wgsl!("sample")],
            Module::Shortlist => vec![step, matrix, reduce, sampling, wgsl!("shortlist")],
        }
    }

    /// Defines what `matrix.wgsl` asks for. `group` is the inputs in a quantization group, if the weights have those.
    pub fn for_weights(self, bits: usize, is_bf16: bool, group: Option<usize>) -> Self {
        self.with("BITS", bits)
            .with("BF16", is_bf16)
            .with("LEVEL_OFFSET", level_offset(bits))
            .with("GROUP_K_BLOCKS", group.map_or(1, |group| group / K_BLOCK))
    }
}

/// Inputs in a k-block. Rows and matrices are padded to whole k-blocks.
pub const K_BLOCK: usize = 32;

/// What kernels add to a level of so many bits as they unpack it, and so what a stored zero point must include.
pub fn level_offset(bits: usize) -> usize {
    if bits == 4 { 16 } else { 256 }
}

#[test]
fn no_shader_has_an_override() {
    let folders = ["wgsl", "wgsl/variants"].map(|folder| std::fs::read_dir(folder).unwrap());
    let files =
        Vec::from_iter(folders.into_iter().flatten().map(|entry| entry.unwrap().path()).filter(|path| path.is_file()));
    assert!(files.len() > 20);
    for file in files {
        assert!(!std::fs::read_to_string(&file).unwrap().contains("override"), "{}", file.display());
    }
}
