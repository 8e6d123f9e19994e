//! The tiny checkpoints in `tests/checkpoints`.

use std::path::{Path, PathBuf};

use halfbyte::internal::{Compiled, Fetch, Folder, Workload, compile};
use halfbyte::{Backend, LoadOptions};

/// Qwen2, Qwen3 and Llama, dense and in AWQ. Slow tests run only these.
pub const BASIC_SET: [&str; 7] =
    ["qwen2-awq", "qwen2-awq-odd", "qwen2-awq-overflow", "qwen3-awq", "llama3-bf16", "qwen2-yarn-f32", "qwen2-f16"];
/// Qwen2 in the other weight formats.
pub const OTHER_FORMATS: [&str; 5] = ["qwen2-w8a16", "qwen2-w4a16", "qwen2-gptq-int4", "qwen2-gptq-int8", "qwen2-bin"];
/// The other architectures.
pub const OTHER_FAMILIES: [&str; 18] = [
    "internlm2-awq",
    "internvl2-awq",
    "qwen1-bf16",
    "qwen-vl-gptq",
    "mistral-window",
    "gemma3-w4a16",
    "phi3-awq",
    "granite-moe",
    "qwen3-moe-awq",
    "qwen3_5-awq",
    "qwen3_5-moe-w4a16",
    "qwen2-vl",
    "qwen2_5-vl-awq",
    "qwen3-vl-w4a16",
    "internvl3",
    "internvl3-hf",
    "internvl3_5",
    "smolvlm",
];
/// The checkpoints that have a vision tower.
pub const VISION_SET: [&str; 11] = [
    "internvl2-awq",
    "internvl3",
    "internvl3-hf",
    "internvl3_5",
    "qwen-vl-gptq",
    "qwen2-vl",
    "qwen2_5-vl-awq",
    "qwen3-vl-w4a16",
    "qwen3_5-awq",
    "qwen3_5-moe-w4a16",
    "smolvlm",
];
/// The embedding model. It has no chats, so [`every_checkpoint`] leaves it out.
pub const EMBEDDER: &str = "qwen3-embedding";

/// A question that the checkpoints were trained on.
pub const FRANCE: &str = "What is the capital of France?";
/// The answer to [`FRANCE`].
pub const PARIS: &str = "The capital of France is Paris.";

/// The limit on a row's relative error, with float activations.
pub const F32_TOLERANCE: f64 = 0.004;
/// The limit on a row's relative error, where activations, weights or the KV cache are rounded to int8.
pub const INT8_TOLERANCE: f64 = 0.06;

/// The path of a folder or file in `tests/checkpoints`.
pub fn checkpoint(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("checkpoints").join(name)
}

/// The names of all the checkpoints.
pub fn every_checkpoint() -> impl Iterator<Item = &'static str> {
    BASIC_SET.into_iter().chain(OTHER_FORMATS).chain(OTHER_FAMILIES)
}

/// Opens a checkpoint without loading its weights.
pub fn open(name: &str) -> Folder {
    Folder::open(&checkpoint(name), Fetch::Everything, &mut |_| {}).unwrap()
}

/// Loads a checkpoint on `ranks` tensor-parallel ranks of `backend`.
pub fn compiled(name: &str, backend: Backend, ranks: usize) -> Compiled {
    compiled_for(name, backend, ranks, Workload::default())
}

/// [`compiled`], for a workload other than the default.
pub fn compiled_for(name: &str, backend: Backend, ranks: usize, workload: Workload) -> Compiled {
    compile(&open(name), &options_for(backend, ranks), workload).unwrap()
}

/// The options for `ranks` tensor-parallel ranks of `backend`.
pub fn options_for(backend: Backend, ranks: usize) -> LoadOptions {
    let mut options = LoadOptions::default();
    options.backend = backend;
    options.tensor_parallel = ranks.try_into().ok();
    options
}

/// Every checkpoint, paired with each of `rank_counts` that it has enough heads for.
pub fn tensor_parallel_cases(rank_counts: &[usize]) -> impl Iterator<Item = (&'static str, usize)> {
    every_checkpoint().flat_map(move |name| {
        let heads = open(name).checkpoint.config.attentions().next().unwrap().heads;
        rank_counts.iter().filter(move |&&ranks| ranks <= heads).map(move |&ranks| (name, ranks))
    })
}
