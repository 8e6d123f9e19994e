//! What goes into one run of a graph, and what comes out.

use std::ops::Range;

use crate::TokenId;
use crate::graph::Rows;
use crate::sampling::RowSampling;

/// How many tokens' keys and values a page holds.
pub const PAGE_TOKENS: usize = 32;

/// A page of the KV pool. It names the same slot in every layer's cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PageId(pub u32);

impl PageId {
    /// The page's place in the pool.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A ragged batch: any mix of prompt chunks and single tokens.
#[derive(Clone, Debug, Default)]
pub struct Step {
    /// The tokens of every span, one after another. Each is a row.
    pub tokens: Vec<TokenId>,
    /// The sequences that take part.
    pub spans: Vec<Span>,
    /// The rows that choose a next token.
    pub output_rows: Vec<OutputRow>,
    /// Rows that the graph is given rather than computes.
    pub feeds: Vec<Feed>,
}

impl Step {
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
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Debug)]
pub struct Span {
    /// Their positions. All earlier ones are already in the cache.
    pub positions: Range<usize>,
    /// The sequence's pages, from position 0 to the end of the span. No other span writes to them.
    pub pages: Vec<PageId>,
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
        rows.chunks_mut(padded)
            .zip(self.numbers.chunks(width))
            .for_each(|(into, row)| into[..width].copy_from_slice(row));
        rows
    }
}

/// A request to choose the token that follows a row.
#[derive(Clone, Debug)]
pub struct OutputRow {
    /// An index into [`Step::tokens`].
    pub row: usize,
    /// How to choose.
    pub sampling: RowSampling,
    /// Whether to return the row's logits too: all of them, from the full head, before any penalty.
    pub wants_logits: bool,
}

/// The result of a [`Step`].
#[derive(Clone, Debug, Default)]
pub struct Output {
    /// One for each pick.
    pub row_outputs: Vec<RowOutput>,
    /// One for each `Tap` op.
    pub taps: Vec<Vec<f32>>,
}

/// The result of a [`OutputRow`].
#[derive(Clone, Debug)]
pub struct RowOutput {
    /// `None` if a logit was NaN or infinite, or if no token was allowed.
    pub token: Option<TokenId>,
    /// Present if the pick wanted them.
    pub logits: Option<Vec<f32>>,
}
