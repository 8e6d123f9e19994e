//! One stored tensor's share of a weight, and its way from the file in slabs.

use std::ops::Range;

use super::packed::{OUTPUT_UNIT, Packed};
use super::{Source, Tensor};
use crate::Result;
use crate::random::Random;
use crate::weights::{Float, Floats, Format, Grouping, Quantized, Slab, SlabData};

/// Weights in a slab, unless one row or one row of groups is larger. Small enough to stay in a CPU's cache.
const SLAB_WEIGHTS: usize = 1 << 20;

#[derive(Clone, Debug)]
pub(super) enum Stored {
    Dense(Tensor, Float),
    Packed(Box<Packed>),
    /// Made up from this seed.
    Random(Format, u64),
}

impl Stored {
    pub fn format(&self) -> Format {
        match self {
            Self::Dense(_, float) => Format::Dense(*float),
            Self::Packed(layer) => Format::Quantized(layer.grouping),
            Self::Random(format, _) => *format,
        }
    }
}

/// A rectangle of a tensor. All of it is used, and it is read once, in the file's order.
#[derive(Debug)]
pub(super) struct Reading {
    pub stored: Stored,
    pub stored_outputs: usize,
    /// Stored outputs, each run with the weight's output that it starts at.
    pub runs: Vec<(Range<usize>, usize)>,
    pub inputs: Range<usize>,
}

impl Reading {
    /// Groups are cut down until the inputs that are taken start and end between two.
    pub fn format(&self) -> Format {
        let Format::Quantized(Grouping { bits, group }) = self.stored.format() else { return self.stored.format() };
        Format::Quantized(Grouping { bits, group: gcd(gcd(group, self.inputs.start), self.inputs.end) })
    }

    pub fn tensors(&self) -> Vec<&Tensor> {
        match &self.stored {
            Stored::Dense(tensor, _) => vec![tensor],
            Stored::Packed(layer) => layer.tensors().collect(),
            Stored::Random(..) => Vec::new(),
        }
    }

    pub async fn stream(&self, source: &dyn Source, mut deliver: impl AsyncFnMut(Slab) -> Result<()>) -> Result<()> {
        let mut random = Random::new(if let Stored::Random(_, seed) = self.stored { seed } else { 0 });
        for (outputs, inputs) in self.rectangles() {
            let data = match (&self.stored, self.format()) {
                (Stored::Dense(tensor, _), _) => {
                    SlabData::Dense(tensor.read_floats(source, outputs.clone(), inputs.clone()).await?)
                }
                (Stored::Packed(layer), Format::Quantized(Grouping { group, .. })) => {
                    SlabData::Quantized(layer.read(source, outputs.clone(), inputs.clone(), group).await?)
                }
                (_, format) => self.make_up(format, outputs.len(), inputs.len(), &mut random),
            };
            let slab = Slab { outputs, inputs: inputs.start - self.inputs.start..inputs.end - self.inputs.start, data };
            for placed in self.place(slab) {
                deliver(placed).await?;
            }
        }
        Ok(())
    }

    /// Cuts along the dimension that is contiguous in the file.
    fn rectangles(&self) -> Vec<(Range<usize>, Range<usize>)> {
        let unit = if matches!(self.stored, Stored::Packed(_)) { OUTPUT_UNIT } else { 1 };
        let Range { start, end } = cover(self.runs.iter().map(|(run, _)| run));
        let outputs = start / unit * unit..end.next_multiple_of(unit).min(self.stored_outputs);
        let pieces = |whole: Range<usize>, unit: usize, across: usize| {
            let (stride, end) = ((SLAB_WEIGHTS / across / unit).max(1) * unit, whole.end);
            whole.step_by(stride).map(move |start| start..end.min(start + stride))
        };
        match self.format() {
            Format::Quantized(grouping) if !matches!(&self.stored, Stored::Packed(layer) if layer.is_by_output()) => {
                let inputs = pieces(self.inputs.clone(), whole_words(grouping.group), outputs.len());
                inputs.map(|inputs| (outputs.clone(), inputs)).collect()
            }
            _ => pieces(outputs, unit, self.inputs.len()).map(|outputs| (outputs, self.inputs.clone())).collect(),
        }
    }

    /// Gives a slab of stored outputs the weight's numbering.
    fn place(&self, slab: Slab) -> Vec<Slab> {
        let shared = self.runs.iter().filter_map(|(run, place)| {
            let stored = run.start.max(slab.outputs.start)..run.end.min(slab.outputs.end);
            (!stored.is_empty()).then(|| (place + stored.start - run.start..place + stored.end - run.start, stored))
        });
        match &Vec::from_iter(shared)[..] {
            [(outputs, stored)] if *stored == slab.outputs => vec![Slab { outputs: outputs.clone(), ..slab }],
            shared => {
                shared.iter().map(|(outputs, stored)| Slab { outputs: outputs.clone(), ..slab.crop(stored) }).collect()
            }
        }
    }

    fn make_up(&self, format: Format, outputs: usize, inputs: usize, random: &mut Random) -> SlabData {
        // Sized so that activations neither vanish nor overflow from layer to layer.
        let magnitude = (self.inputs.len() as f32).sqrt().recip();
        match format {
            Format::Dense(float) => {
                let numbers: Vec<f32> = (0..outputs * inputs).map(|_| random.between(-magnitude, magnitude)).collect();
                SlabData::Dense(Floats::from_f32(float, &numbers))
            }
            Format::Quantized(grouping) => {
                SlabData::Quantized(Quantized::random(grouping, outputs, inputs, magnitude, random))
            }
        }
    }
}

/// The shortest range that holds all of `ranges`.
pub(super) fn cover<'a>(ranges: impl Iterator<Item = &'a Range<usize>>) -> Range<usize> {
    ranges.cloned().reduce(|all, range| all.start.min(range.start)..all.end.max(range.end)).unwrap_or_default()
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// The fewest whole groups that fill whole words, in inputs.
fn whole_words(group: usize) -> usize {
    group << 3u32.saturating_sub(group.trailing_zeros())
}
