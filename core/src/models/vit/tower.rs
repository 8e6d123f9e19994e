//! A tower's graph, and the order in which it takes a tile's patches.

use std::ops::Range;

use crate::checkpoint::Recipe;
use crate::graph::{Graph, ValueId};

/// A graph whose port 0 takes a tile's patches. Its last tap gives the language model's rows for them, and any earlier
/// ones give deepstack's.
#[derive(Clone, Debug)]
pub struct Tower {
    /// The ops.
    pub graph: Graph,
    /// The residual stream.
    pub hidden_states: ValueId,
    /// Which patch each row takes.
    pub order: PatchOrder,
    /// For each of its first attention ops, whether that stays within windows. The others see the whole tile.
    pub is_windowed: Vec<bool>,
    /// Tensors that the host prepares, rather than a backend holds.
    pub constants: Vec<Recipe>,
    /// Whether port 1's table is a square of positions, which is [interpolated](super::interpolate) to each tile's shape.
    pub interpolates_positions: bool,
}

/// Attention does not mind the order of its rows. So the patches that merge into a token are neighbours, and so are the
/// tokens of a window.
#[derive(Clone, Copy, Debug)]
pub struct PatchOrder {
    /// Patches along the side of the cell that becomes one token.
    pub merge: usize,
    /// Cells along a window's side, if it has windows.
    pub window: Option<usize>,
    /// Whether tokens count down each column, and not along each row.
    pub by_columns: bool,
    /// Whether a row with no pixels comes last.
    pub has_class_token: bool,
}

/// A tile's rows.
#[derive(Default)]
pub struct Arrangement {
    /// Each row's patch, counted row by row. A class token is the one after the last.
    pub patches: Vec<usize>,
    /// For each cell of those, the token that it becomes.
    pub tokens: Vec<usize>,
    /// The rows of each window.
    pub windows: Vec<Range<usize>>,
}

impl PatchOrder {
    /// Cells row by row, and nothing else.
    pub fn merging(merge: usize) -> Self {
        Self { merge, window: None, by_columns: false, has_class_token: false }
    }

    /// The rows that must be in one step: a window's, or else a cell's.
    pub fn least_rows(&self) -> usize {
        (self.window.unwrap_or(1) * self.merge).pow(2)
    }

    /// For a tile of so many patches across and down.
    pub fn arrange(&self, grid: [usize; 2]) -> Arrangement {
        let merge = self.merge;
        let [columns, rows] = grid.map(|patches| patches / merge);
        let side = self.window.unwrap_or(columns.max(rows));
        let corners = (0..rows).step_by(side).flat_map(|top| (0..columns).step_by(side).map(move |left| [left, top]));
        let mut arrangement = Arrangement::default();
        for [left, top] in corners {
            let first_row = arrangement.patches.len();
            for y in top..rows.min(top + side) {
                for x in left..columns.min(left + side) {
                    let patch = |index: usize| (y * merge + index / merge) * grid[0] + x * merge + index % merge;
                    arrangement.patches.extend((0..merge * merge).map(patch));
                    arrangement.tokens.push(if self.by_columns { x * rows + y } else { y * columns + x });
                }
            }
            arrangement.windows.push(first_row..arrangement.patches.len());
        }
        arrangement.patches.extend(self.has_class_token.then_some(grid[0] * grid[1]));
        arrangement
    }
}
