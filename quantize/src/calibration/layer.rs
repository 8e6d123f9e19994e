//! One decoder layer as the engine defines it, with its weights in some folder.

use halfbyte_core::Result;
use halfbyte_core::checkpoint::{Recipe, Source, Tensors, WeightPlan};
use halfbyte_core::graph::{Experts, Graph, Linear, Op, ValueId};
use halfbyte_core::models::{Blueprint, Config};
use halfbyte_core::weights::WeightId;
use pollster::block_on;

use super::block::Block;
use super::runner::Runner;
use crate::settings::context;

pub struct Layer<'a> {
    pub blueprint: Blueprint,
    pub plan: WeightPlan,
    pub source: &'a dyn Source,
    pub mixer: Block,
    pub mlp: Block,
}

impl<'a> Layer<'a> {
    pub fn new(config: &Config, index: usize, source: &'a dyn Source, tensors: &Tensors) -> Result<Self> {
        let blueprint = Blueprint::layer(config, context(config), index);
        let [mixer, mlp] = Block::both(&blueprint.graph);
        let plan = block_on(WeightPlan::new(&blueprint.recipes, None, tensors, source))?;
        Ok(Self { blueprint, plan, source, mixer, mlp })
    }

    pub fn recipes(&self) -> impl Iterator<Item = (WeightId, &Recipe)> {
        (0..).map(WeightId).zip(&self.blueprint.recipes)
    }

    /// Whether a weight is a matrix that is quantized.
    pub fn quantizes(&self, id: WeightId) -> bool {
        !self.blueprint.recipes[id.0].stays_dense
    }

    pub fn residual(&self) -> ValueId {
        self.blueprint.graph.ops[0].values()[0]
    }

    /// The mixer's out projection.
    pub fn out(&self) -> &Linear {
        self.mixer.writer.as_ref().expect("every mixer ends in a matmul")
    }

    pub fn experts(&self) -> Option<&Experts> {
        self.blueprint.graph.ops.iter().find_map(|op| if let Op::Experts(experts) = op { Some(experts) } else { None })
    }

    /// The matmul that writes `value`.
    pub fn maker_of(&self, value: ValueId) -> Option<&Linear> {
        self.blueprint.graph.ops.iter().find_map(|op| match op {
            Op::Linear(linear) if linear.output == value => Some(linear),
            _ => None,
        })
    }

    pub fn load(&self, runner: &mut Runner) -> Result<()> {
        block_on(halfbyte_core::load::upload(&self.plan, self.source, runner.backend()))
    }

    pub fn release(&self, runner: &mut Runner) {
        for (id, _) in self.recipes() {
            runner.backend().release_weight(id);
        }
    }

    /// The whole graph, with taps on some values `between` the blocks, and on some at its `end`.
    pub fn graph(&self, between: &[ValueId], end: &[ValueId]) -> Graph {
        let mut graph = self.blueprint.graph.clone();
        let border = self.mlp.ops.start;
        graph.ops.splice(border..border, between.iter().copied().map(Op::Tap));
        graph.ops.extend(end.iter().copied().map(Op::Tap));
        graph
    }

    /// The MLP alone, with taps at its `end`. It is fed the stream between the blocks.
    pub fn mlp_graph(&self, end: &[ValueId]) -> Graph {
        let Graph { values, ops, .. } = self.graph(&[], end);
        let ops = [&ops[..1], &ops[self.mlp.ops.start..]].concat();
        Graph { values, ops, ..Graph::default() }
    }
}
