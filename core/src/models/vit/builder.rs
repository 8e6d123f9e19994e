//! Lowers the blocks that towers are made of.

use super::shape::{Activation, NormKind, Shape};
use super::tower::{PatchOrder, Tower};
use crate::checkpoint::{Part, Recipe};
use crate::graph::{
    Attention, Axis, CacheId, CacheShape, Function, Graph, Linear, Map, Mask, Norm, Op, Rope, Rotary, Rows, ValueId,
    intern,
};
use crate::models::names::{Heads, Qkv};
use crate::models::recipes::{declare, suffixed, vector};
use crate::weights::{Role, WeightId};

const ROPE_THETA: f32 = 10_000.0;

/// A layer's modules.
#[derive(Clone, Copy, Debug)]
pub struct LayerNames {
    pub norms: [&'static str; 2],
    pub qkv: Qkv,
    pub output: &'static str,
    /// Any gate, the up projection and the down projection.
    pub mlp: &'static [&'static str],
    /// Vectors that multiply what attention and the MLP add.
    pub gains: Option<[&'static str; 2]>,
    /// RMS norms over all query heads together, and over all key heads.
    pub qk_norms: Option<[&'static str; 2]>,
}

/// What a value holds. Layers and mergers of the same shape share their values.
#[derive(Clone, Copy, PartialEq)]
enum Use {
    Normed,
    Qkv,
    /// Queries, keys or values on their way into `Qkv`.
    Third,
    NormedThird,
    Queries,
    AttnOut,
    Update,
    Raised,
    Activated,
    Joined,
    Merged,
}

/// A tower in the making.
pub struct Builder<'a> {
    recipes: &'a mut Vec<Recipe>,
    pub graph: Graph,
    patch_width: usize,
    ports: usize,
    shared: Vec<((Use, Rows, usize), ValueId)>,
}

impl<'a> Builder<'a> {
    pub fn new(recipes: &'a mut Vec<Recipe>, patch_width: usize) -> Self {
        Self {
            recipes,
            graph: Graph { allows_rounding: true, ..Graph::default() },
            patch_width,
            ports: 0,
            shared: Vec::new(),
        }
    }

    /// The tower, with no windows and no constants yet.
    pub fn finish(mut self, hidden_states: ValueId, order: PatchOrder) -> Tower {
        let Graph { ops, carried, .. } = &mut self.graph;
        carried.push(hidden_states);
        for op in ops {
            if let Op::Rope(op) = op {
                intern(carried, op.qkv);
            }
        }
        let graph = self.graph;
        Tower {
            graph,
            hidden_states,
            order,
            is_windowed: Vec::new(),
            constants: Vec::new(),
            interpolates_positions: false,
        }
    }

    pub fn value(&mut self, width: usize) -> ValueId {
        self.graph.value(Rows::Tokens, width)
    }

    /// A value with the same rows as `like`.
    fn shared(&mut self, kind: Use, like: ValueId, width: usize) -> ValueId {
        self.shared_of(kind, self.graph.values[like.0].rows, width)
    }

    fn shared_of(&mut self, kind: Use, rows: Rows, width: usize) -> ValueId {
        let key = (kind, rows, width);
        let known = self.shared.iter().find(|(own, _)| *own == key).map(|&(_, value)| value);
        known.unwrap_or_else(|| self.shared.push_mut((key, self.graph.value(rows, width))).1)
    }

    fn width(&self, value: ValueId) -> usize {
        self.graph.values[value.0].width
    }

    /// A value that the next port fills.
    pub fn fed(&mut self, width: usize) -> ValueId {
        let output = self.value(width);
        self.graph.ops.push(Op::Feed { port: self.ports, output });
        self.ports += 1;
        output
    }

    /// Embeds the patches of port 0, and adds the rows of port 1 if it `has_positions`. Returns the residual stream.
    pub fn embed(&mut self, width: usize, convolution: String, is_biased: bool, has_positions: bool) -> ValueId {
        let input = self.fed(self.patch_width);
        let hidden_states = if has_positions { self.fed(width) } else { self.value(width) };
        let linear = self.projection(input, &[Part::whole(convolution, width)], is_biased, hidden_states);
        self.graph.ops.push(Op::Linear(Linear { residual: has_positions, ..linear }));
        hidden_states
    }

    /// Layer `n` is called `prefix.n`.
    pub fn layers(&mut self, shape: &Shape, hidden_states: ValueId, prefix: &str, names: &LayerNames) {
        self.layers_with(shape, hidden_states, prefix, names, |_, _| {});
    }

    /// The same, calling `after` each with its index.
    pub fn layers_with(
        &mut self,
        shape: &Shape,
        hidden_states: ValueId,
        prefix: &str,
        names: &LayerNames,
        mut after: impl FnMut(&mut Self, usize),
    ) {
        let cache = self.cache(shape.heads, shape.width / shape.heads);
        for index in 0..shape.layers {
            let layer = format!("{prefix}.{index}.");
            let named = |module: &str| format!("{layer}{module}");
            let [attention_gains, mlp_gains] = names.gains.map_or([None, None], |gains| gains.map(named).map(Some));

            let normed = self.norm(shape.norm, hidden_states, &named(names.norms[0]), shape.epsilon);
            let qkv = self.qkv(shape, normed, &layer, names);
            let attn_out = self.attend(qkv, cache, shape.has_rope);
            self.join(attn_out, named(names.output), attention_gains, hidden_states);

            let normed = self.norm(shape.norm, hidden_states, &named(names.norms[1]), shape.epsilon);
            let mut modules = Vec::from_iter(names.mlp.iter().map(|module| named(module)));
            let down = modules.pop().unwrap_or_default();
            let activated = self.raise(normed, modules, shape.inner, shape.activation);
            self.join(activated, down, mlp_gains, hidden_states);
            after(self, index);
        }
    }

    fn qkv(&mut self, shape: &Shape, input: ValueId, layer: &str, names: &LayerNames) -> ValueId {
        let &Shape { width, heads, epsilon, qkv_bias, .. } = shape;
        let modules = names.qkv.parts(layer, &Heads::all(heads, heads, width / heads));
        let qkv = self.shared(Use::Qkv, input, 3 * width);
        let Some(norms) = names.qk_norms else {
            self.linear(input, &modules, qkv_bias, qkv);
            return qkv;
        };
        for (index, module) in modules.into_iter().enumerate() {
            let mut third = self.shared(Use::Third, input, width);
            self.linear(input, &[module], qkv_bias, third);
            if let Some(norm) = norms.get(index) {
                let normed = self.shared(Use::NormedThird, input, width);
                self.norm_into(NormKind::Rms, third, &format!("{layer}{norm}"), epsilon, normed);
                third = normed;
            }
            self.map(third, Function::Copy { skip: 0, column: index * width }, qkv);
        }
        qkv
    }

    /// Layers can share a cache, since each is done with it before the next begins.
    pub fn cache(&mut self, heads: usize, head_dim: usize) -> CacheId {
        self.graph.cache(Mask::Full, heads, head_dim)
    }

    pub fn attend(&mut self, qkv: ValueId, cache: CacheId, has_rope: bool) -> ValueId {
        let CacheShape { kv_heads, head_dim, .. } = self.graph.caches[cache.0];
        let [queries, output] = [Use::Queries, Use::AttnOut].map(|kind| self.shared(kind, qkv, kv_heads * head_dim));
        let rotary = self.graph.rotary(if has_rope { axial_rope(head_dim) } else { Rotary::identity(head_dim) });
        self.graph.ops.push(Op::Rope(Rope { qkv, query_norm: None, key_norm: None, rotary, cache, queries }));
        let kv_head_of = (0..kv_heads).collect();
        let scale = Attention::usual_scale(head_dim);
        self.graph.ops.push(Op::Attention(Attention { queries, cache, kv_head_of, mask: Mask::Full, scale, output }));
        output
    }

    /// An MLP's first half.
    fn raise(&mut self, input: ValueId, modules: Vec<String>, inner: usize, activation: Activation) -> ValueId {
        let modules = Vec::from_iter(modules.into_iter().map(|module| Part::whole(module, inner)));
        let activated = self.shared(Use::Activated, input, inner);
        if let Activation::Plain(function) = activation {
            let raised = self.shared(Use::Raised, input, inner);
            self.linear(input, &modules, true, raised);
            self.map(raised, function, activated);
        } else {
            let weight = self.linear(input, &modules, true, activated);
            self.recipes[weight.0].role = Role::Gated;
        }
        activated
    }

    /// Ends a block with the matmul `module`, and adds that to the residual stream, times any `gains`.
    fn join(&mut self, input: ValueId, module: String, gains: Option<String>, hidden_states: ValueId) {
        let width = self.width(hidden_states);
        let modules = [Part::whole(module, width)];
        let Some(gains) = gains else {
            let linear = self.projection(input, &modules, true, hidden_states);
            return self.graph.ops.push(Op::Linear(Linear { residual: true, ..linear }));
        };
        let update = self.shared(Use::Update, input, width);
        self.linear(input, &modules, true, update);
        let gains = Some(declare(self.recipes, vector(gains, width)));
        self.map(update, Function::Add { gains }, hidden_states);
    }

    /// Puts the patches of each cell side by side in an output row: a pixel shuffle.
    pub fn join_cells(&mut self, input: ValueId, merge: usize) -> ValueId {
        let width = self.width(input);
        let joined = self.shared_of(Use::Joined, Rows::Outputs, merge * merge * width);
        for skip in 0..merge * merge {
            self.map(input, Function::Copy { skip, column: skip * width }, joined);
        }
        joined
    }

    /// Taps the rows that a GELU MLP makes of `input`. Each of its modules comes with its outputs.
    pub fn tap_mlp(&mut self, input: ValueId, [(up, inner), (down, hidden)]: [(String, usize); 2]) {
        let activated = self.raise(input, vec![up], inner, Activation::GELU);
        self.tap_linear(activated, Part::whole(down, hidden), true);
    }

    /// Taps the rows that one module makes of `input`.
    pub fn tap_linear(&mut self, input: ValueId, module: Part, is_biased: bool) {
        let rows = self.shared(Use::Merged, input, module.outputs.len());
        self.linear(input, &[module], is_biased, rows);
        self.graph.ops.push(Op::Tap(rows));
    }

    pub fn map(&mut self, input: ValueId, function: Function, output: ValueId) {
        self.graph.ops.push(Op::Map(Map { input, function, output }));
    }

    /// Its result lasts until the next norm of the same shape.
    pub fn norm(&mut self, kind: NormKind, input: ValueId, module: &str, epsilon: f32) -> ValueId {
        let output = self.shared(Use::Normed, input, self.width(input));
        self.norm_into(kind, input, module, epsilon, output);
        output
    }

    pub fn norm_into(&mut self, kind: NormKind, input: ValueId, module: &str, epsilon: f32, output: ValueId) {
        let width = self.width(input);
        let mut tensor = |suffix: &str| declare(self.recipes, vector(format!("{module}.{suffix}"), width));
        let gains = tensor("weight");
        let function = match kind {
            NormKind::Layer => Function::LayerNorm { gains, bias: tensor("bias"), epsilon },
            NormKind::Rms => Function::RmsNorm(Norm { gains, epsilon }),
        };
        self.map(input, function, output);
    }

    /// One matmul for some modules. Returns its weight.
    pub fn linear(&mut self, input: ValueId, modules: &[Part], is_biased: bool, output: ValueId) -> WeightId {
        let linear = self.projection(input, modules, is_biased, output);
        let weight = linear.weight;
        self.graph.ops.push(Op::Linear(linear));
        weight
    }

    /// A module whose name ends in `_` takes no dot before `weight`.
    fn projection(&mut self, input: ValueId, modules: &[Part], is_biased: bool, output: ValueId) -> Linear {
        let dot = if modules[0].name.ends_with('_') { "" } else { "." };
        let weight = self.matrix(input, suffixed(modules, &format!("{dot}weight")), false);
        let biases = || Recipe::new(Role::Vector, 1, suffixed(modules, &format!("{dot}bias")));
        let bias = is_biased.then(|| declare(self.recipes, biases()));
        Linear { bias, ..Linear::new(input, weight, output) }
    }

    /// A bare matmul with the tensor `name`, which is stored `[input][output]`.
    pub fn transposed_matmul(&mut self, input: ValueId, name: String, output: ValueId) {
        let weight = self.matrix(input, vec![Part::whole(name, self.width(output))], true);
        self.graph.ops.push(Op::Linear(Linear::new(input, weight, output)));
    }

    fn matrix(&mut self, input: ValueId, parts: Vec<Part>, is_transposed: bool) -> WeightId {
        let recipe = Recipe::new(Role::Projection, self.width(input), parts);
        declare(self.recipes, Recipe { stays_dense: true, is_transposed, ..recipe })
    }
}

/// The first half of the pairs turn by row and the rest by column, each with the frequencies of half a head.
fn axial_rope(head_dim: usize) -> Rotary {
    let pairs = head_dim / 4;
    let frequencies = Vec::from_iter((0..pairs).map(|pair| ROPE_THETA.powf(pair as f32 / pairs as f32).recip()));
    let axes = [vec![Axis::Row; pairs], vec![Axis::Column; pairs]].concat();
    Rotary { frequencies: frequencies.repeat(2), axes, ..Rotary::identity(head_dim) }
}

/// A tensor of `rows` for the host.
pub fn table(name: &str, rows: usize, width: usize) -> Recipe {
    Recipe::new(Role::Table, width, vec![Part::whole(name.into(), rows)])
}
