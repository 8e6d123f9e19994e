//! All the memory that sequences have on the device: a pool of pages for each kind of attention, slots of recurrent
//! state, and the prefix cache.
//!
//! Steps run in the order they were submitted, so this follows submission and never waits for a result. A page that a
//! submitted step writes can be shared at once, and one that a submitted step reads can be given away at once: whoever
//! gets it uses it in a later step. The same goes for slots.

mod pool;
mod states;

pub use states::{SNAPSHOTS_PER_SEQUENCE, max_sequences};

use std::ops::Range;

use sha2::{Digest, Sha256};

use super::request::Prompt;
use crate::backend::Limits;
use crate::graph::{AdapterId, CachePool};
use crate::step::{Lease, MAX_STEPS_IN_FLIGHT, PAGE_TOKENS, PageId, Span};
use pool::{BlockPool, PrefixHash};
use states::{HeldStates, StatePool};

/// The most pages that one sequence holds in a pool, however long it grows.
pub fn page_quota(pool: CachePool) -> usize {
    let Some(window) = pool.window else { return usize::MAX };
    // A window may start at the end of a page, and it moves on only as pending tokens are read.
    let to_decode = (window - 1 + MAX_STEPS_IN_FLIGHT).div_ceil(PAGE_TOKENS) + 1;
    // The second window's worth is room for a prefill chunk.
    let to_prefill = (2 * window).div_ceil(PAGE_TOKENS);
    to_decode.max(to_prefill)
}

/// The longest sequence that a pool of `pages` can serve.
pub fn longest_sequence(pool: CachePool, pages: usize) -> usize {
    if pages >= page_quota(pool) { usize::MAX } else { pages * PAGE_TOKENS }
}

struct Pool {
    kind: CachePool,
    pages: BlockPool,
}

impl Pool {
    /// The first page that a sequence needs in order to go on from `position`.
    fn first_needed(&self, position: usize) -> usize {
        self.kind.first_needed(position) / PAGE_TOKENS
    }

    /// How many more pages `lease` takes for a sequence of `length` tokens.
    fn missing(&self, lease: &Lease, length: usize) -> usize {
        let wanted = (length.div_ceil(PAGE_TOKENS) - lease.first).min(page_quota(self.kind));
        wanted.saturating_sub(lease.pages.len())
    }

    /// Whether it could resume a sequence after each number of its pages, from none to all that are `hashes`.
    fn resumable(&self, hashes: &[PrefixHash]) -> impl Iterator<Item = bool> {
        let after_each = hashes.iter().zip(1..).scan(0, |cached_from, (hash, pages)| {
            if !self.pages.is_cached(hash) {
                *cached_from = pages;
            }
            Some(*cached_from <= self.first_needed(pages * PAGE_TOKENS))
        });
        std::iter::once(true).chain(after_each)
    }
}

/// One sequence's pages and slots. Only [`SequenceMemory`] changes it.
pub struct Allocation {
    /// It changes every key, value and state, so sequences share a prefix only under the same one.
    adapter: Option<AdapterId>,
    states: HeldStates,
    /// One for each pool, or none while the sequence waits.
    leases: Vec<Lease>,
    /// For each full page hashed so far. Tokens only ever grow, so these outlast a preemption.
    hashes: Vec<PrefixHash>,
    /// How many pages the prefix cache has been offered.
    published: usize,
}

impl Allocation {
    /// Holds nothing yet.
    pub fn new(prompt_length: usize, adapter: Option<AdapterId>) -> Self {
        Self { adapter, states: HeldStates::new(prompt_length), leases: Vec::new(), hashes: Vec::new(), published: 0 }
    }

    /// The first position that some pool has no page for.
    pub fn end(&self) -> usize {
        self.leases.iter().map(|lease| lease.range().end * PAGE_TOKENS).min().unwrap_or(usize::MAX)
    }

    /// The hashes of the first `pages` of `content`. Image rows all have the same token, so tiles count by digest.
    fn hash(&mut self, content: &Prompt, pages: usize) -> &[PrefixHash] {
        for page in self.hashes.len()..pages {
            let mut hasher = Sha256::new_with_prefix(self.hashes.last().unwrap_or(&[0; 32]));
            hasher.update(self.adapter.map_or(u32::MAX, |adapter| adapter.0).to_le_bytes());
            let tokens: [_; PAGE_TOKENS] = content.tokens.as_chunks().0[page];
            hasher.update(tokens.map(|token| token.0.to_le_bytes()).as_flattened());
            for (first, tile) in content.tiles.iter().filter(|(first, _)| first / PAGE_TOKENS == page) {
                hasher.update(first.to_le_bytes());
                hasher.update(tile.digest);
            }
            self.hashes.push(hasher.finalize().into());
        }
        &self.hashes[..pages]
    }
}

/// Owns every pool.
pub struct SequenceMemory {
    pools: Vec<Pool>,
    /// `None` for a model with no recurrent state.
    states: Option<StatePool>,
}

impl SequenceMemory {
    pub fn new(kinds: &[CachePool], limits: &Limits, idle_tokens: Option<usize>) -> Self {
        let max_evictable = idle_tokens.map_or(usize::MAX, |tokens| tokens / PAGE_TOKENS);
        let sizes = kinds.iter().zip(&limits.pages);
        Self {
            pools: sizes.map(|(&kind, &pages)| Pool { kind, pages: BlockPool::new(pages, max_evictable) }).collect(),
            states: (limits.slots > 0).then(|| StatePool::new(limits.slots, idle_tokens.is_none())),
        }
    }

    /// The pages that sequences hold, over all pools.
    pub fn held_pages(&self) -> usize {
        self.pools.iter().map(|pool| pool.pages.held()).sum()
    }

    /// The slots that sequences hold.
    pub fn held_slots(&self) -> usize {
        self.states.as_ref().map_or(0, StatePool::held)
    }

    /// Starts a sequence from the longest prefix, of up to `max_length` tokens, that every pool has cached and, if the
    /// model has recurrent state, that a snapshot ends. Returns its length.
    pub fn resume(&mut self, allocation: &mut Allocation, content: &Prompt, max_length: usize) -> usize {
        allocation.hash(content, max_length / PAGE_TOKENS);
        let hashes = &allocation.hashes[..max_length / PAGE_TOKENS];
        let mut resumable = vec![true; hashes.len() + 1];
        for pool in &self.pools {
            for (in_all, in_pool) in resumable.iter_mut().zip(pool.resumable(hashes)) {
                *in_all &= in_pool;
            }
        }
        let mut pages = resumable.iter().rposition(|&in_all| in_all).unwrap_or(0);
        if let Some(states) = &mut self.states {
            let cached_pages = pages;
            pages = (1..=pages).rfind(|&end| resumable[end] && states.has_snapshot(&hashes[end - 1])).unwrap_or(0);
            states.resume(&mut allocation.states, &hashes[..pages], cached_pages);
        }
        let leases = self.pools.iter_mut().map(|pool| {
            let first = pool.first_needed(pages * PAGE_TOKENS);
            let shared = hashes[first..pages].iter().filter_map(|hash| pool.pages.share(hash));
            Lease { first, pages: shared.map(PageId).collect() }
        });
        allocation.leases = leases.collect();
        allocation.published = pages;
        pages * PAGE_TOKENS
    }

    /// Takes a slot, and pages for `length` tokens from every pool, or nothing if one has too few. A windowed pool gives
    /// no more than its quota, so [`Allocation::end`] says how far the sequence can be computed for now.
    pub fn reserve(&mut self, allocation: &mut Allocation, length: usize) -> bool {
        let has_room = |(pool, lease): (&Pool, &Lease)| pool.missing(lease, length) <= pool.pages.available();
        if !self.pools.iter().zip(&allocation.leases).all(has_room) {
            return false;
        }
        if self.states.as_mut().is_some_and(|states| !states.reserve(&mut allocation.states)) {
            return false;
        }
        for (pool, lease) in self.pools.iter_mut().zip(&mut allocation.leases) {
            let missing = pool.missing(lease, length);
            lease.pages.extend(std::iter::from_fn(|| pool.pages.take()).take(missing).map(PageId));
        }
        true
    }

    /// How many more rows of drafts there are slots for.
    pub fn draft_room(&self) -> usize {
        self.states.as_ref().map_or(usize::MAX, StatePool::draft_room)
    }

    /// A span over reserved `positions`. If it ends in `draft_rows`, [`Self::settle_draft`] must follow its result.
    pub fn span(&mut self, allocation: &mut Allocation, positions: Range<usize>, draft_rows: usize) -> Span {
        let state =
            self.states.as_mut().map(|states| states.lease(&mut allocation.states, positions.clone(), draft_rows));
        let leases = allocation.leases.clone();
        Span { state: state.unwrap_or_default(), adapter: allocation.adapter, ..Span::new(positions, leases) }
    }

    /// Notes that a draft has held as far as `length` tokens in all. Later rows overwrite the keys of the rest.
    pub fn settle_draft(&mut self, allocation: &mut Allocation, length: usize) {
        if let Some(states) = &mut self.states {
            states.settle_draft(&mut allocation.states, length);
        }
    }

    /// Notes that submitted steps compute `scheduled` tokens. It publishes the pages that they fill and the snapshots
    /// that they save, and gives back the pages that a window has passed. Pending tokens cannot be hashed yet.
    pub fn commit(&mut self, allocation: &mut Allocation, content: &Prompt, scheduled: usize) {
        let length = scheduled.min(content.tokens.len());
        let filled = allocation.published..length / PAGE_TOKENS;
        allocation.hash(content, filled.end);
        allocation.published = filled.end;
        for (pool, lease) in self.pools.iter_mut().zip(&mut allocation.leases) {
            for (&page, &hash) in lease.slice(filled.clone()).iter().zip(&allocation.hashes[filled.clone()]) {
                pool.pages.publish(page.0, hash);
            }
            let passed = pool.first_needed(length) - lease.first;
            pool.pages.release(lease.pages.drain(..passed).map(|page| page.0));
            lease.first += passed;
        }
        if let Some(states) = &mut self.states {
            states.commit(&mut allocation.states, &allocation.hashes[..filled.end], scheduled);
        }
    }

    /// Takes a failed sequence's pages and snapshots out of the prefix cache, since its NaNs may have spread to them.
    pub fn unpublish(&mut self, allocation: &Allocation) {
        for (pool, lease) in self.pools.iter_mut().zip(&allocation.leases) {
            for &page in &lease.pages {
                pool.pages.unpublish(page.0);
            }
        }
        if let Some(states) = &mut self.states {
            states.unpublish(&allocation.hashes);
        }
    }

    /// Takes back all that a sequence holds. The pages most likely to be hit again are evicted last: its first under
    /// full attention, and its last under a window.
    pub fn release(&mut self, allocation: &mut Allocation) {
        for (pool, Lease { mut pages, .. }) in self.pools.iter_mut().zip(allocation.leases.drain(..)) {
            if pool.kind.window.is_none() {
                pages.reverse();
            }
            pool.pages.release(pages.into_iter().map(|page| page.0));
        }
        if let Some(states) = &mut self.states {
            states.release(&mut allocation.states);
        }
    }
}
