//! CUDA graphs for plain decoding: one for each bucket of batch sizes, with the screened head and with the full one, with
//! adapters and without.

use std::rc::Rc;

use halfbyte_core::Result;
use halfbyte_core::backend::Limits;
use halfbyte_core::gpu::{Shape, bucket};
use halfbyte_core::graph::{Graph, Op};
use halfbyte_core::step::Step;

use crate::driver::{CudaGraph, Gpu};
use crate::lower::Command;
use crate::parameters::Rows;
use crate::values::outputs_every_row;

/// What one kernel of a graph takes on the card before CUDA 12.4, as PyTorch's guide to its CUDA graphs gives it.
const OLD_NODE_BYTES: usize = 64 << 10;
const LEAN_GRAPHS_DRIVER: u32 = 12_040;
/// The same from then on. An estimate on the safe side.
const NODE_BYTES: usize = 16 << 10;

/// Which steps a CUDA graph serves.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Bucket {
    pub rows: usize,
    pub shortlisted: bool,
    pub is_adapted: bool,
}

impl Bucket {
    pub fn of(graph: &Graph, shape: Shape) -> Self {
        Self {
            rows: bucket(shape.rows),
            shortlisted: shape.shortlisted && graph.samples(),
            is_adapted: shape.is_adapted && graph.has_adapters(),
        }
    }

    /// All that a program captures. None if its steps are fed, or have a tap before another kind of op: a graph holds no copies.
    pub fn all(gpu: &Gpu, graph: &Graph, limits: &Limits) -> Vec<Self> {
        let embeds = graph.ops.iter().any(|op| matches!(op, Op::Embed { .. }));
        let is_tap = |op: &&Op| matches!(op, Op::Tap(_));
        let taps_early = graph.ops.iter().rev().skip_while(is_tap).any(|op| is_tap(&op));
        if !gpu.launching.uses_graphs() || !embeds || taps_early {
            return Vec::new();
        }
        let mut all = Vec::new();
        for (shortlisted, is_adapted) in [(false, false), (true, false), (false, true), (true, true)] {
            for rows in 1..=limits.output_rows {
                let bucket = Self::of(graph, Shape { rows, shortlisted, is_adapted, ..Shape::default() });
                if !all.contains(&bucket) {
                    all.push(bucket);
                }
            }
        }
        all
    }
}

/// What a program's CUDA graphs take on the card.
pub fn bytes(gpu: &Gpu, graph: &Graph, limits: &Limits) -> usize {
    let nodes = |bucket: &Bucket| {
        let in_halves = graph.ops.iter().map(|op| match op {
            Op::Experts(_) => 8,
            Op::Lora(_) => 4 * usize::from(bucket.is_adapted),
            // Most of these are one kernel, and at most every other one is two.
            _ => 3,
        });
        in_halves.sum::<usize>() / 2
    };
    let node_bytes = if gpu.card.driver < LEAN_GRAPHS_DRIVER { OLD_NODE_BYTES } else { NODE_BYTES };
    Bucket::all(gpu, graph, limits).iter().map(nodes).sum::<usize>() * node_bytes
}

/// Whether every row samples a token, and nothing else goes up or comes down. Such steps have few shapes.
pub fn is_plain_decode(step: &Step) -> bool {
    outputs_every_row(step)
        && step.feeds.is_empty()
        && step.stage.is_none()
        && !step.output_rows.iter().any(|output_row| output_row.wants_logits)
}

/// A step's launches, for replay.
pub struct Captured {
    pub graph: CudaGraph,
    /// The values to copy down after it.
    pub taps: Vec<Rows>,
}

impl Captured {
    pub fn new(gpu: &Rc<Gpu>, commands: &[Command]) -> Result<Self> {
        let queue = |command: &Command| match *command {
            Command::Launch(ref launch, _) => gpu.launch(launch),
            Command::AllReduce(address, count) => gpu.all_reduce(address, count),
            Command::Logits(_) | Command::Tap(..) | Command::Feed(..) | Command::Clear(_) => Ok(()),
        };
        let graph = CudaGraph::new(gpu, || commands.iter().try_for_each(queue))?;
        let tapped = |command: &Command| if let Command::Tap(rows, _) = command { Some(*rows) } else { None };
        Ok(Self { graph, taps: commands.iter().filter_map(tapped).collect() })
    }
}
