//! Runs small graphs over a residual stream, and counts its rows as progress.

use std::ops::Range;

use halfbyte_core::backend::{Backend, Limits, ProgramId};
use halfbyte_core::graph::{Graph, Linear, Norm, Op, Rows};
use halfbyte_core::sampling::all_finite;
use halfbyte_core::step::{Feed, SlotId, Span, StateLease, Step};
use halfbyte_core::weights::{Format, Role, Slab, SlabData, WeightId, WeightSpec};
use halfbyte_core::{Error, Result, TokenId};
use pollster::block_on;

use super::stream::ResidualStream;
use super::windows::Windows;
use crate::settings::{Listener, Progress, STEP_ROWS};

pub struct Runner<'a> {
    backend: Box<dyn Backend>,
    limits: Limits,
    /// Whether dense matmuls may round their operands to 16 bits, which is far below what 4-bit weights lose.
    allows_rounding: bool,
    listener: Listener<'a>,
    task: &'static str,
    done: usize,
    total: usize,
}

impl<'a> Runner<'a> {
    pub fn new(backend: Box<dyn Backend>, windows: &Windows, listener: Listener<'a>) -> Self {
        let limits = Limits::alone(STEP_ROWS, 1, windows.longest());
        Self {
            backend,
            limits,
            allows_rounding: !windows.calibration.is_empty(),
            listener,
            task: "",
            done: 0,
            total: 0,
        }
    }

    pub fn backend(&mut self) -> &mut dyn Backend {
        &mut *self.backend
    }

    pub fn notice(&mut self, line: &str) {
        (self.listener)(Progress::Notice(line));
    }

    /// Starts a task of `total` rows.
    pub fn begin_task(&mut self, task: &'static str, done: usize, total: usize) {
        self.task = task;
        self.done = done;
        self.total = total;
        self.add_progress(0);
    }

    fn add_progress(&mut self, rows: usize) {
        self.done += rows;
        (self.listener)(Progress::Step { task: self.task, done: self.done, total: self.total });
    }

    /// Feeds each window to `graph` from an empty KV cache and state. `on_step` gets each step's rows, input and taps.
    pub fn run_windows<const TAPS: usize>(
        &mut self,
        graph: &Graph,
        input: &ResidualStream,
        windows: &[Range<usize>],
        mut on_step: impl FnMut(&mut dyn Backend, Range<usize>, Vec<f32>, [Vec<f32>; TAPS]) -> Result<()>,
    ) -> Result<()> {
        let graph = &Graph { allows_rounding: self.allows_rounding, ..graph.clone() };
        let is_recurrent = !graph.states.is_empty();
        let limits = Limits { slots: is_recurrent.into(), ..self.limits.clone() };
        let program = block_on(self.backend.compile(graph, limits, None))?.id;
        for window in windows {
            for start in window.clone().step_by(STEP_ROWS) {
                let rows = start..window.end.min(start + STEP_ROWS);
                let mut span = Span::alone(rows.start - window.start..rows.end - window.start);
                if is_recurrent {
                    let read = (span.positions.start > 0).then_some(SlotId(0));
                    span.state = StateLease { read, writes: vec![(span.positions.end - 1, SlotId(0))] };
                }
                let (activations, taps) = step(&mut *self.backend, program, span, input.read(&rows)?)?;
                on_step(&mut *self.backend, rows.clone(), activations, taps)?;
                self.add_progress(rows.len());
            }
        }
        self.backend.release_program(program);
        Ok(())
    }
}

/// A graph that taps what `norm` and the weight `id` make of the rows that it is fed.
pub fn linear_graph(norm: Option<Norm>, id: WeightId, spec: &WeightSpec) -> Graph {
    let mut graph = Graph::default();
    let [input, output] = [spec.inputs, spec.written_width()].map(|width| graph.value(Rows::Tokens, width));
    let linear = Linear { norm, ..Linear::new(input, id, output) };
    graph.ops = vec![Op::Feed { port: 0, output: input }, Op::Linear(linear), Op::Tap(output)];
    graph
}

/// Takes each of `batches`, of up to [`STEP_ROWS`] rows, through `norm` and a weight that is kept as `id` meanwhile.
pub fn run_linear(
    backend: &mut dyn Backend,
    norm: Option<Norm>,
    (id, role, slab): (WeightId, Role, Slab),
    batches: impl Iterator<Item = Result<Vec<f32>>>,
    mut on_result: impl FnMut(&mut dyn Backend, usize, Vec<f32>) -> Result<()>,
) -> Result<()> {
    let format = match &slab.data {
        SlabData::Dense(floats) => Format::Dense(floats.float),
        SlabData::Quantized(levels) => Format::Quantized(levels.grouping),
    };
    let spec = WeightSpec { role, format, outputs: slab.outputs.len(), inputs: slab.inputs.len() };
    backend.allocate(id, &spec)?;
    block_on(backend.upload(id, slab))?;
    let graph = linear_graph(norm, id, &spec);
    let program = block_on(backend.compile(&graph, Limits::alone(STEP_ROWS, 1, STEP_ROWS), None))?.id;
    for (index, numbers) in batches.enumerate() {
        let numbers = numbers?;
        let (_, [result]) = step(backend, program, Span::alone(0..numbers.len() / spec.inputs), numbers)?;
        on_result(backend, index, result)?;
    }
    backend.release_program(program);
    backend.release_weight(id);
    Ok(())
}

/// Returns the input `numbers` again, which saves a copy, and the taps.
fn step<const TAPS: usize>(
    backend: &mut dyn Backend,
    program: ProgramId,
    span: Span,
    numbers: Vec<f32>,
) -> Result<(Vec<f32>, [Vec<f32>; TAPS])> {
    let mut step = Step {
        tokens: vec![TokenId(0); span.positions.len()],
        spans: vec![span],
        feeds: vec![Feed { port: 0, first_row: 0, numbers }],
        ..Step::default()
    };
    let ticket = backend.submit(program, &step)?;
    let taps = block_on(backend.read(ticket))?.taps;
    match <[_; TAPS]>::try_from(taps) {
        // The last tap is downstream of the residual stream, so a fault there reaches it.
        Ok(taps) if taps.last().is_none_or(|tap| all_finite(tap)) => Ok((step.feeds.remove(0).numbers, taps)),
        _ => Err(Error::Backend(
            "the model produced NaN or infinite numbers; its weights are damaged or overflow".into(),
        )),
    }
}
