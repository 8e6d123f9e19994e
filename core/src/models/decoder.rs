//! The decoder that every family shares: pre-norm attention with rope, then a SwiGLU MLP.

use super::names::Heads;
use super::{Blueprint, declare, suffixed, vector};
use crate::checkpoint::{Config, Part, Recipe};
use crate::graph::{Attention, CacheShape, Linear, Norm, Op, Rope, Rows, Select, ValueId};
use crate::weights::{Role, WeightId};

pub fn build(config: &Config, context: usize) -> Blueprint {
    let (mut decoder, names) = (Decoder::new(config, context), config.names);
    let table = decoder.vocabulary(if config.tied { Role::Head } else { Role::Table }, names.embedding);
    decoder.push(Op::Embed { table, output: decoder.stream });
    if config.vision.is_some() {
        decoder.push(Op::Feed { port: 0, output: decoder.stream });
    }
    (0..config.layers).for_each(|layer| decoder.layer(layer, layer + 1 == config.layers));

    let norm = decoder.rms(format!("{}{}", names.prefix, names.norm), config.hidden);
    let head = if config.tied { table } else { decoder.vocabulary(Role::Head, names.head) };
    decoder.push(Op::Select(Select { input: decoder.stream, norm, head }));
    decoder.model
}

pub fn build_layer(config: &Config, context: usize, layer: usize) -> Blueprint {
    let mut decoder = Decoder::new(config, context);
    decoder.push(Op::Feed { port: 0, output: decoder.stream });
    decoder.layer(layer, false);
    decoder.model
}

/// A model in the making, and the values that its layers share.
struct Decoder<'a> {
    config: &'a Config,
    model: Blueprint,
    stream: ValueId,
    qkv: ValueId,
    queries: ValueId,
    mixed: ValueId,
    inner: ValueId,
}

impl<'a> Decoder<'a> {
    fn new(config: &'a Config, context: usize) -> Self {
        let (query_width, kv_width) = (config.heads * config.head_dim, config.kv_heads * config.head_dim);
        let mut model = Blueprint::default();
        model.graph.rotary = config.rope.rotary(config.head_dim, context);
        let [stream, qkv, queries, mixed, inner] =
            [config.hidden, query_width + 2 * kv_width, query_width, query_width, config.intermediate]
                .map(|width| model.graph.value(Rows::Tokens, width));
        Self { config, model, stream, qkv, queries, mixed, inner }
    }

    /// After the `last` attention no row feeds another, so only those that choose a token go on.
    fn layer(&mut self, index: usize, last: bool) {
        let Self { config, mut stream, qkv, queries, mut mixed, mut inner, .. } = *self;
        let &Config { names, hidden, intermediate, heads, kv_heads, head_dim, .. } = config;
        let layer = format!("{}{}.{index}.", names.prefix, names.layers);
        let name = |module: &str| format!("{layer}{module}");

        let norm = Some(self.rms(name(names.attention_norm), hidden));
        let modules = names.qkv.parts(&layer, &Heads::all(heads, kv_heads, head_dim));
        let (weight, bias) = self.linear(Role::Projection, hidden, &modules, config.qkv_bias);
        self.push(Op::Linear(Linear { input: stream, norm, weight, bias, residual: false, output: qkv }));

        let cache = self.model.graph.cache(CacheShape { kv_heads, head_dim });
        let [query_norm, key_norm] = ["self_attn.q_norm", "self_attn.k_norm"]
            .map(|module| config.qk_norm.then(|| self.rms(name(module), head_dim)));
        self.push(Op::Rope(Rope { qkv, query_norm, key_norm, cache, queries }));

        // `Gather` reads the last layer's result, which keeps a backend from storing it as it does the others'.
        if last {
            mixed = self.model.graph.value(Rows::Tokens, self.model.graph.values[mixed.0].width);
        }
        let kv_head_of = (0..heads).map(|head| head / (heads / kv_heads)).collect();
        self.push(Op::Attention(Attention { queries, cache, kv_head_of, output: mixed }));

        if last {
            let graph = &mut self.model.graph;
            let picked = [stream, mixed, inner].map(|value| graph.value(Rows::Picks, graph.values[value.0].width));
            self.push(Op::Gather { input: stream, output: picked[0] });
            self.push(Op::Gather { input: mixed, output: picked[1] });
            [stream, mixed, inner] = picked;
        }
        self.stream = stream;
        self.add_to_stream(mixed, name(names.output), heads * head_dim, config.output_bias);

        let (norm, [gate, up, down]) = (Some(self.rms(name(names.mlp_norm), hidden)), names.mlp.map(name));
        let modules = [gate, up].map(|module| Part::whole(module, intermediate));
        let (weight, bias) = self.linear(Role::Gated, hidden, &modules, config.mlp_bias);
        self.push(Op::Linear(Linear { input: stream, norm, weight, bias, residual: false, output: inner }));
        self.add_to_stream(inner, down, intermediate, config.mlp_bias);
    }

    fn add_to_stream(&mut self, input: ValueId, module: String, inputs: usize, biased: bool) {
        let (weight, bias) = self.linear(Role::Projection, inputs, &[Part::whole(module, self.config.hidden)], biased);
        self.push(Op::Linear(Linear { input, norm: None, weight, bias, residual: true, output: self.stream }));
    }

    fn push(&mut self, op: Op) {
        self.model.graph.ops.push(op);
    }

    fn rms(&mut self, module: String, width: usize) -> Norm {
        Norm {
            gains: declare(&mut self.model.recipes, vector(module + ".weight", width)),
            epsilon: self.config.epsilon,
        }
    }

    /// A matrix with a row for each token.
    fn vocabulary(&mut self, role: Role, module: &str) -> WeightId {
        let &Config { names, vocabulary, hidden, .. } = self.config;
        self.linear(role, hidden, &[Part::whole(format!("{}{module}", names.prefix), vocabulary)], false).0
    }

    /// The matrix and, if there is one, the bias of some modules that share an input.
    fn linear(&mut self, role: Role, inputs: usize, modules: &[Part], biased: bool) -> (WeightId, Option<WeightId>) {
        let recipes = &mut self.model.recipes;
        let weight = declare(recipes, Recipe::new(role, inputs, suffixed(modules, ".weight")));
        (weight, biased.then(|| declare(recipes, Recipe::new(Role::Vector, 1, suffixed(modules, ".bias")))))
    }
}
