//! Architectures. A family is one file that reads its settings into a [`Config`], and knows no backend.

mod adapter;
mod checkpoint;
mod config;
mod decoder;
mod dense_mlp;
mod experts;
mod families;
mod gemma3;
mod granite_moe;
mod internlm2;
mod internvl;
mod layer;
mod llama;
mod mistral;
mod names;
mod phi3;
mod qwen1;
mod qwen2;
mod qwen2_vl;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod qwen_vl;
mod recipes;
mod saved;
mod shard;
mod sizes;
mod smolvlm;
mod vit;

pub use adapter::{Adapter, AdapterTables};
pub use checkpoint::{Checkpoint, FILES};
pub use config::{ChatMl, Config};
pub use decoder::{Blueprint, MtpHead};
pub use dense_mlp::DenseMlp;
pub use experts::ExpertsConfig;
pub use layer::{AttentionConfig, Layer, Mixer, Mlp};
pub use names::Names;
pub use saved::{Comparison, Saved};
pub use shard::Shard;
pub use vit::{Arrangement, PatchOrder, Tower, Vision, interpolate};

#[cfg(test)]
mod tests;
