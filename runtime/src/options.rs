//! What a caller can ask for. Every default is what the model's own files say.

use std::num::NonZeroUsize;

use halfbyte_core::engine::Sampling;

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
    /// The most tokens in a prompt and its answer. By default the model's own context, or as much as memory allows.
    pub session_len: Option<NonZeroUsize>,
    /// Rounds a dense model's layers as they load.
    pub quantize: Option<Quantize>,
    #[doc(hidden)]
    pub cpu_kernels: Option<halfbyte_cpu::Kernels>,
    #[doc(hidden)]
    pub wgpu_kernels: Option<halfbyte_wgpu::Variant>,
    /// The format that the tensors must have, by lmdeploy's name for it.
    #[doc(hidden)]
    pub model_format: Option<String>,
}

/// Where a model runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// CUDA if there is a card that it can use, or else WebGPU if there is a real GPU, or else the CPU.
    #[default]
    Auto,
    /// Tensor-core kernels on the first visible NVIDIA card.
    Cuda,
    /// WebGPU kernels, through Vulkan, Metal or DX12.
    Wgpu,
    /// SIMD kernels on the processor.
    Cpu,
    /// Slow scalar code that defines the right answer.
    Reference,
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

/// What loading has to tell the user. The library itself prints nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Report<'a> {
    /// A file is downloading. Files come one at a time, and those already cached are not reported.
    Progress {
        /// The file's name in the repository.
        file: &'a str,
        /// Bytes on disk. Starts above zero on a resume, and falls back if the file has to start over.
        done: u64,
        /// The file's size in bytes.
        total: u64,
    },
    /// One line that explains a wait, or a choice made on the user's behalf.
    Notice(&'a str),
}

/// How to answer. Start from `default()` and set fields; `None` follows the model's `generation_config.json`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// The most tokens in the answer. By default it may run to the end of the context.
    pub max_tokens: Option<usize>,
    /// 0 always takes the best token. For a model that is greedy by default, any of the next three makes this 1.
    pub temperature: Option<f32>,
    /// Keeps this many of the best tokens. 0 keeps all.
    pub top_k: Option<usize>,
    /// Keeps the fewest best tokens whose probabilities reach this sum.
    pub top_p: Option<f32>,
    /// Drops tokens less than this share as likely as the best.
    pub min_p: Option<f32>,
    /// Divides the logits of tokens in the prompt or the answer. 1 is off.
    pub repetition_penalty: Option<f32>,
    /// Subtracted once from the logits of tokens in the answer. From -2 to 2.
    pub presence_penalty: Option<f32>,
    /// Subtracted for each time that a token is in the answer. From -2 to 2.
    pub frequency_penalty: Option<f32>,
    /// The same seed gives the same answer. By default each answer gets a new one.
    pub seed: Option<u64>,
    /// The answer ends before the first of these strings.
    pub stop: Vec<String>,
    /// Goes on past the model's end tokens.
    pub ignore_eos: bool,
}

impl GenerateOptions {
    #[doc(hidden)]
    pub fn sampling(&self, defaults: Sampling) -> Sampling {
        use std::hash::BuildHasher;

        let truncates = self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some();
        let usual_temperature = if truncates && defaults.temperature == 0.0 { 1.0 } else { defaults.temperature };
        Sampling {
            temperature: self.temperature.unwrap_or(usual_temperature),
            top_k: self.top_k.unwrap_or(defaults.top_k),
            top_p: self.top_p.unwrap_or(defaults.top_p),
            min_p: self.min_p.unwrap_or(defaults.min_p),
            repetition_penalty: self.repetition_penalty.unwrap_or(defaults.repetition_penalty),
            presence_penalty: self.presence_penalty.unwrap_or(defaults.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(defaults.frequency_penalty),
            seed: self.seed.unwrap_or_else(|| std::hash::RandomState::new().hash_one(())),
        }
    }
}
