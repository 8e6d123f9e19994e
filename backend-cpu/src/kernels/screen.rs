//! The screened output head. In a small model the 16-bit head is most of the bytes that a token reads, yet greedy and
//! top-k choices need only its few best logits.
//!
//! A 4-bit copy scores the whole vocabulary. Each score plus a margin for its rounding error is a ceiling on the true
//! logit. Every token whose ceiling reaches the shortlist is rescored from the original weights, by the full head's
//! own kernel, so the choice is made on exactly the full head's numbers.

use half::f16;
use halfbyte_core::sampling::{self, Candidate, RowSampling};
use halfbyte_core::weights::{Bits, Format, Grouping, Role, WeightSpec};
use halfbyte_core::{Result, TokenId};

use super::dense::{Dense, TILE_OUTPUTS};
use super::math::{load_some, sum_of_squares};
use super::panels::{Block, Blocking, Layout, MAX_BLOCK, Panels};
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
    /// Each token's largest rounding step, padded to whole panels.
    steps: Vec<f32>,
}

impl Screen {
    /// The copy's layout, if this weight is a dense head whose width needs no padding.
    pub fn layout<I: Isa>(spec: &WeightSpec) -> Option<Layout> {
        let layout = Layout::new::<I>(spec, Grouping { bits: Bits::Four, group: spec.inputs });
        let dense_head = spec.role == Role::Head && matches!(spec.format, Format::Dense(_));
        (dense_head && layout.blocking.length == layout.blocking.padded).then_some(layout)
    }

    pub fn new(arena: &mut Arena, spec: &WeightSpec, layout: Layout) -> Result<Self> {
        Ok(Self { copy: Panels::new(arena, spec, layout)?, steps: vec![0.0; layout.columns.panels() * layout.width] })
    }

    /// Rounds the head's rows for `tokens` into the copy.
    pub fn update<I: Isa>(&mut self, isa: I, pool: &mut Pool, head: &Dense, tokens: std::ops::Range<usize>) {
        let layout = self.copy.layout;
        let (panels, steps) = (layout.columns.panels_of(&tokens), Disjoint::new(&mut self.steps));
        let bytes = &mut self.copy.bytes[panels.start * layout.panel_bytes()..panels.end * layout.panel_bytes()];
        pool.run_chunks(bytes, layout.panel_bytes(), 2, |index, panel| {
            let first = (panels.start + index) * layout.width;
            // SAFETY: each panel's index comes up once.
            let steps = unsafe { steps.part(first, layout.width) };
            let mut row = vec![0.0; head.spec.inputs];
            for (lane, step) in steps.iter_mut().enumerate().filter(|(lane, _)| tokens.contains(&(first + lane))) {
                head.read_row(isa, first + lane, &mut row);
                isa.enter(
                    #[inline(always)]
                    || {
                        let Blocking { length, .. } = layout.blocking;
                        for (block, weights) in row.chunks_exact(length).enumerate() {
                            *step = step.max(round_block(isa, weights, layout.block(panel, block), lane));
                        }
                    },
                );
            }
        });
    }

    /// Chooses for one padded `row`, given the copy's `scores` for it, which it overwrites.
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
            for four in candidates.chunks_mut(TILE_OUTPUTS) {
                let tokens = std::array::from_fn(|index| four[index.min(four.len() - 1)].token.index());
                for (candidate, logit) in four.iter_mut().zip(head.score(isa, tokens, row)) {
                    candidate.logit = sampling.penalized(candidate.token, logit);
                }
            }
        };

        // The highest ceilings give a full shortlist of true logits. Only a ceiling above its worst can change it.
        let mut shortlist = sampling::best(scores, sampling.shortlist()?);
        rescore(&mut shortlist);
        shortlist.iter().for_each(|candidate| scores[candidate.token.index()] = f32::NEG_INFINITY);
        let worst = shortlist.iter().map(|candidate| candidate.logit).reduce(f32::min)?;
        let mut rivals: Vec<Candidate> = sampling::above(scores, worst).collect();
        rescore(&mut rivals);
        shortlist.append(&mut rivals);
        sampling.sample_among(shortlist)
    }
}

/// Rounds one token's weights into one lane of a block, and returns the step.
#[inline(always)]
fn round_block<I: Isa>(isa: I, weights: &[f32], block: Block, lane: usize) -> f32 {
    let (mut high, mut low) = (isa.splat(0.0), isa.splat(0.0));
    for weights in weights.chunks_exact(I::LANES) {
        let values = load_some(isa, weights);
        (high, low) = (isa.max(high, values), isa.min(low, values));
    }
    let (above, below) = (isa.reduce_max(high), isa.reduce_max(isa.mul(low, isa.splat(-1.0))));
    // One f16 up from the nearest, so that the levels always span the range and none is clipped.
    let scale = f16::from_bits((f16::from_f32((above + below) / 15.0).to_bits() & 0x7FFF) + 1);
    let step = scale.to_f32();
    let zero = (below / step + 0.5) as u8;
    (block.scales[lane], block.zeros[lane]) = (scale, zero);

    let mut levels = [0u8; MAX_BLOCK];
    for (weights, levels) in weights.chunks_exact(I::LANES).zip(levels.chunks_exact_mut(I::LANES)) {
        let scaled = isa.mul_add(load_some(isa, weights), isa.splat(step.recip()), isa.splat(zero.into()));
        let clamped = isa.min(isa.splat(15.0), isa.max(isa.splat(0.0), scaled));
        // SAFETY: the chunk has `LANES` bytes.
        unsafe { isa.store_bytes(levels.as_mut_ptr().cast(), isa.round(clamped)) };
    }
    for (&eight, words) in levels.as_chunks().0.iter().zip(block.words.chunks_exact_mut(2 * I::LANES)) {
        let eight = u64::from_le_bytes(eight);
        words[lane] = (eight | eight >> 28) as u32;
    }
    step
}
