//! The largest step that a program takes, and the check that lets kernels trust a step.

use std::collections::HashSet;

use crate::graph::{Graph, Op, PoolId, Rows, Value};
use crate::step::{Feed, MAX_STEPS_IN_FLIGHT, PAGE_TOKENS, Span, Stage, Step, pages_of};
use crate::{Error, Result};

/// What a program is compiled for.
#[derive(Clone, Debug)]
pub struct Limits {
    /// Tokens in a step.
    pub rows: usize,
    /// Output rows in a step. This bounds the memory for logits.
    pub output_rows: usize,
    /// Pages in each of the graph's pools.
    pub pages: Vec<usize>,
    /// Slots of recurrent state.
    pub slots: usize,
    /// Steps that are submitted and not yet read, up to [`MAX_STEPS_IN_FLIGHT`]. A pending token is from one of them.
    pub steps_in_flight: usize,
}

impl Limits {
    /// For one sequence of up to `length` tokens in one pool, a step at a time. See [`crate::step::Span::alone`].
    pub fn alone(rows: usize, output_rows: usize, length: usize) -> Self {
        Self { rows, output_rows, pages: vec![length.div_ceil(PAGE_TOKENS)], slots: 0, steps_in_flight: 1 }
    }

    /// The most rows that a value can have.
    pub fn height(&self, rows: Rows) -> usize {
        if rows == Rows::Tokens { self.rows } else { self.output_rows }
    }

    /// Enough sequences to fill every step in flight, and the next. A longer queue would only hold up other callers.
    pub fn sequences_to_queue(&self) -> usize {
        self.output_rows * (self.steps_in_flight + 1)
    }

    /// The tokens that the pools hold, added up.
    pub fn kv_tokens(&self) -> usize {
        self.pages.iter().sum::<usize>() * PAGE_TOKENS
    }

    /// Refuses a step that is too large or does not add up, so that kernels can trust it.
    pub fn check(&self, graph: &Graph, step: &Step) -> Result<()> {
        let is_sound = self.holds_rows(step)
            && self.holds_pending_tokens(step)
            && graph.pool_ids().all(|pool| self.holds_leases(graph, pool, step))
            && self.holds_states(step)
            && step.stage.as_ref().is_none_or(|stage| self.holds_stage(graph, stage, step))
            && step.feeds.iter().all(|feed| fits(feed, graph, step));
        if !is_sound {
            return Err(Error::Backend(format!("a step of {} rows does not fit {self:?}", step.tokens.len())));
        }
        Ok(())
    }

    fn holds_rows(&self, step: &Step) -> bool {
        let rows = step.tokens.len();
        rows <= self.rows
            && step.output_rows.len() <= self.output_rows
            && step.output_rows.iter().all(|output_row| output_row.row < rows)
            && step.spans.iter().all(|span| !span.positions.is_empty() && span.positions.end <= span.keys_end())
            && step.spans.iter().map(|span| span.positions.len()).sum::<usize>() == rows
    }

    fn holds_stage(&self, graph: &Graph, stage: &Stage, step: &Step) -> bool {
        let stored_rows = self.pages.first().map_or(0, |pages| pages * PAGE_TOKENS);
        graph.ops.get(stage.ops.clone()).is_some_and(|ops| !matches!(ops, [Op::Attention(_), ..]))
            && stage.first_row + step.tokens.len() <= stored_rows
            && stage.loads.iter().chain(&stage.saves).all(|value| graph.carried.contains(value))
    }

    fn holds_pending_tokens(&self, step: &Step) -> bool {
        let reach = 1..self.steps_in_flight.min(MAX_STEPS_IN_FLIGHT);
        step.pending_inputs.iter().all(|(row, _)| *row < step.tokens.len())
            && step
                .pending_tokens()
                .all(|token| reach.contains(&token.steps_ago) && token.output_row < self.output_rows)
    }

    /// Whether each span saves its state in order, and in slots that no other span touches.
    fn holds_states(&self, step: &Step) -> bool {
        let mut written = HashSet::new();
        let writes_are_sound = step.spans.iter().all(|Span { positions, state, .. }| {
            state.writes.is_sorted_by(|one, next| one.0 < next.0)
                && state.writes.iter().all(|&(position, slot)| {
                    positions.contains(&position) && slot.index() < self.slots && written.insert(slot)
                })
        });
        let reads_soundly = |Span { state, .. }: &Span| {
            state.read.is_none_or(|read| {
                let is_own = state.writes.iter().any(|&(_, slot)| slot == read);
                read.index() < self.slots && (is_own || !written.contains(&read))
            })
        };
        writes_are_sound && step.spans.iter().all(reads_soundly)
    }

    /// Whether each span has every page that it reads or writes, and no two write to the same one.
    fn holds_leases(&self, graph: &Graph, pool: PoolId, step: &Step) -> bool {
        let capacity = self.pages.get(pool.0).copied().unwrap_or(0);
        let mut written = HashSet::new();
        step.spans.iter().all(|span| {
            let Some(lease) = span.leases.get(pool.0) else { return false };
            let needed = pages_of(graph.pools[pool.0].first_needed(span.positions.start)..span.keys_end());
            lease.first <= needed.start
                && needed.end <= lease.range().end
                && lease.pages.iter().all(|page| page.index() < capacity)
                && lease.slice(pages_of(span.positions.clone())).iter().all(|&page| written.insert(page))
        })
    }
}

fn fits(feed: &Feed, graph: &Graph, step: &Step) -> bool {
    let value = graph.ops.iter().find_map(|op| match *op {
        Op::Feed { port, output } | Op::AddFeed { port, output, .. } if port == feed.port => {
            Some(graph.values[output.0])
        }
        _ => None,
    });
    value.is_some_and(|Value { rows, width }| {
        feed.numbers.len().is_multiple_of(width) && feed.first_row + feed.numbers.len() / width <= step.height(rows)
    })
}
