//! Architectures. A family is one file that reads its settings. It builds on [`decoder`] and [`vit`], and knows no backend.

mod checkpoint;
mod config;
mod decoder;
mod internlm2;
mod internvl;
mod llama;
mod mistral;
mod names;
mod qwen1;
mod qwen2;
mod qwen3;
mod qwen_vl;
mod shard;
mod vit;

pub use checkpoint::{Checkpoint, FILES};
pub use config::{ChatMl, Config};
pub use names::Names;
pub use shard::Shard;
pub use vit::{Tower, Vision};

use crate::Result;
use crate::checkpoint::{Fields, Part, Recipe};
use crate::graph::Graph;
use crate::weights::{Role, WeightId};

/// A `model_type`, its class, and what reads its settings.
type Family = (&'static str, &'static str, fn(&Fields) -> Result<Config>);

const FAMILIES: [Family; 7] = [
    ("llama", "LlamaForCausalLM", llama::parse),
    ("mistral", "MistralForCausalLM", mistral::parse),
    // Qwen-VL goes by the same names.
    ("qwen", "QWenLMHeadModel", qwen_vl::parse),
    ("qwen2", "Qwen2ForCausalLM", qwen2::parse),
    ("qwen3", "Qwen3ForCausalLM", qwen3::parse),
    ("internlm2", "InternLM2ForCausalLM", internlm2::parse),
    ("internvl_chat", "InternVLChatModel", internvl::parse),
];

pub(crate) fn parse(fields: &Fields) -> Result<Config> {
    // The class outranks `model_type`: a classifier shares its type with the language model but has another head.
    let class = fields.optional::<Vec<String>>("architectures")?.and_then(|classes| classes.into_iter().next());
    let name = class.or(fields.optional("model_type")?).ok_or_else(|| fields.missing("architectures"))?;
    let known =
        FAMILIES.iter().find(|(kind, class, _)| [kind, class].iter().any(|known| known.eq_ignore_ascii_case(&name)));
    let &(_, architecture, parse) = known.ok_or_else(|| {
        fields.unsupported(format_args!("architecture `{name}`"), &FAMILIES.map(|(_, class, _)| class).join(", "))
    })?;
    Ok(Config { architecture, ..parse(fields)? })
}

/// A model as data.
#[derive(Clone, Debug, Default)]
pub struct Blueprint {
    /// What to compute.
    pub graph: Graph,
    /// Where each weight comes from, by [`WeightId`].
    pub recipes: Vec<Recipe>,
    /// What turns an image's tile into rows for port 0 of `graph`.
    pub tower: Option<Tower>,
}

impl Blueprint {
    /// The model that `config` describes, for sessions of `context` tokens.
    pub fn new(config: &Config, context: usize) -> Self {
        Self::of_rank(config, context, &Shard::whole(config))
    }

    /// One rank's part of it. Where there are several, each ends by tapping its tokens' logits, and none selects.
    pub fn of_rank(config: &Config, context: usize, shard: &Shard) -> Self {
        let (mut model, vision) = (decoder::build(config, context, shard), config.vision.as_ref());
        model.tower = vision.filter(|_| shard.rank == 0).map(|vision| vision.tower(&mut model.recipes, config.hidden));
        model
    }

    /// One of its decoder layers alone, on a residual stream that is fed in. The last op writes the stream.
    pub fn layer(config: &Config, context: usize, layer: usize) -> Self {
        decoder::build_layer(config, context, layer)
    }
}

fn declare(recipes: &mut Vec<Recipe>, recipe: Recipe) -> WeightId {
    recipes.push(recipe);
    WeightId(recipes.len() - 1)
}

/// A vector that is all of one tensor.
fn vector(name: String, length: usize) -> Recipe {
    Recipe::new(Role::Vector, 1, vec![Part::whole(name, length)])
}

/// The tensor `suffix` of each of some modules.
fn suffixed(modules: &[Part], suffix: &str) -> Vec<Part> {
    modules.iter().map(|module| Part { name: format!("{}{suffix}", module.name), ..module.clone() }).collect()
}

#[cfg(test)]
mod tests;
