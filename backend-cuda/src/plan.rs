//! Cuts attention into the tasks of thread blocks. A prefill chunk has queries enough. A decoded token or a draft is split
//! along its keys, until the card is busy.

use std::cmp::Reverse;
use std::ops::Range;

use halfbyte_core::gpu::largest_group;
use halfbyte_core::graph::{Graph, Mask, PoolId};
use halfbyte_core::step::{PAGE_TOKENS, Span, pages_of};

/// Queries in a task of `attention_decode`.
pub const DECODE_QUERIES: usize = 16;
/// Queries in a task of `attention_prefill`.
pub const PREFILL_QUERIES: usize = 128;
/// The longest span that `attention_decode` takes.
pub const MAX_DECODE_ROWS: usize = 16;
/// The most parts that a query's keys are split into. One block merges them all, 16 to a round trip.
const MAX_PARTS: usize = 64;

// Field for field as `attention.cuh` declares and explains it.
halfbyte_core::plain_structs! {
    pub Task {
        first_row, first_position, rows, first_query, first_key, keys, pages, page_table: u32;
        first_pages: [u32; 4];
        part, parts, first_part: u32;
        new_pages: [u32; 2];
        unused: [u32; 3]
    }
}

pub fn is_decoded(span: &Span) -> bool {
    span.positions.len() <= MAX_DECODE_ROWS && span.chunk_of.is_none()
}

/// One step's attention, for all layers that have the same pool and mask. The longest tasks come first, so that the card
/// ends on short ones.
#[derive(Default)]
pub struct Plan {
    pub decode: Vec<Task>,
    pub prefill: Vec<Task>,
    /// What each task's `page_table` is an index into.
    pub page_tables: Vec<u32>,
}

/// How attention is cut, for one model on one card.
#[derive(Clone, Copy)]
pub struct Planner {
    /// The most query heads that a KV head has.
    pub group: usize,
    /// The decode tasks for each KV head that keep the card busy.
    enough_tasks: usize,
}

impl Planner {
    /// For a card that so many `blocks` keep busy.
    pub fn new(graph: &Graph, blocks: usize) -> Self {
        let kv_heads = graph.caches.iter().map(|shape| shape.kv_heads).max().unwrap_or(1);
        Self { group: largest_group(graph), enough_tasks: blocks.div_ceil(kv_heads) }
    }

    /// The most decode tasks of a step that leave a part to be merged.
    pub fn max_parts(&self) -> usize {
        // Only queries of two parts or more count, and rounding up at most doubles those.
        2 * self.enough_tasks
    }

    pub fn max_decode_tasks(&self, rows: usize) -> usize {
        let tiles = rows * self.group.div_ceil(DECODE_QUERIES);
        (self.enough_tasks + tiles).min(MAX_PARTS * tiles)
    }

    pub fn max_prefill_tasks(&self, rows: usize) -> usize {
        rows * self.group / PREFILL_QUERIES + rows.div_ceil(MAX_DECODE_ROWS + 1)
    }

    /// Decoded spans share `enough_tasks` between them, by the pages that they read.
    pub fn plan(&self, spans: &[Span], pool: PoolId, mask: Mask) -> Plan {
        let mut plan = Plan::default();
        let mut first_row = 0;
        let mut decoded = Vec::new();
        for span in spans {
            let tiler = Tiler::new(span, first_row, pool, mask, &mut plan.page_tables);
            first_row += span.positions.len();
            if is_decoded(span) {
                // The span's own keys come from `qkv`, not from the cache.
                let cached = |keys: Range<usize>| keys.start.min(span.positions.start)..span.positions.start;
                decoded
                    .extend(tiler.tiles(self.group, DECODE_QUERIES).map(|(first, keys)| (tiler, first, cached(keys))));
            } else {
                plan.prefill
                    .extend(tiler.tiles(self.group, PREFILL_QUERIES).map(|(first, keys)| tiler.task(first, keys)));
            }
        }

        let page_reads: usize = decoded.iter().map(|(.., keys)| pages_with(keys).len()).sum();
        let pages_in_part = page_reads.div_ceil(self.enough_tasks).max(1);
        let mut first_part = 0;
        for (tiler, first_query, keys) in decoded {
            let pages = pages_with(&keys);
            let parts = pages.len().div_ceil(pages_in_part).clamp(1, MAX_PARTS);
            // Rounding up leaves the last part the fewest pages, since it takes the new tokens too.
            let border = |part: usize| {
                let page = pages.start + (pages.len() * part).div_ceil(parts);
                (page * PAGE_TOKENS).clamp(keys.start, keys.end)
            };
            plan.decode.extend((0..parts).map(|part| {
                let task =
                    tiler.task(first_query, if parts > 1 { border(part)..border(part + 1) } else { keys.clone() });
                Task { part: part as u32, parts: parts as u32, first_part, ..task }
            }));
            first_part += if parts > 1 { parts as u32 } else { 0 };
        }
        for tasks in [&mut plan.decode, &mut plan.prefill] {
            tasks.sort_by_key(|task| Reverse(task.pages));
        }
        plan
    }
}

/// The pages that some positions lie in, which for no positions is none.
fn pages_with(positions: &Range<usize>) -> Range<usize> {
    let pages = pages_of(positions.clone());
    if positions.is_empty() { pages.start..pages.start } else { pages }
}

/// Makes the tasks of one span.
#[derive(Clone, Copy)]
struct Tiler<'a> {
    span: &'a Span,
    first_row: usize,
    pool: PoolId,
    mask: Mask,
    /// The first page that the span reads, and where its id is in the page tables.
    first_page: usize,
    page_table: usize,
}

impl<'a> Tiler<'a> {
    /// Adds the span's page table to `page_tables`.
    fn new(span: &'a Span, first_row: usize, pool: PoolId, mask: Mask, page_tables: &mut Vec<u32>) -> Self {
        let end = span.keys_end();
        let pages = pages_of(mask.visible(span.positions.start, end).start..end);
        let tiler = Self { span, first_row, pool, mask, first_page: pages.start, page_table: page_tables.len() };
        page_tables.extend(span.leases[pool.0].slice(pages).iter().map(|page| page.0));
        tiler
    }

    /// For each tile of `size` queries: its first, and the positions that any of them sees.
    fn tiles(self, group: usize, size: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let Range { start, end } = self.span.positions;
        let queries = (end - start) * group;
        let visible = move |query: usize| self.mask.visible(start + query / group, self.span.keys_end());
        (0..queries)
            .step_by(size)
            .map(move |first| (first, visible(first).start..visible(queries.min(first + size) - 1).end))
    }

    fn task(self, first_query: usize, keys: Range<usize>) -> Task {
        let Range { start, end } = self.span.positions;
        let pages = pages_with(&keys);
        let ids = self.span.leases[self.pool.0].slice(pages.clone());
        Task {
            first_row: self.first_row as u32,
            first_position: (start + self.span.keys_end() - end) as u32,
            rows: (end - start) as u32,
            first_query: first_query as u32,
            first_key: keys.start as u32,
            keys: keys.len() as u32,
            pages: pages.len() as u32,
            page_table: (self.page_table + pages.start - self.first_page) as u32,
            first_pages: std::array::from_fn(|index| ids.get(index).map_or(0, |id| id.0)),
            new_pages: [start, end - 1].map(|position| self.span.page(self.pool, position).0),
            ..Task::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use halfbyte_core::random::Random;

    use super::*;

    /// The positions that each of the step's queries is given, which must follow each other part by part.
    fn keys_by_query(plan: &Plan, rows: usize, group: usize) -> Vec<Option<Range<u32>>> {
        let mut covered: Vec<Option<Range<u32>>> = vec![None; rows * group];
        for (tasks, size) in [(&plan.decode, DECODE_QUERIES), (&plan.prefill, PREFILL_QUERIES)] {
            assert!(tasks.is_sorted_by_key(|task| Reverse(task.pages)));
            let mut tasks = tasks.clone();
            tasks.sort_by_key(|task| task.part);
            for task in tasks {
                let mut end = task.first_key + task.keys;
                // `Span::alone` numbers pages in order.
                let ids = Vec::from_iter(pages_with(&(task.first_key as usize..end as usize)).map(|page| page as u32));
                assert_eq!(plan.page_tables[task.page_table as usize..][..task.pages as usize], ids);
                assert!(task.first_pages.iter().zip(&ids).all(|(copy, id)| copy == id));
                if task.part + 1 == task.parts {
                    assert_eq!(end, task.first_position);
                    end += task.rows;
                }
                let of_span = &mut covered[task.first_row as usize * group..][..task.rows as usize * group];
                for keys in of_span.iter_mut().skip(task.first_query as usize).take(size) {
                    let so_far = keys.get_or_insert(task.first_key..task.first_key);
                    assert_eq!(so_far.end, task.first_key);
                    so_far.end = end;
                }
            }
        }
        covered
    }

    #[test]
    fn tasks_give_each_query_its_keys_once_and_fit_their_graph_and_buffers() {
        let mut random = Random::new(2);
        for round in 0..300 {
            let planner = Planner { group: 1 + random.below(20), enough_tasks: 1 + random.below(300) };
            let mask = [Mask::Causal, Mask::Full, Mask::Window(1 + random.below(300))][round % 3];
            let latest_start = 1 << random.below(16);
            let longest = [1, 5, 40][random.below(3)];
            let spans = Vec::from_iter((0..1 + random.below(40)).map(|_| {
                let start = random.below(latest_start);
                Span::alone(start..start + 1 + random.below(longest))
            }));
            let rows = Vec::from_iter(spans.iter().flat_map(|span| span.positions.clone().map(move |at| (span, at))));
            let plan = planner.plan(&spans, PoolId(0), mask);
            assert!(plan.decode.len() <= planner.max_decode_tasks(rows.len()));
            assert!(plan.prefill.len() <= planner.max_prefill_tasks(rows.len()));
            let mut taken = HashSet::new();
            let mut parts = plan.decode.iter().filter(|task| task.parts > 1).map(|task| task.first_part + task.part);
            assert!(parts.all(|part| (part as usize) < planner.max_parts() && taken.insert(part)));

            let covered = keys_by_query(&plan, rows.len(), planner.group);
            for (of_heads, &(span, position)) in covered.chunks(planner.group).zip(&rows) {
                let needed = mask.visible(position, span.positions.end);
                let holds = |keys: &Range<u32>| keys.start as usize <= needed.start && needed.end <= keys.end as usize;
                assert!(of_heads.iter().all(|keys| keys.as_ref().is_some_and(holds)));
            }
        }
    }
}
