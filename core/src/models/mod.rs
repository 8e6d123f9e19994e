//! Architectures. Each is one function from a config to recipes and ops, and knows no backend.

mod decoder;

use crate::checkpoint::{Config, Part, Recipe};
use crate::graph::Graph;
use crate::weights::{Role, WeightId};

/// A model as data.
#[derive(Clone, Debug, Default)]
pub struct Blueprint {
    /// What to compute.
    pub graph: Graph,
    /// Where each weight comes from, by [`WeightId`].
    pub recipes: Vec<Recipe>,
}

impl Blueprint {
    /// The model that `config` describes, for sessions of `context` tokens.
    pub fn new(config: &Config, context: usize) -> Self {
        decoder::build(config, context)
    }

    /// One of its decoder layers alone, on a residual stream that is fed in. The last op writes the stream.
    pub fn layer(config: &Config, context: usize, layer: usize) -> Self {
        decoder::build_layer(config, context, layer)
    }

    /// Declares a weight that joins the tensor `suffix` of each `(module, outputs)`.
    fn weight(&mut self, role: Role, inputs: usize, modules: &[(String, usize)], suffix: &str) -> WeightId {
        let parts = modules.iter().map(|(module, outputs)| Part::whole(format!("{module}.{suffix}"), *outputs));
        self.recipes.push(Recipe::new(role, inputs, parts.collect()));
        WeightId(self.recipes.len() - 1)
    }

    /// Declares the matrix and, if there is one, the bias of some linear modules that share an input.
    fn linear(
        &mut self,
        role: Role,
        inputs: usize,
        modules: &[(String, usize)],
        bias: bool,
    ) -> (WeightId, Option<WeightId>) {
        (self.weight(role, inputs, modules, "weight"), bias.then(|| self.weight(Role::Vector, 1, modules, "bias")))
    }
}
