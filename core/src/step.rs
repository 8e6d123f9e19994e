//! What goes into one run of a graph, and what comes out.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::ops::Range;

use crate::TokenId;
use crate::graph::{AdapterId, Graph, PoolId, RopePosition, Rows, ValueId};
use crate::sampling::RowSampling;

/// How many tokens' keys and values a page holds.
pub const PAGE_TOKENS: usize = 32;

/// The most steps that may be submitted and not yet read.
pub const MAX_STEPS_IN_FLIGHT: usize = 8;

/// A page of one pool. It names the same slot in each of that pool's caches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PageId(pub u32);

impl PageId {
    /// The page's place in the pool.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Room for one sequence's recurrent state. It names the same place in each of the graph's states.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SlotId(pub u32);

impl SlotId {
    /// The slot's place among all.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// The pages of a sequence that some positions fall in, counted from position 0.
pub fn pages_of(positions: Range<usize>) -> Range<usize> {
    positions.start / PAGE_TOKENS..positions.end.div_ceil(PAGE_TOKENS)
}

/// A ragged batch: any mix of prefill chunks and decoded tokens.
#[derive(Clone, Debug, Default)]
pub struct Step {
    /// The tokens of every span, one after another. Each is a row.
    pub tokens: Vec<TokenId>,
    /// Rows whose token the host has not read yet. Their entries in `tokens` are placeholders.
    pub pending_inputs: Vec<(usize, PendingToken)>,
    /// The sequences that take part.
    pub spans: Vec<Span>,
    /// The rows that sample a next token.
    pub output_rows: Vec<OutputRow>,
    /// Rows that the graph is given rather than computes.
    pub feeds: Vec<Feed>,
    /// By default, the whole graph runs.
    pub stage: Option<Stage>,
}

impl Step {
    /// The indices of the ops that it runs.
    pub fn ops(&self, graph: &Graph) -> Range<usize> {
        self.stage.as_ref().map_or(0..graph.ops.len(), |stage| stage.ops.clone())
    }

    /// The height of a value in this step.
    pub fn height(&self, rows: Rows) -> usize {
        match rows {
            Rows::Tokens => self.tokens.len(),
            Rows::Outputs => self.output_rows.len(),
        }
    }

    /// The feeds for one port.
    pub fn feeds_of(&self, port: usize) -> impl Iterator<Item = &Feed> {
        self.feeds.iter().filter(move |feed| feed.port == port)
    }

    /// The span and position of each row.
    pub fn places(&self) -> impl Iterator<Item = (&Span, usize)> {
        self.spans.iter().flat_map(|span| span.positions.clone().map(move |position| (span, position)))
    }

    /// What rope turns each row by.
    pub fn rope_positions(&self) -> impl Iterator<Item = RopePosition> {
        self.places().map(|(span, position)| {
            span.rope_positions.get(position - span.positions.start).copied().unwrap_or([position as u32; 3])
        })
    }

    /// The adapter of each row of a value.
    pub fn adapters(&self, rows: Rows) -> Vec<Option<AdapterId>> {
        let of_tokens = Vec::from_iter(self.places().map(|(span, _)| span.adapter));
        match rows {
            Rows::Tokens => of_tokens,
            Rows::Outputs => self.output_rows.iter().map(|output_row| of_tokens[output_row.row]).collect(),
        }
    }

    /// Every pending token that it names, as an input or for a penalty.
    pub fn pending_tokens(&self) -> impl Iterator<Item = PendingToken> {
        let inputs = self.pending_inputs.iter().map(|(_, token)| token);
        inputs.chain(self.output_rows.iter().flat_map(|output_row| &output_row.pending)).copied()
    }
}

/// Some of a graph's ops. A large image goes through its tower a stage and a chunk of rows at a time, so that no step is
/// long, and only the [carried](Graph::carried) values and the cache grow with it.
#[derive(Clone, Debug, Default)]
pub struct Stage {
    /// Their indices. An `Attention` comes with its `Rope`, which may also come alone, to fill the cache.
    pub ops: Range<usize>,
    /// Where the step's rows are in the stores.
    pub first_row: usize,
    /// The values that are copied from their stores before the first op.
    pub loads: Vec<ValueId>,
    /// Those that are copied there after the last.
    pub saves: Vec<ValueId>,
}

/// A token that an earlier step of the same program samples. It stays on the device, so the host need not wait for it.
///
/// If that sample failed, token 0 is embedded in its place, and penalties leave it out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PendingToken {
    /// 1 for the step before this one.
    pub steps_ago: usize,
    /// An index into that step's [`Step::output_rows`].
    pub output_row: usize,
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Debug)]
pub struct Span {
    /// Their positions. All earlier ones are in the cache by the time that the step runs.
    pub positions: Range<usize>,
    /// The sequence's pages in each of the graph's pools. No other span of the step writes to them.
    pub leases: Vec<Lease>,
    /// Where its recurrent state comes from and goes, if the graph has any.
    pub state: StateLease,
    /// The adapter whose updates its rows get.
    pub adapter: Option<AdapterId>,
    /// One for each row, if those are not `positions`. Only a graph whose rope has axes takes them.
    pub rope_positions: Vec<RopePosition>,
    /// For a chunk of a sequence under full attention, that sequence's length. Attention needs all its keys in the cache.
    pub chunk_of: Option<usize>,
}

impl Span {
    /// A span of the base model that starts from no recurrent state, and keeps none.
    pub fn new(positions: Range<usize>, leases: Vec<Lease>) -> Self {
        let state = StateLease::default();
        Self { positions, leases, state, adapter: None, rope_positions: Vec::new(), chunk_of: None }
    }

    /// Where the keys that its rows may see end.
    pub fn keys_end(&self) -> usize {
        self.chunk_of.unwrap_or(self.positions.end)
    }

    /// A span of the only sequence in the only pool, whose pages are in order.
    pub fn alone(positions: Range<usize>) -> Self {
        let pages = (0..positions.end.div_ceil(PAGE_TOKENS) as u32).map(PageId).collect();
        Self::new(positions, vec![Lease { first: 0, pages }])
    }

    /// The page of `pool` that holds a position.
    pub fn page(&self, pool: PoolId, position: usize) -> PageId {
        let lease = &self.leases[pool.0];
        lease.pages[position / PAGE_TOKENS - lease.first]
    }
}

/// A sequence's page table in one pool.
#[derive(Clone, Debug, Default)]
pub struct Lease {
    /// How many of its pages a sliding window has left behind.
    pub first: usize,
    /// Those that follow.
    pub pages: Vec<PageId>,
}

impl Lease {
    /// Which pages of the sequence it holds.
    pub fn range(&self) -> Range<usize> {
        self.first..self.first + self.pages.len()
    }

    /// The ids of some pages within [`Self::range`].
    pub fn slice(&self, pages: Range<usize>) -> &[PageId] {
        &self.pages[pages.start - self.first..pages.end - self.first]
    }
}

/// A span's slots. A state cannot be rewound, so it is saved at every row that the sequence may later go on from.
///
/// No other span of the step reads or writes a slot that this one writes. Several may read the same.
#[derive(Clone, Debug, Default)]
pub struct StateLease {
    /// The state before its first row. `None` is all zeros, as before position 0.
    pub read: Option<SlotId>,
    /// Each slot takes the state after the row at that position. Positions rise, and slots differ. One may be `read`.
    pub writes: Vec<(usize, SlotId)>,
}

impl StateLease {
    /// The slot that takes the state after the row at `position`.
    pub fn written_at(&self, position: usize) -> Option<SlotId> {
        self.writes.iter().find(|(own, _)| *own == position).map(|&(_, slot)| slot)
    }
}

/// Consecutive rows for a `Feed` op.
#[derive(Clone, Debug)]
pub struct Feed {
    /// Which op.
    pub port: usize,
    /// Where they start.
    pub first_row: usize,
    /// Whole rows.
    pub numbers: Vec<f32>,
}

impl Feed {
    /// Its rows of `width` numbers, each followed by zeros up to `padded`.
    pub fn padded(&self, width: usize, padded: usize) -> Vec<f32> {
        let mut rows = vec![0.0; self.numbers.len() / width * padded];
        for (into, row) in rows.chunks_mut(padded).zip(self.numbers.chunks(width)) {
            into[..width].copy_from_slice(row);
        }
        rows
    }
}

/// A request to sample the token that follows a row.
#[derive(Clone, Debug, Default)]
pub struct OutputRow {
    /// An index into [`Step::tokens`].
    pub row: usize,
    /// How to sample.
    pub sampling: RowSampling,
    /// Tokens of the answer that the penalties must count too.
    pub pending: Vec<PendingToken>,
    /// Whether to return the row's logits too: all of them, from the full head, before any penalty.
    pub wants_logits: bool,
}

impl OutputRow {
    /// Takes the best token.
    pub fn greedy(row: usize) -> Self {
        Self { row, ..Self::default() }
    }
}

/// The result of a [`Step`].
#[derive(Clone, Debug, Default)]
pub struct Output {
    /// One for each output row.
    pub row_outputs: Vec<RowOutput>,
    /// One for each `Tap` op.
    pub taps: Vec<Vec<f32>>,
}

/// The result of an [`OutputRow`].
#[derive(Clone, Debug)]
pub struct RowOutput {
    /// `None` if a logit was NaN or infinite, or if no token was allowed.
    pub token: Option<TokenId>,
    /// Present if the row wanted them.
    pub logits: Option<Vec<f32>>,
}

/// What a program's latest steps sampled, for a backend that runs on the host.
#[derive(Default)]
pub struct RecentTokens {
    /// By step, the newest first, and then by output row.
    steps: VecDeque<Vec<Option<TokenId>>>,
}

impl RecentTokens {
    /// The step with its pending tokens filled in.
    pub fn resolve<'a>(&self, step: &'a Step) -> Cow<'a, Step> {
        if step.pending_tokens().next().is_none() {
            return Cow::Borrowed(step);
        }
        let mut step = step.clone();
        for (row, pending) in step.pending_inputs.drain(..) {
            step.tokens[row] = self.get(pending).unwrap_or(TokenId(0));
        }
        for output_row in &mut step.output_rows {
            for token in output_row.pending.drain(..).filter_map(|pending| self.get(pending)) {
                output_row.sampling.penalties.count(token);
            }
        }
        Cow::Owned(step)
    }

    /// Remembers the tokens of the step that has just run.
    pub fn record(&mut self, output: &Output) {
        self.steps.push_front(output.row_outputs.iter().map(|row| row.token).collect());
        self.steps.truncate(MAX_STEPS_IN_FLIGHT);
    }

    fn get(&self, pending: PendingToken) -> Option<TokenId> {
        *self.steps.get(pending.steps_ago - 1)?.get(pending.output_row)?
    }
}
