//! Reads a Hugging Face folder as it is.

mod declared;
mod document;
mod fields;
mod generation;
mod order;
mod packed;
mod plan;
mod reading;
mod recipe;
mod rope;
mod safetensors;
mod source;
mod tensors;
mod torch;

pub use declared::Declared;
pub(crate) use document::refuse_lfs_pointer;
pub use document::{Document, Documents};
pub(crate) use fields::Fields;
pub use generation::GenerationDefaults;
pub use packed::Method;
pub use packed::awq::OUTPUT_OF_NIBBLE;
pub use plan::WeightPlan;
pub use recipe::{Part, Recipe};
pub(crate) use rope::MAX_POSITIONS;
pub use rope::RopeConfig;
pub use source::{Source, read_documents};
pub use tensors::{Tensor, Tensors, WEIGHT_FILES};
