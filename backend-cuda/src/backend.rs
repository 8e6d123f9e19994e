//! [`Backend`] for one card.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use halfbyte_core::backend::{
    self, Backend, Device, Executor, Footprint, Limits, MemoryNeeds, Precision, Profile, ProgramId, Registry, Ticket,
    unallocated,
};
use halfbyte_core::communicator::Communicator;
use halfbyte_core::graph::{Graph, Op};
use halfbyte_core::screen::MAX_SHORTLIST;
use halfbyte_core::step::{Output, Step};
use halfbyte_core::weights::{Slab, WeightId, WeightSpec};
use halfbyte_core::{Pending, Result, ready};

use crate::driver::{Buffer, Card, Gpu};
use crate::lower::attention;
use crate::lower::sample::MAX_SCREENED_ROWS;
use crate::needs;
use crate::profiler::Profiler;
use crate::program::{Program, Receipt};
use crate::weight::Weight;

pub struct Cuda {
    gpu: Rc<Gpu>,
    device: Device,
    programs: Registry<Program>,
    weights: HashMap<WeightId, Weight>,
    staging: Buffer,
    in_flight: Registry<(ProgramId, Receipt)>,
    /// Present while kernels are timed. A failure to make it fails the steps that it was to time.
    profiler: Option<Result<Profiler>>,
}

impl Cuda {
    pub fn new(gpu: Rc<Gpu>) -> Result<Self> {
        let card = &gpu.card;
        let Card { name, multiprocessors, .. } = card;
        let capability = card.capability_text();
        let device = Device {
            backend: "cuda",
            description: format!("{name}, compute capability {capability}, {multiprocessors} SMs, {}", gpu.launching),
            notices: Vec::from_iter(gpu.launching.notice.clone()),
            free_bytes: Some(gpu.free_bytes()?),
            activations: Precision::F16,
            step_rows: 8192,
            step_output_rows: 256,
            speculation_budget: 8,
            // The host takes far less over a step than the card does, so one step queued behind the running one is enough.
            steps_in_flight: 2,
        };
        Ok(Self {
            device,
            programs: Registry::default(),
            weights: HashMap::new(),
            staging: Buffer::zeroed(&gpu, 4 << 20)?,
            in_flight: Registry::default(),
            profiler: None,
            gpu,
        })
    }

    fn kernel(&self, graph: &Graph, op: &Op) -> Result<String> {
        let weight = |id: WeightId| self.weights.get(&id).ok_or_else(|| unallocated(id));
        let kernel = match op {
            Op::Embed { .. } => "embed".into(),
            Op::Linear(op) => format!("linear {}", weight(op.weight)?.kernel()),
            Op::Experts(op) => format!("experts {}", weight(op.gate_up)?.kernel()),
            Op::Lora(_) => "lora f16".into(),
            Op::DeltaNet(_) => "gated DeltaNet, recurrent in f32 or chunked with mma".into(),
            Op::Map(op) => op.function.name().into(),
            Op::AllReduce(_) => return Ok("NCCL all-reduce".into()),
            Op::AddFeed { .. } => "add".into(),
            Op::Rope(_) => "rope".into(),
            Op::Attention(op) => attention::kernel(graph, op),
            Op::Feed { .. } | Op::Gather { .. } | Op::Tap(_) => "copy".into(),
            Op::Sample(op) => match weight(op.head)? {
                head if head.screen().is_none() => format!("head {}", head.kernel()),
                head => format!(
                    "head {}, screened in int4 when greedy or top-k ≤ {MAX_SHORTLIST}, in batches of up to {MAX_SCREENED_ROWS}",
                    head.kernel()
                ),
            },
        };
        Ok(format!("sm_{} {kernel}", self.gpu.card.target))
    }

    fn build(&mut self, graph: &Graph, limits: Limits, communicator: Option<Communicator>) -> Result<backend::Program> {
        let kernels = graph.ops.iter().map(|op| self.kernel(graph, op)).collect::<Result<_>>()?;
        for op in &graph.ops {
            if let Op::Sample(op) = op {
                let gains = self.weights.get(&op.norm.gains).ok_or_else(|| unallocated(op.norm.gains))?.address();
                self.weights.get_mut(&op.head).ok_or_else(|| unallocated(op.head))?.finish(&self.gpu, gains)?;
            }
        }
        let program = Program::new(&self.gpu, graph, limits.clone(), communicator.as_ref(), &self.weights)?;
        Ok(backend::Program { id: ProgramId(self.programs.insert(program)), limits, kernels })
    }
}

impl Backend for Cuda {
    fn device(&self) -> &Device {
        &self.device
    }

    fn footprint(&self, spec: &WeightSpec) -> Footprint {
        Weight::footprint(spec)
    }

    fn memory_needs(&self, graph: &Graph, weights: &[WeightSpec], limits: &Limits) -> Result<MemoryNeeds> {
        needs::of(&self.gpu, self.device.free_bytes.unwrap_or(0), graph, weights, limits)
    }

    fn set_step_timeout(&mut self, timeout: Duration) {
        self.gpu.set_timeout(timeout);
    }

    fn allocate(&mut self, id: WeightId, spec: &WeightSpec) -> Result<()> {
        self.weights.insert(id, Weight::new(&self.gpu, spec)?);
        Ok(())
    }

    fn upload(&mut self, id: WeightId, slab: Slab) -> Pending<'_, ()> {
        let weight = self.weights.get_mut(&id).ok_or_else(|| unallocated(id));
        ready(weight.and_then(|weight| weight.upload(&self.gpu, &mut self.staging, slab)))
    }

    fn release_weight(&mut self, id: WeightId) {
        self.weights.remove(&id);
    }

    fn compile(
        &mut self,
        graph: &Graph,
        limits: Limits,
        communicator: Option<Communicator>,
    ) -> Pending<'_, backend::Program> {
        ready(self.build(graph, limits, communicator))
    }

    fn release_program(&mut self, id: ProgramId) {
        self.programs.remove(id.0).ok();
    }
}

impl Executor for Cuda {
    fn submit(&mut self, program: ProgramId, step: &Step) -> Result<Ticket> {
        let profiler = self.profiler.as_mut().map(Result::as_mut).transpose().map_err(|error| error.clone())?;
        let receipt = self.programs.get_mut(program.0)?.queue(&self.weights, step, profiler)?;
        Ok(Ticket(self.in_flight.insert((program, receipt))))
    }

    fn read(&mut self, ticket: Ticket) -> Pending<'_, Output> {
        let queued = self.in_flight.remove(ticket.0);
        ready(queued.and_then(|(program, receipt)| self.programs.get_mut(program.0)?.collect(&receipt)))
    }

    fn profile(&mut self, on: bool) -> Profile {
        let profile = self.profiler.take().and_then(Result::ok).map(|profiler| profiler.profile);
        self.profiler = on.then(|| Profiler::new(&self.gpu));
        profile.unwrap_or_default()
    }
}
