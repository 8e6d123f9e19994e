//! [`Backend`] for one adapter.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use halfbyte_core::backend::{
    self, Backend, Device, Executor, Footprint, Limits, MemoryNeeds, Precision, Profile, ProgramId, Registry,
    SlotNeeds, Ticket, unallocated,
};
use halfbyte_core::communicator::Communicator;
use halfbyte_core::gpu::vocabulary;
use halfbyte_core::graph::{Graph, Op};
use halfbyte_core::step::{Output, Step};
use halfbyte_core::weights::{Slab, WeightId, WeightSpec};
use halfbyte_core::{Pending, Result};
use halfbyte_shaders::wgsl::Variant;

use crate::flights::Flights;
use crate::gpu::{Buffer, Gpu};
use crate::kernels::{Kernels, Target};
use crate::program::{Launches, Program};
use crate::weight::Weight;
use crate::workspace::{self, Sizes, Workspace};

/// Loading waits after sending this much. Until then the driver holds a copy of it.
const MAX_UPLOAD_BYTES: usize = 16 << 20;
/// It also waits after so many submits. iOS kills a tab that has hundreds in flight.
const MAX_UPLOAD_SUBMITS: u64 = 32;
/// In flight beyond those of one wait, to keep the GPU busy until the host has submitted more.
const SPARE_STEPS: usize = 3;
/// WebGPU does not say how much memory a GPU has. This holds over three megapixels in Qwen2.5-VL's tower.
const USUAL_IMAGE_BYTES: u64 = 512 << 20;

/// The backend.
pub struct WebGpu {
    gpu: Rc<Gpu>,
    device: Device,
    kernels: Kernels,
    specs: HashMap<WeightId, WeightSpec>,
    weights: HashMap<WeightId, Weight>,
    staging: Option<Buffer>,
    upload_bytes: usize,
    programs: Registry<Program>,
    flights: Flights,
    steps_per_wait: usize,
    profile: Option<Profile>,
}

impl WebGpu {
    pub(crate) fn new(gpu: Rc<Gpu>, target: Target, steps_per_wait: usize, description: String) -> Self {
        let activations = match target.variant {
            Variant { f16: false, dot4: false, .. } => Precision::F32,
            Variant { f16: true, dot4: false, .. } => Precision::F16,
            Variant { f16: false, dot4: true, .. } => Precision::Int8,
            Variant { f16: true, dot4: true, .. } => Precision::F16OrInt8,
        };
        Self {
            // WebGPU does not say how much memory is free. Running out is an error when it happens.
            device: Device {
                backend: "wgpu",
                description,
                notices: Vec::new(),
                free_bytes: None,
                activations,
                step_rows: 256,
                step_output_rows: 16,
                speculation_budget: 4,
                steps_in_flight: steps_per_wait + SPARE_STEPS,
            },
            kernels: Kernels::new(&gpu, target),
            specs: HashMap::new(),
            weights: HashMap::new(),
            staging: None,
            upload_bytes: 0,
            programs: Registry::default(),
            flights: Flights::default(),
            steps_per_wait,
            profile: None,
            gpu,
        }
    }

    /// The device, to watch while something else owns the backend.
    pub fn gpu(&self) -> Rc<Gpu> {
        Rc::clone(&self.gpu)
    }

    /// The kernels that it runs.
    pub fn variant(&self) -> Variant {
        self.kernels.target.variant
    }

    fn kernel(&self, graph: &Graph, op: &Op) -> Result<String> {
        let weight = |id: WeightId| self.weights.get(&id).ok_or_else(|| unallocated(id));
        let variant = self.kernels.target.variant.name();
        Ok(match op {
            Op::Embed { .. } => "wgsl embed".into(),
            Op::Linear(op) => format!("wgsl {variant} linear {}", weight(op.weight)?),
            Op::Experts(op) => format!("wgsl {variant} experts {}, down {}", weight(op.gate_up)?, weight(op.down)?),
            Op::Lora(op) => format!("wgsl lora {}", weight(op.a)?),
            Op::Map(op) => format!("wgsl {}", op.function.name()),
            Op::AllReduce(_) => "all-reduce in host memory".into(),
            Op::AddFeed { .. } => "wgsl add".into(),
            Op::Rope(_) => "wgsl rope".into(),
            Op::Attention(op) => format!("wgsl paged {} attention", graph.caches[op.cache.0].format.name()),
            Op::DeltaNet(_) => "wgsl recurrent and chunked delta rule".into(),
            Op::Feed { .. } | Op::Gather { .. } | Op::Tap(_) => "wgsl copy".into(),
            Op::Sample(op) => format!("wgsl {variant} head {}", weight(op.head)?),
        })
    }

    fn workspace(&self, graph: &Graph, limits: &Limits) -> Result<Workspace> {
        let sizes = Sizes::new(graph, limits, vocabulary(graph, self.specs.values()), &|id| self.specs.get(&id))?;
        Workspace::new(&self.gpu, graph, limits, sizes)
    }

    /// Makes a program's buffers and pipelines, and keeps only the pipelines.
    async fn try_out(&mut self, graph: Graph, limits: Limits) -> Result<()> {
        let workspace = self.workspace(&graph, &limits)?;
        for weight in self.weights.values() {
            weight.compile_loaders(&mut self.kernels, &workspace.nothing);
        }
        let _launches = Launches::new(&mut self.kernels, &graph, &limits, &self.weights, &workspace)?;
        self.gpu.finish_loading().await
    }

    async fn build(
        &mut self,
        graph: Graph,
        limits: Limits,
        communicator: Option<Communicator>,
    ) -> Result<backend::Program> {
        let kernels = graph.ops.iter().map(|op| self.kernel(&graph, op)).collect::<Result<_>>()?;
        self.staging = None;
        self.gpu.finish_loading().await?;
        let workspace = self.workspace(&graph, &limits)?;
        for weight in self.weights.values_mut() {
            weight.finish(&mut self.kernels, &workspace.nothing)?;
        }
        let launches = Launches::new(&mut self.kernels, &graph, &limits, &self.weights, &workspace)?;
        let program = Program::new(&self.gpu, graph, limits.clone(), communicator, workspace, launches)?;
        // Waiting here reports a fault in loading as one.
        self.gpu.finish_loading().await?;
        Ok(backend::Program { id: ProgramId(self.programs.insert(program)), limits, kernels })
    }
}

impl Backend for WebGpu {
    fn device(&self) -> &Device {
        &self.device
    }

    fn footprint(&self, spec: &WeightSpec) -> Footprint {
        Weight::footprint(spec)
    }

    fn memory_needs(&self, graph: &Graph, weights: &[WeightSpec], limits: &Limits) -> Result<MemoryNeeds> {
        let sizes = Sizes::new(graph, limits, vocabulary(graph, weights.iter()), &|id| weights.get(id.0))?;
        workspace::memory_needs(&self.gpu, graph, sizes)
    }

    fn slot_needs(&self, graph: &Graph) -> SlotNeeds {
        workspace::slot_needs(&self.gpu, graph)
    }

    fn usual_image_bytes(&self) -> u64 {
        USUAL_IMAGE_BYTES
    }

    fn set_step_timeout(&mut self, timeout: Duration) {
        self.gpu.set_timeout(timeout);
    }

    fn allocate(&mut self, id: WeightId, spec: &WeightSpec) -> Result<()> {
        self.weights.insert(id, Weight::new(&self.gpu, spec)?);
        self.specs.insert(id, *spec);
        Ok(())
    }

    fn preflight(&mut self, graph: &Graph, limits: &Limits) -> Pending<'_, ()> {
        Box::pin(self.try_out(graph.clone(), limits.clone()))
    }

    fn embeds_levels(&self) -> bool {
        true
    }

    fn upload(&mut self, id: WeightId, slab: Slab) -> Pending<'_, ()> {
        Box::pin(async move {
            let weight = self.weights.get(&id).ok_or_else(|| unallocated(id))?;
            self.upload_bytes += weight.upload(&self.gpu, &mut self.kernels, &mut self.staging, slab)?;
            if self.upload_bytes >= MAX_UPLOAD_BYTES || self.gpu.counts().unawaited_submits >= MAX_UPLOAD_SUBMITS {
                self.upload_bytes = 0;
                self.gpu.finish_loading().await?;
            }
            Ok(())
        })
    }

    fn release_weight(&mut self, id: WeightId) {
        self.weights.remove(&id);
        self.specs.remove(&id);
    }

    fn compile(
        &mut self,
        graph: &Graph,
        limits: Limits,
        communicator: Option<Communicator>,
    ) -> Pending<'_, backend::Program> {
        Box::pin(self.build(graph.clone(), limits, communicator))
    }

    fn release_program(&mut self, id: ProgramId) {
        self.programs.remove(id.0).ok();
    }
}

impl Executor for WebGpu {
    fn submit(&mut self, program: ProgramId, step: &Step) -> Result<Ticket> {
        let receipt =
            self.programs.get_mut(program.0)?.queue(&mut self.kernels, &self.weights, step, self.profile.is_some())?;
        Ok(self.flights.add(program, step, receipt))
    }

    fn read(&mut self, ticket: Ticket) -> Pending<'_, Output> {
        Box::pin(async move {
            if !self.flights.has_landed(&ticket) {
                self.gpu.count(|counts| counts.waits += 1);
                let collect = async |program: ProgramId, receipt| {
                    self.programs.get_mut(program.0)?.collect(receipt, self.profile.as_mut()).await
                };
                self.flights.land(&ticket, self.steps_per_wait, collect).await;
            }
            self.flights.take(ticket)
        })
    }

    fn profile(&mut self, on: bool) -> Profile {
        std::mem::replace(&mut self.profile, on.then(Profile::new)).unwrap_or_default()
    }
}
