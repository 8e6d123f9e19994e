//! The decoder that every family shares: pre-norm attention with rope, then a SwiGLU MLP.

use std::ops::Range;

use super::names::Heads;
use super::{Blueprint, declare, suffixed, vector};
use super::{Config, Shard};
use crate::checkpoint::{Part, Recipe};
use crate::graph::{Attention, CacheShape, Linear, Norm, Op, Rope, Rows, Sample, ValueId};
use crate::weights::{Role, WeightId};

pub fn build(config: &Config, context: usize, shard: &Shard) -> Blueprint {
    let (mut decoder, names, is_alone) = (Decoder::new(config, context, shard), config.names, shard.ranks == 1);
    let head_role = if is_alone { Role::Head } else { Role::Projection };
    let table = decoder.vocabulary(if config.tied { head_role } else { Role::Table }, names.embedding, !is_alone);
    decoder.push(Op::Embed { table, output: decoder.stream });
    decoder.sum_stream();
    if config.vision.is_some() {
        decoder.push(Op::Feed { port: 0, output: decoder.stream });
    }
    (0..config.layers).for_each(|layer| decoder.layer(layer, layer + 1 == config.layers));

    let (input, norm) = (decoder.stream, decoder.rms(format!("{}{}", names.prefix, names.norm), config.hidden));
    let head = if config.tied { table } else { decoder.vocabulary(head_role, names.head, false) };
    if is_alone {
        decoder.push(Op::Sample(Sample { input, norm, head }));
    } else {
        let output = decoder.model.graph.value(Rows::Outputs, decoder.model.recipes[head.0].outputs());
        decoder.push(Op::Linear(Linear { input, norm: Some(norm), weight: head, bias: None, residual: false, output }));
        decoder.push(Op::Tap(output));
    }
    decoder.model
}

pub fn build_layer(config: &Config, context: usize, layer: usize) -> Blueprint {
    let whole = Shard::whole(config);
    let mut decoder = Decoder::new(config, context, &whole);
    decoder.push(Op::Feed { port: 0, output: decoder.stream });
    decoder.layer(layer, false);
    decoder.model
}

/// A model in the making, and the values that its layers share.
struct Decoder<'a> {
    config: &'a Config,
    shard: &'a Shard,
    model: Blueprint,
    stream: ValueId,
    qkv: ValueId,
    queries: ValueId,
    mixed: ValueId,
    inner: ValueId,
}

impl<'a> Decoder<'a> {
    fn new(config: &'a Config, context: usize, shard: &'a Shard) -> Self {
        let (query_width, kv_width) = (shard.heads.len() * config.head_dim, shard.kv_heads.len() * config.head_dim);
        let mut model = Blueprint::default();
        model.graph.rotary = config.rope.rotary(config.head_dim, context);
        let [stream, qkv, queries, mixed, inner] =
            [config.hidden, query_width + 2 * kv_width, query_width, query_width, shard.mlp_channels.len()]
                .map(|width| model.graph.value(Rows::Tokens, width));
        Self { config, shard, model, stream, qkv, queries, mixed, inner }
    }

    /// After the `last` attention no row feeds another, so only those that choose a token go on.
    fn layer(&mut self, index: usize, last: bool) {
        let Self { config, shard, mut stream, qkv, queries, mut mixed, mut inner, .. } = *self;
        let &Config { names, hidden, intermediate, heads, kv_heads, head_dim, .. } = config;
        let layer = format!("{}{}.{index}.", names.prefix, names.layers);
        let name = |module: &str| format!("{layer}{module}");

        let norm = Some(self.rms(name(names.attention_norm), hidden));
        let (taken_queries, taken_kv) = (shard.heads.clone(), shard.kv_heads.clone());
        let modules =
            names.qkv.parts(&layer, &Heads { taken_queries, taken_kv, ..Heads::all(heads, kv_heads, head_dim) });
        let (weight, bias) = self.linear(Role::Projection, hidden, &modules, config.qkv_bias);
        self.push(Op::Linear(Linear { input: stream, norm, weight, bias, residual: false, output: qkv }));

        let cache = self.model.graph.cache(CacheShape { kv_heads: shard.kv_heads.len(), head_dim });
        let [query_norm, key_norm] = ["self_attn.q_norm", "self_attn.k_norm"]
            .map(|module| config.qk_norm.then(|| self.rms(name(module), head_dim)));
        self.push(Op::Rope(Rope { qkv, query_norm, key_norm, cache, queries }));

        // `Gather` reads the last layer's result, which keeps a backend from storing it as it does the others'.
        if last {
            mixed = self.model.graph.value(Rows::Tokens, self.model.graph.values[mixed.0].width);
        }
        let kv_head_of = shard.heads.clone().map(|head| head / (heads / kv_heads) - shard.kv_heads.start).collect();
        self.push(Op::Attention(Attention { queries, cache, kv_head_of, output: mixed }));

        if last {
            let graph = &mut self.model.graph;
            let row_outputs =
                [stream, mixed, inner].map(|value| graph.value(Rows::Outputs, graph.values[value.0].width));
            self.push(Op::Gather { input: stream, output: row_outputs[0] });
            self.push(Op::Gather { input: mixed, output: row_outputs[1] });
            [stream, mixed, inner] = row_outputs;
        }
        self.stream = stream;
        let taken = shard.heads.start * head_dim..shard.heads.end * head_dim;
        self.add_to_stream(mixed, name(names.output), (taken, heads * head_dim), config.output_bias);

        let (norm, [gate, up, down]) = (Some(self.rms(name(names.mlp_norm), hidden)), names.mlp.map(name));
        let modules =
            [gate, up].map(|module| Part { outputs: shard.mlp_channels.clone(), ..Part::whole(module, intermediate) });
        let (weight, bias) = self.linear(Role::Gated, hidden, &modules, config.mlp_bias);
        self.push(Op::Linear(Linear { input: stream, norm, weight, bias, residual: false, output: inner }));
        self.add_to_stream(inner, down, (shard.mlp_channels.clone(), intermediate), config.mlp_bias);
    }

    /// Each rank multiplies the inputs that it has `taken`. Only the first keeps the old stream and adds the bias.
    fn add_to_stream(&mut self, input: ValueId, module: String, (taken, inputs): (Range<usize>, usize), biased: bool) {
        let (modules, is_first) = ([Part::whole(module, self.config.hidden)], self.shard.rank == 0);
        let (weight, bias) = self.linear(Role::Projection, inputs, &modules, biased && is_first);
        self.model.recipes[weight.0].inputs = taken;
        self.push(Op::Linear(Linear { input, norm: None, weight, bias, residual: is_first, output: self.stream }));
        self.sum_stream();
    }

    fn sum_stream(&mut self) {
        if self.shard.ranks > 1 {
            self.push(Op::AllReduce(self.stream));
        }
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

    /// A matrix with a row for each of this rank's tokens, and perhaps a blank one for [`Shard::row_of`].
    fn vocabulary(&mut self, role: Role, module: &str, has_blank: bool) -> WeightId {
        let &Config { names, vocabulary, hidden, .. } = self.config;
        let whole = Part::whole(format!("{}{module}.weight", names.prefix), vocabulary);
        let recipe = Recipe::new(role, hidden, vec![Part { outputs: self.shard.tokens.clone(), ..whole }]);
        declare(&mut self.model.recipes, Recipe { blank_outputs: has_blank.into(), stays_dense: true, ..recipe })
    }

    /// The matrix and, if there is one, the bias of some modules that share an input.
    fn linear(&mut self, role: Role, inputs: usize, modules: &[Part], biased: bool) -> (WeightId, Option<WeightId>) {
        let recipes = &mut self.model.recipes;
        let weight = declare(recipes, Recipe::new(role, inputs, suffixed(modules, ".weight")));
        (weight, biased.then(|| declare(recipes, Recipe::new(Role::Vector, 1, suffixed(modules, ".bias")))))
    }
}
