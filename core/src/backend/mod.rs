//! The seam between models and hardware. A backend takes whole graphs, so it is free to fuse or record them.

mod limits;
mod registry;
mod timeout;

pub use limits::Limits;
pub use registry::Registry;
pub use timeout::StepTimeout;

use std::time::Duration;

use crate::communicator::Communicator;
use crate::graph::{CacheShape, Graph, ValueId};
use crate::screen::HeadCounts;
use crate::step::{Output, PAGE_TOKENS, Step};
use crate::weights::{Slab, WeightId, WeightSpec};
use crate::{Error, Pending, Result};

/// A bound on a language model's activations and logits, on a host backend.
const HOST_WORKING_BYTES: u64 = 200_000_000;
/// No backend pads a value's rows to more than a multiple of this.
const ROW_PADDING: usize = 128;

/// Something that runs graphs. It knows no model's name.
pub trait Backend: Executor {
    /// What it runs on.
    fn device(&self) -> &Device;

    /// The memory that a weight would take here, with any padding or second copy.
    fn footprint(&self, spec: &WeightSpec) -> Footprint;

    /// The memory that a program would take beside its weights. Pools and slots do not count, and `limits` may have
    /// none yet.
    fn memory_needs(&self, graph: &Graph, _weights: &[WeightSpec], limits: &Limits) -> Result<MemoryNeeds> {
        MemoryNeeds::on_host(graph, limits)
    }

    /// What a program's slots of recurrent state would take.
    fn slot_needs(&self, graph: &Graph) -> SlotNeeds {
        SlotNeeds { bytes: graph.slot_bytes(), max_slots: usize::MAX }
    }

    /// The most to set aside for a vision tower's largest image unasked, on a device whose memory is not known.
    fn usual_image_bytes(&self) -> u64 {
        u64::MAX
    }

    /// Sets how long to wait for a device that may have hung. A backend that runs on the host never waits.
    fn set_step_timeout(&mut self, _timeout: Duration) {}

    /// Reserves room for a weight, replacing any that has the same id.
    fn allocate(&mut self, id: WeightId, spec: &WeightSpec) -> Result<()>;

    /// Finds what would stop [`Self::compile`], where that can be known while the weights are allocated but not read.
    fn preflight(&mut self, _graph: &Graph, _limits: &Limits) -> Pending<'_, ()> {
        crate::ready(Ok(()))
    }

    /// Whether `Embed` takes a quantized table.
    fn embeds_levels(&self) -> bool {
        false
    }

    /// Repacks one slab into the kernels' layout. The caller covers the whole weight before compiling with it.
    fn upload(&mut self, id: WeightId, slab: Slab) -> Pending<'_, ()>;

    /// Frees a weight that no live program uses.
    fn release_weight(&mut self, id: WeightId);

    /// Prepares a graph, with pools of its own, for any step within `limits`. A sharded one needs a communicator.
    fn compile(&mut self, graph: &Graph, limits: Limits, communicator: Option<Communicator>) -> Pending<'_, Program>;

    /// Frees a program and its pools.
    fn release_program(&mut self, id: ProgramId);

    /// Adds to a Gram matrix, or returns false if the backend has no kernel of its own for that.
    fn add_gram(&mut self, _gram: Gram) -> bool {
        false
    }

    /// Measures what the device can do at best, as a yardstick. Not every backend can.
    fn peaks(&mut self) -> Result<Option<Peaks>> {
        Ok(None)
    }
}

/// Runs compiled programs: a backend, or several as one.
pub trait Executor {
    /// Starts a step, without waiting for earlier ones. Steps run one after another, in the order they were submitted.
    fn submit(&mut self, program: ProgramId, step: &Step) -> Result<Ticket>;

    /// Waits for a step's result, and for no later step. Each ticket is read once.
    fn read(&mut self, ticket: Ticket) -> Pending<'_, Output>;

    /// Switches the timing of single kernels on or off, and returns what was timed so far. Not every backend can.
    fn profile(&mut self, _on: bool) -> Profile {
        Profile::new()
    }

    /// How a program's output rows got their tokens since the last call. Not every backend counts them.
    fn take_head_counts(&mut self, _program: ProgramId) -> Option<HeadCounts> {
        None
    }
}

/// The seconds of each launch, by kernel and shape.
pub type Profile = std::collections::BTreeMap<String, Vec<f64>>;

/// Some rows, and the sums of their outer products. Operands may be rounded to as few as 8 bits, with a scale for each column.
pub struct Gram<'a> {
    /// `[row][width]`.
    pub rows: &'a [f32],
    /// The numbers in a row.
    pub width: usize,
    /// `[width][columns]`: `[i][j]` gets each row's number `i` times its number `j`. What lies above the diagonal has no
    /// meaning.
    pub sums: &'a mut [f32],
}

impl Gram<'_> {
    /// Divides the width and the columns.
    pub const ALIGNMENT: usize = 32;
}

/// A device's limits.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Peaks {
    /// Read from main memory.
    pub bytes_per_second: f64,
    /// Of int4 levels by int8 activations, with nothing to dequantize.
    pub multiplies_per_second: f64,
}

/// A backend's hardware.
#[derive(Clone, Debug)]
pub struct Device {
    /// The backend's name, as `--backend` takes it.
    pub backend: &'static str,
    /// The hardware in words, with the reason for any choice made on the user's behalf.
    pub description: String,
    /// What makes it slower than it could be, and the fix.
    pub notices: Vec<String>,
    /// What was free of its own memory when it was opened. `None` if it uses the system's.
    pub free_bytes: Option<u64>,
    /// What its matmuls round activations to.
    pub activations: Precision,
    /// The tokens in a step that keep it busy. More would only delay requests that are decoding.
    pub step_rows: usize,
    /// The same for output rows.
    pub step_output_rows: usize,
    /// Up to this many rows, a step takes little longer than with one, so spare rows may as well verify drafts.
    pub speculation_budget: usize,
    /// How many submitted steps hide the host's time between them.
    pub steps_in_flight: usize,
}

/// The type that a matmul's activations have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// They are not rounded.
    F32,
    /// For every matmul, attention's included.
    F16,
    /// For quantized weights, with a scale for each block.
    Int8,
    /// One or the other, by the height of the step.
    F16OrInt8,
}

impl Device {
    /// A backend that runs on the processor, in the system's memory.
    pub fn on_host(backend: &'static str, description: String, activations: Precision) -> Self {
        Self {
            backend,
            description,
            notices: Vec::new(),
            free_bytes: None,
            activations,
            step_rows: 240,
            step_output_rows: 48,
            speculation_budget: 6,
            // A step runs inside `submit`, so there is nothing to overlap.
            steps_in_flight: 1,
        }
    }
}

/// What a program costs on a backend.
#[derive(Clone, Debug)]
pub struct MemoryNeeds {
    /// Activations, logits and whatever else does not grow with the context.
    pub working_bytes: u64,
    /// One for each of the graph's pools.
    pub pools: Vec<PoolNeeds>,
}

impl MemoryNeeds {
    /// For a backend that runs in the system's memory, and pads nothing.
    pub fn on_host(graph: &Graph, limits: &Limits) -> Result<Self> {
        // Attention that rounds keys and values keeps a copy of them.
        let copies = 1 + u64::from(graph.allows_rounding);
        let pools = PoolNeeds::of_graph(graph, |cache| Ok(copies * cache.bytes_per_token()), None)?;
        // A tower has no logits. It takes its values, and at most as much again for the copies that kernels read.
        let value_bytes =
            graph.values.iter().map(|value| (limits.height(value.rows) * value.width * size_of::<f32>()) as u64);
        let working_bytes = if graph.carried.is_empty() { HOST_WORKING_BYTES } else { 2 * value_bytes.sum::<u64>() };
        Ok(Self { working_bytes, pools })
    }

    /// One token's keys and values over all layers, with any padding.
    pub fn kv_bytes_per_token(&self) -> u64 {
        self.pools.iter().map(|pool| pool.bytes_per_token).sum()
    }
}

/// What one pool's caches cost on a backend. The stores of carried values count with the first pool's.
#[derive(Clone, Copy, Debug)]
pub struct PoolNeeds {
    /// One token's keys and values, with any padding.
    pub bytes_per_token: u64,
    /// The most tokens that the pool can address.
    pub max_tokens: usize,
}

impl PoolNeeds {
    /// For each pool, on a backend where a token takes `token_bytes` in a cache, and no cache can pass `max_cache_bytes`.
    pub fn of_graph(
        graph: &Graph,
        token_bytes: impl Fn(&CacheShape) -> Result<u64>,
        max_cache_bytes: Option<u64>,
    ) -> Result<Vec<Self>> {
        let mut pools = vec![Self { bytes_per_token: 0, max_tokens: usize::MAX }; graph.pools.len()];
        let caches = graph.caches.iter().map(|cache| Ok((cache.pool.0, token_bytes(cache)?)));
        let row_bytes = |value: &ValueId| graph.values[value.0].width.next_multiple_of(ROW_PADDING) * size_of::<f32>();
        for buffer in caches.chain(graph.carried.iter().map(|value| Ok((0, row_bytes(value) as u64)))) {
            let (pool, bytes) = buffer?;
            let pool = &mut pools[pool];
            pool.bytes_per_token += bytes;
            if let Some(max_bytes) = max_cache_bytes {
                let whole_pages = (max_bytes / bytes) as usize / PAGE_TOKENS;
                pool.max_tokens = pool.max_tokens.min(whole_pages * PAGE_TOKENS);
            }
        }
        Ok(pools)
    }
}

/// What a graph's recurrent states cost on a backend.
#[derive(Clone, Copy, Debug)]
pub struct SlotNeeds {
    /// One slot over all layers, with any padding. 0 for a graph with no state.
    pub bytes: u64,
    /// The most slots that the backend can address.
    pub max_slots: usize,
}

/// What a weight costs on a backend.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    /// The bytes that it occupies.
    pub resident: u64,
    /// The bytes that decoding one greedy token reads from it.
    pub read_per_token: u64,
}

/// Names a program within one backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProgramId(pub u64);

/// A compiled graph.
#[derive(Clone, Debug)]
pub struct Program {
    /// What to submit steps to.
    pub id: ProgramId,
    /// The steps that it takes.
    pub limits: Limits,
    /// The kernel chosen for each op of the graph.
    pub kernels: Vec<String>,
}

/// A claim on the result of a submitted step.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Ticket(pub u64);

/// The error for a weight that is used before [`Backend::allocate`].
pub fn unallocated(id: WeightId) -> Error {
    Error::Backend(format!("{id:?} was not allocated"))
}

/// The ranks that an `AllReduce` sums with.
pub fn other_ranks(communicator: Option<&Communicator>) -> Result<&Communicator> {
    communicator.ok_or_else(|| Error::Backend("one rank's graph was run without the others".into()))
}
