//! What the engine needs to know of a compiled model.

use super::draft::DraftCosts;
use super::pooler::HostNorm;
use crate::backend::{Limits, ProgramId};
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
    /// How many LoRA adapters a request may choose from.
    pub adapters: usize,
    /// Drafts fill steps up to this many rows. 0 switches speculation off.
    pub speculation_budget: usize,
    /// The cache evicts before it touches more memory, once it keeps this many tokens that no sequence holds.
    pub idle_cache_tokens: Option<usize>,
    /// What drafts where prompt lookup does not.
    pub drafter: Option<DrafterConfig>,
}

/// A draft model or an MTP head, compiled on the model's backend and with its vocabulary.
#[derive(Clone, Debug)]
pub struct DrafterConfig {
    /// What to submit its steps to.
    pub program: ProgramId,
    /// They have an output row for each sequence that the model's steps can verify a draft of.
    pub limits: Limits,
    /// Its graph's pools.
    pub pools: Vec<CachePool>,
    /// The longest sequence that it drafts for.
    pub context: usize,
    /// What decides whether it pays.
    pub costs: DraftCosts,
    /// Present for an MTP head. The model's last tap is then its hidden state at every row. The head is fed those at
    /// port 0, and taps its own at its output rows.
    pub mtp: Option<MtpNorms>,
}

/// The final norms that make hidden states of tapped rows.
#[derive(Clone, Debug)]
pub struct MtpNorms {
    /// The model's.
    pub base: HostNorm,
    /// The MTP head's.
    pub head: HostNorm,
}
