//! Gated DeltaNet. Decode is bound by reading and writing the state, and prefill by f32 multiply-adds. Both run the
//! token-by-token recurrence, because the chunkwise form would round differently in each chunking.
//!
//! A thread owns one key head of one span, with its value heads, from the convolution to the gated norm. Its part of a
//! slot is:
//!
//! ```text
//! part = past: [[f32; channels]; TAPS − 1]   strips: [[[f32; 2 × LANES]; key_dim]; value columns / (2 × LANES)]
//! channels = query, key, value columns
//! ```
//!
//! Lanes are value columns, which are independent of each other. So a strip of them goes through all of the span's rows
//! while it stays in the nearest cache, and nothing is summed across lanes. A row takes one pass over the strip, which
//! updates it, reads it with the query, and reads it with the next row's key. The pass writes straight to a slot where
//! the span saves one, so a state is never copied.

use std::cell::RefCell;
use std::ops::Range;

use halfbyte_core::graph::{self, StateShape};
use halfbyte_core::step::{SlotId, Span};

use super::activations::{Line, grown};
use super::math::{RmsNorm, inverse_root, load_some, sigmoid, silu, store_some, sum_of_squares};
use super::slots::Layer;
use crate::isa::{Isa, MAX_LANES};
use crate::pool::{Disjoint, Pool};

const TAPS: usize = StateShape::TAPS;
/// The rows before a token that its convolution sees.
const PAST: usize = TAPS - 1;
/// The least decay, and what is added to each number of the state with each token. That is far below any rounding
/// error, and keeps a number that only decays from becoming subnormal, which is many times slower to multiply.
const FLOOR: f32 = 1e-18;
/// How far ahead of a strip's first pass the state is prefetched.
const PREFETCH_BYTES: usize = 4096;
/// How many rows ahead the output gates are prefetched. Rows lie too far apart for the hardware to do it.
const PREFETCH_ROWS: usize = 4;

thread_local! {
    static SCRATCH: RefCell<Vec<Line>> = RefCell::default();
}

pub struct DeltaNet<'a> {
    pub spans: &'a [Span],
    pub shape: StateShape,
    pub qkvz: &'a [f32],
    pub gates: &'a [f32],
    pub convolution: &'a [f32],
    pub a_log: &'a [f32],
    pub dt_bias: &'a [f32],
    pub norm: RmsNorm<'a>,
}

impl DeltaNet<'_> {
    pub fn run<I: Isa>(&self, isa: I, pool: &mut Pool, slots: &Layer, output: &mut [f32]) {
        let StateShape { key_heads, key_dim, .. } = self.shape;
        let columns = self.shape.value_width() / key_heads;
        let mut tasks = Vec::new();
        let mut rows = 0..0;
        for span in self.spans {
            rows = rows.end..rows.end + span.positions.len();
            tasks.extend((0..key_heads).map(|key_head| Task {
                op: self,
                slots,
                span,
                rows: rows.clone(),
                key_head,
                columns: key_head * columns..(key_head + 1) * columns,
                channels: 2 * key_dim + columns,
            }));
        }
        let output = Disjoint::new(output);
        pool.run(tasks.len(), 1, |range| {
            SCRATCH.with_borrow_mut(|scratch| {
                for task in &tasks[range] {
                    // SAFETY: the pool gives each task to one thread, and the step's check has seen to it that a slot
                    // which one span writes is touched by no other.
                    unsafe { task.run(isa, scratch, &output) };
                }
            });
        });
    }
}

/// One key head of one span.
struct Task<'a> {
    op: &'a DeltaNet<'a>,
    slots: &'a Layer<'a>,
    span: &'a Span,
    /// The span's rows in the step.
    rows: Range<usize>,
    key_head: usize,
    /// Its value heads' numbers among all.
    columns: Range<usize>,
    /// The numbers in its query, its key and its values.
    channels: usize,
}

/// What one row does to one value head.
#[derive(Clone, Copy)]
struct Token {
    alpha: f32,
    beta: f32,
    /// The slot that takes the state after it.
    saved_in: Option<SlotId>,
}

impl Task<'_> {
    /// # Safety
    /// No other thread may touch its outputs or its part of a slot that it writes, or write its part of one it reads.
    unsafe fn run<I: Isa>(&self, isa: I, scratch: &mut Vec<Line>, output: &Disjoint<f32>) {
        let StateShape { key_dim, value_dim, .. } = self.op.shape;
        let strip_numbers = key_dim * 2 * I::LANES;
        let numbers = strip_numbers + (TAPS + PAST + self.rows.len()) * self.channels;
        let scratch: &mut [f32] = bytemuck::cast_slice_mut(grown(scratch, numbers.div_ceil(MAX_LANES)));
        let (strip, rest) = scratch.split_at_mut(strip_numbers);
        // Each row holds the convolution's inputs, then its results, and at last the outputs in place of the values.
        let (taps, rows) = rest.split_at_mut(TAPS * self.channels);

        self.transpose_taps(taps);
        // SAFETY: the caller vouches for the slots.
        unsafe { self.gather(rows) };
        isa.enter(
            #[inline(always)]
            || self.convolve(isa, taps, rows),
        );
        for head_start in (0..self.columns.len()).step_by(value_dim) {
            let tokens = self.tokens((self.columns.start + head_start) / value_dim);
            for column in (head_start..head_start + value_dim).step_by(2 * I::LANES) {
                isa.enter(
                    #[inline(always)]
                    // SAFETY: the caller vouches for the slots.
                    || unsafe { self.recur(isa, &tokens, column, strip, rows) },
                );
            }
        }
        isa.enter(
            #[inline(always)]
            // SAFETY: the caller vouches for the outputs.
            || unsafe { self.finish(isa, rows, output) },
        );
    }

    /// Its query, key and values among the layer's channels.
    fn sources(&self) -> [Range<usize>; 3] {
        let StateShape { key_heads, key_dim, .. } = self.op.shape;
        let head = |index: usize| index * key_dim..(index + 1) * key_dim;
        let first_value = 2 * key_heads * key_dim;
        let values = first_value + self.columns.start..first_value + self.columns.end;
        [head(self.key_head), head(key_heads + self.key_head), values]
    }

    #[inline(always)]
    fn qkvz(&self, row: usize) -> &[f32] {
        let width = self.op.shape.channels() + self.op.shape.value_width();
        &self.op.qkvz[row * width..][..width]
    }

    /// Lays its channels' weights out as `[tap][channel]`.
    fn transpose_taps(&self, taps: &mut [f32]) {
        let (by_channel, _) = self.op.convolution.as_chunks::<TAPS>();
        let mut first = 0;
        for source in self.sources().map(|source| &by_channel[source]) {
            for tap in 0..TAPS {
                for (weight, channel) in taps[tap * self.channels + first..].iter_mut().zip(source) {
                    *weight = channel[tap];
                }
            }
            first += source.len();
        }
    }

    /// Lines up the convolution's past inputs and the span's own, and saves the past of each slot that is written.
    ///
    /// # Safety
    /// As for [`Self::run`].
    unsafe fn gather(&self, rows: &mut [f32]) {
        let length = PAST * self.channels;
        let past_in = |slot| self.slots.locate(slot, self.key_head, 0, length);
        let (past, mut rest) = rows.split_at_mut(length);
        match self.span.state.read {
            // SAFETY: the slot has `length` numbers there, which no other thread writes.
            Some(slot) => past.copy_from_slice(unsafe { std::slice::from_raw_parts(past_in(slot), length) }),
            None => past.fill(0.0),
        }
        let sources = self.sources();
        for qkvz in self.rows.clone().map(|row| self.qkvz(row)) {
            for source in sources.clone() {
                let (into, after) = rest.split_at_mut(source.len());
                into.copy_from_slice(&qkvz[source]);
                rest = after;
            }
        }
        for &(position, slot) in &self.span.state.writes {
            let latest = &rows[(position + 1 - self.span.positions.start) * self.channels..][..length];
            // SAFETY: the slot has `length` numbers there, which no other thread touches.
            unsafe { std::slice::from_raw_parts_mut(past_in(slot), length) }.copy_from_slice(latest);
        }
    }

    /// Replaces each row with the activated convolution that starts at it, and scales its query and key.
    #[inline(always)]
    fn convolve<I: Isa>(&self, isa: I, taps: &[f32], rows: &mut [f32]) {
        let key_dim = self.op.shape.key_dim;
        let channels = self.channels;
        assert!(taps.len() == TAPS * channels && channels.is_multiple_of(I::LANES));
        for row in 0..self.rows.len() {
            let window = &mut rows[row * channels..][..TAPS * channels];
            for at in (0..channels / I::LANES).map(|vector| vector * I::LANES) {
                // SAFETY: the taps and the window both have `TAPS` rows of whole vectors.
                unsafe {
                    let mut sum = isa.splat(0.0);
                    for tap in 0..TAPS {
                        let at = tap * channels + at;
                        sum = isa.mul_add(isa.load(taps.as_ptr().add(at)), isa.load(window.as_ptr().add(at)), sum);
                    }
                    isa.store(window.as_mut_ptr().add(at), silu(isa, sum));
                }
            }
            let lengths = [(key_dim as f32).sqrt().recip(), 1.0];
            for (head, length) in window.chunks_exact_mut(key_dim).zip(lengths) {
                let scale = isa.splat(length * inverse_root(sum_of_squares(isa, head), graph::DeltaNet::UNIT_EPSILON));
                for numbers in head.chunks_exact_mut(I::LANES) {
                    store_some(isa, numbers, isa.mul(load_some(isa, numbers), scale));
                }
            }
        }
    }

    fn tokens(&self, value_head: usize) -> Vec<Token> {
        let heads = self.op.shape.value_heads;
        let rate = self.op.a_log[value_head].exp();
        let token = |(row, position): (usize, usize)| {
            let gates = &self.op.gates[2 * heads * row..];
            let step = softplus(gates[heads + value_head] + self.op.dt_bias[value_head]);
            let alpha = (-rate * step).exp().clamp(FLOOR, 1.0);
            Token { alpha, beta: sigmoid(gates[value_head]), saved_in: self.span.state.written_at(position) }
        };
        self.rows.clone().zip(self.span.positions.clone()).map(token).collect()
    }

    /// Takes the strip that starts at one of its value columns through every row. Unsaved states live in `unsaved`.
    ///
    /// # Safety
    /// As for [`Self::run`].
    #[inline(always)]
    unsafe fn recur<I: Isa>(&self, isa: I, tokens: &[Token], column: usize, unsaved: &mut [f32], rows: &mut [f32]) {
        let key_dim = self.op.shape.key_dim;
        let channels = self.channels;
        let length = key_dim * 2 * I::LANES;
        let strip_in = |slot| self.slots.locate(slot, self.key_head, PAST * channels + column * key_dim, length);
        if self.span.state.read.is_none() {
            unsaved.fill(0.0);
        }
        let unsaved = unsaved[..length].as_mut_ptr();
        let mut strip = self.span.state.read.map_or(unsaved, strip_in);

        // SAFETY: a strip has a pair of vectors for each number of a key.
        let mut recalled = unsafe { recall(isa, strip, &rows[key_dim..2 * key_dim]) };
        for (row, &Token { alpha, beta, saved_in }) in tokens.iter().enumerate() {
            let (own, later) = rows[row * channels..].split_at_mut(channels);
            let (query, rest) = own.split_at_mut(key_dim);
            let (key, values) = rest.split_at_mut(key_dim);
            // After the last row come leftover inputs. What they recall is not used.
            let next_key = &later[key_dim..2 * key_dim];
            let values = &mut values[column..][..2 * I::LANES];

            let mut delta = recalled;
            for half in 0..2 {
                let error = isa.mul_add(recalled[half], isa.splat(-alpha), load_some(isa, &values[half * I::LANES..]));
                delta[half] = isa.mul(error, isa.splat(beta));
            }
            let updated = saved_in.map_or(unsaved, strip_in);
            // SAFETY: as above, and this thread has `updated` to itself.
            let [outputs, for_next] = unsafe { update(isa, strip, updated, alpha, delta, key, [query, next_key]) };
            for half in 0..2 {
                store_some(isa, &mut values[half * I::LANES..], outputs[half]);
            }
            strip = updated;
            recalled = for_next;
        }
    }

    /// Norms each value head's outputs, and gates them.
    ///
    /// # Safety
    /// As for [`Self::run`].
    #[inline(always)]
    unsafe fn finish<I: Isa>(&self, isa: I, rows: &[f32], output: &Disjoint<f32>) {
        let shape = self.op.shape;
        let norm = self.op.norm;
        let ahead = PREFETCH_ROWS * (shape.channels() + shape.value_width());
        for (row, own) in self.rows.clone().zip(rows.chunks_exact(self.channels)) {
            let heads = own[2 * shape.key_dim..].chunks_exact(shape.value_dim);
            for (head, column) in heads.zip(self.columns.clone().step_by(shape.value_dim)) {
                let gates = &self.qkvz(row)[shape.channels() + column..];
                // SAFETY: the caller has these columns of this row to itself.
                let output = unsafe { output.part(row * shape.value_width() + column, shape.value_dim) };
                let inverse_rms = isa.splat(norm.inverse_rms(isa, head));
                let inputs = head.chunks_exact(I::LANES).zip(norm.gains.chunks_exact(I::LANES));
                let gated = gates.chunks_exact(I::LANES).zip(output.chunks_exact_mut(I::LANES));
                for ((numbers, gains), (gates, output)) in inputs.zip(gated) {
                    isa.prefetch(gates.as_ptr().wrapping_add(ahead).cast());
                    let normed = isa.mul(isa.mul(load_some(isa, numbers), inverse_rms), load_some(isa, gains));
                    store_some(isa, output, isa.mul(normed, silu(isa, load_some(isa, gates))));
                }
            }
        }
    }
}

/// `Sᵀk` for one strip, by the same chain of operations as in [`update`].
///
/// # Safety
/// `strip` must hold two vectors for each number of `key`.
#[inline(always)]
unsafe fn recall<I: Isa>(isa: I, strip: *const f32, key: &[f32]) -> [I::Floats; 2] {
    let mut sums = [isa.splat(FLOOR); 2];
    for (index, &number) in key.iter().enumerate() {
        for half in 0..2 {
            let state = strip.wrapping_add((2 * index + half) * I::LANES);
            isa.prefetch(state.cast::<u8>().wrapping_add(PREFETCH_BYTES));
            // SAFETY: the caller vouches for the strip.
            sums[half] = isa.mul_add(unsafe { isa.load(state) }, isa.splat(number), sums[half]);
        }
    }
    sums
}

/// Writes `αS + k ⊗ δ` to `updated`, which may be `strip`, and returns what each of `probes` recalls from that.
///
/// # Safety
/// Both strips must hold two vectors for each number of `key`, and no other thread may touch `updated`.
#[inline(always)]
unsafe fn update<I: Isa>(
    isa: I,
    strip: *const f32,
    updated: *mut f32,
    alpha: f32,
    delta: [I::Floats; 2],
    key: &[f32],
    probes: [&[f32]; 2],
) -> [[I::Floats; 2]; 2] {
    let probes = [&probes[0][..key.len()], &probes[1][..key.len()]];
    let floor = isa.splat(FLOOR);
    let mut sums = [[floor; 2]; 2];
    for index in 0..key.len() {
        let written = isa.splat(key[index]);
        let probed = [isa.splat(probes[0][index]), isa.splat(probes[1][index])];
        for half in 0..2 {
            let at = (2 * index + half) * I::LANES;
            // SAFETY: the caller vouches for both strips.
            let old = unsafe { isa.load(strip.add(at)) };
            let new = isa.mul_add(old, isa.splat(alpha), isa.mul_add(written, delta[half], floor));
            // SAFETY: as above.
            unsafe { isa.store(updated.add(at), new) };
            for probe in 0..2 {
                sums[probe][half] = isa.mul_add(new, probed[probe], sums[probe][half]);
            }
        }
    }
    sums
}

/// `ln(1 + eˣ)`, in a form that cannot overflow.
fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroUsize;

    use halfbyte_core::graph::StateId;
    use halfbyte_core::step::StateLease;

    use super::*;
    use crate::isa::Portable;
    use crate::kernels::slots::Slots;

    #[test]
    fn a_state_that_only_decays_never_becomes_subnormal() {
        let shape = StateShape { key_heads: 1, value_heads: 1, key_dim: 32, value_dim: 32 };
        let mut slots = Slots::new(&[shape], 1).unwrap();
        let slots = slots.layer(StateId(0));
        let mut pool = Pool::new(NonZeroUsize::MIN).unwrap();
        // Each token halves the state, and only the first has anything to store.
        for position in 0..200 {
            let state = StateLease { read: Some(SlotId(0)), writes: vec![(position, SlotId(0))] };
            let op = DeltaNet {
                spans: &[Span { state, ..Span::alone(position..position + 1) }],
                shape,
                qkvz: &[if position == 0 { 1.0 } else { 0.0 }; 128],
                gates: &[0.0; 2],
                convolution: &[1.0; 96 * TAPS],
                a_log: &[0.0],
                dt_bias: &[0.0],
                norm: RmsNorm { gains: &[1.0; 32], epsilon: 1e-6 },
            };
            op.run(Portable::<8>, &mut pool, &slots, &mut [0.0; 32]);
            // SAFETY: the number is in the slot, and there is one thread.
            let number = unsafe { *slots.locate(SlotId(0), 0, PAST * shape.channels(), 1) };
            assert!(number.is_normal(), "{number} after position {position}");
            assert!(position < 100 || number < 1e-15, "{number} has not decayed");
        }
    }
}
