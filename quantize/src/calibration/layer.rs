//! One decoder layer as the engine defines it, with its weights in some folder.

use std::ops::Range;

use halfbyte_core::checkpoint::{Recipe, Source, Tensors, WeightPlan};
use halfbyte_core::graph::{Graph, Linear, Op, ValueId};
use halfbyte_core::models::{Blueprint, Config};
use halfbyte_core::weights::WeightId;
use halfbyte_core::{Error, Result};
use pollster::block_on;

use super::runner::Runner;
use super::stream::ResidualStream;
use crate::settings::context;
use crate::workdir::Workdir;

pub struct Layer<'a> {
    pub blueprint: Blueprint,
    pub plan: WeightPlan,
    pub source: &'a dyn Source,
    pub tensors: &'a Tensors,
    /// The projections in the order that they run: qkv, out, gate-up, down.
    pub linears: [Linear; 4],
}

impl<'a> Layer<'a> {
    pub fn new(config: &Config, index: usize, source: &'a dyn Source, tensors: &'a Tensors) -> Result<Self> {
        let blueprint = Blueprint::layer(config, context(config), index);
        let linears = blueprint.graph.ops.iter().filter_map(|op| match op {
            Op::Linear(linear) => Some(linear.clone()),
            _ => None,
        });
        let Ok(linears) = Vec::from_iter(linears).try_into() else {
            return Err(Error::Request(format!("{} cannot be quantized", config.architecture)));
        };
        let plan = block_on(WeightPlan::new(&blueprint.recipes, None, tensors, source))?;
        Ok(Self { blueprint, plan, source, tensors, linears })
    }

    pub fn recipes(&self) -> impl Iterator<Item = (WeightId, &Recipe)> {
        (0..).map(WeightId).zip(&self.blueprint.recipes)
    }

    pub fn load(&self, runner: &mut Runner) -> Result<()> {
        block_on(halfbyte_core::load::upload(&self.plan, self.source, runner.backend()))
    }

    pub fn release(&self, runner: &mut Runner) {
        for (id, _) in self.recipes() {
            runner.backend().release_weight(id);
        }
    }

    /// The graph as far as `last`, with taps.
    pub fn graph_until(&self, last: &Linear, taps: &[ValueId]) -> Graph {
        let mut graph = self.blueprint.graph.clone();
        let end = graph.ops.iter().position(|op| matches!(op, Op::Linear(op) if op.weight == last.weight));
        graph.ops.truncate(end.map_or(usize::MAX, |end| end + 1));
        graph.ops.extend(taps.iter().copied().map(Op::Tap));
        graph
    }

    /// The whole graph, with a tap on its result.
    pub fn full_graph(&self) -> Graph {
        let [.., down] = &self.linears;
        self.graph_until(down, &[down.output])
    }

    /// Runs the loaded layer over `input`, into the stream called `name`.
    pub fn forward(
        &self,
        runner: &mut Runner,
        input: &ResidualStream,
        windows: &[Range<usize>],
        workdir: &Workdir,
        name: &str,
    ) -> Result<ResidualStream> {
        let mut file = workdir.create_partial()?;
        runner.run_windows(&self.full_graph(), input, windows, |_, _, [output]| file.write(&output))?;
        workdir.keep_as_state(file, name)?;
        ResidualStream::open(workdir, name, input.width)
    }
}
