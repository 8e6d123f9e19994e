//! LoRA's two thin matmuls, of f16 factors by f32 rows. Decode is bound by reading the factors, and prefill by
//! multiply-adds.
//!
//! Rows are sorted by adapter and cut into tiles, and those with no update are left out. To shrink (`A x`), a thread
//! takes a tile through a few ranks with [the dense microkernel](super::dense). To expand (`B` times that), it takes a
//! tile through a range of columns, and lanes are columns. Both cuts are fine enough to share one row among threads.

use std::ops::Range;

use halfbyte_core::graph::{self, AdapterId, LowRank};

use super::activations::FloatRows;
use super::dense::{Dense, Element, F16, NextTile, TILE_OUTPUTS};
use super::math::{load_some, store_some};
use super::with_rows;
use crate::isa::Isa;
use crate::pool::{Disjoint, Pool};

/// The columns that a thread expands at a time.
const TASK_COLUMNS: usize = 512;
/// How far along each row of B its numbers are prefetched.
const PREFETCH_BYTES: usize = 256;

/// Some of the sorted rows, which have one adapter.
#[derive(Clone)]
struct Tile<'a> {
    rows: Range<usize>,
    updates: &'a [LowRank],
    /// Those of all its updates.
    ranks: Range<usize>,
}

pub struct Lora<'a> {
    a: &'a Dense,
    b: &'a Dense,
    rows: Vec<usize>,
    /// A tile for each adapter, of any height.
    adapters: Vec<Tile<'a>>,
}

impl<'a> Lora<'a> {
    /// `of_rows` has each row's adapter. Both tables are f16.
    pub fn new(op: &'a graph::Lora, of_rows: &[Option<AdapterId>], a: &'a Dense, b: &'a Dense) -> Self {
        let mut rows = Vec::new();
        let mut adapters = Vec::new();
        for (id, updates) in (0..).map(AdapterId).zip(&op.updates) {
            let start = rows.len();
            if let Some((first, last)) = updates.first().zip(updates.last()) {
                rows.extend((0..of_rows.len()).filter(|&row| of_rows[row] == Some(id)));
                adapters.push(Tile { rows: start..rows.len(), updates, ranks: first.ranks.start..last.ranks.end });
            }
        }
        Self { a, b, rows, adapters }
    }

    /// The rows that get an update, in the order that [`Self::run`] takes them.
    pub fn rows(&self) -> &[usize] {
        &self.rows
    }

    pub fn run<I: Isa>(&self, isa: I, pool: &mut Pool, inputs: &FloatRows, output: &mut [f32], width: usize) {
        let mut tiles = Vec::new();
        for adapter in &self.adapters {
            tiles.extend(cut(adapter.rows.clone(), I::DENSE_ROWS).map(|rows| Tile { rows, ..adapter.clone() }));
        }
        let Some(stride) = tiles.iter().map(|tile| tile.ranks.len()).max() else { return };
        // `[sorted row][rank of its adapter]`.
        let mut shrunk = vec![0.0; self.rows.len() * stride];
        self.shrink(isa, pool, &tiles, inputs, &Disjoint::new(&mut shrunk), stride);

        let mut tasks = Vec::new();
        for tile in &tiles {
            for update in tile.updates {
                tasks.extend(cut(0..update.columns.len(), TASK_COLUMNS).map(|columns| (tile, update, columns)));
            }
        }
        let output = Disjoint::new(output);
        pool.run(tasks.len(), 1, |range| {
            for (tile, update, columns) in &tasks[range] {
                with_rows!(tile.rows.len(), I::DENSE_ROWS, |R| {
                    let sorted: [usize; R] = std::array::from_fn(|row| tile.rows.start + row);
                    let first_rank = update.ranks.start - tile.ranks.start;
                    let factors = sorted.map(|row| &shrunk[row * stride + first_rank..][..update.ranks.len()]);
                    let start = update.columns.start + columns.start;
                    // SAFETY: tiles share no row, updates share no column, and the pool gives each task to one thread.
                    let sums = sorted.map(|row| unsafe { output.part(self.rows[row] * width + start, columns.len()) });
                    isa.enter(
                        #[inline(always)]
                        || self.expand::<I, R>(isa, update, columns.start, factors, sums),
                    )
                });
            }
        });
    }

    fn shrink<I: Isa>(
        &self,
        isa: I,
        pool: &mut Pool,
        tiles: &[Tile],
        inputs: &FloatRows,
        shrunk: &Disjoint<f32>,
        stride: usize,
    ) {
        let mut tasks = Vec::new();
        for tile in tiles {
            tasks.extend(cut(tile.ranks.clone(), TILE_OUTPUTS).map(|ranks| (tile, ranks)));
        }
        pool.run(tasks.len(), 1, |range| {
            for (tile, ranks) in &tasks[range] {
                let outputs = std::array::from_fn(|index| (ranks.start + index).min(ranks.end - 1));
                with_rows!(tile.rows.len(), I::DENSE_ROWS, |R| {
                    let rows = std::array::from_fn(|row| inputs.row(tile.rows.start + row));
                    let dots = isa.enter(
                        #[inline(always)]
                        || self.a.dots::<I, F16, R>(isa, outputs, rows, NextTile::Unknown),
                    );
                    for (row, dots) in tile.rows.clone().zip(dots) {
                        // SAFETY: tasks share no rank of any row, and the pool gives each to one thread.
                        let into = unsafe { shrunk.part(row * stride + ranks.start - tile.ranks.start, ranks.len()) };
                        into.copy_from_slice(&dots[..ranks.len()]);
                    }
                });
            }
        });
    }

    /// Adds to each row's `sums` its `factors` times the update's rows of B, from `first_column` on.
    #[inline(always)]
    fn expand<I: Isa, const R: usize>(
        &self,
        isa: I,
        update: &LowRank,
        first_column: usize,
        factors: [&[f32]; R],
        sums: [&mut [f32]; R],
    ) {
        let rank = update.ranks.len();
        let columns = sums[0].len();
        let table = self.b.rows(update.ranks.clone());
        let row_bytes = table.len() / rank;
        assert!((first_column + columns.next_multiple_of(I::LANES)) * F16::BYTES <= row_bytes);
        assert!(factors.iter().all(|row| row.len() == rank));
        for at in (0..columns).step_by(I::LANES) {
            let mut weights = table.as_ptr().wrapping_add((first_column + at) * F16::BYTES);
            let mut acc = [isa.splat(0.0); R];
            for index in 0..rank {
                isa.prefetch(weights.wrapping_add(PREFETCH_BYTES));
                // SAFETY: the assertions cover a whole vector in each row of the table, and each row's factors.
                unsafe {
                    let loaded = F16::load(isa, weights);
                    for row in 0..R {
                        acc[row] = isa.mul_add(loaded, isa.splat(*factors[row].get_unchecked(index)), acc[row]);
                    }
                }
                weights = weights.wrapping_add(row_bytes);
            }
            for row in 0..R {
                let sums = &mut sums[row][at..];
                store_some(isa, sums, isa.mul_add(acc[row], isa.splat(update.scale), load_some(isa, sums)));
            }
        }
    }
}

/// `range` in pieces of `length`. The last may be shorter.
fn cut(range: Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(length).map(move |start| start..end.min(start + length))
}
