//! One tile on its way through a tower: what each of its steps is fed, and what they have given.

use std::collections::VecDeque;
use std::ops::Range;

use super::Features;
use super::stages::{Planner, Task};
use crate::TokenId;
use crate::graph::Op;
use crate::image::{Tile, Tiling};
use crate::models::{Arrangement, Tower, interpolate};
use crate::step::{Feed, Lease, OutputRow, PAGE_TOKENS, PageId, Span, Step};

/// All that a tower's inputs are made from.
pub struct Feeder {
    pub tower: Tower,
    pub tiling: Tiling,
    /// For each port from 1 on, a row for each of the first patches.
    pub tables: Vec<Vec<f32>>,
}

pub struct Job {
    pub tile: Tile,
    /// The steps that are still to be submitted.
    pub tasks: VecDeque<Task>,
    /// Patches across and down.
    grid: [usize; 2],
    arrangement: Arrangement,
    /// For each of the tower's taps, a row for each token.
    taps: Vec<Vec<f32>>,
}

impl Job {
    pub fn new(tile: Tile, Feeder { tower, tiling, .. }: &Feeder, planner: &Planner) -> Self {
        let grid = tile.size.map(|side| side / tiling.patch);
        let mut arrangement = tower.order.arrange(grid);
        // A resampler gives fewer tokens than it has patches.
        arrangement.tokens.truncate(tile.tokens);
        let tasks = planner.plan(arrangement.patches.len(), &arrangement.windows).into();
        Self { tile, tasks, grid, arrangement, taps: vec![Vec::new(); count_taps(&tower.graph.ops)] }
    }

    pub fn step(&self, task: &Task, feeder: &Feeder) -> Step {
        let rows = task.rows();
        let graph = &feeder.tower.graph;
        let cell_rows = feeder.tower.order.merge.pow(2);
        let feeds = graph.ops[task.stage.ops.clone()].iter().filter_map(|op| {
            let &Op::Feed { port, output } = op else { return None };
            Some(Feed {
                port,
                first_row: 0,
                numbers: self.fed(feeder, port, graph.values[output.0].width, rows.clone()),
            })
        });
        Step {
            tokens: vec![TokenId(0); rows.len()],
            spans: self.spans(task, graph.has_rope_axes()),
            output_rows: (0..self.tokens(task, feeder).len()).map(|cell| OutputRow::greedy(cell * cell_rows)).collect(),
            feeds: feeds.collect(),
            stage: Some(task.stage.clone()),
            ..Step::default()
        }
    }

    /// A window has pages of its own, and a chunk shares the tile's.
    fn spans(&self, task: &Task, has_rope: bool) -> Vec<Span> {
        let length = self.arrangement.patches.len();
        let mut next_page = 0;
        let span = |run: &Range<usize>| {
            let keys = if task.is_windowed { run.len() } else { length };
            let pages = next_page..next_page + keys.div_ceil(PAGE_TOKENS) as u32;
            next_page = pages.end;
            let positions = if task.is_windowed { 0..keys } else { run.clone() };
            let patches = if has_rope { &self.arrangement.patches[run.clone()] } else { &[] };
            let place = |&patch: &usize| [0, patch / self.grid[0], patch % self.grid[0]].map(|index| index as u32);
            Span {
                rope_positions: patches.iter().map(place).collect(),
                chunk_of: (run.len() < keys).then_some(keys),
                ..Span::new(positions, vec![Lease { first: 0, pages: pages.map(PageId).collect() }])
            }
        };
        task.runs.iter().map(span).collect()
    }

    /// A port's numbers for some rows. Those that have no pixels, or lie beyond a table, are zeros.
    fn fed(
        &self,
        Feeder { tower, tiling, tables }: &Feeder,
        port: usize,
        width: usize,
        rows: Range<usize>,
    ) -> Vec<f32> {
        let mut numbers = Vec::with_capacity(rows.len() * width);
        for (row, &patch) in self.arrangement.patches[rows].iter().enumerate() {
            match port {
                0 if patch < self.grid[0] * self.grid[1] => tiling.write_patch(&self.tile, patch, &mut numbers),
                0 => {}
                1 if tower.interpolates_positions => interpolate(&tables[0], width, self.grid, patch, &mut numbers),
                _ => numbers.extend(tables[port - 1].chunks(width).nth(patch).unwrap_or_default()),
            }
            numbers.resize((row + 1) * width, 0.0);
        }
        numbers
    }

    /// The token that each of a step's output rows becomes.
    fn tokens(&self, task: &Task, feeder: &Feeder) -> &[usize] {
        let tokens = &self.arrangement.tokens;
        let Range { start, end } = task.rows();
        let [first, end] = [start, end].map(|row| tokens.len().min(row / feeder.tower.order.merge.pow(2)));
        &tokens[first..end]
    }

    /// Puts the rows that a step tapped in their tokens' places.
    pub fn keep(&mut self, task: &Task, feeder: &Feeder, taps: Vec<Vec<f32>>) {
        let tokens = self.tokens(task, feeder).to_vec();
        let first_tap = count_taps(&feeder.tower.graph.ops[..task.stage.ops.start]);
        for (all, rows) in self.taps[first_tap..].iter_mut().zip(taps).filter(|_| !tokens.is_empty()) {
            let width = rows.len() / tokens.len();
            all.resize(self.tile.tokens * width, 0.0);
            for (token, row) in tokens.iter().zip(rows.chunks(width)) {
                all[token * width..][..width].copy_from_slice(row);
            }
        }
    }

    /// The embeddings are tapped last, and fed first.
    pub fn into_features(mut self) -> Features {
        self.taps.rotate_right(1);
        self.taps.into()
    }
}

fn count_taps(ops: &[Op]) -> usize {
    ops.iter().filter(|op| matches!(op, Op::Tap(_))).count()
}
