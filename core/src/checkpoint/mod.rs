//! Reads a Hugging Face folder as it is.

mod act_order;
mod agreement;
mod declared;
mod document;
mod embedding;
mod fields;
mod generation;
mod listing;
mod lookup;
mod matrix;
mod packed;
mod peft;
mod plan;
mod recipe;
mod rope;
mod safetensors;
mod slice;
mod source;
mod tensors;
#[cfg(test)]
mod tests;
mod torch;
mod weight_files;
mod zero_points;

pub use declared::QuantizationConfig;
pub use document::{Document, Documents, merge_json, refuse_lfs_pointer};
pub use embedding::EmbeddingConfig;
pub(crate) use fields::Fields;
pub use generation::GenerationDefaults;
pub use packed::Method;
pub(crate) use packed::SUFFIXES;
pub use packed::awq::OUTPUT_OF_NIBBLE;
pub use peft::ADAPTER_FILES;
pub(crate) use peft::{Factors, find_factors};
pub use plan::WeightPlan;
pub use recipe::{Affine, Part, Recipe};
pub(crate) use rope::MAX_POSITIONS;
pub use rope::RopeConfig;
pub(crate) use source::add_documents;
pub use source::{Source, read_documents, unless_unreachable};
pub use tensors::{Tensor, Tensors};
pub(crate) use weight_files::named_weight_files;
pub use weight_files::{WEIGHT_FILES, unnamed_weight_files};
