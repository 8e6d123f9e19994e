//! What a family calls its modules, and how it packs queries, keys and values.

use std::ops::Range;

use crate::checkpoint::Part;

/// Names without `.weight`. Those from `attention_norm` on are inside a layer.
#[derive(Clone, Copy, Debug)]
pub struct Names {
    /// Goes before every other name.
    pub(super) prefix: &'static str,
    pub(super) embedding: &'static str,
    pub(super) norm: &'static str,
    pub(super) head: &'static str,
    pub(super) layers: &'static str,
    pub(super) attention_norm: &'static str,
    pub(super) qkv: Qkv,
    pub(super) output: &'static str,
    pub(super) mlp_norm: &'static str,
    /// The gate, the up projection and the down projection. The first two may be one module, which has the gate first.
    pub(super) mlp: [&'static str; 3],
}

impl Names {
    pub(crate) const STANDARD: Self = Self {
        prefix: "",
        embedding: "model.embed_tokens",
        norm: "model.norm",
        head: "lm_head",
        layers: "model.layers",
        attention_norm: "input_layernorm",
        qkv: Qkv::Apart(["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
        output: "self_attn.o_proj",
        mlp_norm: "post_attention_layernorm",
        mlp: ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"],
    };

    /// The names of the same model as its class without a head saves it, which lack the leading `model.`.
    pub(super) fn of_base_model(self) -> Self {
        let [embedding, norm, layers] =
            [self.embedding, self.norm, self.layers].map(|name| name.strip_prefix("model.").unwrap_or(name));
        Self { embedding, norm, layers, ..self }
    }

    /// Where a model with a tower keeps its language model, since transformers 4.52.
    pub(super) const NESTED: Self = Self {
        embedding: "model.language_model.embed_tokens",
        norm: "model.language_model.norm",
        layers: "model.language_model.layers",
        ..Self::STANDARD
    };

    /// The same layers in each other place where tools put a language model: alone, and beside a tower in two ways.
    pub(super) fn elsewhere(self) -> [Self; 3] {
        let places = [Self::STANDARD, Self::NESTED, Self { prefix: "language_model.", ..Self::STANDARD }];
        places.map(|Self { prefix, embedding, norm, layers, .. }| Self { prefix, embedding, norm, layers, ..self })
    }

    /// Our name for a module of a layer, wherever its namer had the language model.
    pub(super) fn own_module(self, module: &str) -> Option<String> {
        let mut places = [self, self.of_base_model()].into_iter().chain(self.elsewhere());
        let rest = places.find_map(|place| module.strip_prefix(&format!("{}{}.", place.prefix, place.layers)))?;
        Some(format!("{}{}.{rest}", self.prefix, self.layers))
    }

    /// What the names of a layer's tensors start with.
    pub(super) fn layer(&self, index: usize) -> String {
        format!("{}{}.{index}.", self.prefix, self.layers)
    }

    /// A layer's linear modules, in the sets that have a bias together or not at all.
    pub(super) fn linear_modules(&self) -> [&[&'static str]; 3] {
        let qkv = match &self.qkv {
            Qkv::Apart(modules) | Qkv::Gated(modules) => &modules[..],
            Qkv::Stacked(module) | Qkv::Interleaved(module) => std::slice::from_ref(module),
        };
        [qkv, std::slice::from_ref(&self.output), &self.mlp]
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Qkv {
    Apart([&'static str; 3]),
    /// As `Apart`, but in the first module each query head is followed by a gate for its attention's output.
    Gated([&'static str; 3]),
    /// One module: all queries, all keys, all values.
    Stacked(&'static str),
    /// One module, by KV head: its queries, its key, its value.
    Interleaved(&'static str),
}

/// A layer's heads, and those of them that a weight takes.
pub(super) struct Heads {
    pub queries: usize,
    pub kv: usize,
    pub width: usize,
    pub taken_queries: Range<usize>,
    pub taken_kv: Range<usize>,
}

impl Heads {
    pub fn all(queries: usize, kv: usize, width: usize) -> Self {
        Self { queries, kv, width, taken_queries: 0..queries, taken_kv: 0..kv }
    }
}

impl Qkv {
    /// The modules' outputs in the order that `Rope` reads: queries, keys, values. `layer` ends in a dot.
    pub fn parts(self, layer: &str, heads: &Heads) -> Vec<Part> {
        let Heads { queries, kv, width, .. } = *heads;
        let part = |module: &str, stored_heads: usize, first_head: usize, count: usize| Part {
            name: format!("{layer}{module}"),
            stored_outputs: stored_heads * width,
            outputs: first_head * width..(first_head + count) * width,
        };
        let taken_queries = &heads.taken_queries;
        let taken_kv = &heads.taken_kv;
        let fused_heads = queries + 2 * kv;
        match self {
            Self::Apart([q_proj, k_proj, v_proj]) => vec![
                part(q_proj, queries, taken_queries.start, taken_queries.len()),
                part(k_proj, kv, taken_kv.start, taken_kv.len()),
                part(v_proj, kv, taken_kv.start, taken_kv.len()),
            ],
            Self::Gated([q_proj, k_proj, v_proj]) => {
                let q_heads = taken_queries.clone().map(|head| part(q_proj, 2 * queries, 2 * head, 1));
                q_heads.chain([k_proj, v_proj].map(|module| part(module, kv, taken_kv.start, taken_kv.len()))).collect()
            }
            Self::Stacked(module) => vec![
                part(module, fused_heads, taken_queries.start, taken_queries.len()),
                part(module, fused_heads, queries + taken_kv.start, taken_kv.len()),
                part(module, fused_heads, queries + kv + taken_kv.start, taken_kv.len()),
            ],
            Self::Interleaved(module) => {
                let queries_per_kv = queries / kv;
                let stride = queries_per_kv + 2;
                let q_heads = taken_queries.clone().map(|head| head / queries_per_kv * stride + head % queries_per_kv);
                let k_heads = taken_kv.clone().map(|head| head * stride + queries_per_kv);
                let v_heads = k_heads.clone().map(|key| key + 1);
                q_heads.chain(k_heads).chain(v_heads).map(|head| part(module, fused_heads, head, 1)).collect()
            }
        }
    }

    /// The outputs that gate each query head's attention, if there are any.
    pub fn gates(self, layer: &str, heads: &Heads) -> Option<Vec<Part>> {
        let Self::Gated([q_proj, ..]) = self else { return None };
        let width = heads.width;
        let gate = |head: usize| {
            Part::of(
                format!("{layer}{q_proj}"),
                2 * heads.queries * width,
                (2 * head + 1) * width..(2 * head + 2) * width,
            )
        };
        Some(heads.taken_queries.clone().map(gate).collect())
    }
}
