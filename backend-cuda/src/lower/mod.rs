//! Lowers a graph to kernel launches, for steps of one shape.

pub mod attention;
pub mod delta_net;
mod experts;
pub mod lora;
pub mod matmul;
mod rows;
pub mod sample;
mod stream_k;

use std::collections::HashMap;
use std::ops::Range;

use halfbyte_core::Result;
use halfbyte_core::backend::unallocated;
use halfbyte_core::gpu::{ResultLayout, Shape};
use halfbyte_core::graph::{self, Function, Graph, Op, ValueId};
use halfbyte_core::step::Step;
use halfbyte_core::weights::WeightId;

use crate::chunks::Chunks;
use crate::driver::{Gpu, Launch};
use crate::parameters::{Norm, Rows};
use crate::weight::Weight;
use crate::workspace::Workspace;

pub enum Command {
    /// With what it works on, for profiles.
    Launch(Launch, String),
    /// The logits are ready, and `sample_token` has not yet put penalties into them.
    Logits(Rows),
    /// With its height.
    Tap(Rows, usize),
    /// An address, and how many numbers.
    AllReduce(u64, usize),
    /// With its port.
    Feed(usize, ValueId, Rows),
    /// Zeroes a value.
    Clear(ValueId),
}

impl Command {
    /// Makes room in `layout` for what it sends to the host. Returns where each copy goes, and the address it comes from.
    pub fn copies_down(&self, step: &Step, layout: &mut ResultLayout) -> Vec<(Range<usize>, u64)> {
        let mut copies = Vec::new();
        match *self {
            Self::Logits(logits) => {
                for (index, _) in step.output_rows.iter().enumerate().filter(|(_, output_row)| output_row.wants_logits)
                {
                    let address = logits.data + (index * logits.padded() * size_of::<f32>()) as u64;
                    copies.push((layout.reserve_logits(index, logits.width as usize), address));
                }
            }
            Self::Tap(rows, height) => {
                let words = layout.reserve_tap(height, rows.width as usize, rows.padded());
                if height > 0 {
                    copies.push((words, rows.data));
                }
            }
            Self::Launch(..) | Self::Feed(..) | Self::Clear(_) | Self::AllReduce(..) => {}
        }
        copies
    }
}

pub struct Lowering<'a> {
    pub gpu: &'a Gpu,
    pub graph: &'a Graph,
    pub weights: &'a HashMap<WeightId, Weight>,
    pub workspace: &'a Workspace,
    /// The address of the step's inputs.
    pub step: u64,
    pub shape: Shape,
    pub chunks: Chunks,
    /// The indices of the ops that run.
    pub ops: Range<usize>,
    pub is_fed: bool,
    /// Whether each row is the output row of the same number.
    pub outputs_every_row: bool,
}

impl Lowering<'_> {
    pub fn commands(&self) -> Result<Vec<Command>> {
        let mut commands = Vec::new();
        for (index, op) in self.ops.clone().zip(&self.graph.ops[self.ops.clone()]) {
            match op {
                Op::Embed { table, scale, output } => {
                    commands.push(self.embed(self.weight(*table)?, *scale, *output)?)
                }
                Op::Feed { port, output } => commands.push(Command::Feed(*port, *output, self.rows(*output))),
                &Op::AddFeed { port, scratch, output } if self.is_fed => commands.extend([
                    Command::Clear(scratch),
                    Command::Feed(port, scratch, self.rows(scratch)),
                    self.map(&graph::Map { input: scratch, function: Function::Add { gains: None }, output })?,
                ]),
                Op::Linear(op) if self.height(op.input) > 0 => commands.extend(self.linear(op)?),
                Op::Experts(op) if self.height(op.input) > 0 => commands.extend(self.experts(op)?),
                Op::Lora(op) if self.shape.is_adapted && self.height(op.input) > 0 => {
                    commands.extend(self.lora(index, op)?)
                }
                Op::Map(op) if self.height(op.output) > 0 => commands.push(self.map(op)?),
                Op::Rope(_) | Op::Attention(_) => commands.extend(self.attention(index)?),
                Op::DeltaNet(op) => commands.extend(self.delta_net(op)?),
                Op::Gather { input, output } if self.shape.output_rows > 0 && self.alias(*output) == *output => {
                    commands.push(self.gather(*input, *output)?)
                }
                Op::Sample(op) if self.shape.output_rows > 0 => commands.extend(self.sample(op)?),
                Op::Tap(value) => commands.push(Command::Tap(self.rows(*value), self.height(*value))),
                Op::AllReduce(value) if self.height(*value) > 0 => {
                    let rows = self.rows(*value);
                    commands.push(Command::AllReduce(rows.data, self.height(*value) * rows.padded()));
                }
                Op::AllReduce(_)
                | Op::AddFeed { .. }
                | Op::Linear(_)
                | Op::Experts(_)
                | Op::Lora(_)
                | Op::Map(_)
                | Op::Gather { .. }
                | Op::Sample(_) => {}
            }
        }
        Ok(commands)
    }

    /// A launch that a profile names by its kernel alone. `block` is its threads and its shared bytes.
    fn launch(
        &self,
        kernel: (&str, &'static str),
        grid: [usize; 3],
        block: (usize, usize),
        parameters: &impl bytemuck::Pod,
    ) -> Result<Command> {
        Ok(Command::Launch(self.gpu.prepare(kernel, grid, block, parameters)?, String::new()))
    }

    fn weight(&self, id: WeightId) -> Result<&Weight> {
        self.weights.get(&id).ok_or_else(|| unallocated(id))
    }

    /// An optional vector's address, or null.
    fn vector(&self, id: Option<WeightId>) -> Result<u64> {
        id.map_or(Ok(0), |id| self.weight(id).map(Weight::address))
    }

    fn height(&self, value: ValueId) -> usize {
        if self.graph.values[value.0].rows == graph::Rows::Tokens { self.shape.rows } else { self.shape.output_rows }
    }

    fn alias(&self, value: ValueId) -> ValueId {
        if self.outputs_every_row { self.workspace.aliases[value.0] } else { value }
    }

    fn rows(&self, value: ValueId) -> Rows {
        let ValueId(index) = self.alias(value);
        let data = self.workspace.scratch.values[index].address();
        let width = self.graph.values[index].width as u32;
        Rows { data, width, is_half: self.workspace.is_half[index].into() }
    }

    fn norm(&self, norm: Option<graph::Norm>) -> Result<Norm> {
        let Some(graph::Norm { gains, epsilon }) = norm else { return Ok(Norm::default()) };
        Ok(Norm { gains: self.weight(gains)?.address(), epsilon, unused: 0 })
    }

    fn table(&self, offset: usize) -> u64 {
        self.step + (offset * size_of::<u32>()) as u64
    }

    fn places(&self) -> u64 {
        self.table(self.shape.places_offset())
    }
}
