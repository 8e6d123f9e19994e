//! Reads a Hugging Face folder as it is.

pub(crate) mod config;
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

pub use config::{ChatMl, Config};
pub use declared::Declared;
pub(crate) use document::refuse_lfs_pointer;
pub use document::{Document, Documents};
pub(crate) use fields::Fields;
pub use generation::GenerationDefaults;
pub use packed::Method;
pub use packed::awq::OUTPUT_OF_NIBBLE;
pub use plan::Plan;
pub use recipe::{Part, Recipe};
pub use rope::RopeConfig;
pub use source::{Source, read_documents};
pub use tensors::{Tensor, Tensors, WEIGHT_FILES};

use crate::Result;

/// Every settings file that [`Checkpoint::open`] may read.
pub const FILES: &[&str] = &["config.json", "generation_config.json", "quant_config.json", "quantize_config.json"];

/// What a folder's settings files say, checked and typed.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    /// The architecture and its sizes.
    pub config: Config,
    /// The quantization that the settings claim. The tensors have the last word.
    pub declared: Option<Declared>,
    /// How the model's makers want it sampled.
    pub generation: GenerationDefaults,
}

impl Checkpoint {
    /// Reads the settings files and no weights.
    pub async fn open(source: &dyn Source) -> Result<Self> {
        Self::parse(&read_documents(source, FILES).await?)
    }

    fn parse(documents: &Documents) -> Result<Self> {
        let config = Fields::of(documents, "config.json")?.ok_or_else(|| {
            documents.error("has no config.json; give the folder that holds a model's config.json and safetensors")
        })?;
        Ok(Self {
            config: crate::models::parse(&config)?,
            declared: Declared::find(&config, documents)?,
            generation: GenerationDefaults::parse(&config, documents)?,
        })
    }
}

#[cfg(test)]
mod tests;
