//! What the engine needs to know of a compiled model.

use crate::backend::Limits;
use crate::graph::CachePool;

/// A model's limits, and how it is to be run.
#[derive(Clone, Debug)]
pub struct EngineConfig {
    /// The largest step, the pages in each pool, the slots of a model with recurrent state, and the steps in flight.
    pub limits: Limits,
    /// The graph's pools.
    pub pools: Vec<CachePool>,
    /// The most tokens in a prompt and its answer.
    pub context: usize,
    /// The number of logits.
    pub vocabulary: usize,
    /// Drafts fill steps up to this many rows. 0 switches speculation off.
    pub speculation_budget: usize,
    /// The cache evicts before it touches more memory, once it keeps this many tokens that no sequence holds.
    pub idle_cache_tokens: Option<usize>,
}
