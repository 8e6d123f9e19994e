//! The layout of quantized weights, and packing into it.
//!
//! Lanes are outputs, so a dot product needs no sum across lanes and a group's scales apply as one vector.
//! A panel is its k-blocks in a row, and panels follow each other: decode reads one sequential stream.
//!
//! ```text
//! k-block = scales: [f16; W]   zeros: [u8; W]   words: [[u32; W]; padded / per_word]     W = 2 × LANES outputs
//! ```
//!
//! An 8-bit word holds inputs 0 to 3. A 4-bit word holds inputs 0 to 3 in its low nibbles and 4 to 7 in its high ones.

use half::f16;
use halfbyte_core::Result;
use halfbyte_core::weights::{Bits, Grouping, Quantized, Slab, WeightSpec};

use super::matmul::Columns;
use crate::isa::Isa;
use crate::memory::{Arena, Buffer};
use crate::pool::Pool;

/// Inputs in one run of the inner loop.
pub const RUN: usize = 32;
/// The most inputs that share an activation scale. More would lose accuracy, fewer would add rescaling.
pub const MAX_K_BLOCK: usize = 128;

/// How inputs are cut into k-blocks, none of which crosses a quantization group.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Blocking {
    pub k_blocks: usize,
    /// The inputs in a k-block.
    pub length: usize,
    /// `length`, rounded up to whole runs. The extra activations are zero.
    pub padded: usize,
}

impl Blocking {
    /// Takes the longest k-block that divides the group, preferring one that needs no padding.
    pub fn new(inputs: usize, group: usize) -> Self {
        let divisors = (1..=MAX_K_BLOCK).filter(|&length| group.is_multiple_of(length));
        let length = divisors.max_by_key(|&length| (length.is_multiple_of(RUN), length)).unwrap_or(1);
        Self { k_blocks: inputs / length, length, padded: length.next_multiple_of(RUN) }
    }
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub bits: Bits,
    pub blocking: Blocking,
    pub columns: Columns,
    /// Outputs in a panel.
    pub width: usize,
}

impl Layout {
    pub fn new<I: Isa>(spec: &WeightSpec, Grouping { bits, group }: Grouping) -> Self {
        Self {
            bits,
            blocking: Blocking::new(spec.inputs, group),
            columns: Columns::new::<I>(spec),
            width: 2 * I::LANES,
        }
    }

    #[inline(always)]
    pub fn k_block_bytes(&self) -> usize {
        self.width * (3 + self.blocking.padded * self.bits.count() / 8)
    }

    #[inline(always)]
    pub fn panel_bytes(&self) -> usize {
        self.blocking.k_blocks * self.k_block_bytes()
    }

    pub fn bytes(&self) -> usize {
        self.columns.panels() * self.panel_bytes()
    }

    /// The parts of one k-block of a panel.
    #[inline(always)]
    pub fn k_block<'a>(&self, panel: &'a mut [u8], k_block: usize) -> KBlock<'a> {
        let (scales, rest) =
            panel[k_block * self.k_block_bytes()..][..self.k_block_bytes()].split_at_mut(2 * self.width);
        let (zeros, words) = rest.split_at_mut(self.width);
        KBlock { scales: bytemuck::cast_slice_mut(scales), zeros, words: bytemuck::cast_slice_mut(words) }
    }
}

pub struct KBlock<'a> {
    pub scales: &'a mut [f16],
    pub zeros: &'a mut [u8],
    pub words: &'a mut [u32],
}

/// A quantized matrix.
pub struct Panels {
    pub spec: WeightSpec,
    pub layout: Layout,
    pub(super) bytes: Buffer,
}

impl Panels {
    pub fn new(arena: &mut Arena, spec: &WeightSpec, layout: Layout) -> Result<Self> {
        Ok(Self { spec: *spec, layout, bytes: arena.allocate(layout.bytes())? })
    }

    pub fn pack<I: Isa>(&mut self, isa: I, pool: &mut Pool, slab: &Slab, source: &Quantized) {
        let layout = self.layout;
        let length = layout.blocking.length;
        let panels = layout.columns.panels_of(&slab.outputs);
        let bytes = &mut self.bytes[panels.start * layout.panel_bytes()..panels.end * layout.panel_bytes()];
        pool.run_chunks(bytes, layout.panel_bytes(), 4, |index, panel| {
            for half in 0..2 {
                let held = layout.columns.outputs(panels.start + index, half);
                let outputs = held.start.max(slab.outputs.start)..held.end.min(slab.outputs.end);
                if outputs.is_empty() {
                    continue;
                }
                for input in slab.inputs.clone().step_by(length) {
                    let lanes = LaneRange {
                        lane: half * I::LANES + outputs.start - held.start,
                        output: outputs.start - slab.outputs.start,
                        count: outputs.len(),
                        input: input - slab.inputs.start,
                    };
                    let k_block = layout.k_block(panel, input / length);
                    isa.enter(
                        #[inline(always)]
                        || match lanes.count == I::LANES {
                            // The same call with a constant count, which turns its loops into single vector operations.
                            true => LaneRange { count: I::LANES, ..lanes }.copy(&layout, source, k_block),
                            false => lanes.copy(&layout, source, k_block),
                        },
                    );
                }
            }
        });
    }
}

/// `count` lanes of a k-block, from `lane`, and where their weights start in a slab.
#[derive(Clone, Copy)]
struct LaneRange {
    lane: usize,
    count: usize,
    output: usize,
    input: usize,
}

impl LaneRange {
    #[inline(always)]
    fn copy(self, layout: &Layout, source: &Quantized, k_block: KBlock) {
        let Self { lane, count, output, input } = self;
        let bits = layout.bits;
        let length = layout.blocking.length;
        let group = input / source.grouping.group * source.outputs + output;
        k_block.scales[lane..][..count].copy_from_slice(&source.scales[group..][..count]);
        k_block.zeros[lane..][..count].copy_from_slice(&source.zeros[group..][..count]);

        let per_word = bits.per_word();
        let is_word_aligned = length.is_multiple_of(per_word);
        let first_word = input / per_word;
        for (index, words) in k_block.words.chunks_exact_mut(layout.width).take(length.div_ceil(per_word)).enumerate() {
            let words = &mut words[lane..][..count];
            if is_word_aligned {
                words.copy_from_slice(&source.words[(first_word + index) * source.outputs + output..][..count]);
            } else {
                let inputs = input + index * per_word..input + length.min((index + 1) * per_word);
                for (word, output) in words.iter_mut().zip(output..) {
                    *word =
                        inputs.clone().rev().fold(0, |word, input| word << bits.count() | source.level(output, input));
                }
            }
            if bits == Bits::Four {
                for word in words {
                    *word = interleave_halves(*word);
                }
            }
        }
    }
}

/// Reorders nibbles 0 1 2 3 4 5 6 7 as 0 4 1 5 2 6 3 7.
#[inline(always)]
fn interleave_halves(word: u32) -> u32 {
    let bytes = (word ^ (word >> 8)) & 0x0000_FF00;
    let word = word ^ bytes ^ (bytes << 8);
    let nibbles = (word ^ (word >> 4)) & 0x00F0_00F0;
    word ^ nibbles ^ (nibbles << 4)
}
