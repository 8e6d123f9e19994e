//! Says which of a program's launches run in a step, and how wide.

use std::ops::RangeInclusive;

use halfbyte_core::gpu::{Shape, is_short};
use halfbyte_core::graph::Rows;
use halfbyte_core::step::Step;

use crate::routes::Routes;

/// All that a step's launches depend on.
#[derive(Clone, Copy)]
pub struct Extent {
    pub shape: Shape,
    /// The most keys that its rows see between them.
    keys: u64,
    has_prefill: bool,
    is_fed: bool,
}

impl Extent {
    pub fn of(step: &Step, shape: Shape) -> Self {
        let keys = step.places().map(|(span, position)| span.chunk_of.unwrap_or(position + 1) as u64).sum();
        Self { shape, keys, has_prefill: !step.spans.iter().all(is_short), is_fed: !step.feeds.is_empty() }
    }
}

/// The steps that a launch runs in.
#[derive(Clone, Copy)]
pub enum When {
    Always,
    /// Those whose head is screened, or the others.
    Screened(bool),
    /// Those with a prefill chunk, or the others.
    Prefill(bool),
    /// Those with a span that DeltaNet takes in chunks.
    Chunked,
    /// Those in which a row has an adapter.
    Adapted,
    /// Those with a feed.
    Fed,
}

/// What the first dimension counts, and the size of the second.
pub enum Grid {
    /// A workgroup for `each` rows, in steps of these `heights`.
    Rows {
        rows: Rows,
        each: usize,
        heights: RangeInclusive<usize>,
        across: usize,
    },
    /// A workgroup for each route to an expert that there can be, in steps of these `heights`.
    Routes {
        rows: Rows,
        routes: Routes,
        heights: RangeInclusive<usize>,
        across: usize,
    },
    Tasks(usize),
    Splits(usize),
    RecurrentSpans(usize),
    ChunkedSpans(usize),
}

impl Grid {
    pub fn per_row(rows: Rows, across: usize) -> Self {
        Self::Rows { rows, each: 1, heights: 1..=usize::MAX, across }
    }
}

/// When a launch runs, and what it costs.
pub struct Schedule {
    pub grid: Grid,
    pub when: When,
    /// Multiply-adds for each row, or in attention for each row and key.
    pub work: u64,
    /// What it works on, for profiles.
    pub subject: String,
}

impl Schedule {
    /// The grid and its multiply-adds, if it runs in the step.
    pub fn plan(&self, Extent { shape, keys, has_prefill, is_fed }: Extent) -> Option<([usize; 2], u64)> {
        let height_within = |rows, heights: &RangeInclusive<usize>| {
            let height = if rows == Rows::Tokens { shape.rows } else { shape.output_rows };
            heights.contains(&height).then_some(height)
        };
        let (grid, units) = match self.grid {
            Grid::Rows { rows, each, ref heights, across } => {
                let height = height_within(rows, heights)?;
                ([height.div_ceil(each), across], height as u64)
            }
            Grid::Routes { rows, routes, ref heights, across } => {
                let height = height_within(rows, heights)?;
                ([routes.most(height), across], height as u64)
            }
            Grid::Tasks(across) => ([shape.tasks, across], keys),
            Grid::Splits(across) => ([shape.splits, across], 0),
            Grid::RecurrentSpans(across) => ([shape.recurrent_spans, across], 0),
            Grid::ChunkedSpans(across) => ([shape.chunked_spans, across], shape.rows as u64),
        };
        let is_due = match self.when {
            When::Always => true,
            When::Screened(screened) => screened == shape.shortlisted,
            When::Prefill(prefill) => prefill == has_prefill,
            When::Chunked => shape.chunked_spans > 0,
            When::Adapted => shape.is_adapted,
            When::Fed => is_fed,
        };
        (grid[0] > 0 && is_due).then_some((grid, units * self.work))
    }
}
