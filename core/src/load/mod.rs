//! From a folder to a compiled program: check everything, plan the memory, and only then read the weights.

mod memory;

pub use memory::{CacheSize, readable_bytes};

use crate::backend::{Backend, Limits, Program};
use crate::checkpoint::{Checkpoint, Declared, Plan, Source, Tensors};
use crate::engine::Engine;
use crate::models::Blueprint;
use crate::step::PAGE_TOKENS;
use crate::weights::{Bits, Format, Role, WeightSpec};
use crate::{Error, Result};
use memory::Room;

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
    pub picks: Option<usize>,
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
    /// Choices made on the user's behalf.
    pub notices: Vec<String>,
}

/// A backend with a model on it.
pub struct Compiled {
    /// The backend.
    pub backend: Box<dyn Backend>,
    /// The model's program.
    pub program: Program,
    /// What was loaded.
    pub summary: Summary,
}

impl Compiled {
    /// An engine for the model.
    pub fn into_engine(self) -> (Engine, Summary) {
        (Engine::new(self.backend, &self.program, self.summary.context, self.summary.vocabulary), self.summary)
    }
}

/// A model whose tensors are all found and checked, and none read.
pub struct Survey<'a> {
    source: &'a dyn Source,
    checkpoint: &'a Checkpoint,
    /// The graph, at the model's own context.
    pub blueprint: Blueprint,
    /// The weights.
    pub plan: Plan,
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

/// The error for a folder whose [`Survey`] is `None`.
pub fn no_weights(source: &dyn Source) -> Error {
    let problem = "has no model.safetensors or model.safetensors.index.json; other weight formats are not read";
    Error::file(source.name(), problem)
}

impl<'a> Survey<'a> {
    /// `None` if stored weights are wanted and the folder has none.
    pub async fn new(source: &'a dyn Source, checkpoint: &'a Checkpoint, weights: Weights) -> Result<Option<Self>> {
        let blueprint = Blueprint::new(&checkpoint.config, checkpoint.config.rope.own_context());
        let plan = match weights {
            Weights::Random => Plan::random(&blueprint.recipes, checkpoint)?,
            Weights::Stored => match Tensors::open(source).await? {
                Some(tensors) => Plan::new(&blueprint.recipes, checkpoint.declared.as_ref(), &tensors)?,
                None => return Ok(None),
            },
        };
        let mut notices = Vec::new();
        if let (Some(Declared { method, .. }), None) = (&checkpoint.declared, plan.method()) {
            notices.push(format!("the settings say {method}, but every tensor is dense; loading them as dense"));
        }
        Ok(Some(Self { source, checkpoint, blueprint, plan, notices }))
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
        let Self { source, checkpoint: Checkpoint { config, .. }, blueprint, plan, mut notices } = self;
        if let count @ 1.. = plan.widened() {
            notices.push(format!("{count} fused layers join tensors of different formats, so they run slowly, in f32"));
        }
        // Backends count one weight's bytes in a `usize`, which in wasm has 32 bits.
        if let Some(spec) = plan.specs().find(|spec| spec.outputs.saturating_mul(spec.inputs) > usize::MAX / 4) {
            let (outputs, inputs) = (spec.outputs, spec.inputs);
            return Err(Error::Memory(format!("a {outputs} × {inputs} matrix is too large here; use a smaller model")));
        }
        let device = backend.device().clone();
        let picks = workload.picks.unwrap_or(device.step_picks);
        let limits = Limits { rows: workload.rows.unwrap_or(device.step_rows.max(picks)), picks, pages: 0 };

        let resident_bytes = plan.specs().map(|spec| backend.footprint(spec).resident).sum();
        let multiplied = plan.specs().filter(|spec| spec.role != Role::Table);
        let bytes_per_token = multiplied.map(|spec| backend.footprint(spec).read_per_token).sum();
        let demand = backend.demand(&blueprint.graph, &Vec::from_iter(plan.specs().copied()), limits)?;
        let room = Room::new(device.free_bytes, host.free_bytes, resident_bytes, demand, workload.shared_cache)?;
        let context = room.context(config, &host, &mut notices)?;
        let kv_tokens = match (workload.shared_cache, workload.kv_tokens) {
            // More than a whole batch can use would only hoard old prefixes.
            (Some(_), _) => room.capacity.min(context.saturating_mul(picks)),
            (None, Some(tokens)) => room.require(tokens, "use fewer tokens")?,
            (None, None) => context,
        };

        plan.upload(source, &mut *backend).await?;
        let limits = Limits { pages: kv_tokens.div_ceil(PAGE_TOKENS), ..limits };
        let program = backend.compile(&Blueprint::new(config, context).graph, limits).await?;

        let mut seen = std::collections::HashSet::new();
        let summary = Summary {
            backend: device.backend,
            device: Vec::from_iter([device.description].into_iter().chain(host.reasons)).join("; "),
            kernels: program.kernels.iter().filter(|kernel| seen.insert(*kernel)).cloned().collect(),
            context,
            vocabulary: config.vocabulary,
            resident_bytes,
            bytes_per_token,
            kv_budget_bytes: (limits.pages * PAGE_TOKENS) as u64 * demand.kv_bytes_per_token,
            kv_bytes_per_token: demand.kv_bytes_per_token,
            limits,
            notices,
        };
        Ok(Compiled { backend, program, summary })
    }
}
