//! What the end-to-end, CUDA and WebGPU suites share: the tiny checkpoints, upstream's results for them, and a way to
//! run the binary. "Upstream" is transformers, or the code of a model's own makers.

mod altered;
pub mod any_backend;
pub mod any_gpu;
mod chats;
mod checkpoints;
pub mod drafters;
pub mod embeddings;
mod expected;
pub mod formats;
mod host_backend;
pub mod int8_cache;
mod program;
mod simulated;
mod tensors;
pub mod vision;

pub use altered::Altered;
pub use chats::{tiles, worst_chat_error};
pub use checkpoints::{
    BASIC_SET, EMBEDDER, F32_TOLERANCE, FRANCE, INT8_TOLERANCE, OTHER_FAMILIES, OTHER_FORMATS, PARIS, VISION_SET,
    checkpoint, compiled, compiled_for, every_checkpoint, open, tensor_parallel_cases,
};
pub use expected::{Expected, ExpectedChat, ExpectedEmbedding};
pub use host_backend::HostBackend;
pub use program::{Halfbyte, Outcome, binary, halfbyte};
pub use tensors::{Tensor, Tensors};
