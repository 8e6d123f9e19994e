//! What GPU backends share: a step as the one buffer that its kernels read, with its attention planned.

use std::collections::HashMap;

use crate::graph::{Function, Graph, Op};
use crate::step::{OutputRow, PAGE_TOKENS, Span, Step};
use crate::weights::{Role, WeightId, WeightSpec};

/// Declares structs of numbers for kernels. `Pod` refuses hidden padding, so they have the layout that C gives them.
#[macro_export]
macro_rules! plain_structs {
    ($($visibility:vis $name:ident { $($($field:ident),+: $type:ty);+ })*) => {$(
        #[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(C)]
        $visibility struct $name { $($(pub $field: $type,)+)+ }
    )*};
}

// Field for field as `shaders` declares and explains them.
plain_structs! {
    Place { token, position, page, picked_row: u32 }
    RowSampling { key: u64; temperature, top_p, log_min_p: f32; shortlist, penalties, penalty_count, mask, mask_words: u32 }
    Task { first_row, first_position, last_position, first_query, end_query, page_table, first_page, end_page, part: u32 }
    Split { row, first_part, parts: u32 }
}

/// A [`Function`] as its kernels take it.
#[derive(Default)]
pub struct MapOperands {
    /// As `map` in `shaders` numbers them.
    pub function: u32,
    /// Gains or an order, and a bias.
    pub vectors: [Option<WeightId>; 2],
    /// Of a norm.
    pub epsilon: f32,
    /// Of a copy.
    pub skip: u32,
    /// Of a copy.
    pub column: u32,
}

impl From<Function> for MapOperands {
    fn from(function: Function) -> Self {
        let blank = Self::default();
        match function {
            Function::LayerNorm { gains, bias, epsilon } => {
                Self { vectors: [Some(gains), Some(bias)], epsilon, ..blank }
            }
            Function::Gelu => Self { function: 1, ..blank },
            Function::Add { gains } => {
                Self { function: 2 + u32::from(gains.is_some()), vectors: [gains, None], ..blank }
            }
            Function::Copy { skip, column } => Self { function: 4, skip: skip as u32, column: column as u32, ..blank },
            Function::Permute { order } => Self { function: 5, vectors: [Some(order), None], ..blank },
        }
    }
}

/// No page, part, mask or token.
pub const NONE: u32 = u32::MAX;
/// Queries in a task.
const TASK_QUERIES: usize = 16;
/// The most parts that one decoded row's pages are split into.
const MAX_PARTS: usize = 64;
/// The longest shortlist that is screened. Beyond it, rescoring eats the saving.
pub const MAX_SHORTLIST: usize = 64;

/// All that a step's launches depend on. Steps of equal shape can share a recorded graph.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Shape {
    /// Tokens.
    pub rows: usize,
    /// Rows that choose a token.
    pub output_rows: usize,
    /// Pieces of attention, for each KV head.
    pub tasks: usize,
    /// Decoded rows whose attention is in several parts.
    pub splits: usize,
    /// Whether a shortlist decides every pick, so that the head can be screened.
    pub shortlisted: bool,
}

/// Where each table starts, in words.
#[expect(missing_docs, reason = "each is named after its table")]
pub struct Offsets {
    pub choices: usize,
    pub places: usize,
    pub tasks: usize,
    pub splits: usize,
    /// Page tables, penalties and masks, which the other tables point into.
    pub lists: usize,
}

impl Shape {
    /// Where its tables are.
    pub fn offsets(&self) -> Offsets {
        // Choices come first because they alone need 8-byte alignment.
        let places = self.output_rows * size_of::<RowSampling>() / 4;
        let tasks = places + self.rows.max(self.output_rows) * size_of::<Place>() / 4;
        let splits = tasks + self.tasks * size_of::<Task>() / 4;
        Offsets { choices: 0, places, tasks, splits, lists: splits + self.splits * size_of::<Split>() / 4 }
    }
}

/// The batch size of the graph that serves `rows` decoding sequences.
pub fn bucket(rows: usize) -> usize {
    if rows <= 32 { rows.next_power_of_two() } else { rows.next_multiple_of(16) }
}

/// How attention is cut into tasks, for one model on one card.
#[derive(Clone, Copy)]
pub struct Planner {
    /// The most query heads that a KV head has.
    pub group: usize,
    /// The tasks for each KV head that keep the card busy.
    pub enough_tasks: usize,
    /// See [`Graph::attends_ahead`].
    attends_ahead: bool,
}

/// A packed step.
pub struct Inputs {
    /// The sizes of its tables.
    pub shape: Shape,
    /// The tables.
    pub words: Vec<u32>,
}

/// The logits in a row that `graph` may need room for: the outputs of the widest head among `specs`.
pub fn vocabulary<'a>(graph: &Graph, specs: impl Iterator<Item = &'a WeightSpec>) -> usize {
    specs.filter(|spec| spec.role == Role::Head && graph.samples()).map(|spec| spec.outputs).max().unwrap_or(0)
}

/// Each attention op's map from query heads to KV heads.
pub fn head_maps(graph: &Graph) -> impl Iterator<Item = &[usize]> {
    graph.ops.iter().filter_map(|op| if let Op::Attention(op) = op { Some(&op.kv_head_of[..]) } else { None })
}

/// Each KV head's first query head, then the number of query heads.
pub fn first_heads(kv_head_of: &[usize]) -> Vec<u32> {
    let kv_heads = kv_head_of.last().map_or(0, |last| last + 1);
    (0..=kv_heads).map(|kv_head| kv_head_of.partition_point(|&of| of < kv_head) as u32).collect()
}

impl Planner {
    /// For a device that `tasks` keep busy, over all KV heads.
    pub fn new(graph: &Graph, tasks: usize) -> Self {
        let group = head_maps(graph).flat_map(|map| map.chunk_by(PartialEq::eq)).map(<[usize]>::len).max().unwrap_or(1);
        let kv_heads = graph.caches.iter().map(|shape| shape.kv_heads).max().unwrap_or(1);
        Self { group, enough_tasks: tasks.div_ceil(kv_heads), attends_ahead: graph.attends_ahead }
    }

    /// The most partial results that a step can have for each query head.
    pub fn max_parts(&self) -> usize {
        // Only rows of two parts or more count, and rounding up at most doubles those.
        2 * self.enough_tasks
    }

    /// With `padded`, every row must pick. Each is planned as a decoded one, so that the shape depends on nothing but
    /// the step's [`bucket`] and its choices.
    pub fn encode(&self, step: &Step, padded: bool) -> Inputs {
        let alone =
            |(span, position): (&Span, usize)| Span { positions: position..position + 1, pages: span.pages.clone() };
        let apart = (padded && step.spans.len() < step.tokens.len()).then(|| Vec::from_iter(step.places().map(alone)));
        let spans = apart.as_ref().unwrap_or(&step.spans);
        let (mut tasks, mut splits) = self.plan(spans);
        let is_short = |output_row: &OutputRow| {
            !output_row.wants_logits && output_row.sampling.shortlist().is_some_and(|k| k <= MAX_SHORTLIST)
        };
        let (rows, output_rows, shortlisted) =
            (step.tokens.len(), step.output_rows.len(), step.output_rows.iter().all(is_short));
        let shape = if padded {
            let rows = bucket(rows);
            let tasks = (self.enough_tasks + rows).min(MAX_PARTS * rows) * self.group.div_ceil(TASK_QUERIES);
            Shape { rows, output_rows: rows, tasks, splits: rows, shortlisted }
        } else {
            Shape { rows, output_rows, tasks: tasks.len(), splits: splits.len(), shortlisted }
        };

        let offsets = shape.offsets();
        let mut words = vec![0; offsets.lists];
        let page_tables: Vec<u32> =
            spans.iter().map(|span| append(&mut words, span.pages.iter().map(|page| page.0))).collect();
        tasks.iter_mut().for_each(|task| task.page_table = page_tables[task.page_table as usize]);
        splits.resize(shape.splits, Split::default());

        let mut places = vec![Place { page: NONE, ..Place::default() }; shape.rows.max(shape.output_rows)];
        for ((place, token), (span, position)) in places.iter_mut().zip(&step.tokens).zip(step.places()) {
            (place.token, place.position, place.page) =
                (token.0, position as u32, span.pages[position / PAGE_TOKENS].0);
        }
        places
            .iter_mut()
            .zip(&step.output_rows)
            .for_each(|(place, output_row)| place.picked_row = output_row.row as u32);

        let mut choices = encode_choices(&step.output_rows, &mut words);
        choices
            .resize(shape.output_rows, RowSampling { shortlist: 1, top_p: 1.0, mask: NONE, ..RowSampling::default() });

        let tables: [(usize, &[u32]); 4] = [
            (offsets.choices, bytemuck::cast_slice(&choices)),
            (offsets.places, bytemuck::cast_slice(&places)),
            (offsets.tasks, bytemuck::cast_slice(&tasks)),
            (offsets.splits, bytemuck::cast_slice(&splits)),
        ];
        tables.into_iter().for_each(|(offset, table)| words[offset..][..table.len()].copy_from_slice(table));
        Inputs { shape, words }
    }

    /// A prompt's queries give tasks enough. Decoded rows share `enough_tasks` between them, by their number of pages.
    /// Each task's `page_table` is left as the index of its span.
    fn plan(&self, spans: &[Span]) -> (Vec<Task>, Vec<Split>) {
        let pages_to = |position: usize| position / PAGE_TOKENS + 1;
        let decoding = spans.iter().filter(|span| span.positions.len() == 1);
        let pages_in_part =
            decoding.map(|span| pages_to(span.positions.start)).sum::<usize>().div_ceil(self.enough_tasks);
        let (mut tasks, mut splits, mut first_row, mut first_part) = (Vec::new(), Vec::new(), 0, 0);
        for (index, span) in spans.iter().enumerate() {
            let (last, queries) = (span.positions.end.saturating_sub(1), span.positions.len() * self.group);
            // Kernels cap a row's position at the last, so this lets every row see that far.
            let start = if self.attends_ahead { last } else { span.positions.start };
            let parts =
                if span.positions.len() == 1 { pages_to(start).div_ceil(pages_in_part).min(MAX_PARTS) } else { 1 };
            // The last queries see the most pages, so they start first.
            for first_query in (0..queries).step_by(TASK_QUERIES).rev() {
                let end_query = queries.min(first_query + TASK_QUERIES);
                let pages = pages_to(last.min(start + (end_query - 1) / self.group));
                tasks.extend((0..parts).map(|part| Task {
                    first_row: first_row as u32,
                    first_position: start as u32,
                    last_position: last as u32,
                    first_query: first_query as u32,
                    end_query: end_query as u32,
                    page_table: index as u32,
                    first_page: (pages * part / parts) as u32,
                    end_page: (pages * (part + 1) / parts) as u32,
                    part: if parts > 1 { (first_part + part) as u32 } else { NONE },
                }));
            }
            if parts > 1 {
                splits.push(Split { row: first_row as u32, first_part: first_part as u32, parts: parts as u32 });
                first_part += parts;
            }
            first_row += span.positions.len();
        }
        (tasks, splits)
    }
}

fn append(words: &mut Vec<u32>, list: impl IntoIterator<Item = u32>) -> u32 {
    let offset = words.len() as u32;
    words.extend(list);
    offset
}

fn encode_choices(output_rows: &[OutputRow], words: &mut Vec<u32>) -> Vec<RowSampling> {
    // Requests usually share one mask, which then goes up once.
    let mut masks = HashMap::new();
    let choices = output_rows.iter().map(|OutputRow { sampling, .. }| {
        let penalties =
            sampling.penalties.iter().flat_map(|each| [each.token.0, each.repetition.to_bits(), each.offset.to_bits()]);
        let mask = sampling.allowed.as_ref().map(|mask| mask.words());
        RowSampling {
            key: sampling.key,
            temperature: sampling.temperature,
            top_p: sampling.top_p,
            log_min_p: sampling.min_p.ln().max(f32::MIN),
            shortlist: sampling.shortlist().map_or(0, |count| count.min(NONE as usize) as u32),
            penalties: append(words, penalties),
            penalty_count: sampling.penalties.len() as u32,
            mask: mask.map_or(NONE, |mask| {
                *masks.entry(mask.as_ptr()).or_insert_with(|| append(words, mask.iter().copied()))
            }),
            mask_words: mask.map_or(0, |mask| mask.len() as u32),
        }
    });
    choices.collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::TokenId;
    use crate::random::Random;
    use crate::step::PageId;

    #[test]
    fn tasks_cover_each_querys_pages_once_and_fit_their_graph_and_buffers() {
        let mut random = Random::new(2);
        for round in 0..300 {
            let planner =
                Planner { group: 1 + random.below(20), enough_tasks: 1 + random.below(300), attends_ahead: false };
            let (only_decoding, longest) = (round % 2 == 0, 1 << random.below(16));
            let spans = (0..1 + random.below(40)).map(|_| {
                let (start, length) =
                    (random.below(longest), if only_decoding { 1 } else { 1 + random.below(2) * random.below(40) });
                Span {
                    positions: start..start + length,
                    pages: vec![PageId(0); (start + length).div_ceil(PAGE_TOKENS)],
                }
            });
            let spans: Vec<Span> = spans.collect();
            let step = Step {
                tokens: vec![TokenId(0); spans.iter().map(|span| span.positions.len()).sum()],
                spans,
                ..Step::default()
            };
            let (tasks, splits) = planner.plan(&step.spans);
            assert!(tasks.len() <= planner.encode(&step, only_decoding).shape.tasks);
            assert!(splits.iter().all(|split| (split.first_part + split.parts) as usize <= planner.max_parts()));

            let mut pages_done = vec![0; step.tokens.len() * planner.group];
            for task in tasks {
                for query in task.first_query..task.end_query {
                    let done = &mut pages_done[task.first_row as usize * planner.group + query as usize];
                    assert!(*done == task.first_page && task.first_page < task.end_page);
                    *done = task.end_page;
                }
            }
            for (done, (_, position)) in pages_done.chunks(planner.group).zip(step.places()) {
                assert!(done.iter().all(|&pages| pages as usize * PAGE_TOKENS > position));
            }
        }
    }
}
