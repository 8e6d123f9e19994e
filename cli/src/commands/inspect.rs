//! `halfbyte inspect`: what a model is and what it would take, from its settings and tensor headers.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::{Context, Result};
use halfbyte::internal::{Weights, load_plan, readable_bytes, shards};
use halfbyte_core::load::LoadPlan;
use halfbyte_core::models::{AttentionConfig, Config, Layer, Mixer, Mlp, Shard};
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
        let everything = Shard::whole(&folder.checkpoint.config);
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
        whole.notices().iter().for_each(console::notice);
        let LoadPlan { config, blueprint, plan, .. } = &whole;
        let attention = config.attentions().next().context("config.json describes no attention")?;
        let rank = |shard: Shard| match shard.ranks {
            1 => Ok(Rank::new(&whole, shard, attention)),
            _ => Ok(Rank::new(&load_plan(&shard)?, shard, attention)),
        };
        let ranks = shards(&folder, &options)?.into_iter().map(rank).collect::<Result<Vec<_>>>()?;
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
        let active_bytes = blueprint.graph.bytes_per_token(|id| plan.spec(id).bytes());
        let kv_bytes = blueprint.graph.kv_bytes_per_token();
        let kv_format = options.kv_format().name();
        let context = config.own_context();
        if self.json {
            return console::emit_json(&json!({
                "architecture": config.architecture,
                "quantization": quantization,
                "layer_formats": formats,
                "parameters": parameters,
                "weight_bytes": weight_bytes,
                "kv_cache": kv_format,
                "kv_bytes_per_token": kv_bytes,
                "state_bytes_per_sequence": blueprint.graph.slot_bytes(),
                "active_weight_bytes": active_bytes,
                "context": context,
                "takes_images": config.vision.is_some(),
                "ranks": Vec::from_iter(ranks.iter().map(Rank::json)),
            }));
        }
        let head = match (config.has_head, config.tied) {
            (false, _) => "no head: an embedding model",
            (true, true) => "tied head",
            (true, false) => "own head",
        };
        let mut rows = vec![
            ("architecture", config.architecture.into()),
            ("quantization", format!("{quantization} ({})", formats.join(", "))),
            (
                "layers",
                format!("{}, hidden {}, {}", config.layers.len(), config.hidden, describe_mlp(main_mlp(config))),
            ),
            ("heads", format!("{} query, {} KV, size {}", attention.heads, attention.kv_heads, attention.head_dim)),
            ("vocabulary", format!("{}, {head}", config.vocabulary)),
            ("weights", format!("{}, {parameters} parameters", readable_bytes(weight_bytes))),
            ("KV cache", format!("{} a token, in {kv_format}", readable_bytes(kv_bytes))),
            ("images", if config.vision.is_some() { "yes" } else { "no" }.into()),
            ("context", format!("{context} tokens")),
        ];
        let names = Vec::from_iter((0..ranks.len()).map(|rank| format!("rank {rank}")));
        rows.extend(describe_windows(config).map(|windows| ("window", windows)));
        rows.extend(describe_delta_net(config, blueprint.graph.slot_bytes()).map(|words| ("DeltaNet", words)));
        if let Mlp::Experts(_) = main_mlp(config) {
            rows.push(("active", format!("{} of weights a token", readable_bytes(active_bytes))));
        }
        if ranks.len() > 1 {
            rows.extend(names.iter().map(String::as_str).zip(ranks.iter().map(Rank::words)));
        }
        console::emit_table(&rows)
    }
}

/// What one rank of `--tp` holds. Heads are those of the first attention layer, and channels those of [`main_mlp`].
struct Rank {
    heads: Range<usize>,
    kv_heads: Range<usize>,
    mlp_channels: Range<usize>,
    tokens: Range<usize>,
    weight_bytes: u64,
    kv_bytes: u64,
}

impl Rank {
    fn new(LoadPlan { config, blueprint, plan, .. }: &LoadPlan, shard: Shard, attention: &AttentionConfig) -> Self {
        Self {
            heads: shard.heads(attention),
            kv_heads: shard.kv_heads(attention),
            mlp_channels: match main_mlp(config) {
                Mlp::Dense(mlp) => shard.mlp_channels(mlp),
                Mlp::Experts(experts) => shard.expert_channels(experts),
            },
            tokens: shard.tokens,
            weight_bytes: plan.specs().map(|spec| spec.bytes()).sum(),
            kv_bytes: blueprint.graph.kv_bytes_per_token(),
        }
    }

    fn json(&self) -> serde_json::Value {
        json!({
            "query_heads": self.heads,
            "kv_heads": self.kv_heads,
            "mlp_channels": self.mlp_channels,
            "tokens": self.tokens,
            "weight_bytes": self.weight_bytes,
            "kv_bytes_per_token": self.kv_bytes,
        })
    }

    fn words(&self) -> String {
        let ranges = [&self.heads, &self.kv_heads, &self.mlp_channels, &self.tokens];
        let [heads, kv_heads, mlp_channels, tokens] = ranges.map(|own| format!("{}–{}", own.start, own.end - 1));
        let weights = readable_bytes(self.weight_bytes);
        let kv = readable_bytes(self.kv_bytes);
        format!("heads {heads}, KV heads {kv_heads}, MLP {mlp_channels}, tokens {tokens}; {weights}, and {kv} a token")
    }
}

/// The first mixture of experts, or else the first MLP.
fn main_mlp(config: &Config) -> &Mlp {
    &config.layers.iter().find(|layer| layer.experts().is_some()).unwrap_or(&config.layers[0]).mlp
}

fn describe_mlp(mlp: &Mlp) -> String {
    match mlp {
        Mlp::Dense(mlp) => format!("MLP {}", mlp.intermediate),
        Mlp::Experts(experts) => {
            let shared = experts.shared.map(|shared| format!(", and a shared one of {}", shared.intermediate));
            format!(
                "{} of {} experts of {}{}",
                experts.top_k,
                experts.count,
                experts.intermediate,
                shared.unwrap_or_default()
            )
        }
    }
}

/// Which layers have a recurrent state, if any does.
fn describe_delta_net(config: &Config, slot_bytes: u64) -> Option<String> {
    let is_delta_net = |layer: &&Layer| matches!(layer.mixer, Mixer::DeltaNet(_));
    let count = config.layers.iter().filter(is_delta_net).count();
    let state = readable_bytes(slot_bytes);
    (count > 0).then(|| format!("in {count} of {} layers, with {state} of state a sequence", config.layers.len()))
}

/// Which layers have a sliding window, if any does.
fn describe_windows(config: &Config) -> Option<String> {
    let window = config.sliding_window()?;
    let sliding = config.attentions().filter(|attention| attention.mask.window().is_some()).count();
    Some(format!("{window} tokens, in {sliding} of {} layers", config.layers.len()))
}
