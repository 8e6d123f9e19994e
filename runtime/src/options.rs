//! What a caller can ask for. Every default is what the model's own files say.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use halfbyte_core::kv::KvFormat;

/// How to load a model. Start from `default()` and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LoadOptions {
    /// Where the model runs.
    pub backend: Backend,
    /// The WebGPU adapter: its number in `halfbyte doctor`'s list, or part of its name. By default the most promising.
    pub device: Option<String>,
    /// CPU threads. By default, one for each core that this process may use.
    pub threads: Option<NonZeroUsize>,
    /// Devices to split the model over, at most one for each query head. By default one.
    pub tensor_parallel: Option<NonZeroUsize>,
    /// The most tokens in a prompt and its answer. By default the model's own context, or as much as memory allows.
    pub session_len: Option<NonZeroUsize>,
    /// Rounds a dense model's layers as they load.
    pub quantize: Option<Quantize>,
    /// Rounds a dense vision tower to int8 as it loads, which halves its memory, and speeds it up on a CPU with VNNI.
    pub int8_vision: bool,
    /// The most pixels that the model sees of an image. By default its own limit, or as many as memory allows.
    pub max_pixels: Option<NonZeroUsize>,
    /// Rounds the embedding and the head to int8 as they load. Only WebGPU does; other backends give a notice.
    #[doc(hidden)]
    pub int8_embedding: bool,
    /// How keys and values are kept.
    pub kv_cache: KvCache,
    /// LoRA adapters that a request may choose from: each one's name, and the folder that PEFT saved it in.
    pub adapters: Vec<(String, PathBuf)>,
    /// Drafts tokens for the model to verify, wherever that pays. It changes only the speed.
    pub drafter: Option<Drafter>,
    /// Switches off speculation, by prompt lookup or by a drafter. It changes only the speed.
    pub no_speculation: bool,
    #[doc(hidden)]
    pub cpu_kernels: Option<halfbyte_cpu::Kernels>,
    #[doc(hidden)]
    pub wgpu_kernels: Option<halfbyte_shaders::wgsl::Variant>,
    /// The format that the tensors must have, by lmdeploy's name for it.
    #[doc(hidden)]
    pub model_format: Option<String>,
    /// Turns CUDA graphs off.
    #[doc(hidden)]
    pub eager: bool,
}

impl LoadOptions {
    pub(crate) fn ranks(&self) -> usize {
        self.tensor_parallel.map_or(1, usize::from)
    }

    #[doc(hidden)]
    pub fn kv_format(&self) -> KvFormat {
        match self.kv_cache {
            KvCache::F16 => KvFormat::F16,
            KvCache::Int8 => KvFormat::Int8,
        }
    }
}

/// Where a model runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// CUDA if there is a card that it can use, or else WebGPU if there is a real GPU, or else the CPU.
    #[default]
    Auto,
    /// Tensor-core kernels on NVIDIA cards, from the first that is visible. Needs the `cuda` feature.
    Cuda,
    /// WebGPU kernels, through Vulkan, Metal or DX12. Needs the `wgpu` feature.
    Wgpu,
    /// SIMD kernels on the processor.
    Cpu,
    /// Slow scalar code that defines the right answer.
    Reference,
}

/// What drafts tokens, beside prompt lookup.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Drafter {
    /// A smaller model with the same tokenizer: a folder, or a hub id.
    Model(PathBuf),
    /// The multi-token prediction head in the model's own folder, as Qwen3.5 has.
    Mtp,
}

/// How the KV cache stores keys and values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum KvCache {
    /// 16-bit floats.
    #[default]
    F16,
    /// 8-bit integers, scaled for each token and head. Nearly twice the tokens fit, and logits move a little.
    Int8,
}

/// What to round a dense model's layers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quantize {
    /// The fastest, but measurably worse than an AWQ checkpoint of the same model.
    Int4,
    /// Close to lossless.
    Int8,
}
