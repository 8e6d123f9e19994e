//! `config.json`, in its many spellings, as one typed value. Defaults are those of transformers' config classes.

use super::RopeConfig;
use super::fields::Fields;
use crate::Result;
use crate::weights::Float;

const MAX_LAYERS: usize = 1 << 10;
const MAX_HEADS: usize = 1 << 10;
const MAX_HEAD_DIM: usize = 1 << 10;
const MAX_WIDTH: usize = 1 << 20;
const MAX_VOCABULARY: usize = 1 << 22;
/// Positions become f32 for rope, which counts exactly up to here.
pub(super) const MAX_POSITIONS: usize = 1 << 24;

#[derive(Clone, Copy, PartialEq)]
enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
}

/// Each family with its `model_type` and its class name.
const FAMILIES: [(Family, &str, &str); 4] = [
    (Family::Llama, "llama", "LlamaForCausalLM"),
    (Family::Mistral, "mistral", "MistralForCausalLM"),
    (Family::Qwen2, "qwen2", "Qwen2ForCausalLM"),
    (Family::Qwen3, "qwen3", "Qwen3ForCausalLM"),
];

/// The shape of a decoder-only transformer.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// The class name that transformers gives it.
    pub architecture: &'static str,
    /// Rows of the embedding table and of the head.
    pub vocabulary: usize,
    /// The width of the residual stream.
    pub hidden: usize,
    /// The width inside the MLP.
    pub intermediate: usize,
    /// Decoder layers.
    pub layers: usize,
    /// Query heads.
    pub heads: usize,
    /// Key heads, and as many value heads.
    pub kv_heads: usize,
    /// The width of a head.
    pub head_dim: usize,
    /// The epsilon of every norm.
    pub epsilon: f32,
    /// Whether the head is the embedding table.
    pub tied: bool,
    /// Whether queries, keys and values have a bias.
    pub qkv_bias: bool,
    /// Whether attention's output projection has a bias.
    pub output_bias: bool,
    /// Whether the MLP's projections have a bias.
    pub mlp_bias: bool,
    /// Whether each query and key head is normalised.
    pub qk_norm: bool,
    /// The position encoding.
    pub rope: RopeConfig,
    /// How far back attention looks, if it slides. Up to this length it equals full attention.
    pub sliding_window: Option<usize>,
    /// The type that the dense weights are said to have.
    pub float: Float,
}

impl Config {
    pub(super) fn parse(fields: &Fields) -> Result<Self> {
        let (family, architecture) = identify(fields)?;
        if let Some(activation) = fields.word("hidden_act")?.filter(|name| name != "silu" && name != "swish") {
            return Err(fields.unsupported(format_args!("activation `{activation}`"), "silu"));
        }
        let size = |name, limit| fields.count(name, limit)?.ok_or_else(|| fields.missing(name));
        let (hidden, heads) = (size("hidden_size", MAX_WIDTH)?, size("num_attention_heads", MAX_HEADS)?);
        let layers = size("num_hidden_layers", MAX_LAYERS)?;
        let kv_heads = fields.count("num_key_value_heads", MAX_HEADS)?.unwrap_or(heads);
        if heads % kv_heads != 0 {
            let problem = format!("`num_key_value_heads` {kv_heads} does not divide `num_attention_heads` {heads}");
            return Err(fields.error(problem));
        }
        let usual_head_dim = if family == Family::Qwen3 { 128 } else { hidden / heads };
        let head_dim = fields.count("head_dim", MAX_HEAD_DIM)?.unwrap_or(usual_head_dim);
        if head_dim % 2 != 0 || !(4..=MAX_HEAD_DIM).contains(&head_dim) {
            return Err(fields.error(format!("`head_dim` is {head_dim}; it must be even, from 4 to {MAX_HEAD_DIM}")));
        }
        let attention_bias = matches!(family, Family::Llama | Family::Qwen3) && fields.flag("attention_bias")?;
        Ok(Self {
            architecture,
            vocabulary: size("vocab_size", MAX_VOCABULARY)?,
            hidden,
            intermediate: size("intermediate_size", MAX_WIDTH)?,
            layers,
            heads,
            kv_heads,
            head_dim,
            epsilon: fields.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32,
            tied: fields.flag("tie_word_embeddings")?,
            qkv_bias: family == Family::Qwen2 || attention_bias,
            output_bias: attention_bias,
            mlp_bias: family == Family::Llama && fields.flag("mlp_bias")?,
            qk_norm: family == Family::Qwen3,
            rope: RopeConfig::parse(fields, usual_positions(family))?,
            sliding_window: sliding_window(fields, family, layers)?,
            float: match fields.word("dtype")?.or(fields.word("torch_dtype")?).as_deref() {
                Some("float32") => Float::F32,
                Some("bfloat16") => Float::Bf16,
                _ => Float::F16,
            },
        })
    }
}

fn identify(fields: &Fields) -> Result<(Family, &'static str)> {
    // The class outranks `model_type`: a classifier shares its type with the language model but has another head.
    let class = fields.optional::<Vec<String>>("architectures")?.and_then(|classes| classes.into_iter().next());
    let name = class.or(fields.optional("model_type")?).ok_or_else(|| fields.missing("architectures"))?;
    let known = FAMILIES.iter().find(|(_, kind, class)| [kind, class].iter().any(|x| x.eq_ignore_ascii_case(&name)));
    known.map(|&(family, _, class)| (family, class)).ok_or_else(|| {
        fields.unsupported(format_args!("architecture `{name}`"), &FAMILIES.map(|(.., class)| class).join(", "))
    })
}

fn usual_positions(family: Family) -> usize {
    match family {
        Family::Llama => 2048,
        Family::Mistral => 131_072,
        Family::Qwen2 | Family::Qwen3 => 32_768,
    }
}

fn sliding_window(fields: &Fields, family: Family, layers: usize) -> Result<Option<usize>> {
    let slides = match family {
        Family::Llama => false,
        Family::Mistral => true,
        Family::Qwen2 | Family::Qwen3 => {
            fields.flag("use_sliding_window")?
                && match fields.optional::<Vec<String>>("layer_types")? {
                    Some(kinds) => kinds.iter().any(|kind| kind != "full_attention"),
                    None => fields.optional("max_window_layers")?.unwrap_or(28) < layers,
                }
        }
    };
    match (slides, fields.mentions("sliding_window")) {
        (false, _) => Ok(None),
        (true, false) => Ok(Some(4096)),
        (true, true) => fields.count("sliding_window", MAX_POSITIONS),
    }
}
