//! Lowers a config's list of layers to a graph: the one decoder that every family shares.

use std::collections::HashMap;
use std::ops::Range;

use super::config::Config;
use super::layer::{AttentionConfig, DenseMlp, Mixer, Mlp};
use super::names::Heads;
use super::recipes::{declare, suffixed, vector};
use super::shard::Shard;
use super::vit::Tower;
use crate::checkpoint::{Part, Recipe};
use crate::graph::{Attention, Graph, Linear, Norm, Op, Rope, Rows, Sample, ValueId};
use crate::weights::{Role, WeightId};

/// A model as data.
#[derive(Clone, Debug, Default)]
pub struct Blueprint {
    /// What to compute.
    pub graph: Graph,
    /// Where each weight comes from, by [`WeightId`].
    pub recipes: Vec<Recipe>,
    /// What turns an image's tile into rows for port 0 of `graph`.
    pub tower: Option<Tower>,
    /// An embedding model's final norm, which the host applies to the rows that `graph` taps last.
    pub pooling_norm: Option<Norm>,
}

impl Blueprint {
    /// The model that `config` describes, for sessions of `context` tokens.
    pub fn new(config: &Config, context: usize) -> Self {
        Self::of_rank(config, context, &Shard::whole(config))
    }

    /// One rank's part of it. Where there are several, each ends by tapping its tokens' logits, and none samples.
    pub fn of_rank(config: &Config, context: usize, shard: &Shard) -> Self {
        let mut decoder = Decoder::new(config, context, shard);
        let table = decoder.embedding();
        for index in 0..config.layers.len() {
            decoder.layer(index, index + 1 == config.layers.len());
        }
        let norm = decoder.final_norm();
        if config.has_head {
            decoder.lm_head(table, norm);
        }
        if let Ok(Some(_)) = config.embedding {
            decoder.pooling(norm);
        }

        let mut model = decoder.model;
        if let Some(vision) = config.vision.as_ref().filter(|_| shard.rank == 0) {
            model.tower = Some(vision.tower(&mut model.recipes, config.hidden));
        }
        model
    }

    /// One of its decoder layers alone, on a residual stream that is fed in. The last op writes the stream.
    pub fn layer(config: &Config, context: usize, index: usize) -> Self {
        let whole = Shard::whole(config);
        let mut decoder = Decoder::new(config, context, &whole);
        decoder.push(Op::Feed { port: 0, output: decoder.residual });
        decoder.layer(index, false);
        decoder.model
    }

    /// Fits a whole model's rope to another `context`. Dynamic scaling depends on it, and it is known only once the
    /// memory has been planned.
    pub(crate) fn set_context(&mut self, config: &Config, context: usize) {
        let mut ops = std::mem::take(&mut self.graph.ops);
        let ropes = ops.iter_mut().filter_map(|op| if let Op::Rope(op) = op { Some(op) } else { None });
        self.graph.rotaries.clear();
        for (rope, attention) in ropes.zip(config.attentions()) {
            rope.rotary = self.graph.rotary(attention.rope.rotary(attention.head_dim, context));
        }
        self.graph.ops = ops;
    }
}

/// What a value holds within a layer.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Activation {
    Qkv,
    Queries,
    AttnOut,
    MlpHidden,
}

/// A model in the making.
struct Decoder<'a> {
    config: &'a Config,
    context: usize,
    shard: &'a Shard,
    model: Blueprint,
    residual: ValueId,
    /// Layers of the same shape share their values.
    activations: HashMap<(Activation, Rows, usize), ValueId>,
}

impl<'a> Decoder<'a> {
    fn new(config: &'a Config, context: usize, shard: &'a Shard) -> Self {
        let mut model = Blueprint::default();
        let residual = model.graph.value(Rows::Tokens, config.hidden);
        Self { config, context, shard, model, residual, activations: HashMap::new() }
    }

    fn is_sharded(&self) -> bool {
        self.shard.ranks > 1
    }

    /// A sharded head only gives logits, which the host joins.
    fn head_role(&self) -> Role {
        if self.is_sharded() { Role::Projection } else { Role::Head }
    }

    fn embedding(&mut self) -> WeightId {
        let is_head = self.config.tied && self.config.has_head;
        let role = if is_head { self.head_role() } else { Role::Table };
        let table = self.vocabulary(role, self.config.names.embedding, self.is_sharded());
        self.model.recipes[table.0].is_table = true;
        self.push(Op::Embed { table, scale: 1.0, output: self.residual });
        self.all_reduce();
        if self.config.vision.is_some() {
            self.push(Op::Feed { port: 0, output: self.residual });
        }
        table
    }

    fn layer(&mut self, index: usize, is_last: bool) {
        let config = self.config;
        let prefix = format!("{}{}.{index}.", config.names.prefix, config.names.layers);
        match &config.layers[index].mixer {
            Mixer::Attention(attention) => self.attention(&prefix, attention, is_last),
        }
        match &config.layers[index].mlp {
            Mlp::Dense(mlp) => self.dense_mlp(&prefix, mlp),
        }
    }

    fn attention(&mut self, prefix: &str, attention: &AttentionConfig, is_last: bool) {
        let &AttentionConfig { heads, kv_heads, head_dim, mask, scale, .. } = attention;
        let &Config { names, hidden, .. } = self.config;
        let own_heads = self.shard.heads(attention);
        let own_kv_heads = self.shard.kv_heads(attention);
        let query_width = own_heads.len() * head_dim;

        let norm = Some(self.rms_norm(format!("{prefix}{}", names.attention_norm), hidden));
        let all_heads = Heads::all(heads, kv_heads, head_dim);
        let taken = Heads { taken_queries: own_heads.clone(), taken_kv: own_kv_heads.clone(), ..all_heads };
        let (weight, bias) =
            self.linear(Role::Projection, hidden, &names.qkv.parts(prefix, &taken), attention.qkv_bias);
        let qkv = self.activation(Activation::Qkv, query_width + 2 * own_kv_heads.len() * head_dim);
        self.push(Op::Linear(Linear {
            input: self.residual,
            norm,
            weight,
            bias,
            glu: crate::graph::Glu::SwiGlu,
            residual: false,
            output: qkv,
        }));

        let cache = self.model.graph.cache(mask, own_kv_heads.len(), head_dim);
        let rotary = self.model.graph.rotary(attention.rope.rotary(head_dim, self.context));
        let [query_norm, key_norm] = ["self_attn.q_norm", "self_attn.k_norm"]
            .map(|module| attention.qk_norm.then(|| self.rms_norm(format!("{prefix}{module}"), head_dim)));
        let queries = self.activation(Activation::Queries, query_width);
        self.push(Op::Rope(Rope { qkv, query_norm, key_norm, rotary, cache, queries }));

        let kv_head_of = own_heads.clone().map(|head| head / (heads / kv_heads) - own_kv_heads.start).collect();
        let mut attn_out = self.activation(Activation::AttnOut, query_width);
        self.push(Op::Attention(Attention { queries, cache, kv_head_of, mask, scale, output: attn_out }));

        // After the last attention no row feeds another, so only the output rows go on.
        if is_last {
            self.residual = self.gather(self.residual);
            attn_out = self.gather(attn_out);
        }
        let own_inputs = own_heads.start * head_dim..own_heads.end * head_dim;
        let module = format!("{prefix}{}", names.output);
        self.row_parallel(attn_out, module, own_inputs, heads * head_dim, attention.output_bias);
    }

    fn dense_mlp(&mut self, prefix: &str, mlp: &DenseMlp) {
        let &Config { names, hidden, .. } = self.config;
        let channels = self.shard.mlp_channels(mlp);
        let [gate, up, down] = names.mlp.map(|module| format!("{prefix}{module}"));

        let norm = Some(self.rms_norm(format!("{prefix}{}", names.mlp_norm), hidden));
        let gate_up =
            [gate, up].map(|module| Part { outputs: channels.clone(), ..Part::whole(module, mlp.intermediate) });
        let (weight, bias) = self.linear(Role::Gated, hidden, &gate_up, mlp.bias);
        let mlp_hidden = self.activation(Activation::MlpHidden, channels.len());
        self.push(Op::Linear(Linear {
            input: self.residual,
            norm,
            weight,
            bias,
            glu: crate::graph::Glu::SwiGlu,
            residual: false,
            output: mlp_hidden,
        }));
        self.row_parallel(mlp_hidden, down, channels, mlp.intermediate, mlp.bias);
    }

    fn final_norm(&mut self) -> Norm {
        let &Config { names, hidden, .. } = self.config;
        self.rms_norm(format!("{}{}", names.prefix, names.norm), hidden)
    }

    /// Only a sequence's last token has an output row, so the pooling is already done.
    fn pooling(&mut self, norm: Norm) {
        self.model.pooling_norm = Some(norm);
        self.push(Op::Tap(self.residual));
    }

    fn lm_head(&mut self, table: WeightId, norm: Norm) {
        let &Config { names, tied, .. } = self.config;
        let input = self.residual;
        let head = if tied { table } else { self.vocabulary(self.head_role(), names.head, false) };
        if self.is_sharded() {
            let output = self.model.graph.value(Rows::Outputs, self.model.recipes[head.0].outputs());
            self.push(Op::Linear(Linear {
                input,
                norm: Some(norm),
                weight: head,
                bias: None,
                glu: crate::graph::Glu::SwiGlu,
                residual: false,
                output,
            }));
            self.push(Op::Tap(output));
        } else {
            self.push(Op::Sample(Sample { input, norm, head }));
        }
    }

    /// Projects into the residual stream. Each rank multiplies its own inputs, and only the first keeps the old stream
    /// and adds the bias, so that the all-reduce counts them once.
    fn row_parallel(&mut self, input: ValueId, module: String, own_inputs: Range<usize>, inputs: usize, biased: bool) {
        let is_first = self.shard.rank == 0;
        let modules = [Part::whole(module, self.config.hidden)];
        let (weight, bias) = self.linear(Role::Projection, inputs, &modules, biased && is_first);
        self.model.recipes[weight.0].inputs = own_inputs;
        self.push(Op::Linear(Linear {
            input,
            norm: None,
            weight,
            bias,
            glu: crate::graph::Glu::SwiGlu,
            residual: is_first,
            output: self.residual,
        }));
        self.all_reduce();
    }

    fn all_reduce(&mut self) {
        if self.is_sharded() {
            self.push(Op::AllReduce(self.residual));
        }
    }

    fn gather(&mut self, input: ValueId) -> ValueId {
        let output = self.model.graph.value(Rows::Outputs, self.model.graph.values[input.0].width);
        self.push(Op::Gather { input, output });
        output
    }

    /// A value with the same rows as the residual stream.
    fn activation(&mut self, kind: Activation, width: usize) -> ValueId {
        let graph = &mut self.model.graph;
        let rows = graph.values[self.residual.0].rows;
        *self.activations.entry((kind, rows, width)).or_insert_with(|| graph.value(rows, width))
    }

    fn push(&mut self, op: Op) {
        self.model.graph.ops.push(op);
    }

    fn rms_norm(&mut self, module: String, width: usize) -> Norm {
        let gains = declare(&mut self.model.recipes, vector(module + ".weight", width));
        Norm { gains, epsilon: self.config.epsilon }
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
        let bias = biased.then(|| declare(recipes, Recipe::new(Role::Vector, 1, suffixed(modules, ".bias"))));
        (weight, bias)
    }
}
