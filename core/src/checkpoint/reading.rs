//! One stored tensor's share of a weight, and its way from the file in slabs.

use std::ops::Range;

use super::order::Order;
use super::packed::compressed::transposed;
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
    /// Stored `[input][output]`.
    Transposed(Tensor, Float),
    Packed(Box<Packed>),
    /// Made up from this seed.
    Random(Format, u64),
}

impl Stored {
    pub fn format(&self) -> Format {
        match self {
            Self::Dense(_, float) | Self::Transposed(_, float) => Format::Dense(*float),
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
    /// If its inputs are sorted, with the weight's input that they start at.
    pub order: Option<(Order, usize)>,
}

impl Reading {
    /// Groups are cut down until the inputs that are taken start and end between two.
    pub fn format(&self) -> Format {
        let Format::Quantized(Grouping { bits, group }) = self.stored.format() else { return self.stored.format() };
        let cut = gcd(gcd(group, self.inputs.start), self.inputs.end);
        Format::Quantized(Grouping { bits, group: self.order.as_ref().map_or(cut, |(order, _)| order.group) })
    }

    pub fn tensors(&self) -> Vec<&Tensor> {
        match &self.stored {
            Stored::Dense(tensor, _) | Stored::Transposed(tensor, _) => vec![tensor],
            Stored::Packed(layer) => layer.tensors().collect(),
            Stored::Random(..) => Vec::new(),
        }
    }

    pub async fn stream(&self, source: &dyn Source, mut deliver: impl AsyncFnMut(Slab) -> Result<()>) -> Result<()> {
        match (&self.stored, &self.order) {
            (Stored::Packed(layer), Some(order)) => return self.stream_sorted(layer, order, source, deliver).await,
            (Stored::Transposed(tensor, float), _) => {
                let (outputs, inputs) = (self.outputs(), 0..self.inputs.len());
                let stored = tensor.read_floats(source, self.inputs.clone(), outputs.clone()).await?.to_f32();
                let data = SlabData::Dense(Floats::from_f32(*float, &transposed(&stored, outputs.len())));
                return self.place(Slab { outputs, inputs, data }, &mut deliver).await;
            }
            _ => {}
        }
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
            self.place(slab, &mut deliver).await?;
        }
        Ok(())
    }

    /// Any sorted input may come from anywhere, so the levels are read whole.
    async fn stream_sorted(
        &self,
        layer: &Packed,
        (order, start): &(Order, usize),
        source: &dyn Source,
        mut deliver: impl AsyncFnMut(Slab) -> Result<()>,
    ) -> Result<()> {
        let (outputs, first) = (self.outputs(), self.inputs.start / 8 * 8);
        let stored = layer.read_unordered(source, outputs.clone(), first..self.inputs.end, order.stored_groups).await?;
        for places in pieces(0..order.len(), whole_words(order.group), outputs.len()) {
            let (inputs, data) =
                (start + places.start..start + places.end, SlabData::Quantized(order.apply(&stored, first, places)));
            self.place(Slab { outputs: outputs.clone(), inputs, data }, &mut deliver).await?;
        }
        Ok(())
    }

    /// The stored outputs that are read.
    fn outputs(&self) -> Range<usize> {
        let Range { start, end } = cover(self.runs.iter().map(|(run, _)| run));
        start / self.unit() * self.unit()..end.next_multiple_of(self.unit()).min(self.stored_outputs)
    }

    fn unit(&self) -> usize {
        if matches!(self.stored, Stored::Packed(_)) { OUTPUT_UNIT } else { 1 }
    }

    /// Cuts along the dimension that is contiguous in the file.
    fn rectangles(&self) -> Vec<(Range<usize>, Range<usize>)> {
        let outputs = self.outputs();
        match self.format() {
            Format::Quantized(grouping) if !matches!(&self.stored, Stored::Packed(layer) if layer.is_by_output()) => {
                let inputs = pieces(self.inputs.clone(), whole_words(grouping.group), outputs.len());
                inputs.map(|inputs| (outputs.clone(), inputs)).collect()
            }
            _ => {
                pieces(outputs, self.unit(), self.inputs.len()).map(|outputs| (outputs, self.inputs.clone())).collect()
            }
        }
    }

    /// Delivers a slab of stored outputs under the weight's numbering.
    async fn place(&self, slab: Slab, deliver: &mut impl AsyncFnMut(Slab) -> Result<()>) -> Result<()> {
        let shared = self.runs.iter().filter_map(|(run, place)| {
            let stored = run.start.max(slab.outputs.start)..run.end.min(slab.outputs.end);
            (!stored.is_empty()).then(|| (place + stored.start - run.start..place + stored.end - run.start, stored))
        });
        for (outputs, stored) in Vec::from_iter(shared) {
            if stored == slab.outputs {
                return deliver(Slab { outputs, ..slab }).await;
            }
            deliver(Slab { outputs, ..slab.crop(&stored) }).await?;
        }
        Ok(())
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

/// Cuts one side of a matrix, in whole units, so that each piece times `across` is about a slab.
fn pieces(whole: Range<usize>, unit: usize, across: usize) -> impl Iterator<Item = Range<usize>> {
    let (stride, end) = ((SLAB_WEIGHTS / across / unit).max(1) * unit, whole.end);
    whole.step_by(stride).map(move |start| start..end.min(start + stride))
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// The fewest whole groups that fill whole words, in inputs.
fn whole_words(group: usize) -> usize {
    group << 3u32.saturating_sub(group.trailing_zeros())
}
