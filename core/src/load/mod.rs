//! From a folder to a compiled program: check everything, plan the memory, and only then read the weights.

mod companions;
mod drafter;
mod estimate;
mod found;
mod memory;
mod slots;
mod steps;
mod tower;

pub use companions::{Companions, DraftSource};
pub use estimate::Estimate;
pub use memory::{CacheSize, readable_bytes};

use std::time::Duration;

use crate::backend::{Backend, Device, Executor, Limits, MemoryNeeds, Program, SlotNeeds};
use crate::checkpoint::{EmbeddingConfig, Source, WeightPlan};
use crate::communicator::Communicator;
use crate::engine::{DrafterConfig, EMBEDS_ONLY, Engine, EngineConfig, HostNorm, Pooler, VisionEncoder, max_sequences};
use crate::graph::{AdapterId, CachePool, Norm};
use crate::image::Tiling;
use crate::kv::KvFormat;
use crate::models::{AdapterTables, Blueprint, Checkpoint, Config, Shard};
use crate::weights::{Bits, Format, WeightId, WeightSpec};
use crate::{Error, Result};
use drafter::DraftPlan;
use found::Found;
use memory::{FreeMemory, KvBudget, WantedPool};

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
    /// The tokens that the KV cache should hold, for all sequences together. By default a whole context.
    pub kv_tokens: Option<usize>,
    /// Sizes the cache for many sequences, in place of `kv_tokens`. A context that does not fit in it is shortened.
    pub shared_cache: Option<CacheSize>,
    /// See [`EngineConfig::idle_cache_tokens`]. By default old prefixes stay until the cache is full.
    pub idle_cache_tokens: Option<usize>,
    /// Tokens in a step; longer prompts are chunked. By default, what suits the device.
    pub rows: Option<usize>,
    /// Sequences that decode in one step. By default, what suits the device.
    pub output_rows: Option<usize>,
    /// Whether to do without speculation.
    pub no_speculation: bool,
    /// Steps that are submitted before the oldest is read. By default, what suits the device.
    pub steps_in_flight: Option<usize>,
    /// How long a device or a rank may take over a step. By default, [`crate::backend::StepTimeout::DEFAULT`].
    pub step_timeout: Option<Duration>,
}

impl Workload {
    /// See [`Summary::speculation_budget`].
    fn speculation_budget(&self, device: &Device, limits: &Limits) -> usize {
        if self.no_speculation { 0 } else { device.speculation_budget.min(limits.output_rows) }
    }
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
    /// See [`Config::embedding`].
    pub embedding: Result<Option<EmbeddingConfig>>,
    /// See [`Config::has_head`].
    pub has_head: bool,
    /// How it takes images, within the memory that was set aside for them.
    pub tiling: Option<Tiling>,
    /// The names of its LoRA adapters, by [`AdapterId`].
    pub adapters: Vec<String>,
    /// The memory that the weights take on the backend.
    pub resident_bytes: u64,
    /// The weight bytes that decoding one greedy token reads.
    pub bytes_per_token: u64,
    /// The most memory that the KV cache can grow to.
    pub kv_budget_bytes: u64,
    /// How the KV cache stores its numbers.
    pub kv_format: KvFormat,
    /// What one token takes in the KV cache.
    pub kv_bytes_per_token: u64,
    /// What one slot of recurrent state takes. 0 for a model that has none.
    pub slot_bytes: u64,
    /// The largest step, the pages in each pool, the slots, and the steps in flight.
    pub limits: Limits,
    /// The pools of the KV cache.
    pub pools: Vec<CachePool>,
    /// Speculation fills steps up to this many rows. 0 if it is off.
    pub speculation_budget: usize,
    /// What drafts beside prompt lookup, in words. Its weights and its cache count in the sizes above.
    pub drafter: Option<String>,
    /// As the workload asked.
    pub idle_cache_tokens: Option<usize>,
    /// Choices made on the user's behalf.
    pub notices: Vec<String>,
}

impl Summary {
    /// What a command that names no adapter runs with, if any was loaded.
    pub fn first_adapter(&self) -> Option<AdapterId> {
        (!self.adapters.is_empty()).then_some(AdapterId(0))
    }

    /// The adapter of this name, if it was loaded.
    pub fn adapter(&self, name: &str) -> Option<AdapterId> {
        self.adapters.iter().position(|own| own == name).map(|index| AdapterId(index as u32))
    }

    /// Fails for an embedding model that has no head.
    pub fn check_generates(&self) -> Result<()> {
        if self.has_head { Ok(()) } else { Err(Error::Request(EMBEDS_ONLY.into())) }
    }
}

/// A backend with a model on it.
pub struct Compiled {
    /// What runs it.
    pub backend: Box<dyn Executor>,
    /// The model's program.
    pub program: Program,
    /// Its vision tower.
    pub vision_encoder: Option<VisionEncoder>,
    /// The end of an embedding model.
    pub pooler: Option<Pooler>,
    /// Its draft model or MTP head.
    pub drafter: Option<DrafterConfig>,
    /// What was loaded.
    pub summary: Summary,
}

impl Compiled {
    /// An engine for the model.
    pub fn into_engine(self) -> (Engine, Summary) {
        let Summary { context, vocabulary, speculation_budget, idle_cache_tokens, .. } = self.summary;
        let pools = self.summary.pools.clone();
        let limits = self.program.limits;
        let adapters = self.summary.adapters.len();
        let drafter = self.drafter;
        let config = EngineConfig {
            limits,
            pools,
            context,
            vocabulary,
            adapters,
            speculation_budget,
            idle_cache_tokens,
            drafter,
        };
        let engine = Engine::new(self.backend, self.program.id, self.vision_encoder, config);
        (engine.with_pooler(self.pooler), self.summary)
    }
}

/// A model whose tensors are all found and checked, and none read.
pub struct LoadPlan<'a> {
    source: &'a dyn Source,
    /// The model's config, as its tensors have it.
    pub config: Config,
    /// The graph, at the model's own context.
    pub blueprint: Blueprint,
    /// The weights.
    pub plan: WeightPlan,
    /// The vision tower's tensors that the host prepares.
    constants: WeightPlan,
    /// See [`Summary::adapters`].
    adapters: Vec<String>,
    adapter_tables: AdapterTables<'a>,
    /// Only the first rank has it, and has all of it.
    drafter: Option<Box<DraftPlan<'a>>>,
    kv_format: KvFormat,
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
    /// The limit on an image's pixels that the user asked for.
    pub max_pixels: Option<usize>,
    /// Why other backends were passed over.
    pub reasons: Vec<String>,
    /// The other ranks, if the model is sharded.
    pub communicator: Option<Communicator>,
}

impl Host {
    /// Ranks have the same pages and slots and take the same steps, so the fullest rank decides the size of each.
    fn least_of_ranks(&self, count: usize) -> Result<usize> {
        self.communicator.as_ref().map_or(Ok(count), |communicator| Ok(communicator.bounds(count)?.0))
    }
}

/// The error for a folder whose [`LoadPlan`] is `None`.
pub fn no_weights(source: &dyn Source) -> Error {
    let problem = "has no model.safetensors, other safetensors or pytorch_model.bin, whole or in shards; other formats are not read";
    Error::file(source.name(), problem)
}

impl<'a> LoadPlan<'a> {
    /// `None` if stored weights are wanted and the folder has none.
    pub async fn new(source: &'a dyn Source, checkpoint: &'a Checkpoint, weights: Weights) -> Result<Option<Self>> {
        Self::of_rank(source, checkpoint, weights, &Shard::whole(&checkpoint.config)).await
    }

    /// A plan for one rank's shard. Compiling it takes a [`Host::communicator`].
    pub async fn of_rank(
        source: &'a dyn Source,
        checkpoint: &'a Checkpoint,
        weights: Weights,
        shard: &Shard,
    ) -> Result<Option<Self>> {
        let Some(found) = Found::new(source, checkpoint, weights).await? else { return Ok(None) };
        let config = &found.saved.config;
        found.model(Blueprint::of_rank(config, config.own_context(), shard)).await.map(Some)
    }

    /// Where the tensors overrule the settings, and the other choices made so far.
    pub fn notices(&self) -> Vec<String> {
        self.notices.iter().cloned().chain(self.plan.notices()).collect()
    }

    /// The tensors that [`Self::compile`] reads, by file, in the order that it starts on them.
    pub fn extents(&self) -> impl Iterator<Item = (&str, std::ops::Range<u64>)> {
        // An embedding model's last norm is read again, for the host.
        let of_pooler = self.blueprint.pooling_norm.iter().flat_map(|norm| self.plan.extents_of(norm.gains));
        self.plan.extents().chain(self.constants.extents()).chain(of_pooler)
    }

    /// Rounds a dense model's layers as they load, and a dense drafter's.
    pub fn round_to(&mut self, bits: Bits) -> Result<()> {
        let dense_drafter = self.drafter.as_mut().filter(|drafter| drafter.own.plan.method().is_none());
        let rounds_drafter = dense_drafter.map(|drafter| drafter.own.round_to(bits)).transpose()?.is_some();
        let has_them = |spec: &WeightSpec| matches!(spec.format, Format::Quantized(stored) if stored.bits == bits);
        if let Some(method) = self.plan.method().filter(|_| self.plan.specs().any(has_them)) {
            let effect = if rounds_drafter { "only its drafter" } else { "nothing" };
            self.notices
                .push(format!("the model is already {method} int{}, so --quantize changes {effect}", bits.count()));
            return Ok(());
        }
        self.plan.round_to(bits)
    }

    /// Rounds the embedding and the head to int8 as they load, if `backend` can embed from that.
    pub fn round_embedding(&mut self, backend: &dyn Backend) {
        let name = backend.device().backend;
        if !backend.embeds_levels() {
            self.notices.push(format!("--embedding int8 changes nothing on the {name} backend; it is for WebGPU"));
        } else if !self.plan.round_embedding(&self.blueprint.graph) {
            self.notices.push("--embedding int8 changes nothing, because the hidden size is no multiple of 32".into());
        } else if let Some(DraftPlan { own, .. }) = self.drafter.as_deref_mut() {
            own.plan.round_embedding(&own.blueprint.graph);
        }
    }

    /// Has the language model keep its keys and values in `format`. A vision tower holds only one tile's, and keeps f16.
    pub fn set_kv_format(&mut self, format: KvFormat) {
        self.kv_format = format;
        self.blueprint.graph.set_kv_format(format);
        if let Some(drafter) = &mut self.drafter {
            drafter.own.set_kv_format(format);
        }
    }

    /// Plans the memory, and then streams the weights onto `backend`.
    pub async fn compile(mut self, mut backend: Box<dyn Backend>, workload: Workload, host: Host) -> Result<Compiled> {
        self.prepare(&*backend)?;
        if let Some(DraftPlan { name, own, .. }) = self.drafter.as_deref_mut() {
            own.prepare(&*backend)?;
            own.notices.retain(|notice| !self.notices.contains(notice));
            self.notices.extend(own.notices.iter().map(|notice| format!("{name}: {notice}")));
        }
        let device = backend.device().clone();
        self.notices.extend(device.notices.iter().cloned());
        let resident_bytes = self.resident_bytes(&*backend);
        self.limit_pixels(&*backend, &host, resident_bytes)?;
        let mut limits = self.step_limits(&*backend, &workload, &host, resident_bytes)?;
        let needs = self.memory_needs(&*backend, &workload, &limits)?;
        let mut budget = self.budget(&device, &workload, &host, resident_bytes, &needs, &limits)?;
        let speculation_budget = workload.speculation_budget(&device, &limits);
        let slot_needs = backend.slot_needs(&self.blueprint.graph);
        limits.slots = self.slots(slot_needs, &mut budget, &workload, &host, limits.output_rows, speculation_budget)?;
        let pools = self.blueprint.graph.pools.clone();
        let context = self.context(&budget, &host)?;
        limits.pages = match (workload.shared_cache, workload.kv_tokens) {
            (Some(_), _) => {
                // More than a whole batch can use would only hoard old prefixes.
                let tokens = budget.max_shared_tokens(context).min(context.saturating_mul(limits.output_rows));
                budget.pages(context, host.least_of_ranks(tokens)?)
            }
            (None, Some(tokens)) => budget.pages(0, tokens),
            (None, None) => budget.pages(context, 0),
        };
        let kv_budget_bytes = budget.bytes_of_pages(&limits.pages);
        let draft_pages = limits.pages.split_off(pools.len());
        let draft_limits =
            |drafter: &DraftPlan| Limits { pages: draft_pages, ..drafter.limits(&limits, speculation_budget) };
        let base_weights = self.plan.specs().count();
        let draft = self.drafter.as_deref_mut().map(|drafter| {
            let context = context.min(drafter.own.config.own_context());
            (drafter.graph(context, base_weights), draft_limits(drafter), context)
        });
        if draft.is_some() && speculation_budget < 2 {
            self.notices
                .push("the drafter never runs, since a step has no row for a draft; raise --max-batch-size".into());
        }

        self.blueprint.set_context(&self.config, context);
        self.weights().try_for_each(|(id, spec)| backend.allocate(id, &spec))?;
        backend.preflight(&self.blueprint.graph, &limits).await?;
        self.preflight_tower(&mut *backend, &limits).await?;
        if let Some((graph, limits, _)) = &draft {
            backend.preflight(graph, limits).await?;
        }
        fill(&self.plan, self.source, &mut *backend).await?;
        self.adapter_tables.read(async |id, slab| backend.upload(id, slab).await).await?;
        let program = backend.compile(&self.blueprint.graph, limits.clone(), host.communicator).await?;
        let mut kernels = program.kernels.clone();
        let vision_encoder = self.compile_tower(&mut *backend, &limits, &mut kernels).await?;
        let config = &self.config;
        let mut pooler = None;
        if let Some(norm) = self.blueprint.pooling_norm {
            pooler = Some(Pooler { norm: self.read_norm(norm).await?, replaces_head: !config.has_head });
        }
        let mut drafter = None;
        if let Some((plan, (graph, limits, context))) = self.drafter.as_ref().zip(draft) {
            let (compiled, draft_kernels) = plan.compile(&self, &mut *backend, &graph, limits, context).await?;
            kernels.extend(draft_kernels);
            drafter = Some(compiled);
        }
        if let Some(timeout) = workload.step_timeout {
            backend.set_step_timeout(timeout);
        }

        let mut seen = std::collections::HashSet::new();
        kernels.retain(|kernel| seen.insert(kernel.clone()));
        let read_per_token = |id| backend.footprint(&self.plan.spec(id)).read_per_token;
        let summary = Summary {
            backend: device.backend,
            device: Vec::from_iter([device.description].into_iter().chain(host.reasons)).join("; "),
            kernels,
            context,
            vocabulary: config.vocabulary,
            embedding: config.embedding.clone(),
            has_head: config.has_head,
            tiling: config.vision.as_ref().map(|vision| vision.tiling),
            adapters: self.adapters,
            resident_bytes,
            bytes_per_token: self.blueprint.graph.bytes_per_token(read_per_token),
            kv_budget_bytes,
            kv_format: self.kv_format,
            kv_bytes_per_token: needs.pools[..pools.len()].iter().map(|pool| pool.bytes_per_token).sum(),
            slot_bytes: slot_needs.bytes,
            idle_cache_tokens: workload.idle_cache_tokens,
            speculation_budget,
            drafter: self.drafter.map(|drafter| drafter.name),
            limits,
            pools,
            notices: self.notices,
        };
        Ok(Compiled { backend, program, vision_encoder, pooler, drafter, summary })
    }

    /// Settles the weights' formats for `backend`, and with them the notices.
    fn prepare(&mut self, backend: &dyn Backend) -> Result<()> {
        if !backend.embeds_levels() {
            self.plan.dequantize_tables();
        }
        self.notices = self.notices();
        self.check_sizes()
    }

    /// Every weight that the backend gets, a drafter's included. All are allocated before any is read, so that a model
    /// which does not fit fails before it is downloaded.
    fn weights(&self) -> impl Iterator<Item = (WeightId, WeightSpec)> {
        let count = self.plan.specs().count();
        let of_drafter = self.drafter.iter().flat_map(move |drafter| {
            drafter.weights().map(move |id| (drafter.on_backend(id, count), drafter.own.plan.spec(id)))
        });
        (0..).map(WeightId).zip(self.plan.specs().copied()).chain(of_drafter)
    }

    fn resident_bytes(&self, backend: &dyn Backend) -> u64 {
        self.weights().map(|(_, spec)| backend.footprint(&spec).resident).sum()
    }

    async fn read_norm(&self, Norm { gains, epsilon }: Norm) -> Result<HostNorm> {
        Ok(HostNorm { gains: self.plan.read_numbers(gains, self.source).await?, epsilon })
    }

    /// Backends count one weight's bytes in a `usize`, which in wasm has 32 bits.
    fn check_sizes(&self) -> Result<()> {
        match self.plan.specs().find(|spec| spec.outputs.saturating_mul(spec.inputs) > usize::MAX / 4) {
            Some(WeightSpec { outputs, inputs, .. }) => {
                Err(Error::Memory(format!("a {outputs} × {inputs} matrix is too large here; use a smaller model")))
            }
            None => Ok(()),
        }
    }

    /// The language model's needs, with its first slot and all of a vision tower's needs as working space.
    /// A drafter's pools follow the model's, and its slots are working space too.
    fn memory_needs(&self, backend: &dyn Backend, workload: &Workload, limits: &Limits) -> Result<MemoryNeeds> {
        let specs = Vec::from_iter(self.plan.specs().copied());
        let mut needs = backend.memory_needs(&self.blueprint.graph, &specs, limits)?;
        needs.working_bytes += backend.slot_needs(&self.blueprint.graph).bytes;
        needs.working_bytes += self.tower_bytes(backend, limits)?;
        if let Some(drafter) = &self.drafter {
            let LoadPlan { blueprint: Blueprint { graph, .. }, plan, .. } = &drafter.own;
            let limits = drafter.limits(limits, workload.speculation_budget(backend.device(), limits));
            let own = backend.memory_needs(graph, &Vec::from_iter(plan.specs().copied()), &limits)?;
            needs.working_bytes += own.working_bytes + backend.slot_needs(graph).bytes * limits.slots as u64;
            needs.pools.extend(own.pools);
        }
        Ok(needs)
    }

    /// What is left for the KV cache, if that holds all that was asked for.
    fn budget(
        &self,
        device: &Device,
        workload: &Workload,
        host: &Host,
        resident_bytes: u64,
        needs: &MemoryNeeds,
        limits: &Limits,
    ) -> Result<KvBudget> {
        let free = device.free_bytes.map_or(FreeMemory::Host(host.free_bytes), FreeMemory::Device);
        let mut pools = Vec::from_iter(WantedPool::of(&self.blueprint.graph.pools, usize::MAX));
        if let Some(DraftPlan { own, .. }) = self.drafter.as_deref() {
            // Only a small batch has drafts, so one context is enough.
            let context = self.wanted_context(host).min(own.config.own_context());
            pools.extend(WantedPool::of(&own.blueprint.graph.pools, context));
        }
        let mut budget = KvBudget::new(free, resident_bytes, needs, &pools, limits.output_rows, workload.shared_cache)?;
        if let Some(context) = host.context {
            budget.require(context, 1, "lower --session-len")?;
        }
        if let (None, Some(tokens)) = (workload.shared_cache, workload.kv_tokens) {
            budget.require(tokens, limits.output_rows, "use fewer tokens")?;
        }
        Ok(budget)
    }

    /// The largest steps that leave enough for the KV cache on every rank, or else the smallest.
    fn step_limits(
        &mut self,
        backend: &dyn Backend,
        workload: &Workload,
        host: &Host,
        resident_bytes: u64,
    ) -> Result<Limits> {
        let device = backend.device();
        let choices = steps::choices(workload, device);
        let needs = choices.iter().map(|limits| self.memory_needs(backend, workload, limits));
        let needs = needs.collect::<Result<Vec<_>>>()?;
        let last = choices.len() - 1;
        let left_bytes = device.free_bytes.unwrap_or(0).saturating_sub(resident_bytes);
        let suits = |&index: &usize| {
            steps::leave_enough(needs[index].working_bytes, needs[last].working_bytes, left_bytes)
                && self.budget(device, workload, host, resident_bytes, &needs[index], &choices[index]).is_ok()
        };
        let own = (0..last).find(suits).unwrap_or(last);
        let taken = &choices[last - host.least_of_ranks(last - own)?];
        let usual = &choices[0];
        if (taken.rows, taken.output_rows) != (usual.rows, usual.output_rows) {
            self.notices.push(format!(
                "steps shortened from {} tokens and {} sequences to {} and {}, to leave GPU memory for the KV cache",
                usual.rows, usual.output_rows, taken.rows, taken.output_rows
            ));
        }
        Ok(taken.clone())
    }

    /// How many slots of recurrent state every rank gets. All but the first come out of `budget`.
    fn slots(
        &mut self,
        SlotNeeds { bytes: slot_bytes, max_slots }: SlotNeeds,
        budget: &mut KvBudget,
        workload: &Workload,
        host: &Host,
        output_rows: usize,
        speculation_budget: usize,
    ) -> Result<usize> {
        if slot_bytes == 0 {
            return Ok(0);
        }
        let wanted = slots::wanted(workload, output_rows, speculation_budget.saturating_sub(1));
        let more = budget.room_for_slots(slot_bytes).min(max_slots.saturating_sub(1));
        let slots = host.least_of_ranks(wanted.min(more.saturating_add(1)))?;
        budget.set_aside((slots as u64 - 1) * slot_bytes);
        let sequences = slots::sequences(workload, output_rows);
        if max_sequences(slots) < sequences {
            self.notices.push(format!(
                "{} sequences run at once, not {sequences}: there is no room for more of their recurrent states",
                max_sequences(slots)
            ));
        }
        Ok(slots)
    }

    fn wanted_context(&self, host: &Host) -> usize {
        host.context.unwrap_or(self.config.own_context().min(host.usual_context.unwrap_or(usize::MAX)))
    }

    /// The context that was asked for, or else as much of the model's own as fits.
    fn context(&mut self, budget: &KvBudget, host: &Host) -> Result<usize> {
        let config = &self.config;
        let wanted = self.wanted_context(host);
        let context = host.least_of_ranks(wanted.min(budget.max_context()))?;
        if context < wanted {
            let needed = budget.size(wanted, 1);
            self.notices.push(format!(
                "context shortened from {wanted} to {context} tokens: {needed} of KV cache would not fit"
            ));
        }
        let longest = config.longest_context();
        if wanted > longest {
            self.notices
                .push(format!("the model was made for {longest} tokens, not {wanted}; expect nonsense beyond that"));
        }
        Ok(context)
    }
}

/// Streams every weight into `backend`.
pub async fn upload(plan: &WeightPlan, source: &dyn Source, backend: &mut dyn Backend) -> Result<()> {
    (0..).map(WeightId).zip(plan.specs()).try_for_each(|(id, spec)| backend.allocate(id, spec))?;
    fill(plan, source, backend).await
}

async fn fill(plan: &WeightPlan, source: &dyn Source, backend: &mut dyn Backend) -> Result<()> {
    for id in (0..plan.specs().count()).map(WeightId) {
        plan.read(id, source, async |slab| backend.upload(id, slab).await).await?;
    }
    Ok(())
}
