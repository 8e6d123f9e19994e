//! Cuts a tile's way through a tower into steps of bounded height and work. Plain data goes in and out.
//!
//! The graph is cut before each `Rope`, where only the residual stream and `qkv` are live. Layers that attend within
//! windows take any whole windows. Full attention over more rows than a step has goes over them twice: first its `Rope`
//! alone, which fills the cache, and then all of it.

use std::ops::Range;

use crate::backend::Limits;
use crate::graph::{Op, ValueId};
use crate::models::Tower;
use crate::step::{PAGE_TOKENS, Stage};
use crate::weights::WeightId;

/// The ops from one `Rope` to the next, or those before the first.
struct Segment {
    ops: Range<usize>,
    /// The values that it starts from.
    inputs: Vec<ValueId>,
    is_windowed: bool,
    /// The multiply-adds of its matmuls for a row, and of its attention for a row and a key.
    row_work: u64,
    key_work: u64,
}

/// One step of a tile.
#[derive(Debug)]
pub struct Task {
    pub stage: Stage,
    /// Its rows, in the runs that attend to each other.
    pub runs: Vec<Range<usize>>,
    /// Whether those are windows. If not, the one run is a chunk of the tile.
    pub is_windowed: bool,
    /// In multiply-adds.
    pub work: u64,
}

impl Task {
    pub fn rows(&self) -> Range<usize> {
        self.stage.first_row..self.runs.last().map_or(0, |run| run.end)
    }
}

pub struct Planner {
    segments: Vec<Segment>,
    max_rows: usize,
    max_pages: usize,
    cell_rows: usize,
    /// Segments share a step up to this much work.
    pub turn_work: u64,
}

impl Planner {
    pub fn new(tower: &Tower, limits: &Limits, turn_work: u64, size_of: &dyn Fn(WeightId) -> u64) -> Self {
        let is_windowed = |layer: usize| tower.is_windowed.get(layer) == Some(&true);
        let segment =
            |start, inputs, is_windowed| Segment { ops: start..start, inputs, is_windowed, row_work: 0, key_work: 0 };
        let mut segments = Vec::new();
        let mut last = segment(0, Vec::new(), is_windowed(0));
        for (index, op) in tower.graph.ops.iter().enumerate() {
            if let Op::Rope(rope) = op {
                let next = segment(index, vec![rope.qkv, tower.hidden_states], is_windowed(segments.len()));
                segments.push(std::mem::replace(&mut last, next));
                last.key_work = 2 * tower.graph.values[rope.queries.0].width as u64;
            }
            last.ops.end += 1;
            last.row_work += op.cost_per_row(size_of);
        }
        segments.push(last);
        let cell_rows = tower.order.merge.pow(2);
        Self { segments, max_rows: limits.rows, max_pages: limits.pages[0], cell_rows, turn_work }
    }

    /// The steps for a tile of so many rows, in order.
    pub fn plan(&self, rows: usize, windows: &[Range<usize>]) -> Vec<Task> {
        let [whole, windowed] = [self.chunks(rows), self.pack(windows)];
        let mut tasks = Vec::new();
        let mut rest = &self.segments[..];
        while let [first, ..] = rest {
            let is_windowed = first.is_windowed;
            let chunks = if is_windowed { &windowed } else { &whole };
            let task = |ops: Range<usize>, runs: &[Range<usize>], loads: &[ValueId], saves: &[ValueId], work| {
                let stage = Stage { ops, first_row: runs[0].start, loads: loads.into(), saves: saves.into() };
                Task { stage, runs: runs.into(), is_windowed, work }
            };
            let takes_two_passes = !is_windowed && chunks.len() > 1;
            if let Some(&qkv) = first.inputs.first().filter(|_| takes_two_passes) {
                let rope = first.ops.start..first.ops.start + 1;
                tasks.extend(chunks.iter().map(|runs| task(rope.clone(), runs, &[qkv], &[], 0)));
            }

            let work = |segments: &[Segment], runs: &[Range<usize>]| -> u64 {
                let of_run = |segment: &Segment, run: &Range<usize>| {
                    let keys = if is_windowed { run.len() } else { rows };
                    run.len() as u64 * (segment.row_work + segment.key_work * keys as u64)
                };
                segments.iter().flat_map(|segment| runs.iter().map(|run| of_run(segment, run))).sum()
            };
            let joins = |&next: &usize| {
                !takes_two_passes
                    && rest[next].is_windowed == is_windowed
                    && work(&rest[..=next], &chunks[0]) <= self.turn_work
            };
            let (taken, later) = rest.split_at(1 + (1..rest.len()).take_while(joins).count());
            let ops = first.ops.start..taken[taken.len() - 1].ops.end;
            let saves = later.first().map_or(&[][..], |next| &next.inputs);
            tasks.extend(chunks.iter().map(|runs| task(ops.clone(), runs, &first.inputs, saves, work(taken, runs))));
            rest = later;
        }
        tasks
    }

    /// One run for each step. No cell is cut in two.
    fn chunks(&self, rows: usize) -> Vec<Vec<Range<usize>>> {
        let height = if rows <= self.max_rows { rows } else { self.max_rows / self.cell_rows * self.cell_rows };
        (0..rows).step_by(height).map(|start| Vec::from_iter(Some(start..rows.min(start + height)))).collect()
    }

    /// As many windows for each step as it has rows and pages for.
    fn pack(&self, windows: &[Range<usize>]) -> Vec<Vec<Range<usize>>> {
        let mut chunks: Vec<Vec<Range<usize>>> = Vec::new();
        let mut pages = 0;
        for window in windows {
            let own_pages = window.len().div_ceil(PAGE_TOKENS);
            pages += own_pages;
            match chunks.last_mut() {
                Some(last) if window.end - last[0].start <= self.max_rows && pages <= self.max_pages => {
                    last.push(window.clone());
                }
                _ => {
                    chunks.push(vec![window.clone()]);
                    pages = own_pages;
                }
            }
        }
        chunks
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::models::PatchOrder;
    use crate::random::Random;

    /// Segment `n` is ops `2n` and `2n + 1`, of which the first is its `Rope`.
    fn planner(random: &mut Random, order: PatchOrder, rows: usize) -> Planner {
        let segment = |index: usize| Segment {
            ops: 2 * index..2 * index + 2,
            inputs: if index == 0 { Vec::new() } else { vec![ValueId(0), ValueId(1)] },
            is_windowed: order.window.is_some() && random.below(3) > 0,
            row_work: 100,
            key_work: index.min(1) as u64,
        };
        Planner {
            segments: (0..6).map(segment).collect(),
            max_rows: order.least_rows() + random.below(200),
            max_pages: rows.div_ceil(PAGE_TOKENS),
            cell_rows: order.merge.pow(2),
            turn_work: 1 << random.below(22),
        }
    }

    #[test]
    fn every_row_passes_every_op_in_order_and_attends_only_to_keys_that_are_cached() {
        let mut random = Random::new(5);
        for round in 0..300 {
            let window = (round % 2 == 0).then(|| 1 + random.below(4));
            let order =
                PatchOrder { window, has_class_token: round % 4 == 1, ..PatchOrder::merging(1 + random.below(3)) };
            let arrangement = order.arrange([(); 2].map(|()| order.merge * (1 + random.below(12))));
            let rows = arrangement.patches.len();
            let planner = planner(&mut random, order, rows);
            let mut next_op = vec![0; rows];
            // By row, the last `Rope` that it has been through.
            let mut cached = vec![0; rows];
            for task in planner.plan(rows, &arrangement.windows) {
                let ops = task.stage.ops.clone();
                assert!(task.rows().len() <= planner.max_rows && task.rows().start.is_multiple_of(planner.cell_rows));
                assert!(
                    task.runs.iter().map(|run| run.len().div_ceil(PAGE_TOKENS)).sum::<usize>() <= planner.max_pages
                );
                assert!(next_op[task.rows()].iter().all(|&next| next == ops.start));
                cached[task.rows()].fill(ops.start);
                if ops.len() == 1 {
                    continue;
                }
                let segments = &planner.segments[ops.start / 2..ops.end / 2];
                assert!(segments.iter().all(|segment| segment.is_windowed == task.is_windowed));
                if task.is_windowed {
                    assert!(task.runs.iter().all(|run| arrangement.windows.contains(run)));
                } else if task.rows().len() < rows {
                    assert!(segments.len() == 1 && cached.iter().all(|&rope| rope == ops.start));
                }
                next_op[task.rows()].fill(ops.end);
            }
            assert!(next_op.iter().all(|&next| next == 12));
        }
    }
}
