//! Runs a compiled graph. A step is one write, one compute pass and one readback, unless it is long or wants more back.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use halfbyte_core::backend::{Limits, Profile};
use halfbyte_core::gpu::{Inputs, NONE, Shape};
use halfbyte_core::graph::Graph;
use halfbyte_core::step::{Output, RowOutput, Step};
use halfbyte_core::weights::WeightId;
use halfbyte_core::{Result, TokenId};

use crate::commands::{Command, lower};
use crate::gpu::{Buffer, Gpu, Usage};
use crate::kernels::{Bound, Kernels};
use crate::timer::{Timer, WORDS_PER_LAUNCH};
use crate::weight::Weight;
use crate::workspace::{Workspace, row_bytes};

/// The multiply-adds after which a step is cut into another submit. Windows resets a GPU that takes two seconds over
/// one, and a slow integrated GPU takes a fifth of a second over this.
const SUBMIT_WORK: u64 = 20_000_000_000;

halfbyte_core::plain_structs! {
    Header { rows, output_rows, places, tasks, splits, cos_sin: u32; steepest_penalty: f32 }
}

pub struct Program {
    gpu: Rc<Gpu>,
    graph: Graph,
    limits: Limits,
    workspace: Workspace,
    commands: Vec<Command>,
    /// The parameters, and one for each launch among the commands.
    bound: (Buffer, Vec<Bound>),
    /// Readback buffers that no step is using.
    spare_results: Vec<Buffer>,
}

/// Where a queued step's results will be. Tokens come first.
pub struct Receipt {
    results: Buffer,
    layout: ResultLayout,
    timer: Option<Timer>,
}

#[derive(Default)]
struct ResultLayout {
    output_rows: usize,
    /// By pick.
    logits: HashMap<usize, Range<usize>>,
    /// With their widths.
    taps: Vec<(usize, Range<usize>)>,
    words: usize,
}

impl ResultLayout {
    fn reserve(&mut self, words: usize) -> Range<usize> {
        self.words += words;
        self.words - words..self.words
    }
}

/// One thing that a step does.
enum Action<'a> {
    Dispatch {
        bound: &'a Bound,
        grid: [usize; 2],
        name: (&'a str, &'a str),
    },
    /// From an offset in bytes, to these words of the results.
    Copy(&'a Buffer, usize, Range<usize>),
    /// At an offset in bytes. It takes effect before all that has not been submitted.
    Write(&'a Buffer, usize, Vec<f32>),
    Submit,
    /// Of this many words, by way of the host.
    AllReduce(&'a Buffer, usize),
}

fn bind(kernels: &mut Kernels, commands: &[Command]) -> Result<(Buffer, Vec<Bound>)> {
    let launches = commands
        .iter()
        .filter_map(|command| if let Command::Launch(launch, _) = command { Some(launch) } else { None });
    kernels.bind(&Vec::from_iter(launches))
}

impl Program {
    pub fn new(
        gpu: &Rc<Gpu>,
        kernels: &mut Kernels,
        weights: &HashMap<WeightId, Weight>,
        (graph, limits): (&Graph, Limits),
        workspace: Workspace,
    ) -> Result<Self> {
        let commands = lower(graph, limits, weights, &workspace)?;
        let (bound, results) = (bind(kernels, &commands)?, gpu.buffer(Usage::Readback, 4 * limits.output_rows)?);
        Ok(Self {
            gpu: Rc::clone(gpu),
            graph: graph.clone(),
            limits,
            workspace,
            commands,
            bound,
            spare_results: vec![results],
        })
    }

    pub fn queue(
        &mut self,
        kernels: &mut Kernels,
        weights: &HashMap<WeightId, Weight>,
        step: &Step,
        timed: bool,
    ) -> Result<Receipt> {
        self.limits.check(&self.graph, step)?;
        let (shape, words) = self.pack(step);
        let pages = step.spans.iter().flat_map(|span| &span.pages).map(|page| page.index() + 1).max().unwrap_or(0);
        if self.workspace.make_room(&self.graph, self.limits, pages, size_of_val(&words[..]))? {
            self.commands = lower(&self.graph, self.limits, weights, &self.workspace)?;
            self.bound = bind(kernels, &self.commands)?;
        }
        self.workspace.inputs.write(0, &words);

        let spare = self.spare_results.pop();
        let (actions, mut layout) = self.plan(step, shape);
        let launches = actions.iter().filter(|action| matches!(action, Action::Dispatch { .. })).count();
        let mut timer = if timed { Timer::new(&self.gpu, layout.reserve(WORDS_PER_LAUNCH * launches))? } else { None };
        let results = match spare.filter(|results| results.bytes() >= 4 * layout.words) {
            Some(results) => results,
            None => self.gpu.buffer(Usage::Readback, 4 * layout.words.max(self.limits.output_rows))?,
        };
        self.encode(actions, &results, timer.as_mut())?;
        Ok(Receipt { results, layout, timer })
    }

    /// The step as `step.wgsl` reads it.
    fn pack(&self, step: &Step) -> (Shape, Vec<u32>) {
        let Inputs { shape, words } = self.workspace.planner.encode(step, false);
        let (offsets, penalties) = (shape.offsets(), step.output_rows.iter().flat_map(|pick| &pick.sampling.penalties));
        let header = Header {
            rows: shape.rows as u32,
            output_rows: shape.output_rows as u32,
            places: offsets.places as u32,
            tasks: offsets.tasks as u32,
            splits: offsets.splits as u32,
            cos_sin: words.len() as u32,
            steepest_penalty: penalties
                .map(|each| each.repetition.max(each.repetition.recip()))
                .fold(1.0, f32::max)
                .min(1e20),
        };
        let mut all = [bytemuck::cast_slice(&[header]), &words[..]].concat();
        let cos_sin = step.places().flat_map(|(_, position)| self.graph.rotary.cos_sin(position));
        all.extend(cos_sin.flat_map(|(cos, sin)| [cos.to_bits(), sin.to_bits()]));
        (shape, all)
    }

    fn plan(&self, step: &Step, shape: Shape) -> (Vec<Action<'_>>, ResultLayout) {
        // Even with no picks a word comes back, because mapping it is the wait.
        let output_rows = if self.graph.samples() { shape.output_rows } else { 0 };
        let mut layout = ResultLayout { output_rows, words: shape.output_rows.max(1), ..ResultLayout::default() };
        let keys = step.places().map(|(_, position)| position as u64 + 1).sum();
        let (mut actions, mut bound, mut work_so_far) = (Vec::new(), self.bound.1.iter(), 0);
        for command in &self.commands {
            match *command {
                Command::Launch(ref launch, ref schedule) => {
                    let Some((bound, (grid, work))) = bound.next().zip(schedule.plan(shape, keys)) else { continue };
                    if shape.rows > 1 && work_so_far > 0 && work_so_far + work > SUBMIT_WORK {
                        actions.push(Action::Submit);
                        work_so_far = 0;
                    }
                    work_so_far += work;
                    actions.push(Action::Dispatch { bound, grid, name: (launch.kernel.entry, &schedule.subject) });
                }
                Command::Logits(width) => {
                    for (index, _) in step.output_rows.iter().enumerate().filter(|(_, pick)| pick.wants_logits) {
                        let words = layout.reserve(width);
                        layout.logits.insert(index, words.clone());
                        actions.push(Action::Copy(&self.workspace.logits, index * row_bytes(width), words));
                    }
                }
                Command::Feed(port, id) => {
                    let width = self.graph.values[id.0].width;
                    if step.feeds_of(port).next().is_some()
                        && actions.iter().any(|action| !matches!(action, Action::Write(..)))
                    {
                        actions.push(Action::Submit);
                    }
                    actions.extend(step.feeds_of(port).map(|feed| {
                        let numbers = feed.padded(width, row_bytes(width) / 4);
                        Action::Write(&self.workspace.values[id.0], feed.first_row * row_bytes(width), numbers)
                    }));
                }
                Command::AllReduce(id) => {
                    let value = self.graph.values[id.0];
                    let words = step.height(value.rows) * row_bytes(value.width) / 4;
                    actions.extend((words > 0).then_some(Action::AllReduce(&self.workspace.values[id.0], words)));
                }
                Command::Tap(id) => {
                    let value = self.graph.values[id.0];
                    let words = layout.reserve(step.height(value.rows) * row_bytes(value.width) / 4);
                    layout.taps.push((value.width, words.clone()));
                    actions.push(Action::Copy(&self.workspace.values[id.0], 0, words));
                }
            }
        }
        actions.push(Action::Copy(&self.workspace.tokens, 0, 0..shape.output_rows.max(1)));
        (actions, layout)
    }

    fn encode(&self, actions: Vec<Action<'_>>, results: &Buffer, mut timer: Option<&mut Timer>) -> Result<()> {
        let (mut encoder, mut open_pass) = (self.gpu.encoder(), None);
        for action in actions {
            if timer.is_some() || !matches!(action, Action::Dispatch { .. }) {
                open_pass = None;
            }
            match action {
                Action::Dispatch { bound, grid, name: (kernel, subject) } => {
                    let pass = open_pass.get_or_insert_with(|| {
                        let name = || {
                            format!("{kernel} {subject}").trim_end().to_owned()
                                + &format!(", {} × {} workgroups", grid[0], grid[1])
                        };
                        let settings = timer.as_deref_mut().map(|timer| timer.pass(name()));
                        encoder.begin_compute_pass(&settings.unwrap_or_default()).forget_lifetime()
                    });
                    bound.dispatch(&self.gpu, pass, grid);
                }
                Action::Copy(from, offset, words) => {
                    let (start, bytes) = (4 * words.start as u64, 4 * words.len() as u64);
                    encoder.copy_buffer_to_buffer(&from.raw, offset as u64, &results.raw, start, bytes);
                }
                Action::Write(into, offset, numbers) => into.write(offset, &numbers),
                Action::Submit => self.gpu.submit(std::mem::replace(&mut encoder, self.gpu.encoder())),
                Action::AllReduce(value, words) => {
                    let copy = self.gpu.buffer(Usage::Readback, 4 * words)?;
                    encoder.copy_buffer_to_buffer(&value.raw, 0, &copy.raw, 0, 4 * words as u64);
                    self.gpu.submit(std::mem::replace(&mut encoder, self.gpu.encoder()));
                    // Ranks are native threads, which may block.
                    let mut numbers = pollster::block_on(self.gpu.read(&copy, words))?;
                    self.graph.communicator()?.sum(bytemuck::cast_slice_mut(&mut numbers))?;
                    value.write(0, &numbers);
                }
            }
        }
        if let Some(timer) = timer {
            timer.copy_out(&mut encoder, results);
        }
        self.gpu.submit(encoder);
        Ok(())
    }

    /// Waits for a queued step, and reads its results.
    pub async fn collect(&mut self, receipt: Receipt, profile: Option<&mut Profile>) -> Result<Output> {
        let Receipt { results, layout, timer } = receipt;
        let words = self.gpu.read(&results, layout.words).await?;
        self.spare_results.push(results);
        if let Some((timer, profile)) = timer.zip(profile) {
            timer.record(&words, profile);
        }
        let floats = |range: &Range<usize>| bytemuck::cast_slice::<u32, f32>(&words[range.clone()]);
        let row_outputs = words[..layout.output_rows].iter().enumerate().map(|(index, &token)| RowOutput {
            token: (token != NONE).then_some(TokenId(token)),
            logits: layout.logits.get(&index).map(|range| floats(range).to_vec()),
        });
        let unpad = |(width, range): &(usize, Range<usize>)| {
            floats(range).chunks(row_bytes(*width) / 4).flat_map(|row| &row[..*width]).copied().collect()
        };
        Ok(Output { row_outputs: row_outputs.collect(), taps: layout.taps.iter().map(unpad).collect() })
    }
}
