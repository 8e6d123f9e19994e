//! Slots of recurrent state. A running sequence has one that it updates in place, however long it grows.
//!
//! A state cannot be rewound. So each row of a draft writes a slot of its own, and the prefix cache can resume only
//! from a snapshot: a state that was saved at the end of a page. A snapshot is as large as a thousand tokens' keys and
//! values, so a sequence leaves few, where a later request is likeliest to part from it.

use std::collections::VecDeque;
use std::ops::Range;

use super::pool::{BlockPool, PrefixHash};
use crate::step::{PAGE_TOKENS, SlotId, StateLease};

/// The most tokens at the end of a prompt that a chat template writes differently in the next turn.
const REWRITTEN_TOKENS: usize = 16;
/// Tokens between rolling snapshots. A branch that would save fewer gets none.
const SNAPSHOT_INTERVAL: usize = 2 * PAGE_TOKENS;
/// The newest may lie beyond a stop string, or within text that the next turn trims.
const ROLLING_SNAPSHOTS: usize = 2;
/// The most that one sequence leaves in the cache: the rolling ones, its prompt's, and its branch's.
pub const SNAPSHOTS_PER_SEQUENCE: usize = ROLLING_SNAPSHOTS + 2;

/// How many sequences may run on so many slots. A quarter is left to snapshots, so that a full batch shares prefixes.
pub fn max_sequences(slots: usize) -> usize {
    slots - slots / 4
}

/// Why a state was saved outside its sequence's own slot.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    /// It follows a row of a draft.
    Draft,
    /// A snapshot that stays until it is evicted.
    Lasting,
    /// A snapshot that the sequence's later ones replace.
    Rolling,
    /// A snapshot that the cache has been offered. The sequence holds it only to go on from it.
    Published,
}

struct Saved {
    /// How many tokens the state has taken.
    length: usize,
    slot: u32,
    purpose: Purpose,
}

/// One sequence's slots.
#[derive(Default)]
pub struct HeldStates {
    /// The slot that it updates in place.
    own: Option<u32>,
    /// The other slots that it holds, the shortest first.
    saved: Vec<Saved>,
    /// The length of the snapshot that a next turn would resume from.
    prompt_snapshot: usize,
    /// The length at which it parts from cached pages, or 0.
    branch_snapshot: usize,
    /// The rolling snapshots that it has published, the oldest first.
    rolling: VecDeque<(u32, PrefixHash)>,
}

impl HeldStates {
    /// For a sequence whose prompt has so many tokens.
    pub fn new(prompt_length: usize) -> Self {
        let prompt_snapshot = prompt_length.saturating_sub(REWRITTEN_TOKENS) / PAGE_TOKENS * PAGE_TOKENS;
        Self { prompt_snapshot, ..Self::default() }
    }

    /// What the state after `length` tokens is saved for, if anything, by a span over `positions`.
    fn snapshot_at(&self, length: usize, positions: &Range<usize>) -> Option<Purpose> {
        if length == self.prompt_snapshot || length == self.branch_snapshot {
            return Some(Purpose::Lasting);
        }
        let saves_prompt = (positions.start + 1..=positions.end).contains(&self.prompt_snapshot);
        let is_last_interval = length.is_multiple_of(SNAPSHOT_INTERVAL) && length + SNAPSHOT_INTERVAL > positions.end;
        (is_last_interval && !saves_prompt).then_some(Purpose::Rolling)
    }
}

/// Owns every slot.
pub struct StatePool {
    slots: BlockPool,
}

impl StatePool {
    /// Unless it `hoards`, it evicts before it touches more memory, once snapshots fill their quarter.
    pub fn new(slots: usize, hoards: bool) -> Self {
        let max_evictable = if hoards { usize::MAX } else { SNAPSHOTS_PER_SEQUENCE.max(slots - max_sequences(slots)) };
        Self { slots: BlockPool::new(slots, max_evictable) }
    }

    pub fn held(&self) -> usize {
        self.slots.held()
    }

    pub fn has_snapshot(&self, hash: &PrefixHash) -> bool {
        self.slots.is_cached(hash)
    }

    /// Starts a sequence after the pages that are `hashes`, though the page pools could have served `cached_pages`.
    pub fn resume(&mut self, held: &mut HeldStates, hashes: &[PrefixHash], cached_pages: usize) {
        let length = hashes.len() * PAGE_TOKENS;
        let snapshot = hashes.last().and_then(|hash| self.slots.share(hash));
        held.saved.extend(snapshot.map(|slot| Saved { length, slot, purpose: Purpose::Published }));
        let branch = cached_pages * PAGE_TOKENS;
        held.branch_snapshot = if branch >= length + SNAPSHOT_INTERVAL { branch } else { 0 };
    }

    /// Gives a sequence its own slot, unless it has one. Says whether it then does.
    pub fn reserve(&mut self, held: &mut HeldStates) -> bool {
        held.own = held.own.or_else(|| self.slots.take());
        held.own.is_some()
    }

    /// How many rows of drafts could have a slot. They never evict the newest snapshots.
    pub fn draft_room(&self) -> usize {
        self.slots.available().saturating_sub(SNAPSHOTS_PER_SEQUENCE)
    }

    /// The slots for a span over `positions`, whose last `draft_rows` are within [`Self::draft_room`].
    pub fn lease(&mut self, held: &mut HeldStates, positions: Range<usize>, draft_rows: usize) -> StateLease {
        let saved_start = held.saved.iter().find(|saved| saved.length == positions.start).map(|saved| saved.slot);
        let read = saved_start.or(held.own).filter(|_| positions.start > 0);
        let certain = positions.end - draft_rows;
        let mut writes = Vec::new();
        for length in positions.start + 1..=positions.end {
            let purpose = held.snapshot_at(length, &positions).or((length > certain).then_some(Purpose::Draft));
            // A snapshot is left out if no slot is free.
            let saved = purpose.and_then(|purpose| Some(Saved { length, slot: self.slots.take()?, purpose }));
            let slot = saved.as_ref().map(|saved| saved.slot).or(held.own.filter(|_| length == certain));
            writes.extend(slot.map(|slot| (length - 1, SlotId(slot))));
            held.saved.extend(saved);
        }
        StateLease { read: read.map(SlotId), writes }
    }

    /// Publishes the snapshots that end a page among `hashes`, and lets go of those before `scheduled`.
    pub fn commit(&mut self, held: &mut HeldStates, hashes: &[PrefixHash], scheduled: usize) {
        let hash_at = |length: usize| hashes.get((length / PAGE_TOKENS).checked_sub(1)?);
        for saved in held.saved.iter_mut().filter(|saved| matches!(saved.purpose, Purpose::Lasting | Purpose::Rolling))
        {
            let Some(&hash) = hash_at(saved.length) else { break };
            if saved.purpose == Purpose::Rolling {
                held.rolling.push_back((saved.slot, hash));
                // A long answer must not age its prompt's snapshot out of the cache.
                let prompt = hash_at(held.prompt_snapshot).and_then(|hash| self.slots.share(hash));
                self.slots.release(prompt);
            }
            self.slots.publish(saved.slot, hash);
            saved.purpose = Purpose::Published;
        }
        let is_passed = |saved: &mut Saved| saved.length < scheduled && saved.purpose == Purpose::Published;
        self.slots.release(held.saved.extract_if(.., is_passed).map(|saved| saved.slot));
        for (slot, hash) in held.rolling.drain(..held.rolling.len().saturating_sub(ROLLING_SNAPSHOTS)) {
            // Another sequence may have published the same prefix, to last.
            if self.slots.find(&hash) == Some(slot) {
                self.slots.unpublish(slot);
            }
        }
    }

    /// Goes on from the state after `length` tokens, where a draft has been cut, and frees the draft's other slots.
    pub fn settle_draft(&mut self, held: &mut HeldStates, length: usize) {
        for saved in held.saved.extract_if(.., |saved| saved.purpose == Purpose::Draft || saved.length > length) {
            let unused = if saved.length == length { held.own.replace(saved.slot) } else { Some(saved.slot) };
            self.slots.release(unused);
        }
    }

    /// Takes the snapshots after any of these pages out of the cache.
    pub fn unpublish(&mut self, hashes: &[PrefixHash]) {
        for hash in hashes {
            if let Some(slot) = self.slots.find(hash) {
                self.slots.unpublish(slot);
            }
        }
    }

    /// Takes back all of a sequence's slots.
    pub fn release(&mut self, held: &mut HeldStates) {
        self.slots.release(held.saved.drain(..).map(|saved| saved.slot).chain(held.own.take()));
    }
}
