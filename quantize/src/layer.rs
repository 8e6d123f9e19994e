//! One decoder layer as the engine defines it, with its weights in some folder.

use std::ops::Range;

use halfbyte_core::checkpoint::{Recipe, Source, Tensors, WeightPlan};
use halfbyte_core::graph::{Graph, Linear, Op, ValueId};
use halfbyte_core::models::{Blueprint, Config};
use halfbyte_core::weights::WeightId;
use halfbyte_core::{Error, Result};
use pollster::block_on;

use crate::output::workdir::Workdir;
use crate::runner::Runner;
use crate::settings::context;
use crate::stream::Stream;

pub struct Layer<'a> {
    pub blueprint: Blueprint,
    pub plan: WeightPlan,
    pub source: &'a dyn Source,
    pub tensors: &'a Tensors,
    /// Attention's input and output, then the MLP's.
    pub linears: [Linear; 4],
}

impl<'a> Layer<'a> {
    pub fn new(config: &Config, index: usize, source: &'a dyn Source, tensors: &'a Tensors) -> Result<Self> {
        let blueprint = Blueprint::layer(config, context(config), index);
        let linears =
            blueprint.graph.ops.iter().filter_map(|op| if let Op::Linear(op) = op { Some(op.clone()) } else { None });
        let linears = Vec::from_iter(linears).try_into();
        let linears = linears.map_err(|_| Error::Request(format!("{} cannot be quantized", config.architecture)))?;
        Ok(Self {
            plan: block_on(WeightPlan::new(&blueprint.recipes, None, tensors, source))?,
            blueprint,
            source,
            tensors,
            linears,
        })
    }

    pub fn recipes(&self) -> impl Iterator<Item = (WeightId, &Recipe)> {
        (0..).map(WeightId).zip(&self.blueprint.recipes)
    }

    pub fn load(&self, runner: &mut Runner) -> Result<()> {
        block_on(halfbyte_core::load::upload(&self.plan, self.source, runner.backend()))
    }

    pub fn release(&self, runner: &mut Runner) {
        self.recipes().for_each(|(id, _)| runner.backend().release_weight(id));
    }

    /// The graph as far as `last`, with taps.
    pub fn tapped(&self, last: &Linear, taps: &[ValueId]) -> Graph {
        let mut graph = self.blueprint.graph.clone();
        let end = graph.ops.iter().position(|op| matches!(op, Op::Linear(op) if op.weight == last.weight));
        graph.ops.truncate(end.map_or(usize::MAX, |end| end + 1));
        graph.ops.extend(taps.iter().copied().map(Op::Tap));
        graph
    }

    /// The whole graph, with a tap on its result.
    pub fn whole(&self) -> Graph {
        let [.., down] = &self.linears;
        self.tapped(down, &[down.output])
    }

    /// Runs the loaded layer over `input`, into the stream called `name`.
    pub fn advance(
        &self,
        runner: &mut Runner,
        input: &Stream,
        windows: &[Range<usize>],
        workdir: &Workdir,
        name: &str,
    ) -> Result<Stream> {
        let mut draft = workdir.draft()?;
        runner.sweep(&self.whole(), input, windows, |_, _, [output]| draft.write(&output))?;
        workdir.keep(draft, name)?;
        Stream::open(workdir, name, input.width)
    }
}
