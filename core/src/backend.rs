//! The seam between models and hardware. A backend takes whole graphs, so it is free to fuse or record them.

use std::time::Duration;

use crate::graph::{Graph, Op, Value};
use crate::step::{Feed, Output, PAGE_TOKENS, Step};
use crate::weights::{Slab, WeightId, WeightSpec};
use crate::{Error, Pending, Result};

/// Something that runs graphs. It knows no model's name.
pub trait Backend: Executor {
    /// What it runs on.
    fn device(&self) -> &Device;

    /// The memory that a weight would take here, with any padding or second copy.
    fn footprint(&self, spec: &WeightSpec) -> Footprint;

    /// The memory that a program would take beside its weights. The KV pool's size in `limits` does not count.
    fn memory_needs(&self, graph: &Graph, _weights: &[WeightSpec], _limits: Limits) -> Result<MemoryNeeds> {
        Ok(MemoryNeeds {
            working_bytes: 200_000_000,
            kv_bytes_per_token: graph.kv_bytes_per_token(),
            max_kv_tokens: None,
        })
    }

    /// Reserves room for a weight, replacing any that has the same id.
    fn allocate(&mut self, id: WeightId, spec: &WeightSpec) -> Result<()>;

    /// Repacks one slab into the kernels' layout. The caller covers the whole weight before compiling with it.
    fn upload(&mut self, id: WeightId, slab: Slab) -> Pending<'_, ()>;

    /// Frees a weight that no live program uses.
    fn release_weight(&mut self, id: WeightId);

    /// Prepares a graph, with its own KV pool, for any step within `limits`.
    fn compile(&mut self, graph: &Graph, limits: Limits) -> Pending<'_, Program>;

    /// Frees a program and its KV pool.
    fn release_program(&mut self, id: ProgramId);

    /// Measures what the device can do at best, as a yardstick. Not every backend can.
    fn peaks(&mut self) -> Result<Option<Peaks>> {
        Ok(None)
    }
}

/// Runs compiled programs: a backend, or several as one.
pub trait Executor {
    /// Starts a step. Steps run in the order they were submitted.
    fn submit(&mut self, program: ProgramId, step: &Step) -> Result<Ticket>;

    /// Waits for a step's result. Each ticket is read once.
    fn read(&mut self, ticket: Ticket) -> Pending<'_, Output>;

    /// Switches the timing of single kernels on or off, and returns what was timed so far. Not every backend can.
    fn profile(&mut self, _on: bool) -> Profile {
        Profile::new()
    }
}

/// The seconds of each launch, by kernel and shape.
pub type Profile = std::collections::BTreeMap<String, Vec<f64>>;

/// A device's limits.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Peaks {
    /// Read from main memory.
    pub bytes_per_second: f64,
    /// Of int4 levels by int8 activations, with nothing to unpack or scale.
    pub multiplies_per_second: f64,
}

/// A backend's hardware.
#[derive(Clone, Debug)]
pub struct Device {
    /// The backend's name, as `--backend` takes it.
    pub backend: &'static str,
    /// The hardware in words, with the reason for any choice made on the user's behalf.
    pub description: String,
    /// What was free of its own memory when it was opened. `None` if it uses the system's.
    pub free_bytes: Option<u64>,
    /// Whether products round their operands to f16.
    pub multiplies_in_f16: bool,
    /// The tokens in a step that keep it busy. More would only delay requests that are decoding.
    pub step_rows: usize,
    /// The same for picks.
    pub step_output_rows: usize,
    /// Up to this many rows, a step takes little longer than with one, so spare rows may as well check guesses.
    pub speculation_budget: usize,
}

impl Device {
    /// A backend that runs on the processor, in the system's memory.
    pub fn on_host(backend: &'static str, description: String) -> Self {
        Self {
            backend,
            description,
            free_bytes: None,
            multiplies_in_f16: false,
            step_rows: 240,
            step_output_rows: 48,
            speculation_budget: 6,
        }
    }
}

/// What a program costs on a backend.
#[derive(Clone, Copy, Debug)]
pub struct MemoryNeeds {
    /// Activations, logits and whatever else does not grow with the context.
    pub working_bytes: u64,
    /// One token's keys and values, with any padding.
    pub kv_bytes_per_token: u64,
    /// The most tokens that the KV pool can address, if something other than memory limits that.
    pub max_kv_tokens: Option<usize>,
}

/// What a weight costs on a backend.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    /// The bytes that it occupies.
    pub resident: u64,
    /// The bytes that decoding one greedy token reads from it.
    pub read_per_token: u64,
}

/// The largest step that a program must take.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Tokens in a step.
    pub rows: usize,
    /// Picks in a step. This bounds the memory for logits.
    pub output_rows: usize,
    /// Pages in the KV pool.
    pub pages: usize,
}

impl Limits {
    /// Refuses a step that is too large or does not add up, so that kernels can trust it.
    pub fn check(&self, graph: &Graph, step: &Step) -> Result<()> {
        let rows = step.tokens.len();
        let sound = rows <= self.rows
            && step.output_rows.len() <= self.output_rows
            && step.output_rows.iter().all(|output_row| output_row.row < rows)
            && step.spans.iter().map(|span| span.positions.len()).sum::<usize>() == rows
            && step.spans.iter().all(|span| span.positions.end <= span.pages.len() * PAGE_TOKENS)
            && step.spans.iter().flat_map(|span| &span.pages).all(|page| page.index() < self.pages)
            && writes_are_disjoint(step)
            && step.feeds.iter().all(|feed| fits(feed, graph, step));
        if sound { Ok(()) } else { Err(Error::Backend(format!("a step of {rows} rows does not fit {self:?}"))) }
    }
}

fn fits(feed: &Feed, graph: &Graph, step: &Step) -> bool {
    let value = graph.ops.iter().find_map(|op| match *op {
        Op::Feed { port, output } if port == feed.port => Some(graph.values[output.0]),
        _ => None,
    });
    value.is_some_and(|Value { rows, width }| {
        feed.numbers.len().is_multiple_of(width) && feed.first_row + feed.numbers.len() / width <= step.height(rows)
    })
}

fn writes_are_disjoint(step: &Step) -> bool {
    let mut written = std::collections::HashSet::new();
    step.spans.iter().all(|span| {
        let pages = span.positions.start / PAGE_TOKENS..span.positions.end.div_ceil(PAGE_TOKENS);
        span.pages.get(pages).is_some_and(|pages| pages.iter().all(|&page| written.insert(page)))
    })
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

/// Holds a backend's programs or unread results under ids that are never reused.
pub struct Registry<T> {
    next: u64,
    entries: std::collections::HashMap<u64, T>,
}

impl<T> Default for Registry<T> {
    fn default() -> Self {
        Self { next: 0, entries: Default::default() }
    }
}

impl<T> Registry<T> {
    /// Stores `entry` and returns its id.
    pub fn insert(&mut self, entry: T) -> u64 {
        self.next += 1;
        self.entries.insert(self.next, entry);
        self.next
    }

    /// Borrows an entry.
    pub fn get_mut(&mut self, id: u64) -> Result<&mut T> {
        self.entries.get_mut(&id).ok_or_else(released)
    }

    /// Takes an entry out.
    pub fn remove(&mut self, id: u64) -> Result<T> {
        self.entries.remove(&id).ok_or_else(released)
    }
}

/// The error for a weight that is used before [`Backend::allocate`].
pub fn unallocated(id: WeightId) -> Error {
    Error::Backend(format!("{id:?} was not allocated"))
}

fn released() -> Error {
    Error::Backend("a program or ticket was used after its release".into())
}

/// How long a step may take before it counts as stalled: the seconds in the environment's `variable`, or two minutes.
pub fn step_timeout(variable: &str) -> Result<Duration> {
    let Some(text) = std::env::var_os(variable).filter(|text| !text.is_empty()) else {
        return Ok(Duration::from_secs(120));
    };
    let seconds = text.to_str().and_then(|text| text.parse().ok()).filter(|&seconds| seconds > 0.0);
    seconds
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or_else(|| Error::Request(format!("{variable} is {text:?}; it must be a number of seconds above 0")))
}
