//! From a folder to a compiled program: check everything, plan the memory, and only then read the weights.

use halfbyte_core::backend::{Backend, Limits, Program};
use halfbyte_core::checkpoint::{Config, Plan, Tensors};
use halfbyte_core::engine::Engine;
use halfbyte_core::models::Blueprint;
use halfbyte_core::step::PAGE_TOKENS;
use halfbyte_core::weights::{Bits, Role};
use halfbyte_core::{Error, Result};
use pollster::block_on;

use crate::devices::open_backend;
use crate::folder::Folder;
use crate::memory::{self, readable_bytes};
use crate::{LoadOptions, Quantize};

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

/// Finds and checks every tensor without reading any. `None` if stored weights are wanted and the folder has none.
pub fn survey(folder: &Folder, options: &LoadOptions, weights: Weights) -> Result<Option<(Blueprint, Plan)>> {
    let config = &folder.checkpoint.config;
    let blueprint = Blueprint::new(config, config.rope.own_context());
    let mut plan = match weights {
        Weights::Random => Plan::random(&blueprint.recipes, &folder.checkpoint)?,
        Weights::Stored => match block_on(Tensors::open(folder.source()))? {
            Some(tensors) => Plan::new(&blueprint.recipes, &folder.checkpoint, &tensors)?,
            None => return Ok(None),
        },
    };
    let found = if plan.is_awq() { "awq" } else { "hf" };
    if let Some(claimed) = options.model_format.as_ref().filter(|claimed| !claimed.eq_ignore_ascii_case(found)) {
        let problem = format!("--model-format says `{claimed}`, but the tensors are `{found}`; leave the flag out");
        return Err(Error::file(folder.source().name(), problem));
    }
    match options.quantize {
        Some(Quantize::Int4) if plan.is_awq() => {}
        Some(Quantize::Int4) => plan.round_to(Bits::Four)?,
        Some(Quantize::Int8) => plan.round_to(Bits::Eight)?,
        None => {}
    }
    Ok(Some((blueprint, plan)))
}

/// Loads a model onto the backend that `options` ask for.
pub fn compile(folder: &Folder, options: &LoadOptions, workload: Workload) -> Result<Compiled> {
    compile_on(|| open_backend(options), folder, options, workload)
}

/// Loads a model onto the backend that `open` starts, with any reasons for that choice.
pub fn compile_on(
    open: impl FnOnce() -> Result<(Box<dyn Backend>, Vec<String>)>,
    folder: &Folder,
    options: &LoadOptions,
    workload: Workload,
) -> Result<Compiled> {
    let config = &folder.checkpoint.config;
    let (blueprint, plan) = survey(folder, options, workload.weights)?.ok_or_else(|| {
        let problem = "has no model.safetensors or model.safetensors.index.json; other weight formats are not read";
        Error::file(folder.source().name(), problem)
    })?;
    let mut notices = weight_notices(folder, options, &plan);
    let (mut backend, why_this_backend) = open()?;
    let device = backend.device().clone();
    let picks = workload.picks.unwrap_or(device.step_picks);
    let limits = Limits { rows: workload.rows.unwrap_or(device.step_rows.max(picks)), picks, pages: 0 };

    let resident_bytes = plan.specs().map(|spec| backend.footprint(spec).resident).sum();
    let multiplied = plan.specs().filter(|spec| spec.role != Role::Table);
    let bytes_per_token = multiplied.map(|spec| backend.footprint(spec).read_per_token).sum();
    let demand = backend.demand(&blueprint.graph, &Vec::from_iter(plan.specs().copied()), limits)?;
    let (capacity, kv_bytes_per_token) =
        (memory::kv_capacity(device.free_bytes, resident_bytes, demand)?, demand.kv_bytes_per_token);
    let room = Room { capacity, kv_bytes_per_token };
    let context = room.context(config, options.session_len.map(usize::from), &mut notices)?;
    let kv_tokens = workload.kv_tokens.map_or(Ok(context), |tokens| room.require(tokens, "use fewer tokens"))?;

    block_on(plan.upload(folder.source(), &mut *backend))?;
    let limits = Limits { pages: kv_tokens.div_ceil(PAGE_TOKENS), ..limits };
    let program = block_on(backend.compile(&Blueprint::new(config, context).graph, limits))?;

    let mut seen = std::collections::HashSet::new();
    let summary = Summary {
        backend: device.backend,
        device: Vec::from_iter([device.description].into_iter().chain(why_this_backend)).join("; "),
        kernels: program.kernels.iter().filter(|kernel| seen.insert(*kernel)).cloned().collect(),
        context,
        vocabulary: config.vocabulary,
        resident_bytes,
        bytes_per_token,
        kv_budget_bytes: (limits.pages * PAGE_TOKENS) as u64 * kv_bytes_per_token,
        kv_bytes_per_token,
        notices,
    };
    Ok(Compiled { backend, program, summary })
}

fn weight_notices(folder: &Folder, options: &LoadOptions, plan: &Plan) -> Vec<String> {
    let mut notices = Vec::new();
    if folder.checkpoint.declared.is_some() && !plan.is_awq() {
        notices.push("the settings say AWQ, but every tensor is dense; loading them as dense".into());
    }
    if plan.is_awq() && options.quantize.is_some() {
        notices.push("the model is already AWQ int4, so --quantize changes nothing".into());
    }
    if plan.widened() > 0 {
        let count = plan.widened();
        notices.push(format!("{count} fused layers join tensors of different formats, so they run slowly, in f32"));
    }
    notices
}

/// The memory that is left for the KV cache.
struct Room {
    capacity: usize,
    kv_bytes_per_token: u64,
}

impl Room {
    fn size(&self, tokens: usize) -> String {
        readable_bytes(self.kv_bytes_per_token.saturating_mul(tokens as u64))
    }

    fn require(&self, tokens: usize, fix: &str) -> Result<usize> {
        let (needed, capacity, room) = (self.size(tokens), self.capacity, self.size(self.capacity));
        let problem =
            format!("{tokens} tokens need {needed} of KV cache, but there is room for {capacity} ({room}); {fix}");
        if tokens <= capacity { Ok(tokens) } else { Err(Error::Memory(problem)) }
    }

    fn context(&self, config: &Config, asked: Option<usize>, notices: &mut Vec<String>) -> Result<usize> {
        let (own, longest) = (config.rope.own_context(), config.rope.longest_context());
        let wanted = asked.unwrap_or(own);
        let window = config.sliding_window.filter(|&window| window < wanted);
        if let Some(window) = window {
            let cause = format!("the model's attention slides after {window} tokens, which is not implemented");
            if asked.is_some() {
                return Err(Error::Request(format!("{cause}; lower --session-len from {wanted} to {window}")));
            }
            notices.push(format!("{cause}; the context ends there"));
        }
        let wanted = window.unwrap_or(wanted);
        if asked.is_some() {
            self.require(wanted, "lower --session-len")?;
        } else if wanted > self.capacity {
            let (capacity, needed) = (self.capacity, self.size(wanted));
            notices.push(format!(
                "context shortened from {wanted} to {capacity} tokens: {needed} of KV cache would not fit"
            ));
        }
        if wanted > longest {
            notices.push(format!("the model was made for {longest} tokens, not {wanted}; expect nonsense beyond that"));
        }
        Ok(wanted.min(self.capacity))
    }
}
