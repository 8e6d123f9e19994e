//! Runs a compiled graph. A step is one copy up, its launches, the copies down and an event. Plain decoding replays a
//! CUDA graph. All that a step needs is allocated, compiled and captured before the first one.

use std::collections::HashMap;
use std::iter::successors;
use std::rc::Rc;

use halfbyte_core::backend::{Limits, unallocated};
use halfbyte_core::communicator::Communicator;
use halfbyte_core::gpu::{Inputs, ResultLayout, Shape, vocabulary};
use halfbyte_core::graph::{Graph, ValueId};
use halfbyte_core::step::{Feed, Output, OutputRow, Span, Step};
use halfbyte_core::weights::WeightId;
use halfbyte_core::{Error, Result, TokenId};

use crate::chunks::Chunks;
use crate::driver::{Buffer, Gpu};
use crate::lower::{Command, Lowering};
use crate::needs;
use crate::parameters::f32_row_bytes;
use crate::profiler::Profiler;
use crate::replay::{Bucket, Captured, is_plain_decode};
use crate::transfer::{Sizes, Staging};
use crate::values::outputs_every_row;
use crate::weight::Weight;
use crate::workspace::Workspace;

type Weights = HashMap<WeightId, Weight>;

pub struct Program {
    gpu: Rc<Gpu>,
    graph: Graph,
    limits: Limits,
    /// Empty if no step can be replayed.
    captured: HashMap<Bucket, Captured>,
    workspace: Workspace,
    /// Steps share it, since the stream runs each one's copy after the kernels of the one before.
    inputs: Buffer,
    /// One for each step in flight. Steps take them in turn.
    stagings: Vec<Staging>,
    next_staging: usize,
}

/// A step in flight.
pub struct Receipt {
    /// An index into [`Program::stagings`].
    staging: usize,
    layout: ResultLayout,
}

impl Program {
    pub fn new(
        gpu: &Rc<Gpu>,
        graph: &Graph,
        limits: Limits,
        communicator: Option<&Communicator>,
        weights: &Weights,
    ) -> Result<Self> {
        let vocabulary = vocabulary(graph, weights.values().map(|weight| &weight.spec));
        let spec_of = |id| weights.get(&id).map(|weight| weight.spec).ok_or_else(|| unallocated(id));
        let scratch = needs::scratch(gpu, graph, &limits, vocabulary, spec_of)?;
        let workspace = Workspace::new(gpu, graph, &limits, &scratch)?;
        let sizes = Sizes::new(graph, &limits, &workspace.encoder, vocabulary);
        let mut program = Self {
            gpu: Rc::clone(gpu),
            graph: graph.clone(),
            captured: HashMap::new(),
            workspace,
            inputs: Buffer::zeroed(gpu, sizes.inputs * size_of::<u32>())?,
            stagings: (0..limits.steps_in_flight).map(|_| Staging::new(gpu, &sizes)).collect::<Result<_>>()?,
            next_staging: 0,
            limits,
        };
        program.load_modules(weights)?;
        // Waiting here reports a fault in loading as one.
        gpu.wait()?;
        if let Some(communicator) = communicator {
            gpu.join(communicator)?;
        }
        for bucket in Bucket::all(gpu, graph, &program.limits) {
            let Bucket { rows, shortlisted, is_adapted } = bucket;
            let shape = Shape { shortlisted, is_adapted, ..program.workspace.encoder.padded_shape(rows) };
            let captured = Captured::new(gpu, &program.lower(weights, shape, Chunks::default(), &Step::default())?)?;
            program.captured.insert(bucket, captured);
        }
        // Allocating may wait for every card, so no rank starts a step's all-reduce while another still loads.
        communicator.map(|communicator| communicator.bounds(0)).transpose()?;
        Ok(program)
    }

    /// Lowers a step of every order of size, which has the driver compile each module now and not within a request.
    fn load_modules(&mut self, weights: &Weights) -> Result<()> {
        let Limits { rows: max_rows, output_rows: max_output_rows, .. } = self.limits;
        for rows in successors(Some(1), |&rows| (rows < max_rows).then(|| max_rows.min(2 * rows))) {
            let mut span = Span::alone(0..rows);
            span.leases = vec![span.leases[0].clone(); self.graph.pools.len()];
            let output_rows = Vec::from_iter((0..rows.min(max_output_rows)).map(OutputRow::greedy));
            let mut step = Step { tokens: vec![TokenId(0); rows], spans: vec![span], output_rows, ..Step::default() };
            let (Inputs { shape, .. }, chunks) = self.workspace.encoder.encode(&step, false);
            // So that neither an added feed nor a gather is left out.
            step.feeds.push(Feed { port: 0, first_row: 0, numbers: Vec::new() });
            step.output_rows.clear();
            for shortlisted in [false, true] {
                self.lower(weights, Shape { shortlisted, is_adapted: true, ..shape }, chunks, &step)?;
            }
        }
        self.lower(weights, self.workspace.encoder.padded_shape(1), Chunks::default(), &Step::default()).map(drop)
    }

    /// For steps like `step`. An empty one stands for plain decoding.
    fn lower(&self, weights: &Weights, shape: Shape, chunks: Chunks, step: &Step) -> Result<Vec<Command>> {
        Lowering {
            gpu: &self.gpu,
            graph: &self.graph,
            weights,
            workspace: &self.workspace,
            step: self.inputs.address(),
            shape,
            chunks,
            ops: step.ops(&self.graph),
            is_fed: !step.feeds.is_empty(),
            outputs_every_row: outputs_every_row(step),
        }
        .commands()
    }

    /// Queues a step behind those in flight.
    pub fn queue(&mut self, weights: &Weights, step: &Step, profiler: Option<&mut Profiler>) -> Result<Receipt> {
        self.limits.check(&self.graph, step)?;
        let sampled_rows = if self.graph.samples() { step.output_rows.len() } else { 0 };
        let mut receipt = Receipt { staging: self.next_staging, layout: ResultLayout::new(sampled_rows) };
        self.next_staging = (self.next_staging + 1) % self.stagings.len();
        let staging = &mut self.stagings[receipt.staging];
        if std::mem::replace(&mut staging.is_taken, true) {
            return Err(Error::Backend("more steps are in flight than the program's limits allow".into()));
        }

        let has_graph = !self.captured.is_empty() && is_plain_decode(step) && self.workspace.encoder.can_pad(step);
        let replays = has_graph && profiler.is_none();
        let (Inputs { shape, words, first_token_slot }, chunks) = self.workspace.encoder.encode(step, replays);
        if !step.tokens.is_empty() {
            staging.send(&words, &self.inputs)?;
            if replays {
                self.replay(shape, step, &mut receipt)?;
            } else {
                let commands = self.lower(weights, shape, chunks, step)?;
                self.carry(step, false)?;
                self.run(&commands, step, &mut receipt, profiler)?;
                self.carry(step, true)?;
            }
        }
        if sampled_rows > 0 {
            let tokens = self.workspace.scratch.tokens.address() + (first_token_slot * size_of::<u32>()) as u64;
            self.stagings[receipt.staging].results.receive(receipt.layout.tokens(), tokens)?;
        }
        self.stagings[receipt.staging].done.record()?;
        Ok(receipt)
    }

    /// Waits for one queued step, and reads its results.
    pub fn collect(&mut self, receipt: &Receipt) -> Result<Output> {
        let staging = &mut self.stagings[receipt.staging];
        staging.done.wait()?;
        staging.is_taken = false;
        Ok(receipt.layout.decode(staging.results.words()))
    }

    /// Copies a stage's rows from their stores, or if it `saves`, to them.
    fn carry(&self, step: &Step, saves: bool) -> Result<()> {
        let Some(stage) = &step.stage else { return Ok(()) };
        for &ValueId(index) in if saves { &stage.saves } else { &stage.loads } {
            let row_bytes = f32_row_bytes(self.graph.values[index].width);
            let value = (&self.workspace.scratch.values[index], 0);
            let store = (&self.workspace.stores[&index], stage.first_row * row_bytes);
            let (from, into) = if saves { (value, store) } else { (store, value) };
            Buffer::copy(from, into, step.tokens.len() * row_bytes)?;
        }
        Ok(())
    }

    fn replay(&mut self, shape: Shape, step: &Step, receipt: &mut Receipt) -> Result<()> {
        let rows = step.tokens.len();
        let Captured { graph, taps } = &self.captured[&Bucket::of(&self.graph, shape)];
        graph.launch()?;
        for tap in taps {
            let words = receipt.layout.reserve_tap(rows, tap.width as usize, tap.padded());
            self.stagings[receipt.staging].results.receive(words, tap.data)?;
        }
        Ok(())
    }

    fn run(
        &mut self,
        commands: &[Command],
        step: &Step,
        receipt: &mut Receipt,
        mut profiler: Option<&mut Profiler>,
    ) -> Result<()> {
        for command in commands {
            match *command {
                Command::Launch(ref launch, ref subject) => match profiler.as_deref_mut() {
                    Some(profiler) => profiler.launch(launch, subject)?,
                    None => self.gpu.launch(launch)?,
                },
                Command::AllReduce(address, count) => self.gpu.all_reduce(address, count)?,
                Command::Feed(port, value, rows) => {
                    for feed in step.feeds_of(port) {
                        let offset = feed.first_row * rows.padded() * size_of::<f32>();
                        let numbers = feed.padded(rows.width as usize, rows.padded());
                        self.workspace.scratch.values[value.0].write(offset, bytemuck::cast_slice(&numbers))?;
                    }
                }
                Command::Clear(value) => self.workspace.scratch.values[value.0].zero()?,
                Command::Logits(_) | Command::Tap(..) => {
                    for (words, address) in command.copies_down(step, &mut receipt.layout) {
                        self.stagings[receipt.staging].results.receive(words, address)?;
                    }
                }
            }
        }
        Ok(())
    }
}
