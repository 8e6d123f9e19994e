//! What vision towers share: pre-norm layers of full attention and a GELU MLP, over the patches of one tile.

use super::names::{Heads, Qkv};
use super::recipes::{declare, suffixed, vector};
use super::sizes::{MAX_HEADS, MAX_LAYERS, MAX_WIDTH, checked_head_dim};
use crate::Result;
use crate::checkpoint::{Fields, Part, Recipe};
use crate::graph::{
    Attention, CacheId, CacheShape, Function, Graph, Linear, Map, Mask, Op, Rope, Rotary, Rows, ValueId,
};
use crate::image::{Markup, Tiling};
use crate::weights::{Role, WeightId};

/// Patches along a tile's side, and pixels along a patch's.
const MAX_GRID: usize = 128;
const MAX_PATCH: usize = 64;

/// How a family sees.
pub trait Vision: std::fmt::Debug + Send + Sync {
    /// How an image becomes tiles.
    fn tiling(&self) -> Tiling;

    /// How an image stands in a prompt.
    fn markup(&self) -> Markup;

    /// The graph for one tile, which gives rows of `hidden` numbers. Its weights are added to `recipes`.
    fn tower(&self, recipes: &mut Vec<Recipe>, hidden: usize) -> Tower;

    /// The rows for each port from 1 on, given the numbers of [`Tower::constants`]. They are the same for every tile.
    fn fixed_rows(&self, constants: Vec<Vec<f32>>) -> Vec<Vec<f32>>;
}

/// A graph whose port 0 takes a tile's patches, and whose one tap gives the language model's rows for it.
#[derive(Clone, Debug)]
pub struct Tower {
    /// The ops.
    pub graph: Graph,
    /// The patch in each row, by its place in the tile. A row without one is fed zeros.
    pub patches: Vec<Option<usize>>,
    /// The rows that its result is made from.
    pub output_rows: Vec<usize>,
    /// Tensors that the host prepares, rather than a backend holds.
    pub constants: Vec<Recipe>,
}

/// The sizes of a vision transformer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub layers: usize,
    pub width: usize,
    pub inner: usize,
    pub heads: usize,
    /// Patches along a tile's side.
    pub grid: usize,
    /// Pixels along a patch's.
    pub patch: usize,
    pub epsilon: f32,
}

impl Shape {
    /// From the fields that name its layers, width and heads.
    pub fn parse(fields: &Fields, [layers, width, heads]: [&str; 3], inner: usize, side: usize) -> Result<Self> {
        let width = fields.size(width, MAX_WIDTH)?;
        let heads = fields.size(heads, MAX_HEADS)?;
        let patch = fields.size("patch_size", MAX_PATCH)?;
        checked_head_dim(fields, if width.is_multiple_of(heads) { width / heads } else { 0 })?;
        let grid = Self::grid(fields, side, patch)?;
        let epsilon = fields.positive("layer_norm_eps")?.unwrap_or(1e-6) as f32;
        Ok(Self {
            layers: fields.size(layers, MAX_LAYERS)?,
            width,
            inner: inner.clamp(1, MAX_WIDTH),
            heads,
            grid,
            patch,
            epsilon,
        })
    }

    pub fn grid(fields: &Fields, side: usize, patch: usize) -> Result<usize> {
        let problem =
            || fields.error(format!("an image of {side} pixels is not up to {MAX_GRID} whole patches of {patch}"));
        Some(side / patch).filter(|&grid| grid * patch == side && grid <= MAX_GRID).ok_or_else(problem)
    }
}

/// A layer's modules.
pub(super) struct LayerNames {
    pub norms: [&'static str; 2],
    pub qkv: Qkv,
    pub output: &'static str,
    pub mlp: [&'static str; 2],
    /// Vectors that multiply what attention and the MLP add.
    pub gains: Option<[&'static str; 2]>,
}

/// A tower in the making.
pub(super) struct Builder<'a> {
    recipes: &'a mut Vec<Recipe>,
    pub graph: Graph,
    ports: usize,
}

impl<'a> Builder<'a> {
    pub fn new(recipes: &'a mut Vec<Recipe>) -> Self {
        Self { recipes, graph: Graph::default(), ports: 0 }
    }

    pub fn value(&mut self, width: usize) -> ValueId {
        self.graph.value(Rows::Tokens, width)
    }

    /// A value that the next port fills.
    pub fn fed(&mut self, width: usize) -> ValueId {
        let output = self.value(width);
        self.graph.ops.push(Op::Feed { port: self.ports, output });
        self.ports += 1;
        output
    }

    /// Embeds the patches of port 0, and adds the rows of port 1. Returns the residual stream.
    pub fn embed(&mut self, shape: &Shape, convolution: &str) -> ValueId {
        let input = self.fed(3 * shape.patch * shape.patch);
        let hidden_states = self.fed(shape.width);
        let weight = self.matrix(input, vec![Part::whole(format!("{convolution}.weight"), shape.width)], false);
        self.graph.ops.push(Op::Linear(Linear { residual: true, ..Linear::new(input, weight, hidden_states) }));
        hidden_states
    }

    /// Layer `n` is called `prefix.n`.
    pub fn layers(&mut self, shape: &Shape, hidden_states: ValueId, prefix: &str, names: &LayerNames) {
        let &Shape { width, inner, heads, epsilon, .. } = shape;
        let [normed, qkv, queries, attn_out, update, raised, activated] =
            [width, 3 * width, width, width, width, inner, inner].map(|width| self.value(width));
        let cache = self.cache(heads, width / heads);
        for index in 0..shape.layers {
            let layer = format!("{prefix}.{index}.");
            let whole = |module: &str, outputs| [Part::whole(format!("{layer}{module}"), outputs)];
            let add_to_residual = |tower: &mut Self, input, module, half: usize| match names.gains {
                None => tower.linear(input, &whole(module, width), true, hidden_states),
                Some(gains) => {
                    tower.linear(input, &whole(module, width), false, update);
                    let gains = Some(declare(tower.recipes, vector(format!("{layer}{}", gains[half]), width)));
                    tower.map(update, Function::Add { gains }, hidden_states);
                }
            };
            self.layer_norm(hidden_states, &format!("{layer}{}", names.norms[0]), epsilon, normed);
            self.linear(normed, &names.qkv.parts(&layer, &Heads::all(heads, heads, width / heads)), false, qkv);
            self.attend(qkv, cache, queries, attn_out);
            add_to_residual(self, attn_out, names.output, 0);
            self.layer_norm(hidden_states, &format!("{layer}{}", names.norms[1]), epsilon, normed);
            self.linear(normed, &whole(names.mlp[0], inner), false, raised);
            self.map(raised, Function::Gelu, activated);
            add_to_residual(self, activated, names.mlp[1], 1);
        }
    }

    /// Layers can share a cache, since each is done with it before the next begins.
    pub fn cache(&mut self, heads: usize, head_dim: usize) -> CacheId {
        self.graph.cache(Mask::Full, heads, head_dim)
    }

    pub fn attend(&mut self, qkv: ValueId, cache: CacheId, queries: ValueId, output: ValueId) {
        let CacheShape { kv_heads, head_dim, .. } = self.graph.caches[cache.0];
        let rotary = self.graph.rotary(Rotary::identity(head_dim));
        self.graph.ops.push(Op::Rope(Rope { qkv, query_norm: None, key_norm: None, rotary, cache, queries }));
        let kv_head_of = (0..kv_heads).collect();
        let scale = Attention::usual_scale(head_dim);
        self.graph.ops.push(Op::Attention(Attention { queries, cache, kv_head_of, mask: Mask::Full, scale, output }));
    }

    pub fn map(&mut self, input: ValueId, function: Function, output: ValueId) {
        self.graph.ops.push(Op::Map(Map { input, function, output }));
    }

    pub fn layer_norm(&mut self, input: ValueId, module: &str, epsilon: f32, output: ValueId) {
        let width = self.graph.values[input.0].width;
        let [gains, bias] =
            ["weight", "bias"].map(|suffix| declare(self.recipes, vector(format!("{module}.{suffix}"), width)));
        self.map(input, Function::LayerNorm { gains, bias, epsilon }, output);
    }

    /// Modules with a bias. One whose name ends in `_` takes no dot before `weight`.
    pub fn linear(&mut self, input: ValueId, modules: &[Part], residual: bool, output: ValueId) {
        let dot = if modules[0].name.ends_with('_') { "" } else { "." };
        let weight = self.matrix(input, suffixed(modules, &format!("{dot}weight")), false);
        let bias = Some(declare(self.recipes, Recipe::new(Role::Vector, 1, suffixed(modules, &format!("{dot}bias")))));
        self.graph.ops.push(Op::Linear(Linear { bias, residual, ..Linear::new(input, weight, output) }));
    }

    /// A bare matmul with the tensor `name`.
    pub fn matmul(&mut self, input: ValueId, name: String, is_transposed: bool, output: ValueId) {
        let weight = self.matrix(input, vec![Part::whole(name, self.graph.values[output.0].width)], is_transposed);
        self.graph.ops.push(Op::Linear(Linear::new(input, weight, output)));
    }

    fn matrix(&mut self, input: ValueId, parts: Vec<Part>, is_transposed: bool) -> WeightId {
        let recipe = Recipe::new(Role::Projection, self.graph.values[input.0].width, parts);
        declare(self.recipes, Recipe { stays_dense: true, is_transposed, ..recipe })
    }
}

/// A tensor of `rows` for the host.
pub(super) fn table(name: &str, rows: usize, width: usize) -> Recipe {
    Recipe::new(Role::Table, width, vec![Part::whole(name.into(), rows)])
}

/// Resamples a square grid of rows to `side`, as PyTorch's bicubic `interpolate` does without `align_corners`.
pub(super) fn regrid(rows: &[f32], width: usize, side: usize) -> Vec<f32> {
    const SHARPNESS: f32 = -0.75;
    let stored = (rows.len() / width).isqrt();
    let taps = |place: usize| {
        let centre = (place as f32 + 0.5) * stored as f32 / side as f32 - 0.5;
        [-1.0, 0.0, 1.0, 2.0].map(|offset: f32| {
            let at = centre.floor() + offset;
            let distance = (at - centre).abs();
            ((at as usize).min(stored - 1), crate::image::cubic(SHARPNESS.into(), distance.into()) as f32)
        })
    };
    let mut resampled = vec![0.0; side * side * width];
    for (place, row) in resampled.chunks_mut(width).enumerate() {
        for ((y, down), (x, across)) in taps(place / side).into_iter().flat_map(|y| taps(place % side).map(|x| (y, x)))
        {
            row.iter_mut()
                .zip(&rows[(y * stored + x) * width..])
                .for_each(|(sum, number)| *sum += down * across * number);
        }
    }
    resampled
}
