//! Runs a compiled graph. A step is one write, one compute pass and one readback, unless it is long or wants more back.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use halfbyte_core::Result;
use halfbyte_core::backend::{Limits, Profile, other_ranks};
use halfbyte_core::communicator::Communicator;
use halfbyte_core::gpu::{Inputs, ResultLayout};
use halfbyte_core::graph::{Graph, PoolId, Value, ValueId};
use halfbyte_core::step::{Output, Step};
use halfbyte_core::weights::WeightId;

use crate::gpu::{Buffer, Gpu, Readback, Usage};
use crate::kernels::{Bound, Kernels};
use crate::lower::{Command, lower};
use crate::schedule::Extent;
use crate::states::{bands, chunked_spans_offset};
use crate::timer::{Timer, WORDS_PER_LAUNCH};
use crate::weight::Weight;
use crate::workspace::{Workspace, row_bytes};

/// The multiply-adds after which a step is cut into another submit. Windows resets a GPU that takes two seconds over
/// one, and a slow integrated GPU takes a fifth of a second over this.
const SUBMIT_WORK: u64 = 20_000_000_000;
const WORD_BYTES: usize = size_of::<u32>();

halfbyte_core::plain_structs! {
    Header {
        rows, output_rows, places, pages, tasks, splits, leases, recurrent_spans, chunked_spans, bands: u32;
        task_count, split_count, cos_sin: u32; steepest_penalty: f32
    }
}

type Weights = HashMap<WeightId, Weight>;

/// A graph's commands, bound to a workspace's buffers.
pub struct Launches {
    /// Each after the index of its op.
    commands: Vec<(usize, Command)>,
    /// One for each launch among the commands.
    bound: Vec<Bound>,
    _parameters: Buffer,
}

impl Launches {
    pub fn new(
        kernels: &mut Kernels,
        graph: &Graph,
        limits: &Limits,
        weights: &Weights,
        workspace: &Workspace,
    ) -> Result<Self> {
        let commands = lower(graph, limits, weights, workspace, kernels.target)?;
        let (_parameters, bound) =
            kernels.bind(&Vec::from_iter(commands.iter().filter_map(|(_, command)| command.launch())))?;
        Ok(Self { commands, bound, _parameters })
    }
}

pub struct Program {
    gpu: Rc<Gpu>,
    graph: Graph,
    limits: Limits,
    communicator: Option<Communicator>,
    workspace: Workspace,
    launches: Launches,
    /// Readback buffers that no step in flight has.
    spare_results: Vec<Buffer>,
}

/// A step in flight.
pub struct Receipt {
    results: Buffer,
    readback: Readback,
    layout: ResultLayout,
    timer: Option<Timer>,
}

/// One thing that a step does.
enum Action<'a> {
    Dispatch {
        bound: &'a Bound,
        grid: [usize; 2],
        kernel: &'a str,
        subject: &'a str,
    },
    /// From an offset in bytes, to these words of the results.
    Copy(&'a Buffer, usize, Range<usize>),
    /// At an offset in bytes. It takes effect before all that has not been submitted.
    Write(&'a Buffer, usize, Vec<f32>),
    /// So many bytes from an offset in one buffer, to an offset in another.
    Move([(&'a Buffer, usize); 2], usize),
    Clear(&'a Buffer),
    Submit,
    /// Of this many words, by way of the host.
    AllReduce(&'a Buffer, usize),
}

impl Program {
    pub fn new(
        gpu: &Rc<Gpu>,
        graph: Graph,
        limits: Limits,
        communicator: Option<Communicator>,
        workspace: Workspace,
        launches: Launches,
    ) -> Result<Self> {
        let results = (0..limits.steps_in_flight).map(|_| gpu.buffer(Usage::Readback, WORD_BYTES * limits.output_rows));
        let spare_results = results.collect::<Result<_>>()?;
        Ok(Self { gpu: Rc::clone(gpu), graph, limits, communicator, workspace, launches, spare_results })
    }

    /// Queues a step behind those in flight.
    pub fn queue(&mut self, kernels: &mut Kernels, weights: &Weights, step: &Step, timed: bool) -> Result<Receipt> {
        self.limits.check(&self.graph, step)?;
        let inputs = self.workspace.encoder.encode(step);
        let words = self.pack(step, &inputs);
        if self.workspace.make_room(&self.graph, &self.limits, step, size_of_val(&words[..]))? {
            self.launches = Launches::new(kernels, &self.graph, &self.limits, weights, &self.workspace)?;
        }
        // The queue orders this write after the steps in flight, so they can all share the buffer.
        self.workspace.inputs.write(0, &words);

        let spare = self.spare_results.pop();
        let (actions, mut layout) = self.plan(step, &inputs);
        let dispatches = actions.iter().filter(|action| matches!(action, Action::Dispatch { .. })).count();
        let mut timer =
            if timed { Timer::new(&self.gpu, layout.reserve(WORDS_PER_LAUNCH * dispatches))? } else { None };
        let results = match spare.filter(|results| results.bytes() >= WORD_BYTES * layout.words()) {
            Some(results) => results,
            None => self.gpu.buffer(Usage::Readback, WORD_BYTES * layout.words().max(self.limits.output_rows))?,
        };
        self.encode(actions, &results, timer.as_mut())?;
        // A browser may hold a mapping back until all work submitted before the request is done, so it is asked for now.
        let readback = self.gpu.start_read(&results, layout.words());
        Ok(Receipt { results, readback, layout, timer })
    }

    /// Waits for one queued step, and reads its results.
    pub async fn collect(&mut self, receipt: Receipt, profile: Option<&mut Profile>) -> Result<Output> {
        let Receipt { results, readback, layout, timer } = receipt;
        let words = self.gpu.finish_read(&results, readback).await?;
        self.spare_results.push(results);
        if let Some((timer, profile)) = timer.zip(profile) {
            timer.record(&words, profile);
        }
        Ok(layout.decode(&words))
    }

    /// The step as `step.wgsl` reads it.
    fn pack(&self, step: &Step, inputs @ Inputs { shape, words, .. }: &Inputs) -> Vec<u32> {
        let bands = if shape.chunked_spans > 0 { bands(step, inputs) } else { Vec::new() };
        let repetitions = step.output_rows.iter().map(|output_row| output_row.sampling.penalties.repetition);
        let header = Header {
            rows: shape.rows as u32,
            output_rows: shape.output_rows as u32,
            places: shape.places_offset() as u32,
            pages: shape.pages_offset(PoolId(0)) as u32,
            tasks: shape.tasks_offset(0) as u32,
            splits: shape.splits_offset(0) as u32,
            leases: shape.leases_offset() as u32,
            recurrent_spans: shape.spans_offset() as u32,
            chunked_spans: chunked_spans_offset(inputs) as u32,
            bands: words.len() as u32,
            task_count: shape.tasks as u32,
            split_count: shape.splits as u32,
            cos_sin: (words.len() + bands.len()) as u32,
            steepest_penalty: repetitions.map(|factor| factor.max(factor.recip())).fold(1.0, f32::max).min(1e20),
        };
        let mut all = [bytemuck::cast_slice(&[header]), &words[..], &bands].concat();
        for rotary in &self.graph.rotaries {
            let cos_sin = step.rope_positions().flat_map(|position| rotary.cos_sin(position));
            all.extend(cos_sin.flat_map(|(cos, sin)| [cos.to_bits(), sin.to_bits()]));
        }
        all
    }

    fn plan(&self, step: &Step, &Inputs { shape, first_token_slot, .. }: &Inputs) -> (Vec<Action<'_>>, ResultLayout) {
        let mut layout = ResultLayout::new(if self.graph.samples() { shape.output_rows } else { 0 });
        let extent = Extent::of(step, shape);
        let stage = step.stage.clone().unwrap_or_default();
        let carry = |&ValueId(index): &ValueId, saves: bool| {
            let bytes = row_bytes(self.graph.values[index].width);
            let value = (&self.workspace.values[index], 0);
            let store = (&self.workspace.stores[&index], stage.first_row * bytes);
            Action::Move(if saves { [value, store] } else { [store, value] }, shape.rows * bytes)
        };
        let mut actions = Vec::from_iter(stage.loads.iter().map(|value| carry(value, false)));
        let ops = step.ops(&self.graph);
        let mut all_bound = self.launches.bound.iter();
        let mut work_so_far = 0;
        for (op, command) in &self.launches.commands {
            let bound = command.launch().and_then(|_| all_bound.next());
            match *command {
                _ if !ops.contains(op) => {}
                Command::Clear(_) if step.feeds.is_empty() => {}
                Command::Clear(id) => actions.push(Action::Clear(&self.workspace.values[id.0])),
                Command::Launch(ref launch, ref schedule) => {
                    let Some((bound, (grid, work))) = bound.zip(schedule.plan(extent)) else { continue };
                    if shape.rows > 1 && work_so_far > 0 && work_so_far + work > SUBMIT_WORK {
                        actions.push(Action::Submit);
                        work_so_far = 0;
                    }
                    work_so_far += work;
                    actions.push(Action::Dispatch {
                        bound,
                        grid,
                        kernel: launch.kernel.entry,
                        subject: &schedule.subject,
                    });
                }
                Command::Logits(width) => {
                    for (index, _) in
                        step.output_rows.iter().enumerate().filter(|(_, output_row)| output_row.wants_logits)
                    {
                        let words = layout.reserve_logits(index, width);
                        actions.push(Action::Copy(&self.workspace.logits, index * row_bytes(width), words));
                    }
                }
                Command::Feed(port, id) => {
                    let width = self.graph.values[id.0].width;
                    let would_overtake = actions.iter().any(|action| !matches!(action, Action::Write(..)));
                    if would_overtake && step.feeds_of(port).next().is_some() {
                        actions.push(Action::Submit);
                    }
                    actions.extend(step.feeds_of(port).map(|feed| {
                        let numbers = feed.padded(width, row_bytes(width) / WORD_BYTES);
                        Action::Write(&self.workspace.values[id.0], feed.first_row * row_bytes(width), numbers)
                    }));
                }
                Command::AllReduce(id) => {
                    let Value { rows, width } = self.graph.values[id.0];
                    let words = step.height(rows) * row_bytes(width) / WORD_BYTES;
                    if words > 0 {
                        actions.push(Action::AllReduce(&self.workspace.values[id.0], words));
                    }
                }
                Command::Tap(id) => {
                    let Value { rows, width } = self.graph.values[id.0];
                    let words = layout.reserve_tap(step.height(rows), width, row_bytes(width) / WORD_BYTES);
                    actions.push(Action::Copy(&self.workspace.values[id.0], 0, words));
                }
            }
        }
        actions.extend(stage.saves.iter().map(|value| carry(value, true)));
        // Even with no tokens a word comes back, because mapping it is the wait.
        let tokens = if layout.tokens().is_empty() { layout.reserve(1) } else { layout.tokens() };
        actions.push(Action::Copy(&self.workspace.tokens, WORD_BYTES * first_token_slot, tokens));
        (actions, layout)
    }

    fn encode(&self, actions: Vec<Action<'_>>, results: &Buffer, mut timer: Option<&mut Timer>) -> Result<()> {
        let mut encoder = self.gpu.encoder();
        let mut open_pass = None;
        for action in actions {
            // Timestamps are written only at a pass's ends, and nothing but dispatches can be in one.
            if timer.is_some() || !matches!(action, Action::Dispatch { .. }) {
                open_pass = None;
            }
            match action {
                Action::Dispatch { bound, grid, kernel, subject } => {
                    let pass = open_pass.get_or_insert_with(|| {
                        let settings =
                            timer.as_deref_mut().map(|timer| timer.pass(profile_name(kernel, subject, grid)));
                        encoder.begin_compute_pass(&settings.unwrap_or_default()).forget_lifetime()
                    });
                    bound.dispatch(&self.gpu, pass, grid);
                }
                Action::Copy(from, offset, words) => {
                    let start = (WORD_BYTES * words.start) as u64;
                    let bytes = (WORD_BYTES * words.len()) as u64;
                    encoder.copy_buffer_to_buffer(&from.raw, offset as u64, &results.raw, start, bytes);
                }
                Action::Write(into, offset, numbers) => into.write(offset, &numbers),
                Action::Move([(from, start), (into, offset)], bytes) => {
                    encoder.copy_buffer_to_buffer(&from.raw, start as u64, &into.raw, offset as u64, bytes as u64);
                }
                Action::Clear(buffer) => encoder.clear_buffer(&buffer.raw, 0, None),
                Action::Submit => self.gpu.submit(std::mem::replace(&mut encoder, self.gpu.encoder())),
                Action::AllReduce(value, words) => {
                    self.all_reduce(std::mem::replace(&mut encoder, self.gpu.encoder()), value, words)?;
                }
            }
        }
        if let Some(timer) = timer {
            timer.copy_out(&mut encoder, results);
        }
        self.gpu.submit(encoder);
        Ok(())
    }

    /// Submits the work so far, and sums the first `words` of `value` over the ranks.
    fn all_reduce(&self, mut encoder: wgpu::CommandEncoder, value: &Buffer, words: usize) -> Result<()> {
        let copy = self.gpu.buffer(Usage::Readback, WORD_BYTES * words)?;
        encoder.copy_buffer_to_buffer(&value.raw, 0, &copy.raw, 0, (WORD_BYTES * words) as u64);
        self.gpu.submit(encoder);
        // Ranks are native threads, which may block.
        let mut numbers = pollster::block_on(self.gpu.read(&copy, words))?;
        other_ranks(self.communicator.as_ref())?.all_reduce(bytemuck::cast_slice_mut(&mut numbers))?;
        value.write(0, &numbers);
        Ok(())
    }
}

fn profile_name(kernel: &str, subject: &str, [x, y]: [usize; 2]) -> String {
    format!("{}, {x} × {y} workgroups", format!("{kernel} {subject}").trim_end())
}
