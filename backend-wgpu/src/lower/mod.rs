//! Lowers a graph to every launch that any step may need.

mod attention;
mod delta_net;
mod experts;
mod lora;
mod matmul;
mod rows;
mod sample;

use std::collections::HashMap;

use halfbyte_core::Result;
use halfbyte_core::backend::{Limits, unallocated};
use halfbyte_core::graph::{Graph, Norm, Op, ValueId};
use halfbyte_core::weights::WeightId;

use crate::gpu::Buffer;
use crate::kernels::{Kernel, Launch, Target};
use crate::schedule::{Grid, Schedule, When};
use crate::weight::{Matrix, Screen, Weight};
use crate::workspace::Workspace;

pub enum Command {
    Launch(Launch, Schedule),
    /// Rows of this many logits are ready, and have no penalties in them yet.
    Logits(usize),
    Tap(ValueId),
    AllReduce(ValueId),
    /// With its port.
    Feed(usize, ValueId),
    /// Zeroes a value, in a step with a feed.
    Clear(ValueId),
}

impl Command {
    pub fn launch(&self) -> Option<&Launch> {
        if let Self::Launch(launch, _) = self { Some(launch) } else { None }
    }
}

struct Lowering<'a> {
    graph: &'a Graph,
    limits: &'a Limits,
    weights: &'a HashMap<WeightId, Weight>,
    workspace: &'a Workspace,
    target: Target,
    /// Of the launches that are pushed next.
    when: When,
    /// Where the next `Lora` op's entries start in the table of updates.
    first_adapter: usize,
    /// The index of the op that they belong to.
    op: usize,
    commands: Vec<(usize, Command)>,
}

/// Each command, after the index of its op.
pub fn lower(
    graph: &Graph,
    limits: &Limits,
    weights: &HashMap<WeightId, Weight>,
    workspace: &Workspace,
    target: Target,
) -> Result<Vec<(usize, Command)>> {
    let mut lowering = Lowering {
        graph,
        limits,
        weights,
        workspace,
        target,
        when: When::Always,
        first_adapter: 0,
        op: 0,
        commands: Vec::new(),
    };
    for (index, op) in graph.ops.iter().enumerate() {
        lowering.op = index;
        match op {
            Op::Embed { table, scale, output } => lowering.embed(*table, *scale, *output)?,
            Op::Feed { port, output } => lowering.command(Command::Feed(*port, *output)),
            &Op::AddFeed { port, scratch, output } => lowering.add_feed(port, scratch, output)?,
            Op::Linear(op) => lowering.linear(op)?,
            Op::Experts(op) => lowering.experts(op)?,
            Op::Lora(op) => lowering.lora(op)?,
            Op::Map(op) => lowering.map(op)?,
            Op::Rope(_) | Op::Attention(_) => lowering.attention(index)?,
            Op::DeltaNet(op) => lowering.delta_net(op)?,
            Op::Gather { input, output } => lowering.gather(*input, *output),
            Op::Sample(op) => lowering.sample(op)?,
            Op::AllReduce(value) => lowering.command(Command::AllReduce(*value)),
            Op::Tap(value) => lowering.command(Command::Tap(*value)),
        }
    }
    Ok(lowering.commands)
}

impl<'a> Lowering<'a> {
    fn matrix(&self, id: WeightId) -> Result<(&'a Matrix, Option<&'a Screen>)> {
        let Some(Weight::Matrix { matrix, screen, .. }) = self.weights.get(&id) else { return Err(unallocated(id)) };
        Ok((matrix, screen.as_ref()))
    }

    fn vector(&self, id: Option<WeightId>) -> Result<&'a Buffer> {
        let Some(id) = id else { return Ok(&self.workspace.nothing) };
        if let Some(Weight::Vector(buffer)) = self.weights.get(&id) { Ok(buffer) } else { Err(unallocated(id)) }
    }

    fn gains(&self, norm: Option<Norm>) -> Result<&'a Buffer> {
        self.vector(norm.map(|norm| norm.gains))
    }

    fn value(&self, value: ValueId) -> &'a Buffer {
        &self.workspace.values[value.0]
    }

    /// Every kernel takes the step first.
    fn launch(&self, kernel: Kernel, parameters: &impl bytemuck::Pod) -> Launch {
        Launch::new(kernel, parameters).reads(&self.workspace.inputs)
    }

    fn push(&mut self, launch: Launch, grid: Grid) {
        self.push_costly(launch, grid, 0, String::new());
    }

    fn push_costly(&mut self, launch: Launch, grid: Grid, work: u64, subject: String) {
        self.command(Command::Launch(launch, Schedule { grid, when: self.when, work, subject }));
    }

    fn command(&mut self, command: Command) {
        self.commands.push((self.op, command));
    }

    /// Pushes launches that run only in some steps.
    fn only(&mut self, when: When, push: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let outer = std::mem::replace(&mut self.when, when);
        push(self)?;
        self.when = outer;
        Ok(())
    }
}
