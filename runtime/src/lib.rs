//! Runs 4-bit language models straight from a Hugging Face folder.
//!
//! ```
//! use halfbyte::{GenerateOptions, LoadOptions, Message, Model};
//!
//! # let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/checkpoints/qwen2-awq");
//! // A folder, or a hub id such as "Qwen/Qwen2.5-0.5B-Instruct-AWQ".
//! let model = Model::load(folder, &LoadOptions::default())?;
//! let prompt = model.chat_prompt(&[Message::user("What is the capital of France?")])?;
//! let answer: String = model.generate(&prompt, &GenerateOptions::default())?.collect::<Result<_, _>>()?;
//! assert!(answer.contains("Paris"));
//! # Ok::<(), halfbyte::Error>(())
//! ```
//!
//! [`Model::chat`] adds tools, JSON schemas and thinking.
//!
//! The Cargo features `cuda`, `wgpu` and `hub` add the two GPU backends and downloads, and are on by default. Asking
//! for one that was left out is an error that names it.

mod cached;
mod devices;
mod drafter;
mod embed;
mod engine_thread;
mod feature;
mod files;
mod folder;
mod generation;
mod gguf;
#[cfg(feature = "hub")]
mod hub;
#[cfg(not(feature = "hub"))]
#[path = "no_hub.rs"]
mod hub;
mod loader;
mod model;
mod options;
mod origin;
mod ranks;
mod reply;
mod report;

pub use embed::EmbedOptions;
pub use generation::Generation;
pub use halfbyte_core::chat::{
    ChatRequest, Delta, Effort, Finish, GenerateOptions, Message, Tool, ToolCall, ToolChoice, Tools,
};
pub use halfbyte_core::engine::FinishReason;
pub use halfbyte_core::image::{Image, ImageOptions};
pub use halfbyte_core::{Error, Result};
pub use model::{Model, Prompt};
pub use options::{Backend, Drafter, KvCache, LoadOptions, Quantize};
pub use reply::{Canceller, Reply};
pub use report::Report;

/// For halfbyte's own command line and tests. Anything here may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::cached::{CachedModel, CachedRevision, Readiness};
    pub use crate::devices::{check_built_in, open_backend, thread_allowance};
    pub use crate::engine_thread::{CancelOnDrop, EngineThread, RequestHandle, Status, stopped};
    pub use crate::feature::Feature;
    pub use crate::files::Files;
    pub use crate::folder::{Fetch, Folder, expand_home};
    #[cfg(feature = "hub")]
    pub use crate::hub::DatasetFile;
    pub use crate::hub::{HubCache, fetch_media};
    pub use crate::loader::{compile, compile_on, download_drafter, free_memory, load_plan, shards};
    pub use crate::model::{Prepared, check_grammar, encode_chat};
    pub use halfbyte_core::load::{Compiled, Summary, Weights, Workload, readable_bytes};
    pub use halfbyte_shaders::wgsl::Variant as WgpuKernels;
}
