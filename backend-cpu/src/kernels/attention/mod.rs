//! Attention over the paged cache (see [`super::cache`]). Prefill is bound by multiplications, and decoding by memory.
//!
//! Keys are cut into blocks at fixed positions. Each block has a softmax of its own, and a query's [`partials`] are
//! merged in the blocks' order. A thread takes the queries of a [`Task`] through one block after another, so a block is
//! read from memory once for all of them. Where that gives too few tasks, as in decoding, each block is a task (split-k).
//! The chain of operations is the same either way.

mod floats;
mod grids;
mod partials;
mod shorts;
mod tile;

use std::cell::RefCell;
use std::ops::Range;

use half::f16;
use halfbyte_core::graph;
use halfbyte_core::step::{PAGE_TOKENS, Span, Step, pages_of};

use self::floats::Floats;
use self::partials::Partials;
use self::shorts::Shorts;
use self::tile::{BLOCK_TOKENS, Kernel, SCORE_STRIDE, Tile};
use super::activations::{Line, grown, lines_of};
use super::cache::{Cache, HAS_BYTES, Storage};
use super::even_tiles;
use crate::isa::Isa;
use crate::pool::{Disjoint, Pool};

/// The most queries in a task: whole tiles of every height.
const TASK_QUERIES: usize = 96;
/// With fewer tasks than this for each thread, some would idle.
const TASKS_PER_THREAD: usize = 4;

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

#[derive(Default)]
struct Scratch {
    scores: Vec<Line>,
    unprepared: Vec<f32>,
    queries: Vec<f32>,
    merged: Partials,
    of_tile: Partials,
}

/// Room for each block's result, when blocks are tasks.
#[derive(Default)]
pub struct Parts(Vec<Partials>);

/// Some of a span's queries for one KV head, counted token by token and then head by head.
struct Task<'a> {
    span: &'a Span,
    first_row: usize,
    kv_head: usize,
    heads: Range<usize>,
    queries: Range<usize>,
}

pub struct Attention<'a> {
    pub step: &'a Step,
    pub op: &'a graph::Attention,
    pub cache: &'a Cache,
    pub queries: &'a [f32],
    /// Whether only the step's output rows are read afterwards, as in a model's last layer.
    pub is_gathered: bool,
}

impl Attention<'_> {
    pub fn run<I: Isa>(&self, isa: I, pool: &mut Pool, parts: &mut Parts, output: &mut [f32]) {
        let tasks = self.tasks();
        let output = Disjoint::new(output);
        let head_dim = self.cache.shape.head_dim;
        let finish = |task: &Task, partials: &Partials| {
            // SAFETY: tasks share no query, and the pool gives each to one thread.
            partials.finish(isa, self.places(task).map(|place| unsafe { output.part(place, head_dim) }));
        };
        let is_split = tasks.len() < TASKS_PER_THREAD * pool.threads();
        if !is_split || tasks.iter().all(|task| self.blocks(task).len() == 1) {
            return pool.run(tasks.len(), 1, |range| {
                SCRATCH.with_borrow_mut(|scratch| {
                    for task in &tasks[range] {
                        self.attend(isa, task, self.blocks(task), scratch);
                        finish(task, &scratch.merged);
                    }
                });
            });
        }

        let blocks = Vec::from_iter(tasks.iter().flat_map(|task| self.blocks(task).map(move |block| (task, block))));
        parts.0.resize_with(blocks.len().max(parts.0.len()), Partials::default);
        pool.run_chunks(&mut parts.0[..blocks.len()], 1, 1, |index, part| {
            let (task, block) = blocks[index];
            SCRATCH.with_borrow_mut(|scratch| {
                self.attend(isa, task, block..block + 1, scratch);
                std::mem::swap(&mut part[0], &mut scratch.merged);
            });
        });
        let mut parts = parts.0.iter_mut();
        for task in &tasks {
            let merged = parts.by_ref().take(self.blocks(task).len()).reduce(|merged, later| {
                merged.merge(isa, 0, later);
                merged
            });
            finish(task, merged.expect("every query sees a key"));
        }
    }

    fn tasks(&self) -> Vec<Task<'_>> {
        let mut tasks = Vec::new();
        let mut first_head = 0;
        for group in self.op.kv_head_of.chunk_by(PartialEq::eq) {
            let heads = first_head..first_head + group.len();
            let mut first_row = 0;
            for span in &self.step.spans {
                let count = span.positions.len() * group.len();
                tasks.extend((0..count).step_by(TASK_QUERIES).map(|first| {
                    let queries = first..count.min(first + TASK_QUERIES);
                    Task { span, first_row, kv_head: group[0], heads: heads.clone(), queries }
                }));
                first_row += span.positions.len();
            }
            first_head = heads.end;
        }
        if self.is_gathered {
            tasks.retain(|Task { first_row, heads, queries, .. }| {
                let rows = first_row + queries.start / heads.len()..first_row + queries.end.div_ceil(heads.len());
                self.step.output_rows.iter().any(|output_row| rows.contains(&output_row.row))
            });
        }
        tasks
    }

    /// Where each of a task's queries is among all of them, and its result in the output.
    fn places(&self, Task { first_row, heads, queries, .. }: &Task) -> impl Iterator<Item = usize> {
        let rows = first_row + queries.start / heads.len()..;
        let all = rows.flat_map(move |row| heads.clone().map(move |head| row * self.op.kv_head_of.len() + head));
        all.skip(queries.start % heads.len()).take(queries.len()).map(|head| head * self.cache.shape.head_dim)
    }

    /// The positions that a query sees.
    fn visible(&self, Task { span, heads, .. }: &Task, query: usize) -> Range<usize> {
        self.op.mask.visible(span.positions.start + query / heads.len(), span.keys_end())
    }

    fn blocks(&self, task: &Task) -> Range<usize> {
        let [first, last] = [task.queries.start, task.queries.end - 1].map(|query| self.visible(task, query));
        first.start / BLOCK_TOKENS..last.end.div_ceil(BLOCK_TOKENS)
    }

    /// Leaves what the task's queries gather from `blocks` in `scratch.merged`.
    fn attend<I: Isa>(&self, isa: I, task: &Task, blocks: Range<usize>, scratch: &mut Scratch) {
        match self.cache.storage {
            Storage::Shorts if I::MULTIPLIES_SHORTS => self.attend_with::<I, Shorts>(isa, task, blocks, scratch),
            Storage::Bytes if HAS_BYTES => self.attend_with::<I, Floats<i8>>(isa, task, blocks, scratch),
            _ if I::MULTIPLIES_SHORTS => unreachable!("only a tower keeps halves here, and it has a kernel of its own"),
            _ => self.attend_with::<I, Floats<f16>>(isa, task, blocks, scratch),
        }
    }

    fn attend_with<I: Isa, K: Kernel>(&self, isa: I, task: &Task, blocks: Range<usize>, scratch: &mut Scratch) {
        let Scratch { scores, unprepared, queries, merged, of_tile } = scratch;
        let head_dim = self.cache.shape.head_dim;
        let count = task.queries.len();
        let tiles = even_tiles(count, I::ATTENTION_ROWS);

        let mut sources = [&[][..]; TASK_QUERIES];
        let mut positions = [const { 0..0 }; TASK_QUERIES];
        for (index, (query, place)) in task.queries.clone().zip(self.places(task)).enumerate() {
            sources[index] = &self.queries[place..][..head_dim];
            positions[index] = self.visible(task, query);
        }
        let length = K::query_length(head_dim);
        let queries = grown(queries, count * length);
        for rows in tiles.clone() {
            let prepared = &mut queries[rows.start * length..rows.end * length];
            K::prepare(isa, &sources[rows], grown(unprepared, prepared.len()), prepared);
        }

        let scores = lines_of(scores, I::ATTENTION_ROWS * SCORE_STRIDE);
        let lease = &task.span.leases[self.cache.shape.pool.0];
        let mut visible = positions.clone();
        merged.reset::<I>(count, head_dim, self.op.scale);
        for block in blocks {
            let slot = |position: usize| position.saturating_sub(block * BLOCK_TOKENS).min(BLOCK_TOKENS);
            for (visible, positions) in visible.iter_mut().zip(&positions[..count]) {
                *visible = slot(positions.start)..slot(positions.end);
            }
            for rows in tiles.clone() {
                let pages = pages_of(visible[rows.start].start..visible[rows.end - 1].end);
                if pages.is_empty() {
                    continue;
                }
                let first_page = block * BLOCK_TOKENS / PAGE_TOKENS;
                let tile = Tile {
                    cache: self.cache,
                    kv_head: task.kv_head,
                    page_ids: lease.slice(first_page + pages.start..first_page + pages.end),
                    next_ids: lease.pages.get(first_page + pages.end - lease.first..).unwrap_or_default(),
                    pages,
                    visible: &visible[rows.clone()],
                    queries: &queries[rows.start * length..rows.end * length],
                };
                of_tile.reset::<I>(rows.len(), head_dim, self.op.scale);
                K::attend(isa, &tile, scores, of_tile);
                merged.merge(isa, rows.start, of_tile);
            }
        }
    }
}
