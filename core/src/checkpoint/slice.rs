//! The part of one stored tensor that a weight takes, streamed from its file in slabs.

use std::ops::Range;

use super::act_order::ActOrder;
use super::matrix::{gcd, transposed};
use super::packed::{OUTPUT_ALIGNMENT, Packed};
use super::{Source, Tensor};
use crate::Result;
use crate::random::Random;
use crate::weights::{Float, Floats, Format, Grouping, Quantized, Slab, SlabData};

/// Weights in a slab, unless one row or one row of groups is larger. Small enough to stay in a CPU's cache.
const SLAB_WEIGHTS: usize = 1 << 20;

/// What a quantized table is expanded to, as it is by the tools that write one.
pub(super) const DEQUANTIZED: Float = Float::F16;

#[derive(Clone, Debug)]
pub(super) enum Stored {
    Dense(Tensor, Float),
    /// Stored `[input][output]`.
    Transposed(Tensor, Float),
    Packed(Box<Packed>),
    /// Packed in groups of outputs, which no kernel reads, so it is dequantized.
    PackedTransposed(Box<Packed>),
    /// Random weights from this seed.
    Random(Format, u64),
}

impl Stored {
    pub fn layer_mut(&mut self) -> Option<&mut Packed> {
        if let Self::Packed(layer) | Self::PackedTransposed(layer) = self { Some(layer) } else { None }
    }

    pub fn format(&self) -> Format {
        match self {
            Self::Dense(_, float) | Self::Transposed(_, float) => Format::Dense(*float),
            Self::Packed(layer) => Format::Quantized(layer.grouping),
            Self::PackedTransposed(_) => Format::Dense(DEQUANTIZED),
            Self::Random(format, _) => *format,
        }
    }
}

/// A rectangle of a tensor. All of it is used, and it is read once, in the file's order.
#[derive(Debug)]
pub(super) struct TensorSlice {
    pub stored: Stored,
    pub stored_outputs: usize,
    pub runs: Vec<OutputRun>,
    pub inputs: Range<usize>,
    pub sorted: Option<SortedInputs>,
}

/// Consecutive stored outputs, and where they go.
#[derive(Clone, Debug)]
pub(super) struct OutputRun {
    pub stored: Range<usize>,
    /// The weight's output that the run starts at.
    pub first_output: usize,
}

/// The act-order of a slice's inputs, and where they go.
#[derive(Clone, Debug)]
pub(super) struct SortedInputs {
    pub order: ActOrder,
    /// The weight's input that the sorted inputs start at.
    pub first_input: usize,
}

impl TensorSlice {
    /// The slabs' format. Groups are cut down until the slice's inputs start and end on a group's boundary.
    pub fn format(&self) -> Format {
        let Format::Quantized(Grouping { bits, group }) = self.stored.format() else { return self.stored.format() };
        let aligned_group = gcd(gcd(group, self.inputs.start), self.inputs.end);
        Format::Quantized(Grouping {
            bits,
            group: self.sorted.as_ref().map_or(aligned_group, |sorted| sorted.order.group),
        })
    }

    pub fn tensors(&self) -> Vec<&Tensor> {
        match &self.stored {
            Stored::Dense(tensor, _) | Stored::Transposed(tensor, _) => vec![tensor],
            Stored::Packed(layer) | Stored::PackedTransposed(layer) => layer.tensors().collect(),
            Stored::Random(..) => Vec::new(),
        }
    }

    pub async fn stream(&self, source: &dyn Source, mut on_slab: impl AsyncFnMut(Slab) -> Result<()>) -> Result<()> {
        match (&self.stored, &self.sorted) {
            (Stored::Packed(layer), Some(sorted)) => return self.stream_sorted(layer, sorted, source, on_slab).await,
            (Stored::Transposed(tensor, float), _) => {
                let outputs = self.outputs();
                let inputs = 0..self.inputs.len();
                let stored = tensor.read_floats(source, self.inputs.clone(), outputs.clone()).await?.to_f32();
                let data = SlabData::Dense(Floats::from_f32(*float, &transposed(&stored, outputs.len())));
                return self.emit(Slab { outputs, inputs, data }, &mut on_slab).await;
            }
            _ => {}
        }
        let mut random = Random::new(if let Stored::Random(_, seed) = self.stored { seed } else { 0 });
        for (outputs, inputs) in self.slab_bounds() {
            let data = match (&self.stored, self.format()) {
                (Stored::Dense(tensor, _), _) => {
                    SlabData::Dense(tensor.read_floats(source, outputs.clone(), inputs.clone()).await?)
                }
                (Stored::Packed(layer), Format::Quantized(Grouping { group, .. })) => {
                    SlabData::Quantized(layer.read(source, outputs.clone(), inputs.clone(), group).await?)
                }
                (Stored::PackedTransposed(layer), _) => {
                    let data = layer.read(source, inputs.clone(), outputs.clone(), layer.grouping.group).await?;
                    let stored =
                        Slab { outputs: inputs.clone(), inputs: outputs.clone(), data: SlabData::Quantized(data) };
                    SlabData::Dense(Floats::from_f32(DEQUANTIZED, &transposed(&stored.to_f32(), outputs.len())))
                }
                (_, format) => self.random_data(format, outputs.len(), inputs.len(), &mut random),
            };
            let slab = Slab { outputs, inputs: inputs.start - self.inputs.start..inputs.end - self.inputs.start, data };
            self.emit(slab, &mut on_slab).await?;
        }
        Ok(())
    }

    /// Streams an act-order layer. A sorted input may come from anywhere, so the levels are read whole.
    async fn stream_sorted(
        &self,
        layer: &Packed,
        SortedInputs { order, first_input }: &SortedInputs,
        source: &dyn Source,
        mut on_slab: impl AsyncFnMut(Slab) -> Result<()>,
    ) -> Result<()> {
        let outputs = self.outputs();
        let first = self.inputs.start / 8 * 8;
        let stored = layer.read_unordered(source, outputs.clone(), first..self.inputs.end).await?;
        for positions in split_into_slabs(0..order.len(), word_aligned_inputs(order.group), outputs.len()) {
            let inputs = first_input + positions.start..first_input + positions.end;
            let data = SlabData::Quantized(order.apply(&stored, first, positions));
            self.emit(Slab { outputs: outputs.clone(), inputs, data }, &mut on_slab).await?;
        }
        Ok(())
    }

    /// The stored outputs that are read.
    fn outputs(&self) -> Range<usize> {
        let Range { start, end } = bounding_range(self.runs.iter().map(|run| &run.stored));
        let alignment = self.output_alignment();
        start / alignment * alignment..end.next_multiple_of(alignment).min(self.stored_outputs)
    }

    fn output_alignment(&self) -> usize {
        match &self.stored {
            Stored::Packed(_) => OUTPUT_ALIGNMENT,
            Stored::PackedTransposed(layer) => word_aligned_inputs(layer.grouping.group),
            _ => 1,
        }
    }

    /// Each slab's outputs and inputs. The slice is cut so that a slab is contiguous in the file.
    fn slab_bounds(&self) -> Vec<(Range<usize>, Range<usize>)> {
        let outputs = self.outputs();
        let is_output_major = matches!(&self.stored, Stored::Packed(layer) if layer.is_output_major());
        // In whole stored groups, so that no scale is read twice.
        match self.stored.format() {
            Format::Quantized(grouping) if !is_output_major => {
                let inputs = split_into_slabs(self.inputs.clone(), word_aligned_inputs(grouping.group), outputs.len());
                inputs.map(|inputs| (outputs.clone(), inputs)).collect()
            }
            _ => split_into_slabs(outputs, self.output_alignment(), self.inputs.len())
                .map(|outputs| (outputs, self.inputs.clone()))
                .collect(),
        }
    }

    /// Hands on the parts of a slab that the runs take, with its stored outputs renumbered as the weight's.
    async fn emit(&self, slab: Slab, on_slab: &mut impl AsyncFnMut(Slab) -> Result<()>) -> Result<()> {
        for run in &self.runs {
            let stored = run.stored.start.max(slab.outputs.start)..run.stored.end.min(slab.outputs.end);
            if stored.is_empty() {
                continue;
            }
            let first = run.first_output + (stored.start - run.stored.start);
            let outputs = first..first + stored.len();
            if stored == slab.outputs {
                return on_slab(Slab { outputs, ..slab }).await;
            }
            on_slab(Slab { outputs, ..slab.crop(&stored) }).await?;
        }
        Ok(())
    }

    fn random_data(&self, format: Format, outputs: usize, inputs: usize, random: &mut Random) -> SlabData {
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
fn bounding_range<'a>(ranges: impl Iterator<Item = &'a Range<usize>>) -> Range<usize> {
    ranges.cloned().reduce(|all, range| all.start.min(range.start)..all.end.max(range.end)).unwrap_or_default()
}

/// Cuts one side of a matrix, in whole units, so that each piece times `across` is about a slab.
fn split_into_slabs(whole: Range<usize>, unit: usize, across: usize) -> impl Iterator<Item = Range<usize>> {
    let stride = (SLAB_WEIGHTS / across / unit).max(1) * unit;
    let end = whole.end;
    whole.step_by(stride).map(move |start| start..end.min(start + stride))
}

/// The fewest whole groups that fill whole words, in inputs.
fn word_aligned_inputs(group: usize) -> usize {
    group << 3u32.saturating_sub(group.trailing_zeros())
}
