//! Chooses each row's experts, sorts those pairs of a row and an expert by expert, and mixes their results back into
//! rows. Bound by memory; a thread owns whole rows. A row sums its experts in the order of their scores.

use halfbyte_core::graph::Experts;

use super::math::{load_some, sigmoid, store_some};
use super::matmul::{Group, Grouped};
use crate::isa::Isa;
use crate::pool::Pool;

/// The logits that a thread ranks at a time.
const GRAIN_LOGITS: usize = 1 << 10;
/// The numbers that a thread mixes at a time.
const GRAIN_NUMBERS: usize = 1 << 15;

/// One of a row's experts.
#[derive(Clone, Copy, Default)]
struct Choice {
    expert: usize,
    weight: f32,
    /// Its place among the sorted pairs.
    pair: usize,
}

pub struct Routing<'a> {
    op: &'a Experts,
    /// `[row][top_k]`.
    choices: Vec<Choice>,
    /// Each row's weight for the shared expert, if there is one.
    shared_weights: Vec<f32>,
    /// The row of each pair.
    pub rows: Vec<usize>,
    /// The pairs of each expert that has any.
    pub grouped: Grouped,
}

impl<'a> Routing<'a> {
    /// `logits` has rows of `width`.
    pub fn new(pool: &mut Pool, op: &'a Experts, logits: &[f32], width: usize) -> Self {
        let mut choices = vec![Choice::default(); logits.len() / width * op.top_k];
        pool.run_chunks(&mut choices, op.top_k, GRAIN_LOGITS.div_ceil(width), |row, choices| {
            choose(op, &logits[row * width..][..width], choices);
        });
        let shared_weights = logits.chunks(width).filter_map(|row| row.get(op.experts).copied().map(sigmoid)).collect();

        // A counting sort.
        let mut counts = vec![0; op.experts];
        for choice in &choices {
            counts[choice.expert] += 1;
        }
        let mut groups = Vec::with_capacity(op.experts);
        let mut start = 0;
        for (matrix, count) in counts.into_iter().enumerate() {
            groups.push(Group { matrix, rows: start..start });
            start += count;
        }
        let mut rows = vec![0; choices.len()];
        for (index, choice) in choices.iter_mut().enumerate() {
            let pairs = &mut groups[choice.expert].rows;
            choice.pair = pairs.end;
            pairs.end += 1;
            rows[choice.pair] = index / op.top_k;
        }
        groups.retain(|group| !group.rows.is_empty());
        Self { op, choices, shared_weights, rows, grouped: Grouped { matrices: op.experts, groups } }
    }

    /// Gives each row of `output` the weighted sum of its pairs' `results` and of its row of `shared`.
    pub fn mix<I: Isa>(
        &self,
        isa: I,
        pool: &mut Pool,
        results: &[f32],
        shared: Option<&[f32]>,
        output: &mut [f32],
        width: usize,
    ) {
        let top_k = self.op.top_k;
        pool.run_chunks(output, width, GRAIN_NUMBERS.div_ceil(top_k * width), |row, output| {
            if !self.op.residual {
                output.fill(0.0);
            }
            let routed = self.choices[row * top_k..][..top_k].iter();
            let routed = routed.map(|choice| (&results[choice.pair * width..], choice.weight));
            for (term, weight) in routed.chain(shared.map(|all| (&all[row * width..], self.shared_weights[row]))) {
                isa.enter(
                    #[inline(always)]
                    || {
                        for (sums, term) in output.chunks_exact_mut(I::LANES).zip(term.chunks_exact(I::LANES)) {
                            let sum = isa.mul_add(load_some(isa, term), isa.splat(weight), load_some(isa, sums));
                            store_some(isa, sums, sum);
                        }
                    },
                );
            }
        });
    }
}

/// Fills one row's `choices`, the best first.
fn choose(op: &Experts, logits: &[f32], choices: &mut [Choice]) {
    if !logits.iter().all(|logit| logit.is_finite()) {
        return choices.fill(Choice { weight: f32::NAN, ..Choice::default() });
    }
    let logits = &logits[..op.experts];
    // An insertion sort, in which the weights are still logits.
    choices.fill(Choice { weight: f32::NEG_INFINITY, ..Choice::default() });
    for (expert, &logit) in logits.iter().enumerate() {
        let mut place = choices.len();
        while place > 0 && logit > choices[place - 1].weight {
            place -= 1;
        }
        if place < choices.len() {
            choices.copy_within(place..choices.len() - 1, place + 1);
            choices[place] = Choice { expert, weight: logit, pair: 0 };
        }
    }
    let best = choices[0].weight;
    for choice in &mut *choices {
        choice.weight = (choice.weight - best).exp();
    }
    let total: f32 = match op.renormalizes {
        true => choices.iter().map(|choice| choice.weight).sum(),
        false => logits.iter().map(|logit| (logit - best).exp()).sum(),
    };
    for choice in choices {
        choice.weight /= total;
    }
}
