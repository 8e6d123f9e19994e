//! Decides, before anything is loaded, whether a model fits and what each pool of pages and the slots get.

use crate::backend::{MemoryNeeds, PoolNeeds};
use crate::engine::page_quota;
use crate::graph::CachePool;
use crate::step::PAGE_TOKENS;
use crate::{Error, Result};

/// The most that the KV cache may grow to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CacheSize {
    /// Of the memory that the weights and working space leave.
    Percent(f64),
    /// Of the free memory, for the weights and working space too, as vLLM counts.
    PercentWithWeights(f64),
    /// However much memory that takes.
    Tokens(usize),
}

const USUAL_PERCENT: f64 = 80.0;
/// More tokens than any cache is asked for, and few enough for the `usize` of wasm.
const UNLIMITED_TOKENS: usize = 1 << 31;

/// The memory that was free before the weights were loaded.
#[derive(Clone, Copy)]
pub enum FreeMemory {
    /// A backend's own.
    Device(u64),
    /// The system's, if that is known.
    Host(Option<u64>),
}

impl FreeMemory {
    fn part(self, percent: f64) -> Self {
        let part = |bytes: u64| (bytes as f64 * percent / 100.0) as u64;
        match self {
            Self::Device(bytes) => Self::Device(part(bytes)),
            Self::Host(bytes) => Self::Host(bytes.map(part)),
        }
    }
}

/// A pool of pages that is to be sized.
#[derive(Clone, Copy)]
pub struct WantedPool {
    pub pool: CachePool,
    /// The most tokens that it has any use for.
    pub useful_tokens: usize,
}

impl WantedPool {
    /// For each of a graph's pools.
    pub fn of(pools: &[CachePool], useful_tokens: usize) -> impl Iterator<Item = Self> {
        pools.iter().map(move |&pool| Self { pool, useful_tokens })
    }
}

/// The memory that is left for the KV cache.
pub struct KvBudget {
    bytes: u64,
    pools: Vec<(WantedPool, PoolNeeds)>,
    /// The most sequences that run at once.
    sequences: usize,
    /// A page of each pool, or the most that [`Self::require`] has promised.
    required_bytes: u64,
}

impl KvBudget {
    /// A budget that has room for at least one page of every pool.
    pub fn new(
        free: FreeMemory,
        weight_bytes: u64,
        needs: &MemoryNeeds,
        pools: &[WantedPool],
        sequences: usize,
        size: Option<CacheSize>,
    ) -> Result<Self> {
        let percent = match size {
            Some(CacheSize::Percent(percent)) => percent,
            Some(CacheSize::PercentWithWeights(_) | CacheSize::Tokens(_)) => 100.0,
            None => USUAL_PERCENT,
        };
        let free = if let Some(CacheSize::PercentWithWeights(percent)) = size { free.part(percent) } else { free };
        let bytes = kv_bytes(free, weight_bytes, needs, percent)?;
        let pools = pools.iter().copied().zip(needs.pools.clone()).collect();
        let required_bytes = needs.kv_bytes_per_token() * PAGE_TOKENS as u64;
        let mut budget = Self { bytes, pools, sequences, required_bytes };
        if let Some(CacheSize::Tokens(tokens)) = size {
            budget.require(tokens, sequences, "lower --cache-max-entry-count")?;
            for (_, needs) in &mut budget.pools {
                needs.max_tokens = tokens;
            }
        }
        Ok(budget)
    }

    /// The longest sequence that fits.
    pub fn max_context(&self) -> usize {
        self.max_tokens(1)
    }

    /// The most tokens that a whole batch can have between them, while one sequence can still have `context`.
    pub fn max_shared_tokens(&self, context: usize) -> usize {
        largest(|tokens| self.fits(self.pool_tokens(context, tokens)))
    }

    /// Each pool's pages, for one sequence of `context` tokens or a batch with `shared_tokens`, whichever takes more.
    pub fn pages(&self, context: usize, shared_tokens: usize) -> Vec<usize> {
        self.pool_tokens(context, shared_tokens).map(|tokens| tokens.div_ceil(PAGE_TOKENS)).collect()
    }

    /// What pools of these sizes take.
    pub fn bytes_of_pages(&self, pages: &[usize]) -> u64 {
        self.bytes_of(pages.iter().map(|pages| pages * PAGE_TOKENS))
    }

    /// What `tokens` take, spread over up to so many sequences, in words.
    pub fn size(&self, tokens: usize, sequences: usize) -> String {
        readable_bytes(self.bytes_of(self.held_tokens(tokens, sequences)))
    }

    /// Refuses `tokens`, spread over up to so many sequences, unless they fit.
    pub fn require(&mut self, tokens: usize, sequences: usize, fix: &str) -> Result<()> {
        let capacity = self.max_tokens(sequences);
        if tokens <= capacity {
            let bytes = self.bytes_of(self.held_tokens(tokens.next_multiple_of(PAGE_TOKENS), sequences));
            self.required_bytes = self.required_bytes.max(bytes);
            return Ok(());
        }
        let needed = self.size(tokens, sequences);
        let room = self.size(capacity, sequences);
        Err(Error::Memory(format!(
            "{tokens} tokens need {needed} of KV cache, but there is room for {capacity} ({room}); {fix}"
        )))
    }

    /// How many slots of `slot_bytes` there is room for: in half of the budget, and beside all that was required.
    pub fn room_for_slots(&self, slot_bytes: u64) -> usize {
        let bytes = self.bytes.saturating_sub(self.required_bytes.max(self.bytes / 2));
        usize::try_from(bytes / slot_bytes).unwrap_or(usize::MAX)
    }

    /// Leaves the KV cache so much less.
    pub fn set_aside(&mut self, bytes: u64) {
        self.bytes -= bytes;
    }

    fn max_tokens(&self, sequences: usize) -> usize {
        largest(|tokens| self.fits(self.held_tokens(tokens, sequences)))
    }

    /// How many of `tokens` each pool holds: all of them, or under a window at most each sequence's quota.
    fn held_tokens(&self, tokens: usize, sequences: usize) -> impl Iterator<Item = usize> + Clone {
        self.pools.iter().map(move |&(WantedPool { pool, useful_tokens }, _)| {
            let quota = page_quota(pool).saturating_mul(PAGE_TOKENS);
            tokens.min(quota.saturating_mul(sequences)).min(useful_tokens)
        })
    }

    fn pool_tokens(&self, context: usize, shared_tokens: usize) -> impl Iterator<Item = usize> + Clone {
        let shared = self.held_tokens(shared_tokens, self.sequences);
        self.held_tokens(context, 1).zip(shared).map(|(alone, shared)| alone.max(shared))
    }

    fn bytes_of(&self, pool_tokens: impl Iterator<Item = usize>) -> u64 {
        let of_pools = self.pools.iter().zip(pool_tokens);
        of_pools
            .map(|((_, needs), tokens)| needs.bytes_per_token.saturating_mul(tokens as u64))
            .fold(0, u64::saturating_add)
    }

    fn fits(&self, pool_tokens: impl Iterator<Item = usize> + Clone) -> bool {
        let is_addressable =
            self.pools.iter().zip(pool_tokens.clone()).all(|((_, needs), tokens)| tokens <= needs.max_tokens);
        is_addressable && self.bytes_of(pool_tokens.map(|tokens| tokens.next_multiple_of(PAGE_TOKENS))) <= self.bytes
    }
}

/// The most tokens that `fit`, by bisection. Fewer must always fit too.
fn largest(fit: impl Fn(usize) -> bool) -> usize {
    let mut range = 0..UNLIMITED_TOKENS;
    while range.len() > 1 {
        let middle = range.start.midpoint(range.end);
        range = if fit(middle) { middle..range.end } else { range.start..middle };
    }
    range.start
}

/// The KV cache's `percent` of what the weights and working space leave. At least one page, or an error.
fn kv_bytes(free: FreeMemory, weight_bytes: u64, needs: &MemoryNeeds, percent: f64) -> Result<u64> {
    let (free_bytes, memory, or_else) = match free {
        FreeMemory::Device(bytes) => (bytes, "GPU memory", ", --tp for more cards, or --backend cpu"),
        FreeMemory::Host(bytes) => (bytes.unwrap_or(u64::MAX), "memory", ""),
    };
    let fixed_bytes = weight_bytes + needs.working_bytes;
    let page_bytes = needs.kv_bytes_per_token() * PAGE_TOKENS as u64;
    let bytes = (free_bytes.saturating_sub(fixed_bytes) as f64 * percent / 100.0) as u64;
    if bytes < page_bytes {
        let needed = readable_bytes(fixed_bytes.saturating_add((page_bytes as f64 * 100.0 / percent) as u64));
        let free = readable_bytes(free_bytes);
        return Err(Error::Memory(format!(
            "the model needs {needed} of {memory}, but {free} is available; \
             use a smaller model, --quantize int4 for a dense one{or_else}"
        )));
    }
    Ok(bytes)
}

/// A size in decimal units.
pub fn readable_bytes(bytes: u64) -> String {
    match bytes {
        1_000_000_000.. => format!("{:.2} GB", bytes as f64 / 1e9),
        1_000_000.. => format!("{:.0} MB", bytes as f64 / 1e6),
        _ => format!("{:.1} kB", bytes as f64 / 1e3),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn budget(free_bytes: u64, windows: &[Option<usize>]) -> Result<KvBudget> {
        sized_budget(free_bytes, windows, None)
    }

    /// 1 GB of weights and 0.2 GB of working space, and pools that each take 100 kB a token.
    fn sized_budget(free_bytes: u64, windows: &[Option<usize>], size: Option<CacheSize>) -> Result<KvBudget> {
        let pool = PoolNeeds { bytes_per_token: 100_000, max_tokens: usize::MAX };
        let needs = MemoryNeeds { working_bytes: 200_000_000, pools: vec![pool; windows.len()] };
        let pools = Vec::from_iter(windows.iter().map(|&window| CachePool { window }));
        let pools = Vec::from_iter(WantedPool::of(&pools, usize::MAX));
        KvBudget::new(FreeMemory::Device(free_bytes), 1_000_000_000, &needs, &pools, 16, size)
    }

    #[test]
    fn a_share_with_the_weights_bounds_all_that_is_taken() {
        let size = Some(CacheSize::PercentWithWeights(50.0));
        assert_eq!(sized_budget(4_000_000_000, &[None], size).unwrap().max_context(), 8000);
        assert!(sized_budget(2_200_000_000, &[None], size).is_err());
    }

    #[test]
    fn the_cache_gets_its_share_of_what_the_weights_leave() {
        assert_eq!(budget(2_200_000_000, &[None]).unwrap().max_context(), 8000);
    }

    #[test]
    fn slots_take_at_most_half_and_nothing_that_a_context_was_promised() {
        let mut budget = budget(2_200_000_000, &[None]).unwrap();
        assert_eq!(budget.room_for_slots(20_000_000), 20);
        budget.require(6400, 1, "").unwrap();
        assert_eq!(budget.room_for_slots(20_000_000), 8);
        budget.set_aside(8 * 20_000_000);
        assert_eq!(budget.max_context(), 6400);
    }

    #[test]
    fn a_drafters_pool_grows_with_the_models_but_only_to_its_own_context() {
        let mut budget = budget(2_200_000_000, &[None, None]).unwrap();
        assert_eq!(budget.max_context(), 4000);
        budget.pools[1].0.useful_tokens = 1024;
        assert_eq!(budget.pages(budget.max_context(), 0), [218, 32]);
    }

    #[test]
    fn a_model_beyond_memory_is_refused_with_both_numbers() {
        let message = budget(1_100_000_000, &[None]).err().unwrap().to_string();
        assert!(message.contains("needs 1.20 GB") && message.contains("1.10 GB is available"), "{message}");
    }

    #[test]
    fn a_window_that_fits_does_not_limit_the_context() {
        let budget = budget(2_200_000_000, &[Some(512)]).unwrap();
        assert!(budget.max_context() > 1 << 24);
        assert_eq!([1024, 5120].map(|context| budget.pages(context, 0)), [[32], [32]]);
    }

    #[test]
    fn pools_share_the_budget_and_always_hold_one_whole_context() {
        let budget = budget(2_200_000_000, &[None, Some(512)]).unwrap();
        assert_eq!(budget.max_context(), 8000 - 1024);
        let pages = |context| budget.pages(context, budget.max_shared_tokens(context));
        assert_eq!(pages(1000), [125, 125]);
        assert_eq!(pages(6400), [200, 50]);
    }
}
