//! Runs a compiled graph. A step is one copy up, its launches, and the copies down; plain decoding replays a recording.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use halfbyte_core::backend::{Limits, Profile};
use halfbyte_core::gpu::{Inputs, NONE, Shape, vocabulary};
use halfbyte_core::graph::{Graph, Op};
use halfbyte_core::step::{Output, RowOutput, Step};
use halfbyte_core::weights::WeightId;
use halfbyte_core::{Result, TokenId};

use crate::commands::{Command, Lowering};
use crate::driver::{Buffer, CudaGraph, Gpu, Pinned, Timer};
use crate::parameters::Rows;
use crate::weight::Weight;
use crate::workspace::Workspace;

/// Enough for all but huge batches of long sequences, which grow the buffer.
pub const USUAL_INPUT_WORDS: usize = 1 << 18;

pub struct Program {
    gpu: Rc<Gpu>,
    graph: Graph,
    limits: Limits,
    /// Whether steps can be recorded at all. A tap's copy cannot be, but the last op's can follow the recording.
    recordable: bool,
    /// Each with the tap that follows it.
    recordings: HashMap<Shape, (CudaGraph, Option<Rows>)>,
    workspace: Workspace,
    inputs: (Pinned, Buffer),
    results: Pinned,
}

/// Where a queued step's results will be among the result words. Tokens come first.
#[derive(Default)]
pub struct Receipt {
    output_rows: usize,
    /// By pick.
    logits: HashMap<usize, Range<usize>>,
    taps: Vec<(Rows, Range<usize>)>,
    words: usize,
}

impl Receipt {
    fn reserve(&mut self, words: usize) -> Range<usize> {
        self.words += words;
        self.words - words..self.words
    }
}

fn input_buffers(gpu: &Rc<Gpu>, words: usize) -> Result<(Pinned, Buffer)> {
    Ok((Pinned::zeroed(gpu, words)?, Buffer::zeroed(gpu, words * size_of::<u32>())?))
}

impl Program {
    pub fn new(gpu: &Rc<Gpu>, graph: &Graph, limits: Limits, weights: &HashMap<WeightId, Weight>) -> Result<Self> {
        let program = Self {
            gpu: Rc::clone(gpu),
            graph: graph.clone(),
            limits,
            recordable: !graph.ops.iter().rev().skip(1).any(|op| matches!(op, Op::Tap(_))),
            recordings: HashMap::new(),
            workspace: Workspace::new(
                gpu,
                graph,
                limits,
                vocabulary(graph, weights.values().map(|weight| &weight.spec)),
            )?,
            inputs: input_buffers(gpu, USUAL_INPUT_WORDS)?,
            results: Pinned::zeroed(gpu, limits.output_rows)?,
        };
        // Has the driver compile every module now, rather than in the middle of a request.
        for shortlisted in [false, true] {
            program.lower(weights, Shape { rows: 1, output_rows: 1, tasks: 1, splits: 1, shortlisted })?;
        }
        Ok(program)
    }

    fn lower(&self, weights: &HashMap<WeightId, Weight>, shape: Shape) -> Result<Vec<Command>> {
        let step = self.inputs.1.address();
        Lowering { gpu: &self.gpu, graph: &self.graph, weights, workspace: &self.workspace, step, shape }.commands()
    }

    /// Queues a step. The last one must have been collected, because they share buffers.
    pub fn queue(
        &mut self,
        weights: &HashMap<WeightId, Weight>,
        step: &Step,
        profile: Option<&mut Profile>,
    ) -> Result<Receipt> {
        self.limits.check(&self.graph, step)?;
        let output_rows = if self.graph.samples() { step.output_rows.len() } else { 0 };
        let mut receipt = Receipt { output_rows, words: output_rows, ..Receipt::default() };
        if step.tokens.is_empty() {
            return Ok(receipt);
        }
        let only_decodes =
            step.output_rows.len() == step.tokens.len() && step.feeds.is_empty() && !self.graph.attends_ahead;
        let replay = self.recordable
            && only_decodes
            && profile.is_none()
            && !step.output_rows.iter().any(|pick| pick.wants_logits);
        let Inputs { shape, words } = self.workspace.planner.encode(step, replay);
        // NCCL needs every rank to replay the same recording, so all drop theirs together.
        let most_words = self.agree_on_most(words.len())?;
        if most_words > self.inputs.0.words().len() {
            // Recordings hold the old buffer's address.
            self.recordings.clear();
            self.inputs = input_buffers(&self.gpu, most_words.next_power_of_two())?;
        }
        self.inputs.0.send(&words, &self.inputs.1)?;
        if replay {
            self.replay(weights, shape, step, &mut receipt)?;
        } else {
            self.run(&self.lower(weights, shape)?, step, &mut receipt, profile)?;
        }
        if receipt.output_rows > 0 {
            self.results.receive(0..receipt.output_rows, self.workspace.scratch.tokens.address())?;
        }
        Ok(receipt)
    }

    fn agree_on_most(&self, count: usize) -> Result<usize> {
        self.graph.communicator.as_ref().map_or(Ok(count), |communicator| Ok(communicator.bounds(count)?.1))
    }

    /// Allocating may wait for every card, so no rank starts an all-reduce while another might still allocate.
    fn await_other_ranks(&self) -> Result<()> {
        self.agree_on_most(0).map(drop)
    }

    fn make_room_for(&mut self, receipt: &Receipt) -> Result<()> {
        if receipt.words > self.results.words().len() {
            self.results = Pinned::zeroed(&self.gpu, receipt.words.next_power_of_two().max(self.limits.output_rows))?;
        }
        Ok(())
    }

    fn replay(
        &mut self,
        weights: &HashMap<WeightId, Weight>,
        shape: Shape,
        step: &Step,
        receipt: &mut Receipt,
    ) -> Result<()> {
        if !self.recordings.contains_key(&shape) {
            let commands = self.lower(weights, shape)?;
            let record = |command: &Command| match *command {
                Command::Launch(ref launch, _) => self.gpu.launch(launch),
                Command::AllReduce(address, count) => self.gpu.all_reduce(address, count),
                Command::Logits(_) | Command::Tap(..) | Command::Feed(..) => Ok(()),
            };
            let recording = CudaGraph::new(&self.gpu, || commands.iter().try_for_each(record))?;
            let tap =
                commands.last().and_then(|last| if let Command::Tap(rows, _) = last { Some(*rows) } else { None });
            self.recordings.insert(shape, (recording, tap));
        }
        let tap = self.recordings[&shape].1.map(|rows| (rows, receipt.reserve(step.tokens.len() * rows.padded())));
        self.make_room_for(receipt)?;
        self.await_other_ranks()?;
        self.recordings[&shape].0.launch()?;
        receipt.taps.extend(tap.clone());
        tap.map_or(Ok(()), |(rows, words)| self.results.receive(words, rows.data))
    }

    fn run(
        &mut self,
        commands: &[Command],
        step: &Step,
        receipt: &mut Receipt,
        mut profile: Option<&mut Profile>,
    ) -> Result<()> {
        // Each command's copies down. They are placed first, so that the buffer can grow before any is queued.
        let mut copies = vec![Vec::new(); commands.len()];
        for (command, copies) in commands.iter().zip(&mut copies) {
            match *command {
                Command::Logits(logits) => {
                    for (index, _) in step.output_rows.iter().enumerate().filter(|(_, pick)| pick.wants_logits) {
                        let words = receipt.reserve(logits.width as usize);
                        copies.push((words.clone(), logits.data + (index * logits.padded() * size_of::<f32>()) as u64));
                        receipt.logits.insert(index, words);
                    }
                }
                Command::Tap(rows, height) => {
                    let words = receipt.reserve(height * rows.padded());
                    copies.extend((height > 0).then(|| (words.clone(), rows.data)));
                    receipt.taps.push((rows, words));
                }
                Command::Launch(..) | Command::Feed(..) | Command::AllReduce(..) => {}
            }
        }
        self.make_room_for(receipt)?;
        self.await_other_ranks()?;

        let timer = profile.as_ref().map(|_| Timer::new(&self.gpu)).transpose()?;
        for (command, copies) in commands.iter().zip(copies) {
            match (command, profile.as_deref_mut().zip(timer.as_ref())) {
                (Command::Launch(launch, subject), Some((profile, timer))) => {
                    let seconds = timer.time(|| self.gpu.launch(launch))?;
                    profile
                        .entry(format!("{} {subject}", launch.kernel).trim_end().to_owned())
                        .or_default()
                        .push(seconds);
                }
                (Command::Launch(launch, _), None) => self.gpu.launch(launch)?,
                (Command::AllReduce(address, count), _) => self.gpu.all_reduce(*address, *count)?,
                (Command::Feed(port, value, rows), _) => {
                    for feed in step.feeds_of(*port) {
                        let (offset, numbers) =
                            (feed.first_row * rows.padded(), feed.padded(rows.width as usize, rows.padded()));
                        self.workspace.scratch.values[value.0]
                            .write(offset * size_of::<f32>(), bytemuck::cast_slice(&numbers))?;
                    }
                }
                _ => copies.into_iter().try_for_each(|(words, address)| self.results.receive(words, address))?,
            }
        }
        Ok(())
    }

    /// Waits for the queued step, and reads its results.
    pub fn collect(&mut self, receipt: Receipt) -> Result<Output> {
        self.gpu.wait()?;
        let words = &*self.results.words();
        let floats = |range: &Range<usize>| bytemuck::cast_slice::<u32, f32>(&words[range.clone()]);
        let row_outputs = words[..receipt.output_rows].iter().enumerate().map(|(index, &token)| RowOutput {
            token: (token != NONE).then_some(TokenId(token)),
            logits: receipt.logits.get(&index).map(|range| floats(range).to_vec()),
        });
        let unpad = |(rows, range): &(Rows, Range<usize>)| {
            floats(range).chunks(rows.padded()).flat_map(|row| &row[..rows.width as usize]).copied().collect()
        };
        Ok(Output { row_outputs: row_outputs.collect(), taps: receipt.taps.iter().map(unpad).collect() })
    }
}
