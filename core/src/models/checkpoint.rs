//! A folder's settings files, parsed once into typed values.

use serde_json::{Map, Value};

use super::config::Config;
use super::families;
use super::saved::{Comparison, Saved};
use super::vit::Vision;
use crate::Result;
use crate::checkpoint::{
    Documents, Fields, GenerationDefaults, QuantizationConfig, Source, Tensors, add_documents, merge_json,
    named_weight_files, read_documents, unless_unreachable,
};

/// Every settings file that [`Checkpoint::open`] may read.
pub const FILES: &[&str] = &[
    "config.json",
    "generation_config.json",
    "quant_config.json",
    "quantize_config.json",
    "quantization_config.json",
    Vision::PROCESSOR_FILES[0],
    Vision::PROCESSOR_FILES[1],
];
/// How many of those a browser's cache has held since its first version.
const ALWAYS_CACHED: usize = 4;

/// What a folder's settings files say, checked and typed.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    /// The architecture and its sizes.
    pub config: Config,
    /// The quantization that the settings claim. The tensors have the last word.
    pub declared: Option<QuantizationConfig>,
    /// How the model's makers want it sampled.
    pub generation: GenerationDefaults,
    /// The files that the weights may start from, best first.
    pub weight_files: Vec<String>,
}

impl Checkpoint {
    /// Reads the settings files and no weights.
    pub async fn open(source: &dyn Source) -> Result<Self> {
        Self::open_overridden(source, &Map::new()).await
    }

    /// [`Self::open`], as if `overrides` had been merged into `config.json`.
    pub async fn open_overridden(source: &dyn Source, overrides: &Map<String, Value>) -> Result<Self> {
        let (cached, newer) = FILES.split_at(ALWAYS_CACHED);
        let (newer, of_processor) = newer.split_at(newer.len() - Vision::PROCESSOR_FILES.len());
        let mut documents = read_documents(source, cached).await?;
        unless_unreachable(source, add_documents(&mut documents, source, newer).await)?;
        let mut checkpoint = Self::parse(&documents, overrides)?;
        if let Some(vision) = checkpoint.config.vision.as_mut().filter(|vision| vision.has_processor()) {
            vision.follow_processor(&read_documents(source, of_processor).await?)?;
        }
        Ok(checkpoint)
    }

    /// Reads the weights' headers, and corrects the config by them. `None` if the folder has no weights.
    pub async fn tensors(&self, source: &dyn Source, comparison: Comparison) -> Result<Option<(Tensors, Saved)>> {
        let Some(tensors) = Tensors::open(source, &self.weight_files).await? else { return Ok(None) };
        let saved = Saved::find(&self.config, &self.generation.end_tokens, &tensors, source, comparison).await?;
        Ok(Some((tensors, saved)))
    }

    pub(super) fn parse(documents: &Documents, overrides: &Map<String, Value>) -> Result<Self> {
        let mut config = Fields::of(documents, "config.json")?.ok_or_else(|| {
            documents.error("has no config.json; give the folder that holds a model's config.json and safetensors")
        })?;
        merge_json(config.object_mut(), overrides);
        Ok(Self {
            config: families::parse(&config)?,
            declared: QuantizationConfig::find(&config, documents)?,
            generation: GenerationDefaults::parse(&config, documents)?,
            weight_files: named_weight_files(&config, documents)?,
        })
    }
}
