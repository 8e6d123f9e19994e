//! Merges the symbols of a word of any length, a window at a time.
//!
//! Call two tokens compatible if their symbols, merged on their own, give those two again. Neighbours in a word's
//! encoding are compatible. The converse holds too: in a row of compatible tokens, the first merge across a boundary
//! would also have been made between its two tokens alone. So the encodings of two windows can be joined at a token
//! that both have in the same place, and the result is that of the whole word.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use ahash::AHashMap;

use crate::TokenId;

/// In symbols. Its last quarter is merged again by the next window, and is longer than any real token.
const WINDOW: usize = 4096;

#[derive(Clone, Copy)]
pub(super) struct Merge {
    pub rank: u32,
    pub id: u32,
}

pub(super) type MergeTable = AHashMap<(u32, u32), Merge>;

/// A token that starts at some symbol of the window.
#[derive(Clone, Copy, PartialEq)]
struct Span {
    id: u32,
    /// In symbols. 0 once it has been merged into the token before it.
    length: usize,
}

/// The memory for merging, which serves one word after another.
pub(super) struct Merger {
    window: usize,
    symbols: Vec<u32>,
    /// For each symbol, the token that starts there, and where the token before it starts.
    spans: Vec<Span>,
    previous: Vec<usize>,
    /// Ranks and places of the pairs that can merge. An entry goes stale when either token changes.
    queue: BinaryHeap<Reverse<(u32, usize)>>,
}

impl Default for Merger {
    fn default() -> Self {
        Self { window: WINDOW, symbols: Vec::new(), spans: Vec::new(), previous: Vec::new(), queue: BinaryHeap::new() }
    }
}

impl Merger {
    /// Starts a word whose tokens go after `ids`.
    pub fn start<'a>(&'a mut self, table: &'a MergeTable, ids: &'a mut Vec<TokenId>) -> Merging<'a> {
        self.symbols.clear();
        Merging { merger: self, table, first_id: ids.len(), ids, joint: None, holds: true }
    }

    pub fn widen(&mut self) {
        self.window *= 4;
    }

    /// Fills `spans` from `symbols`: the lowest rank merges first, and the leftmost of equals.
    fn merge(&mut self, table: &MergeTable) {
        let Self { symbols, spans, previous, queue, .. } = self;
        spans.clear();
        spans.extend(symbols.iter().map(|&id| Span { id, length: 1 }));
        previous.clear();
        previous.extend((0..symbols.len()).map(|at| at.saturating_sub(1)));
        let merge_at = |spans: &[Span], at: usize| {
            let left = Some(spans[at]).filter(|left| left.length > 0)?;
            table.get(&(left.id, spans.get(at + left.length)?.id)).copied()
        };
        let entry = |spans: &[Span], at: usize| merge_at(spans, at).map(|merge| Reverse((merge.rank, at)));
        queue.extend((0..spans.len()).filter_map(|at| entry(spans, at)));
        while let Some(Reverse((rank, at))) = queue.pop() {
            let Some(Merge { id, .. }) = merge_at(spans, at).filter(|merge| merge.rank == rank) else { continue };
            let right = at + spans[at].length;
            let length = spans[at].length + std::mem::take(&mut spans[right].length);
            spans[at] = Span { id, length };
            if let Some(before_next) = previous.get_mut(at + length) {
                *before_next = at;
            }
            if at > 0 {
                queue.extend(entry(spans, previous[at]));
            }
            queue.extend(entry(spans, at));
        }
    }
}

/// One word on its way through a [`Merger`].
pub(super) struct Merging<'a> {
    merger: &'a mut Merger,
    table: &'a MergeTable,
    ids: &'a mut Vec<TokenId>,
    first_id: usize,
    /// The token that the last window had at the start of this one.
    joint: Option<Span>,
    /// Whether every joint so far has held.
    holds: bool,
}

impl Merging<'_> {
    /// Takes the word's next symbols.
    pub fn extend(&mut self, symbols: impl IntoIterator<Item = u32>) {
        if !self.holds {
            return;
        }
        self.merger.symbols.extend(symbols);
        let window = self.merger.window;
        if self.merger.symbols.len() >= window {
            let settled = self.settle(window - window / 4);
            self.holds &= settled > 0;
            self.joint = Some(self.merger.spans[settled]);
            self.merger.symbols.drain(..settled);
        }
    }

    /// Ends the word. Returns false, and takes its tokens back, if it needs a wider window.
    pub fn finish(mut self) -> bool {
        self.settle(usize::MAX);
        if !self.holds {
            self.ids.truncate(self.first_id);
        }
        self.holds
    }

    /// Merges the window and gives out the tokens that lie within its first `reach` symbols. Returns where they end.
    fn settle(&mut self, reach: usize) -> usize {
        self.merger.merge(self.table);
        let spans = &self.merger.spans;
        self.holds &= self.joint.is_none_or(|joint| joint == spans[0]);
        let mut end = 0;
        while let Some(span) = spans.get(end).filter(|span| end + span.length <= reach) {
            self.ids.push(TokenId(span.id));
            end += span.length;
        }
        end
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Random;

    /// Real vocabularies hardly ever break a joint. Tiny windows and merges in no order do so all the time.
    #[test]
    fn any_window_gives_the_tokens_of_the_whole_word() {
        let mut broken_joints = 0;
        for seed in 0..2000 {
            let mut random = Random::new(seed);
            let mut table = MergeTable::new();
            for id in 3..3 + random.below(30) {
                let pair = (random.below(id) as u32, random.below(id) as u32);
                table.insert(pair, Merge { rank: (random.below(100) * 100 + id) as u32, id: id as u32 });
            }
            let word = Vec::from_iter((0..random.below(200)).map(|_| random.below(3) as u32));
            let encode = |window| {
                let mut ids = Vec::new();
                let mut merger = Merger { window, ..Merger::default() };
                let mut merging = merger.start(&table, &mut ids);
                word.iter().for_each(|&symbol| merging.extend([symbol]));
                merging.finish().then_some(ids)
            };
            match encode(4 + random.below(20)) {
                None => broken_joints += 1,
                windowed => assert_eq!(windowed, encode(WINDOW), "seed {seed}"),
            }
        }
        assert!((100..1000).contains(&broken_joints), "{broken_joints}");
    }
}
