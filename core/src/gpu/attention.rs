//! Cuts WebGPU's attention into tasks. A prefill chunk has queries enough; a decoded row is split along its keys
//! (flash-decoding).

use std::ops::Range;

use super::tables::{NONE, Split, Task};
use crate::graph::{Graph, Mask, PoolId};
use crate::step::{Span, pages_of};

/// The most parts that one row's pages are split into.
const MAX_PARTS: usize = 64;
/// The longest span that is split: a decoded token with its draft.
const MAX_SPLIT_ROWS: usize = 16;

/// Whether a span is a decoded token or a draft, and no prefill chunk.
pub fn is_short(span: &Span) -> bool {
    span.positions.len() <= MAX_SPLIT_ROWS && span.chunk_of.is_none()
}

/// The queries in a task: as many as the default limit on workgroup memory has room for.
pub fn task_queries(graph: &Graph) -> usize {
    if graph.caches.iter().all(|shape| shape.head_dim <= 128) { 16 } else { 8 }
}

/// Each KV head's first query head, then the number of query heads.
pub fn first_heads(kv_head_of: &[usize]) -> Vec<u32> {
    let kv_heads = kv_head_of.last().map_or(0, |last| last + 1);
    (0..=kv_heads).map(|kv_head| kv_head_of.partition_point(|&of| of < kv_head) as u32).collect()
}

/// The most query heads that a KV head has.
pub fn largest_group(graph: &Graph) -> usize {
    let groups = graph.attentions().flat_map(|op| op.kv_head_of.chunk_by(PartialEq::eq));
    groups.map(<[usize]>::len).max().unwrap_or(1)
}

/// How attention is cut, for one model on one device.
#[derive(Clone, Copy)]
pub struct Planner {
    /// The most query heads that a KV head has.
    pub group: usize,
    /// The tasks for each KV head that keep the device busy.
    enough_tasks: usize,
    task_queries: usize,
}

/// One step's attention, for all layers that have the same pool and mask.
#[derive(Default)]
pub struct Plan {
    /// Each `page_table` is an index into [`Self::page_tables`].
    pub tasks: Vec<Task>,
    pub splits: Vec<Split>,
    pub page_tables: Vec<u32>,
}

impl Planner {
    /// For a device that `tasks` keep busy, over all KV heads.
    pub fn new(graph: &Graph, tasks: usize) -> Self {
        let kv_heads = graph.caches.iter().map(|shape| shape.kv_heads).max().unwrap_or(1);
        Self { group: largest_group(graph), enough_tasks: tasks.div_ceil(kv_heads), task_queries: task_queries(graph) }
    }

    /// The most partial results that a step can have for each query head.
    pub fn max_parts(&self) -> usize {
        // Only rows of two parts or more count, and rounding up at most doubles those.
        2 * self.enough_tasks
    }

    /// The rows of short spans share `enough_tasks` between them, by their number of pages.
    pub fn plan(&self, spans: &[Span], pool: PoolId, mask: Mask) -> Plan {
        let page_reads = |span: &Span| span.positions.len() * visible_pages(mask, span, span.positions.clone()).len();
        let short_reads: usize = spans.iter().filter(|span| is_short(span)).map(page_reads).sum();
        let pages_in_part = short_reads.div_ceil(self.enough_tasks);

        let mut plan = Plan::default();
        let mut first_row = 0;
        for span in spans {
            let pages = visible_pages(mask, span, span.positions.clone());
            let parts = if is_short(span) { pages.len().div_ceil(pages_in_part).min(MAX_PARTS) } else { 1 };
            self.add_span(&mut plan, span, first_row, mask, parts);
            plan.page_tables.extend(span.leases[pool.0].slice(pages).iter().map(|page| page.0));
            first_row += span.positions.len();
        }
        plan
    }

    /// Adds the tasks of a span whose page table comes next.
    fn add_span(&self, plan: &mut Plan, span: &Span, first_row: usize, mask: Mask, parts: usize) {
        let start = span.positions.start;
        let end = span.keys_end();
        let span_pages = visible_pages(mask, span, span.positions.clone());
        let first_part = plan.splits.last().map_or(0, |split| split.first_part + split.parts);
        let queries = span.positions.len() * self.group;
        // The last queries see the most pages, so they start first.
        for first_query in (0..queries).step_by(self.task_queries).rev() {
            let end_query = queries.min(first_query + self.task_queries);
            let positions = start + first_query / self.group..start + end_query.div_ceil(self.group);
            // Every part of a split row must be written, so its tasks cover pages that only its neighbours see.
            let pages = if parts > 1 { span_pages.clone() } else { visible_pages(mask, span, positions) };
            let boundary = |part: usize| pages.start + pages.len() * part / parts;
            plan.tasks.extend((0..parts).map(|part| Task {
                first_row: first_row as u32,
                rows: span.positions.len() as u32,
                // Kernels cap a row's position at the last, so starting there lets every row see the whole span.
                first_position: if mask == Mask::Full { end - 1 } else { start } as u32,
                last_position: (end - 1) as u32,
                first_query: first_query as u32,
                end_query: end_query as u32,
                page_table: (plan.page_tables.len() + boundary(part) - span_pages.start) as u32,
                first_page: boundary(part) as u32,
                end_page: boundary(part + 1) as u32,
                part: if parts > 1 { first_part + part as u32 } else { NONE },
                parts: parts as u32,
            }));
        }
        if parts > 1 {
            plan.splits.extend((0..span.positions.len()).map(|row| Split {
                row: (first_row + row) as u32,
                first_part: first_part + (row * parts) as u32,
                parts: parts as u32,
            }));
        }
    }
}

/// The pages that any query at `positions` of a span sees.
fn visible_pages(mask: Mask, span: &Span, positions: Range<usize>) -> Range<usize> {
    let visible = |position| mask.visible(position, span.keys_end());
    pages_of(visible(positions.start).start..visible(positions.end - 1).end)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Random;

    #[test]
    fn tasks_cover_each_querys_pages_once_and_fit_their_buffers() {
        let mut random = Random::new(2);
        for round in 0..300 {
            let planner = Planner {
                group: 1 + random.below(20),
                enough_tasks: 1 + random.below(300),
                task_queries: 8 << (round % 2),
            };
            let mask = [Mask::Causal, Mask::Full, Mask::Window(1 + random.below(300))][round % 3];
            let latest_start = 1 << random.below(16);
            let longest = [1, 5, 40][random.below(3)];
            let spans = Vec::from_iter((0..1 + random.below(40)).map(|_| {
                let start = random.below(latest_start);
                Span::alone(start..start + 1 + random.below(longest))
            }));
            let rows = Vec::from_iter(spans.iter().flat_map(|span| span.positions.clone().map(move |at| (span, at))));
            let plan = planner.plan(&spans, PoolId(0), mask);
            assert!(plan.splits.iter().all(|split| (split.first_part + split.parts) as usize <= planner.max_parts()));

            let mut covered: Vec<Option<Range<u32>>> = vec![None; rows.len() * planner.group];
            for task in &plan.tasks {
                let pages = task.first_page..task.end_page;
                assert!(!pages.is_empty());
                // `Span::alone` numbers pages in order.
                assert!(plan.page_tables[task.page_table as usize..][..pages.len()].iter().copied().eq(pages.clone()));
                for query in task.first_query..task.end_query {
                    let first = task.first_row as usize * planner.group;
                    let so_far = covered[first + query as usize].get_or_insert(pages.start..pages.start);
                    assert_eq!(so_far.end, pages.start);
                    so_far.end = pages.end;
                }
            }
            for (of_heads, &(span, position)) in covered.chunks(planner.group).zip(&rows) {
                let needed = pages_of(mask.visible(position, span.positions.end));
                let holds =
                    |pages: &Range<u32>| pages.start as usize <= needed.start && needed.end <= pages.end as usize;
                assert!(of_heads.iter().all(|pages| pages.as_ref().is_some_and(holds)));
            }
        }
    }
}
