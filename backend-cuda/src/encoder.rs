//! Packs a step into the words that the kernels read: the tables that every GPU has, attention's tasks, the step's
//! heights, any angles of rope, and then the lists.

use halfbyte_core::backend::Limits;
use halfbyte_core::gpu::{Inputs, NONE, RowEncoder, Shape, bucket};
use halfbyte_core::graph::{Attention, Graph, PoolId, RopePosition, Rotary, Rows};
use halfbyte_core::step::Step;

use crate::chunks::Chunks;
use crate::plan::{Plan, Planner, Task, is_decoded};

const TASK_WORDS: usize = size_of::<Task>() / size_of::<u32>();

/// Where one plan's decode tasks start. Kernels load them 16 bytes at a time.
pub fn decode_offset(shape: Shape, plan: usize) -> usize {
    shape.tasks_offset(0).next_multiple_of(4) + plan * (shape.decode_tasks + shape.prefill_tasks) * TASK_WORDS
}

pub fn prefill_offset(shape: Shape, plan: usize) -> usize {
    decode_offset(shape, plan) + shape.decode_tasks * TASK_WORDS
}

/// Where the step says how many rows of a kind it has. A padded shape has more.
pub fn height_offset(shape: Shape, rows: Rows) -> usize {
    decode_offset(shape, shape.plans) + usize::from(rows == Rows::Outputs)
}

/// The angles that a step has for each row: one for each pair, if the rope has axes.
pub fn row_angles(rotary: &Rotary) -> usize {
    if rotary.axes.is_empty() { 0 } else { rotary.frequencies.len() }
}

/// Where those start, for the rotary that follows `earlier` ones.
pub fn angles_offset(shape: Shape, earlier: &[Rotary]) -> usize {
    height_offset(shape, Rows::Outputs) + 1 + shape.rows * earlier.iter().map(row_angles).sum::<usize>()
}

/// Kernels take an angle of 0 for a pair that never turns, so no other pair gets quite that.
fn angles(rotary: &Rotary, position: RopePosition) -> impl Iterator<Item = f32> {
    let angles = rotary.angles(position).zip(&rotary.frequencies);
    angles.map(|(angle, &frequency)| if frequency == 0.0 { 0.0 } else { angle.max(f32::MIN_POSITIVE) })
}

/// Packs one program's steps, each once and in order.
pub struct StepEncoder {
    rows: RowEncoder,
    has_states: bool,
    rotaries: Vec<Rotary>,
    pub planner: Planner,
}

impl StepEncoder {
    /// For a card that so many `blocks` of decode attention keep busy.
    pub fn new(graph: &Graph, limits: &Limits, blocks: usize) -> Self {
        let has_states = !graph.states.is_empty();
        let rotaries = graph.rotaries.clone();
        Self { rows: RowEncoder::new(graph, limits), has_states, rotaries, planner: Planner::new(graph, blocks) }
    }

    fn table_words(&self, shape: Shape) -> usize {
        angles_offset(shape, &self.rotaries)
    }

    /// The slots in the ring of sampled tokens.
    pub fn token_slots(&self) -> usize {
        self.rows.token_slots()
    }

    /// The plan that an attention op of the graph follows.
    pub fn plan_of(&self, graph: &Graph, op: &Attention) -> usize {
        self.rows.plan_of(graph, op)
    }

    /// Whether a padded shape holds the step's attention.
    pub fn can_pad(&self, step: &Step) -> bool {
        self.rows.plans.is_empty() || step.spans.iter().all(is_decoded)
    }

    /// A shape that holds any step of up to `rows` rows that it [can pad](Self::can_pad).
    pub fn padded_shape(&self, rows: usize) -> Shape {
        Shape {
            rows,
            output_rows: rows,
            recurrent_spans: if self.has_states { rows } else { 0 },
            decode_tasks: self.planner.max_decode_tasks(rows),
            ..self.rows.shape(&Step::default())
        }
    }

    /// The most words that a step of up to `rows` rows has before its page tables, masks and penalties.
    pub fn max_table_words(&self, rows: usize) -> usize {
        let shape = Shape { prefill_tasks: self.planner.max_prefill_tasks(rows), ..self.padded_shape(bucket(rows)) };
        self.table_words(shape) + if self.has_states { Chunks::max_words(rows) } else { 0 }
    }

    /// With `padded`, the shape depends on nothing but the step's [`bucket`], whether it can be screened and whether it
    /// has adapters. Kernels skip the tasks and spans that are left as zeros.
    pub fn encode(&mut self, step: &Step, padded: bool) -> (Inputs, Chunks) {
        let plans = self.rows.plans.iter().map(|&(pool, mask)| self.planner.plan(&step.spans, pool, mask));
        let plans = Vec::from_iter(plans);
        let exact = Shape {
            decode_tasks: plans.iter().map(|plan| plan.decode.len()).max().unwrap_or(0),
            prefill_tasks: plans.iter().map(|plan| plan.prefill.len()).max().unwrap_or(0),
            ..self.rows.shape(step)
        };
        let Shape { rows, shortlisted, is_adapted, .. } = exact;
        let shape = if padded { Shape { shortlisted, is_adapted, ..self.padded_shape(bucket(rows)) } } else { exact };

        let mut inputs = self.rows.encode(step, shape, self.table_words(shape));
        for rows in [Rows::Tokens, Rows::Outputs] {
            inputs.put(height_offset(shape, rows), &[step.height(rows) as u32]);
        }
        for (index, rotary) in self.rotaries.iter().enumerate().filter(|(_, rotary)| !rotary.axes.is_empty()) {
            let table = Vec::from_iter(step.rope_positions().flat_map(|position| angles(rotary, position)));
            inputs.put(angles_offset(shape, &self.rotaries[..index]), &table);
        }
        // `rope` leaves decoded rows to `attention_decode`.
        for (row, _) in step.places().enumerate().filter(|(_, (span, _))| is_decoded(span)) {
            for pool in (0..shape.pools).map(PoolId) {
                inputs.put(shape.pages_offset(pool) + row, &[NONE]);
            }
        }
        for (index, Plan { mut decode, mut prefill, page_tables }) in plans.into_iter().enumerate() {
            let tables_offset = inputs.append(page_tables);
            for task in decode.iter_mut().chain(&mut prefill) {
                task.page_table += tables_offset;
            }
            inputs.put(decode_offset(shape, index), &decode);
            inputs.put(prefill_offset(shape, index), &prefill);
        }
        let chunks = Chunks::append(&mut inputs, step);
        (inputs, chunks)
    }
}
