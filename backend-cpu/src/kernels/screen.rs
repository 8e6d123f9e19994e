//! The screened output head. In a small model the 16-bit head is most of the bytes that a token reads, yet greedy and
//! top-k sampling need only its few best logits.
//!
//! A 4-bit copy scores the whole vocabulary. Each score plus a margin for its rounding error is an upper bound on the
//! true logit. Every token whose bound reaches the shortlist is rescored from the original weights, by the full head's
//! own kernel, so sampling sees exactly the full head's numbers.

use half::f16;
use halfbyte_core::sampling::{self, Candidate, RowSampling};
use halfbyte_core::weights::{Bits, Format, Grouping, Role, WeightSpec};
use halfbyte_core::{Result, TokenId};

use super::dense::{Dense, TILE_OUTPUTS};
use super::math::{load_some, sum_of_squares};
use super::panels::{Blocking, KBlock, Layout, MAX_K_BLOCK, Panels};
use crate::isa::Isa;
use crate::memory::Arena;
use crate::pool::{Disjoint, Pool};

/// The longest shortlist that is screened. Beyond it, rescoring eats the saving.
pub const MAX_SHORTLIST: usize = 64;

/// The margin, in standard deviations of a score's error. Rounding errors are spread evenly over a step, so their
/// weighted sum has a deviation of at most `step × ‖row‖ / √12` and tails no heavier than a Gaussian's.
const MARGIN_DEVIATIONS: f32 = 6.0;

pub struct Screen {
    pub copy: Panels,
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

    pub fn new(arena: &mut Arena, spec: &WeightSpec, layout: Layout) -> Result<Self> {
        Ok(Self { copy: Panels::new(arena, spec, layout)?, steps: vec![0.0; layout.columns.panels() * layout.width] })
    }

    /// Quantizes the head's rows for `tokens` into the copy.
    pub fn update<I: Isa>(&mut self, isa: I, pool: &mut Pool, head: &Dense, tokens: std::ops::Range<usize>) {
        let layout = self.copy.layout;
        let panels = layout.columns.panels_of(&tokens);
        let steps = Disjoint::new(&mut self.steps);
        let bytes = &mut self.copy.bytes[panels.start * layout.panel_bytes()..panels.end * layout.panel_bytes()];
        pool.run_chunks(bytes, layout.panel_bytes(), 2, |index, panel| {
            let first_token = (panels.start + index) * layout.width;
            // SAFETY: each panel's index comes up once.
            let steps = unsafe { steps.part(first_token, layout.width) };
            let mut row = vec![0.0; head.spec.inputs];
            for (lane, step) in steps.iter_mut().enumerate() {
                if !tokens.contains(&(first_token + lane)) {
                    continue;
                }
                head.read_row(isa, first_token + lane, &mut row);
                isa.enter(
                    #[inline(always)]
                    || {
                        let Blocking { length, .. } = layout.blocking;
                        for (k_block, weights) in row.chunks_exact(length).enumerate() {
                            *step = step.max(quantize_k_block(isa, weights, layout.k_block(panel, k_block), lane));
                        }
                    },
                );
            }
        });
    }

    /// Samples for one padded `row`, given the copy's `scores` for it, which it overwrites.
    pub fn sample<I: Isa>(
        &self,
        isa: I,
        head: &Dense,
        row: &[f32],
        scores: &mut [f32],
        sampling: &RowSampling,
    ) -> Option<TokenId> {
        let finite = isa.enter(
            #[inline(always)]
            || {
                let margin = MARGIN_DEVIATIONS * (sum_of_squares(isa, row) / 12.0).sqrt();
                let mut finite = true;
                for (score, step) in scores.iter_mut().zip(&self.steps) {
                    *score += margin * step;
                    finite &= score.is_finite();
                }
                finite
            },
        );
        if !finite {
            return None;
        }
        sampling.adjust(scores);
        let rescore = |candidates: &mut [Candidate]| {
            for tile in candidates.chunks_mut(TILE_OUTPUTS) {
                let tokens = std::array::from_fn(|index| tile[index.min(tile.len() - 1)].token.index());
                for (candidate, logit) in tile.iter_mut().zip(head.score(isa, tokens, row)) {
                    candidate.logit = sampling.penalized(candidate.token, logit);
                }
            }
        };

        // The highest bounds give a full shortlist of true logits. Only a bound above its worst can change it.
        let mut shortlist = sampling::best(scores, sampling.shortlist()?);
        rescore(&mut shortlist);
        for candidate in &shortlist {
            scores[candidate.token.index()] = f32::NEG_INFINITY;
        }
        let worst = shortlist.iter().map(|candidate| candidate.logit).reduce(f32::min)?;
        let mut contenders: Vec<Candidate> = sampling::above(scores, worst).collect();
        rescore(&mut contenders);
        shortlist.append(&mut contenders);
        sampling.sample_among(shortlist)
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
