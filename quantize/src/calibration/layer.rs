//! One decoder layer as the engine defines it, with its weights in some folder.

use std::ops::Range;

use halfbyte_core::Result;
use halfbyte_core::backend::Backend;
use halfbyte_core::checkpoint::{Recipe, Source, Tensors, WeightPlan};
use halfbyte_core::graph::{Experts, Graph, Linear, Op, ValueId};
use halfbyte_core::models::{Blueprint, Config};
use halfbyte_core::weights::WeightId;
use pollster::block_on;

use super::block::Block;
use super::runner::Runner;
use super::stream::ResidualStream;
use crate::settings::context;
use crate::workdir::PartialFile;

pub struct Layer<'a> {
    pub blueprint: Blueprint,
    pub plan: WeightPlan,
    pub source: &'a dyn Source,
    pub mixer: Block,
    pub mlp: Block,
}

/// What a step's rows were on their way through a layer.
pub struct Activations {
    pub rows: Range<usize>,
    pub input: Vec<f32>,
    /// What the mixer's writer read.
    pub mixed: Vec<f32>,
    /// The residual stream between the blocks.
    pub middle: Vec<f32>,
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

    /// The graph with `taps` at its end. It stops short of any experts, unless it is to be `whole`.
    pub fn graph(&self, whole: bool, taps: &[ValueId]) -> Graph {
        let mut graph = self.blueprint.graph.clone();
        graph.ops.retain(|op| whole || !matches!(op, Op::Experts(_)));
        graph.ops.extend(taps.iter().copied().map(Op::Tap));
        graph
    }

    /// Runs the loaded layer over `input`, into `output`. `observe` sees every step.
    pub fn forward(
        &self,
        runner: &mut Runner,
        input: &ResidualStream,
        windows: &[Range<usize>],
        output: &mut PartialFile,
        mut observe: impl FnMut(&mut dyn Backend, Activations) -> Result<()>,
    ) -> Result<()> {
        let mut graph = self.graph(true, &[self.residual()]);
        let border = self.mlp.ops.start;
        graph.ops.splice(border..border, [self.out().input, self.residual()].map(Op::Tap));
        runner.run_windows(&graph, input, windows, |backend, rows, input, [mixed, middle, result]| {
            output.write(&result)?;
            observe(backend, Activations { rows, input, mixed, middle })
        })
    }
}
