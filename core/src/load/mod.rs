//! From a folder to a compiled program: check everything, plan the memory, and only then read the weights.

mod memory;

pub use memory::{CacheSize, readable_bytes};

use crate::backend::{Backend, Executor, Limits, Program};
use crate::checkpoint::{Declared, Source, Tensors, WeightPlan};
use crate::engine::{Engine, VisionEncoder};
use crate::models::{Blueprint, Checkpoint, Shard};
use crate::step::PAGE_TOKENS;
use crate::weights::{Bits, Format, WeightId, WeightSpec};
use crate::{Error, Result};
use memory::KvBudget;

/// Where a model's numbers come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Weights {
    /// The folder's safetensors.
    #[default]
    Stored,
    /// Made up, in the shapes and formats that the settings describe.
    Random,
}

/// The use that a model is loaded for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Workload {
    /// Where the numbers come from.
    pub weights: Weights,
    /// The tokens that the KV pool should hold, for all sequences together. By default a whole context.
    pub kv_tokens: Option<usize>,
    /// Sizes the pool for many sequences, in place of `kv_tokens`. A context that does not fit in it is shortened.
    pub shared_cache: Option<CacheSize>,
    /// Tokens in a step; longer prompts are chunked. By default, what suits the device.
    pub rows: Option<usize>,
    /// Sequences that decode in one step. By default, what suits the device.
    pub output_rows: Option<usize>,
    /// Whether to do without speculation.
    pub no_speculation: bool,
}

/// What was loaded, and how it runs.
#[derive(Clone, Debug)]
pub struct Summary {
    /// The backend's name.
    pub backend: &'static str,
    /// The hardware, with the reason for any choice.
    pub device: String,
    /// Each kernel that the model uses, once.
    pub kernels: Vec<String>,
    /// The most tokens in a prompt and its answer.
    pub context: usize,
    /// The number of logits.
    pub vocabulary: usize,
    /// The memory that the weights take on the backend.
    pub resident_bytes: u64,
    /// The weight bytes that decoding one greedy token reads.
    pub bytes_per_token: u64,
    /// The most memory that the KV cache can grow to.
    pub kv_budget_bytes: u64,
    /// What one token takes in the KV cache.
    pub kv_bytes_per_token: u64,
    /// The largest step, and the pages in the KV cache.
    pub limits: Limits,
    /// Speculation fills steps up to this many rows. 0 if it is off.
    pub speculation_budget: usize,
    /// Choices made on the user's behalf.
    pub notices: Vec<String>,
}

/// A backend with a model on it.
pub struct Compiled {
    /// What runs it.
    pub backend: Box<dyn Executor>,
    /// The model's program.
    pub program: Program,
    /// Its vision tower.
    pub vision_encoder: Option<VisionEncoder>,
    /// What was loaded.
    pub summary: Summary,
}

impl Compiled {
    /// An engine for the model.
    pub fn into_engine(self) -> (Engine, Summary) {
        (Engine::new(self.backend, &self.program, self.vision_encoder, &self.summary), self.summary)
    }
}

/// A model whose tensors are all found and checked, and none read.
pub struct LoadPlan<'a> {
    source: &'a dyn Source,
    checkpoint: &'a Checkpoint,
    /// The graph, at the model's own context.
    pub blueprint: Blueprint,
    /// The weights.
    pub plan: WeightPlan,
    /// The vision tower's tensors that the host prepares.
    constants: WeightPlan,
    notices: Vec<String>,
}

/// What only the surrounding program knows.
#[derive(Clone, Debug, Default)]
pub struct Host {
    /// The memory that is free, for a backend that has none of its own.
    pub free_bytes: Option<u64>,
    /// The context that the user asked for.
    pub context: Option<usize>,
    /// The longest context to take unasked.
    pub usual_context: Option<usize>,
    /// Why other backends were passed over.
    pub reasons: Vec<String>,
}

/// The error for a folder whose [`LoadPlan`] is `None`.
pub fn no_weights(source: &dyn Source) -> Error {
    let problem =
        "has no model.safetensors or pytorch_model.bin, whole or in shards; other weight formats are not read";
    Error::file(source.name(), problem)
}

impl<'a> LoadPlan<'a> {
    /// `None` if stored weights are wanted and the folder has none.
    pub async fn new(source: &'a dyn Source, checkpoint: &'a Checkpoint, weights: Weights) -> Result<Option<Self>> {
        Self::of_rank(source, checkpoint, weights, &Shard::whole(&checkpoint.config)).await
    }

    /// The same for one rank's share. Its graph needs a `communicator` before it is compiled.
    pub async fn of_rank(
        source: &'a dyn Source,
        checkpoint: &'a Checkpoint,
        weights: Weights,
        shard: &Shard,
    ) -> Result<Option<Self>> {
        let mut blueprint = Blueprint::of_rank(&checkpoint.config, checkpoint.config.rope.own_context(), shard);
        let (recipes, for_host) =
            (&blueprint.recipes, blueprint.tower.as_ref().map_or(&[][..], |tower| &tower.constants));
        let (mut plan, constants) = match weights {
            Weights::Random => {
                let plan = |recipes| WeightPlan::random(recipes, checkpoint.declared.as_ref(), checkpoint.config.float);
                (plan(recipes)?, plan(for_host)?)
            }
            Weights::Stored => {
                let Some(tensors) = Tensors::open(source).await? else { return Ok(None) };
                let plan =
                    async |recipes| WeightPlan::new(recipes, checkpoint.declared.as_ref(), &tensors, source).await;
                (plan(recipes).await?, plan(for_host).await?)
            }
        };
        plan.adapt(&mut blueprint.graph);
        blueprint.tower.iter_mut().for_each(|tower| plan.adapt(&mut tower.graph));
        let mut notices = Vec::new();
        if let (Some(Declared { method, .. }), None) = (&checkpoint.declared, plan.method()) {
            notices.push(format!("the settings say {method}, but every tensor is dense; loading them as dense"));
        }
        Ok(Some(Self { source, checkpoint, blueprint, plan, constants, notices }))
    }

    /// The tensors that [`Self::compile`] reads, by file, in the order that it starts on them.
    pub fn extents(&self) -> impl Iterator<Item = (&str, std::ops::Range<u64>)> {
        self.plan.extents().chain(self.constants.extents())
    }

    /// Rounds a dense model's layers as they load.
    pub fn round_to(&mut self, bits: Bits) -> Result<()> {
        let has_them = |spec: &WeightSpec| matches!(spec.format, Format::Quantized(stored) if stored.bits == bits);
        if let Some(method) = self.plan.method().filter(|_| self.plan.specs().any(has_them)) {
            self.notices
                .push(format!("the model is already {method} int{}, so --quantize changes nothing", bits.count()));
            return Ok(());
        }
        self.plan.round_to(bits)
    }

    /// Plans the memory, and then streams the weights onto `backend`.
    pub async fn compile(self, mut backend: Box<dyn Backend>, workload: Workload, host: Host) -> Result<Compiled> {
        let Self { source, checkpoint: Checkpoint { config, .. }, blueprint, plan, constants, mut notices } = self;
        let Blueprint { mut graph, tower, .. } = blueprint;
        notices.extend(plan.notices());
        // Backends count one weight's bytes in a `usize`, which in wasm has 32 bits.
        if let Some(spec) = plan.specs().find(|spec| spec.outputs.saturating_mul(spec.inputs) > usize::MAX / 4) {
            let (outputs, inputs) = (spec.outputs, spec.inputs);
            return Err(Error::Memory(format!("a {outputs} × {inputs} matrix is too large here; use a smaller model")));
        }
        let device = backend.device().clone();
        let output_rows = workload.output_rows.unwrap_or(device.step_output_rows);
        let limits = Limits { rows: workload.rows.unwrap_or(device.step_rows.max(output_rows)), output_rows, pages: 0 };

        let resident_bytes = plan.specs().map(|spec| backend.footprint(spec).resident).sum();
        let specs = Vec::from_iter(plan.specs().copied());
        let bytes_per_token = graph.weights().map(|id| backend.footprint(&plan.spec(id)).read_per_token).sum();
        let mut needs = backend.memory_needs(&graph, &specs, limits)?;
        if let Some(tower) = &tower {
            let own = backend.memory_needs(&tower.graph, &specs, VisionEncoder::limits(tower))?;
            needs.working_bytes += own.working_bytes + own.kv_bytes_per_token * tower.patches.len() as u64;
        }
        let mut budget =
            KvBudget::new(device.free_bytes, host.free_bytes, resident_bytes, needs, workload.shared_cache)?;
        if let Some(communicator) = &graph.communicator {
            // A page is the same slot on every rank, so the fullest rank decides.
            budget.capacity = communicator.bounds(budget.capacity)?.0;
        }
        let context = budget.context(config, &host, &mut notices)?;
        let kv_tokens = match (workload.shared_cache, workload.kv_tokens) {
            // More than a whole batch can use would only hoard old prefixes.
            (Some(_), _) => budget.capacity.min(context.saturating_mul(output_rows)),
            (None, Some(tokens)) => budget.require(tokens, "use fewer tokens")?,
            (None, None) => context,
        };

        upload(&plan, source, &mut *backend).await?;
        let limits = Limits { pages: kv_tokens.div_ceil(PAGE_TOKENS), ..limits };
        graph.rotary = config.rope.rotary(config.head_dim, context);
        let program = backend.compile(&graph, limits).await?;
        let (mut kernels, mut vision_encoder) = (program.kernels.clone(), None);
        if let Some((tower, vision)) = tower.zip(config.vision.as_ref()) {
            let compiled = backend.compile(&tower.graph, VisionEncoder::limits(&tower)).await?;
            let mut numbers = Vec::new();
            for id in (0..tower.constants.len()).map(WeightId) {
                numbers.push(constants.read_numbers(id, source).await?);
            }
            kernels.extend(compiled.kernels);
            vision_encoder = Some(VisionEncoder::new(compiled.id, tower, vision.tiling(), vision.fixed_rows(numbers)));
        }

        let mut seen = std::collections::HashSet::new();
        let summary = Summary {
            backend: device.backend,
            device: Vec::from_iter([device.description].into_iter().chain(host.reasons)).join("; "),
            kernels: kernels.into_iter().filter(|kernel| seen.insert(kernel.clone())).collect(),
            context,
            vocabulary: config.vocabulary,
            resident_bytes,
            bytes_per_token,
            kv_budget_bytes: (limits.pages * PAGE_TOKENS) as u64 * needs.kv_bytes_per_token,
            kv_bytes_per_token: needs.kv_bytes_per_token,
            limits,
            speculation_budget: if workload.no_speculation { 0 } else { device.speculation_budget.min(output_rows) },
            notices,
        };
        Ok(Compiled { backend, program, vision_encoder, summary })
    }
}

/// Streams every weight into `backend`.
pub async fn upload(plan: &WeightPlan, source: &dyn Source, backend: &mut dyn Backend) -> Result<()> {
    let weights = || (0..).map(WeightId).zip(plan.specs());
    // All are allocated first, so that a model which does not fit fails before most of it is downloaded.
    for (id, spec) in weights() {
        backend.allocate(id, spec)?;
    }
    for (id, _) in weights() {
        plan.read(id, source, async |slab| backend.upload(id, slab).await).await?;
    }
    Ok(())
}
