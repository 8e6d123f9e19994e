//! The head's int4 copy, for [the screen](halfbyte_core::screen). It has the layout and the matmul of any int4 weight.

use half::f16;
use halfbyte_core::Result;
use halfbyte_core::screen::{Query, Standardizer};
use halfbyte_core::weights::{Bits, Format, Grouping, Role, WeightSpec};

use super::activations::ByteRows;
use super::dense::Dense;
use super::math::load_some;
use super::matmul::{Epilogue, Grouped};
use super::panels::{KBlock, Layout, MAX_K_BLOCK, Panels};
use crate::isa::Isa;
use crate::memory::Arena;
use crate::pool::{Disjoint, Pool};

pub struct Screen {
    standardizer: Standardizer,
    copy: Panels,
    /// Each token's largest quantization step, padded to whole panels.
    steps: Vec<f32>,
}

impl Screen {
    /// The copy's layout, if this weight is a dense head whose width needs no padding.
    pub fn layout<I: Isa>(spec: &WeightSpec) -> Option<Layout> {
        let layout = Layout::new::<I>(spec, Grouping { bits: Bits::Four, group: spec.inputs });
        let is_dense_head = spec.role == Role::Head && matches!(spec.format, Format::Dense(_));
        let is_unpadded = layout.blocking.length == layout.blocking.padded;
        (is_dense_head && is_unpadded).then_some(layout)
    }

    /// Quantizes a head that has all its weights.
    pub fn new<I: Isa>(isa: I, pool: &mut Pool, arena: &mut Arena, head: &Dense, layout: Layout) -> Result<Self> {
        let WeightSpec { outputs: vocabulary, inputs: width, .. } = head.spec;
        let standardizer = Standardizer::fit(vocabulary, width, &|token, row| head.read_row(isa, token, row));
        let mut copy = Panels::new(arena, &head.spec, layout)?;
        let mut steps = vec![0f32; layout.columns.panels() * layout.width];
        let shared_steps = Disjoint::new(&mut steps);
        pool.run_chunks(&mut copy.bytes, layout.panel_bytes(), 2, |index, panel| {
            let first_token = index * layout.width;
            // SAFETY: each panel's index comes up once.
            let steps = unsafe { shared_steps.part(first_token, layout.width) };
            let mut row = vec![0.0; width];
            for (lane, step) in steps.iter_mut().enumerate().take(vocabulary - first_token) {
                head.read_row(isa, first_token + lane, &mut row);
                isa.enter(
                    #[inline(always)]
                    || {
                        standardizer.standardize(&mut row);
                        for (k_block, weights) in row.chunks_exact(layout.blocking.length).enumerate() {
                            *step = step.max(quantize_k_block(isa, weights, layout.k_block(panel, k_block), lane));
                        }
                    },
                );
            }
        });
        Ok(Self { standardizer, copy, steps })
    }

    pub fn query(&self, hidden: &[f32]) -> Query {
        self.standardizer.query(hidden)
    }

    /// Scores the vocabulary for each query. `bytes` is scratch.
    pub fn score<I: Isa>(&self, isa: I, pool: &mut Pool, bytes: &mut ByteRows, queries: &[Query], scores: &mut [f32]) {
        let inputs = Vec::from_iter(queries.iter().map(|query| &query.input[..]));
        bytes.fill(isa, pool, &inputs, self.copy.layout.blocking);
        self.copy.matmul(isa, pool, bytes, &Grouped::plain(&self.copy.spec, queries.len()), Epilogue::store(scores));
    }

    /// Raises one query's scores to ceilings.
    pub fn raise<I: Isa>(&self, isa: I, query: &Query, scores: &mut [f32]) {
        isa.enter(
            #[inline(always)]
            || query.raise(scores, &self.steps),
        );
    }
}

/// Quantizes one token's weights into one lane of a k-block, and returns the step.
#[inline(always)]
fn quantize_k_block<I: Isa>(isa: I, weights: &[f32], k_block: KBlock, lane: usize) -> f32 {
    let mut high = isa.splat(0.0);
    let mut low = isa.splat(0.0);
    for weights in weights.chunks_exact(I::LANES) {
        let values = load_some(isa, weights);
        high = isa.max(high, values);
        low = isa.min(low, values);
    }
    let above = isa.reduce_max(high);
    let below = isa.reduce_max(isa.mul(low, isa.splat(-1.0)));
    // The scale is one f16 up from the nearest, so that the levels always span the range and none is clipped.
    let scale = f16::from_bits((f16::from_f32((above + below) / 15.0).to_bits() & 0x7FFF) + 1);
    let step = scale.to_f32();
    let zero = (below / step + 0.5) as u8;
    k_block.scales[lane] = scale;
    k_block.zeros[lane] = zero;

    let mut levels = [0u8; MAX_K_BLOCK];
    for (weights, levels) in weights.chunks_exact(I::LANES).zip(levels.chunks_exact_mut(I::LANES)) {
        let scaled = isa.mul_add(load_some(isa, weights), isa.splat(step.recip()), isa.splat(zero.into()));
        let clamped = isa.min(isa.splat(15.0), isa.max(isa.splat(0.0), scaled));
        // SAFETY: the chunk has `LANES` bytes.
        unsafe { isa.store_bytes(levels.as_mut_ptr().cast(), isa.round(clamped)) };
    }
    for (&eight, words) in levels.as_chunks().0.iter().zip(k_block.words.chunks_exact_mut(2 * I::LANES)) {
        // Levels 0 to 3 stay in the low nibbles, and 4 to 7 move into the high ones.
        let eight = u64::from_le_bytes(eight);
        words[lane] = (eight | eight >> 28) as u32;
    }
    step
}
