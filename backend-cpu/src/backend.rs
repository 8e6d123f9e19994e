//! [`Backend`] for one instruction set. Steps run inside `submit`, on the caller's thread and the pool's.

use std::collections::HashMap;
use std::num::NonZeroUsize;

use halfbyte_core::backend::{
    self, Backend, Device, Executor, Footprint, Limits, MemoryNeeds, Peaks, Precision, ProgramId, Registry, Ticket,
    unallocated,
};
use halfbyte_core::communicator::Communicator;
use halfbyte_core::graph::{CacheId, Graph, Op};
use halfbyte_core::screen::HeadCounts;
use halfbyte_core::step::{Output, Step};
use halfbyte_core::weights::{Slab, WeightId, WeightSpec};
use halfbyte_core::{Error, Pending, Result, ready};

use crate::isa::Isa;
use crate::kernels::cache::Storage;
use crate::kernels::peaks;
use crate::memory::Arena;
use crate::pool::Pool;
use crate::program::Program;
use crate::run::Weights;
use crate::weight::Weight;

pub struct Cpu<I> {
    isa: I,
    device: Device,
    pool: Pool,
    arena: Arena,
    weights: HashMap<WeightId, Weight>,
    programs: Registry<Program>,
    outputs: Registry<Output>,
}

impl<I: Isa> Cpu<I> {
    /// `reason` says why it is this instruction set.
    pub fn start(isa: I, threads: NonZeroUsize, reason: &str) -> Result<Box<dyn Backend>> {
        let pool = Pool::new(threads)
            .map_err(|cause| Error::Backend(format!("cannot start {threads} threads: {cause}; lower --threads")))?;
        let plural = if threads.get() == 1 { "" } else { "s" };
        let description = format!("{threads} thread{plural}, {} kernels ({reason})", I::NAME);
        Ok(Box::new(Self {
            isa,
            device: Device::on_host("cpu", description, Precision::Int8),
            pool,
            arena: Arena::default(),
            weights: HashMap::new(),
            programs: Registry::default(),
            outputs: Registry::default(),
        }))
    }

    fn kernel(&self, graph: &Graph, op: &Op) -> Result<String> {
        let of = |id: WeightId| self.weights.get(&id).map(Weight::kernel).ok_or_else(|| unallocated(id));
        let kernel = match op {
            Op::Embed { .. } => "embed".into(),
            Op::Linear(linear) => format!("linear {}", of(linear.weight)?),
            Op::Experts(op) => format!("grouped experts {}", of(op.gate_up)?),
            Op::Lora(op) => format!("lora {}", of(op.a)?),
            Op::DeltaNet(_) => "recurrent deltanet".into(),
            Op::Map(map) => map.function.name().into(),
            Op::AllReduce(_) => return Ok("all-reduce in host memory".into()),
            Op::AddFeed { .. } => "add".into(),
            Op::Rope(_) => "rope".into(),
            Op::Attention(op) if let Some(levels) = Weights(&self.weights).levels::<I>(graph, op) => {
                format!("paged f16 attention, multiplied in {}", levels.name())
            }
            Op::Attention(op) if Storage::of::<I>(graph, op.cache) == Storage::Shorts => {
                "paged f16 attention, kept and multiplied in int16".into()
            }
            Op::Attention(op) => format!("paged {} attention", graph.caches[op.cache.0].format.name()),
            Op::Feed { .. } | Op::Gather { .. } | Op::Tap(_) => "copy".into(),
            Op::Sample(sample) => format!("head {}", of(sample.head)?),
        };
        Ok(format!("{} {kernel}", I::NAME))
    }

    fn build(&mut self, graph: &Graph, limits: Limits, communicator: Option<Communicator>) -> Result<backend::Program> {
        for op in &graph.ops {
            if let Op::Sample(sample) = op {
                let head = self.weights.get_mut(&sample.head).ok_or_else(|| unallocated(sample.head))?;
                head.add_screen(self.isa, &mut self.pool, &mut self.arena)?;
            }
            if let Op::Linear(linear) = op
                && I::MULTIPLIES_SHORTS
                && graph.allows_rounding
                && let Some(weight) = self.weights.remove(&linear.weight)
            {
                self.weights.insert(linear.weight, weight.rounded(self.isa, &mut self.pool));
            }
        }
        let kernels = graph.ops.iter().map(|op| self.kernel(graph, op)).collect::<Result<_>>()?;
        let id = ProgramId(self.programs.insert(Program::new::<I>(graph, limits.clone(), communicator)?));
        Ok(backend::Program { id, limits, kernels })
    }
}

impl<I: Isa> Backend for Cpu<I> {
    fn device(&self) -> &Device {
        &self.device
    }

    fn footprint(&self, spec: &WeightSpec) -> Footprint {
        Weight::footprint::<I>(spec)
    }

    fn memory_needs(&self, graph: &Graph, _weights: &[WeightSpec], limits: &Limits) -> Result<MemoryNeeds> {
        let mut needs = MemoryNeeds::on_host(graph, limits)?;
        for (index, &shape) in graph.caches.iter().enumerate() {
            let stored = 2 * shape.kv_heads * Storage::of::<I>(graph, CacheId(index)).head_bytes(shape);
            needs.pools[shape.pool.0].bytes_per_token += stored as u64 - shape.bytes_per_token();
        }
        Ok(needs)
    }

    fn allocate(&mut self, id: WeightId, spec: &WeightSpec) -> Result<()> {
        self.weights.insert(id, Weight::new::<I>(&mut self.arena, spec)?);
        Ok(())
    }

    fn upload(&mut self, id: WeightId, slab: Slab) -> Pending<'_, ()> {
        let weight = self.weights.get_mut(&id).ok_or_else(|| unallocated(id));
        ready(weight.and_then(|weight| weight.pack(self.isa, &mut self.pool, &slab)))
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

    #[cfg(not(target_arch = "wasm32"))]
    fn add_gram(&mut self, gram: backend::Gram) -> bool {
        crate::kernels::gram::add(self.isa, &mut self.pool, gram);
        true
    }

    fn peaks(&mut self) -> Result<Option<Peaks>> {
        peaks::measure(self.isa, &mut self.pool).map(Some)
    }
}

impl<I: Isa> Executor for Cpu<I> {
    fn submit(&mut self, program: ProgramId, step: &Step) -> Result<Ticket> {
        let output = self.programs.get_mut(program.0)?.run(self.isa, &mut self.pool, &self.weights, step)?;
        Ok(Ticket(self.outputs.insert(output)))
    }

    fn read(&mut self, ticket: Ticket) -> Pending<'_, Output> {
        ready(self.outputs.remove(ticket.0))
    }

    fn take_head_counts(&mut self, program: ProgramId) -> Option<HeadCounts> {
        self.programs.get_mut(program.0).ok().map(Program::take_head_counts)
    }
}
