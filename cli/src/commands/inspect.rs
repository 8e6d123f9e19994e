//! `halfbyte inspect`: what a model is and what it would take, from its settings and tensor headers.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use halfbyte::internal::{Weights, readable_bytes, survey};
use halfbyte_core::load::Survey;
use halfbyte_core::weights::Format;
use serde_json::json;

use crate::console;
use crate::flags::{LoadFlags, open_folder};

#[derive(clap::Args)]
pub struct Inspect {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: LoadFlags,
}

impl Inspect {
    pub fn execute(self) -> Result<()> {
        let options = self.load.options()?;
        let folder = open_folder(&self.load.model, Weights::Random)?;
        let Survey { blueprint, plan, .. } = match survey(&folder, &options, Weights::Stored)? {
            Some(found) => found,
            None => {
                console::notice("no weights are here, so formats and sizes follow config.json alone");
                survey(&folder, &options, Weights::Random)?.context("config.json describes no weights")?
            }
        };
        let config = &folder.checkpoint.config;
        let layers = plan.specs().filter(|spec| spec.role.is_projection());
        let formats: Vec<Format> = layers.map(|spec| spec.format).collect();
        let quantization = match (plan.method(), formats.iter().any(|format| matches!(format, Format::Quantized(_)))) {
            (Some(method), _) => method.name(),
            (None, true) => "rounded",
            (None, false) => "none",
        };
        let formats = Vec::from_iter(formats.iter().map(Format::to_string).collect::<BTreeSet<_>>());
        let parameters: u64 = plan.specs().map(|spec| spec.outputs as u64 * spec.inputs as u64).sum();
        let weight_bytes: u64 = plan.specs().map(|spec| spec.bytes()).sum();
        let (kv_bytes, context) = (blueprint.graph.kv_bytes_per_token(), config.rope.own_context());
        if self.json {
            return console::emit_json(&json!({
                "architecture": config.architecture,
                "quantization": quantization,
                "layer_formats": formats,
                "parameters": parameters,
                "weight_bytes": weight_bytes,
                "kv_bytes_per_token": kv_bytes,
                "context": context,
                "takes_images": config.vision.is_some(),
            }));
        }
        console::emit_table(&[
            ("architecture", config.architecture.into()),
            ("quantization", format!("{quantization} ({})", formats.join(", "))),
            ("layers", format!("{}, hidden {}, MLP {}", config.layers, config.hidden, config.intermediate)),
            ("heads", format!("{} query, {} KV, size {}", config.heads, config.kv_heads, config.head_dim)),
            ("vocabulary", format!("{}, {} head", config.vocabulary, if config.tied { "tied" } else { "own" })),
            ("weights", format!("{}, {parameters} parameters", readable_bytes(weight_bytes))),
            ("KV cache", format!("{} a token", readable_bytes(kv_bytes))),
            ("images", if config.vision.is_some() { "yes" } else { "no" }.into()),
            ("context", format!("{context} tokens")),
        ])
    }
}
