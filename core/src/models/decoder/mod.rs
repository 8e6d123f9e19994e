//! Lowers a config's list of layers to a graph: the one decoder that every family shares.

mod attention;
mod delta_net;
mod mlp;
mod mtp;

pub use mtp::MtpHead;

use std::collections::HashMap;
use std::ops::Range;

use super::config::Config;
use super::layer::{Layer, Mixer, Mlp};
use super::recipes::{declare, suffixed, vector};
use super::shard::Shard;
use super::vit::Tower;
use crate::checkpoint::{Affine, Part, Recipe};
use crate::graph::{Function, Glu, Graph, Linear, Map, Norm, Op, Rows, Sample, ValueId};
use crate::weights::{Role, WeightId};

/// A model as data.
#[derive(Clone, Debug, Default)]
pub struct Blueprint {
    /// What to compute.
    pub graph: Graph,
    /// Where each weight comes from, by [`WeightId`].
    pub recipes: Vec<Recipe>,
    /// What turns an image's tile into rows for the ports of `graph`.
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
        Self::lower(config, context, shard, false)
    }

    /// The same, but every row goes through the last layer too, and the last op taps them for an [`MtpHead`].
    pub fn tapping_hidden_states(config: &Config, context: usize, shard: &Shard) -> Self {
        Self::lower(config, context, shard, true)
    }

    fn lower(config: &Config, context: usize, shard: &Shard, taps_hidden_states: bool) -> Self {
        let mut decoder = Decoder::new(config, context, shard);
        let every_row = decoder.residual;
        let table = decoder.embedding();
        for (index, layer) in config.layers.iter().enumerate() {
            decoder.layer(&config.names.layer(index), layer, !taps_hidden_states && index + 1 == config.layers.len());
            decoder.deepstack(index);
        }
        if taps_hidden_states {
            decoder.residual = decoder.gather(every_row);
        }
        let norm = decoder.final_norm();
        if config.has_head {
            decoder.lm_head(table, norm);
        }
        if let Ok(Some(_)) = config.embedding {
            decoder.pooling(norm);
        }
        if taps_hidden_states {
            decoder.push(Op::Tap(every_row));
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
        decoder.layer(&config.names.layer(index), &config.layers[index], false);
        decoder.model
    }

    /// Fits a whole model's rope to another `context`. Dynamic scaling depends on it, and it is known only once the
    /// memory has been planned.
    pub(crate) fn set_context(&mut self, config: &Config, context: usize) {
        let mut ops = std::mem::take(&mut self.graph.ops);
        let ropes = ops.iter_mut().filter_map(|op| if let Op::Rope(op) = op { Some(op) } else { None });
        self.graph.rotaries.clear();
        for (rope, attention) in ropes.zip(config.attentions()) {
            rope.rotary = self.graph.rotary(attention.rotary(context));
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
    /// Attention's output gate, or DeltaNet's `a` and `b`.
    Gates,
    MlpHidden,
    RouterLogits,
    /// A block's result, or a shared expert's, before it joins the residual stream.
    Branch,
}

/// The modules that one matmul of the residual stream fuses.
struct Matrix {
    role: Role,
    modules: Vec<Part>,
    is_biased: bool,
    stays_dense: bool,
    glu: Glu,
}

impl Matrix {
    fn of(modules: Vec<Part>) -> Self {
        Self { role: Role::Projection, modules, is_biased: false, stays_dense: false, glu: Glu::SwiGlu }
    }

    /// For one whose few outputs decide much, so that rounding it would save little and cost accuracy.
    fn dense(modules: Vec<Part>) -> Self {
        Self { stays_dense: true, ..Self::of(modules) }
    }
}

/// The matmul that ends a block. Ranks share its inputs.
struct RowParallel {
    input: ValueId,
    module: String,
    inputs: usize,
    own_inputs: Range<usize>,
    is_biased: bool,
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
        self.push(Op::Embed { table, scale: self.config.embedding_scale, output: self.residual });
        self.all_reduce(self.residual);
        if self.config.vision.is_some() {
            self.push(Op::Feed { port: 0, output: self.residual });
        }
        table
    }

    /// `prefix` starts the names of its tensors, and ends in a dot.
    fn layer(&mut self, prefix: &str, layer: &Layer, is_last: bool) {
        match &layer.mixer {
            Mixer::Attention(attention) => self.attention(prefix, attention, is_last),
            Mixer::DeltaNet(shape) => self.delta_net(prefix, shape, is_last),
        }
        match &layer.mlp {
            Mlp::Dense(mlp) => self.dense_mlp(prefix, mlp),
            Mlp::Experts(experts) => self.experts(prefix, experts),
        }
    }

    /// Adds the vision tower's rows for this layer, if it has any.
    fn deepstack(&mut self, layer: usize) {
        if self.config.vision.as_ref().is_some_and(|vision| layer < vision.deepstack) {
            let scratch = self.activation(Activation::Branch, self.config.hidden);
            self.push(Op::AddFeed { port: 1 + layer, scratch, output: self.residual });
        }
    }

    /// After the last mixer no row feeds another, so only the output rows go on. Returns what is left of `mixed`.
    fn narrow(&mut self, mixed: ValueId, is_last: bool) -> ValueId {
        if !is_last {
            return mixed;
        }
        self.residual = self.gather(self.residual);
        self.gather(mixed)
    }

    /// Its gains carry the logits' scale.
    fn final_norm(&mut self) -> Norm {
        let &Config { names, hidden, norm_offset, logit_scale, .. } = self.config;
        let norm = self.rms_norm(format!("{}{}", names.prefix, names.norm), hidden);
        self.model.recipes[norm.gains.0].affine = Affine::new(norm_offset, logit_scale);
        norm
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
            self.push(Op::Linear(Linear { norm: Some(norm), ..Linear::new(input, head, output) }));
            self.push(Op::Tap(output));
        } else {
            self.push(Op::Sample(Sample { input, norm, head }));
        }
    }

    /// Projects the residual stream through its norm `module`. Each matmul has a norm of its own, which act-order may sort.
    fn project(&mut self, module: String, kind: Activation, matrix: Matrix) -> ValueId {
        let norm = Some(self.rms_norm(module, self.config.hidden));
        let Matrix { role, modules, is_biased, stays_dense, glu } = matrix;
        let (weight, bias) = self.linear(role, self.config.hidden, &modules, is_biased);
        let recipe = &mut self.model.recipes[weight.0];
        recipe.stays_dense = stays_dense;
        let width = if role == Role::Gated { recipe.outputs() / 2 } else { recipe.outputs() };
        let output = self.activation(kind, width);
        self.push(Op::Linear(Linear { norm, bias, glu, ..Linear::new(self.residual, weight, output) }));
        output
    }

    /// Ends a block, and adds its result to the residual stream: through the norm `post_norm`, if the model has such.
    fn join(&mut self, projection: RowParallel, post_norm: String) {
        if !self.config.has_post_norms {
            // Only the first rank keeps the old stream, so that the all-reduce counts it once.
            self.row_parallel(projection, self.residual, self.shard.rank == 0);
            return self.all_reduce(self.residual);
        }
        let branch = self.activation(Activation::Branch, self.config.hidden);
        self.row_parallel(projection, branch, false);
        self.all_reduce(branch);
        let function = Function::AddNormed(self.rms_norm(post_norm, self.config.hidden));
        self.push(Op::Map(Map { input: branch, function, output: self.residual }));
    }

    /// Each rank multiplies its own inputs, and only the first adds the bias.
    fn row_parallel(&mut self, projection: RowParallel, output: ValueId, residual: bool) {
        let RowParallel { input, module, inputs, own_inputs, is_biased } = projection;
        let modules = [Part::whole(module, self.config.hidden)];
        let (weight, bias) = self.linear(Role::Projection, inputs, &modules, is_biased && self.shard.rank == 0);
        self.model.recipes[weight.0].inputs = own_inputs;
        self.push(Op::Linear(Linear { bias, residual, ..Linear::new(input, weight, output) }));
    }

    fn all_reduce(&mut self, value: ValueId) {
        if self.is_sharded() {
            self.push(Op::AllReduce(value));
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
        let recipe = Recipe { affine: Affine::new(self.config.norm_offset, 1.0), ..vector(module + ".weight", width) };
        Norm { gains: self.declare(recipe), epsilon: self.config.epsilon }
    }

    fn declare(&mut self, recipe: Recipe) -> WeightId {
        declare(&mut self.model.recipes, recipe)
    }

    /// A matrix with a row for each of this rank's tokens, and perhaps a blank one for [`Shard::row_of`].
    fn vocabulary(&mut self, role: Role, module: &str, has_blank: bool) -> WeightId {
        let &Config { names, vocabulary, hidden, .. } = self.config;
        let whole = Part::whole(format!("{}{module}.weight", names.prefix), vocabulary);
        let recipe = Recipe::new(role, hidden, vec![Part { outputs: self.shard.tokens.clone(), ..whole }]);
        self.declare(Recipe { blank_outputs: has_blank.into(), stays_dense: true, ..recipe })
    }

    /// The matrix and, if there is one, the bias of some modules that share an input.
    fn linear(&mut self, role: Role, inputs: usize, modules: &[Part], biased: bool) -> (WeightId, Option<WeightId>) {
        let recipes = &mut self.model.recipes;
        let weight = declare(recipes, Recipe::new(role, inputs, suffixed(modules, ".weight")));
        let bias = biased.then(|| declare(recipes, Recipe::new(Role::Vector, 1, suffixed(modules, ".bias"))));
        (weight, bias)
    }
}
