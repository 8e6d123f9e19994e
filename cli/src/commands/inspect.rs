//! `halfbyte inspect`: what a model is and what it would take, from its settings and tensor headers.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use halfbyte::internal::{Weights, load_plan, readable_bytes, shards};
use halfbyte_core::load::LoadPlan;
use halfbyte_core::models::Shard;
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
        let options = self.load.options();
        let folder = open_folder(&self.load.model, Weights::Random)?;
        let config = &folder.checkpoint.config;
        let everything = Shard::whole(config);
        let stored = load_plan(&folder, &options, Weights::Stored, &everything)?;
        let weights = if stored.is_some() {
            Weights::Stored
        } else {
            console::notice("no weights are here, so formats and sizes follow config.json alone");
            Weights::Random
        };
        let load_plan =
            |shard: &Shard| load_plan(&folder, &options, weights, shard)?.context("config.json describes no weights");
        let whole = stored.map_or_else(|| load_plan(&everything), Ok)?;
        let rank = |shard: Shard| {
            Ok(if shard == everything { Rank::new(&whole, shard) } else { Rank::new(&load_plan(&shard)?, shard) })
        };
        let ranks = shards(&folder, &options)?.into_iter().map(rank).collect::<Result<Vec<_>>>()?;
        let LoadPlan { blueprint, plan, .. } = whole;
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
                "ranks": Vec::from_iter(ranks.iter().map(Rank::json)),
            }));
        }
        let mut rows = vec![
            ("architecture", config.architecture.into()),
            ("quantization", format!("{quantization} ({})", formats.join(", "))),
            ("layers", format!("{}, hidden {}, MLP {}", config.layers, config.hidden, config.intermediate)),
            ("heads", format!("{} query, {} KV, size {}", config.heads, config.kv_heads, config.head_dim)),
            ("vocabulary", format!("{}, {} head", config.vocabulary, if config.tied { "tied" } else { "own" })),
            ("weights", format!("{}, {parameters} parameters", readable_bytes(weight_bytes))),
            ("KV cache", format!("{} a token", readable_bytes(kv_bytes))),
            ("images", if config.vision.is_some() { "yes" } else { "no" }.into()),
            ("context", format!("{context} tokens")),
        ];
        let names = Vec::from_iter((0..ranks.len()).map(|rank| format!("rank {rank}")));
        rows.extend(names.iter().map(String::as_str).zip(ranks.iter().map(Rank::words)).filter(|_| ranks.len() > 1));
        console::emit_table(&rows)
    }
}

/// What one rank of `--tp` holds.
struct Rank {
    shard: Shard,
    weight_bytes: u64,
    kv_bytes: u64,
}

impl Rank {
    fn new(LoadPlan { blueprint, plan, .. }: &LoadPlan, shard: Shard) -> Self {
        Self {
            shard,
            weight_bytes: plan.specs().map(|spec| spec.bytes()).sum(),
            kv_bytes: blueprint.graph.kv_bytes_per_token(),
        }
    }

    fn json(&self) -> serde_json::Value {
        let Shard { heads, kv_heads, mlp_channels, tokens, .. } = &self.shard;
        json!({
            "query_heads": heads,
            "kv_heads": kv_heads,
            "mlp_channels": mlp_channels,
            "tokens": tokens,
            "weight_bytes": self.weight_bytes,
            "kv_bytes_per_token": self.kv_bytes,
        })
    }

    fn words(&self) -> String {
        let Shard { heads, kv_heads, mlp_channels, tokens, .. } = &self.shard;
        let [heads, kv_heads, mlp_channels, tokens] =
            [heads, kv_heads, mlp_channels, tokens].map(|own| format!("{}–{}", own.start, own.end - 1));
        let (weights, kv) = (readable_bytes(self.weight_bytes), readable_bytes(self.kv_bytes));
        format!("heads {heads}, KV heads {kv_heads}, MLP {mlp_channels}, tokens {tokens}; {weights}, and {kv} a token")
    }
}
