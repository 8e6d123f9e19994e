//! A folder's settings files, parsed once into typed values.

use super::config::Config;
use super::families;
use crate::Result;
use crate::checkpoint::{Documents, Fields, GenerationDefaults, QuantizationConfig, Source, read_documents};

/// Every settings file that [`Checkpoint::open`] may read.
pub const FILES: &[&str] = &["config.json", "generation_config.json", "quant_config.json", "quantize_config.json"];

/// What a folder's settings files say, checked and typed.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    /// The architecture and its sizes.
    pub config: Config,
    /// The quantization that the settings claim. The tensors have the last word.
    pub declared: Option<QuantizationConfig>,
    /// How the model's makers want it sampled.
    pub generation: GenerationDefaults,
}

impl Checkpoint {
    /// Reads the settings files and no weights.
    pub async fn open(source: &dyn Source) -> Result<Self> {
        Self::parse(&read_documents(source, FILES).await?)
    }

    pub(super) fn parse(documents: &Documents) -> Result<Self> {
        let config = Fields::of(documents, "config.json")?.ok_or_else(|| {
            documents.error("has no config.json; give the folder that holds a model's config.json and safetensors")
        })?;
        Ok(Self {
            config: families::parse(&config)?,
            declared: QuantizationConfig::find(&config, documents)?,
            generation: GenerationDefaults::parse(&config, documents)?,
        })
    }
}
