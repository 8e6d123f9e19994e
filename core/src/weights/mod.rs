//! The one form that every on-disk weight format decodes to, and that every backend repacks from.

mod float;
mod quantized;

use std::ops::Range;

pub use float::{Float, Floats};
pub use quantized::{Bits, Grouping, Quantized};

/// Names a weight within one backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WeightId(pub usize);

/// How ops will read a weight. A backend picks its layout from this before any data arrives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A bias or a norm's gains: dense, with one input.
    Vector,
    /// An embedding table or an adapter's factors, read a row at a time.
    Table,
    /// The matrix of a `Linear`.
    Projection,
    /// The matrix of a gated `Linear`: the gate's outputs, then as many of the up projection's.
    Gated,
    /// The output head. A dense one may double as the embedding table.
    Head,
}

impl Role {
    /// Whether it is the matrix of a `Linear`. Only those are quantized.
    pub fn is_projection(self) -> bool {
        matches!(self, Self::Projection | Self::Gated)
    }
}

/// How a weight's numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// One float each.
    Dense(Float),
    /// Small integers in groups that share a scale and a zero point.
    Quantized(Grouping),
}

impl std::fmt::Display for Format {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Dense(float) => write!(out, "{float}"),
            Self::Quantized(Grouping { bits, group }) => write!(out, "int{} g{group}", bits.count()),
        }
    }
}

/// A matrix that maps `inputs` numbers to `outputs` numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WeightSpec {
    /// How ops read it.
    pub role: Role,
    /// How it is stored.
    pub format: Format,
    /// Its rows, as PyTorch counts them.
    pub outputs: usize,
    /// Its columns, as PyTorch counts them. A whole number of groups.
    pub inputs: usize,
}

impl WeightSpec {
    /// Its size as a checkpoint stores it.
    pub fn bytes(&self) -> u64 {
        let count = self.outputs as u64 * self.inputs as u64;
        match self.format {
            Format::Dense(float) => count * float.bytes() as u64,
            Format::Quantized(Grouping { bits, group }) => {
                let bits = bits.count() as u64;
                (count * bits + count / group as u64 * (16 + bits)) / 8
            }
        }
    }

    /// How many numbers a `Linear` with this weight writes for each row.
    pub fn written_width(&self) -> usize {
        if self.role == Role::Gated { self.outputs / 2 } else { self.outputs }
    }
}

/// A rectangle of one weight. Weights travel in slabs so that none is ever in memory twice.
#[derive(Clone, Debug)]
pub struct Slab {
    /// The outputs that it covers.
    pub outputs: Range<usize>,
    /// The inputs that it covers: whole groups if quantized, from a multiple of eight.
    pub inputs: Range<usize>,
    /// The numbers, in the weight's format.
    pub data: SlabData,
}

/// The numbers of a [`Slab`].
#[derive(Clone, Debug)]
pub enum SlabData {
    /// Laid out `[output][input]`.
    Dense(Floats),
    /// See [`Quantized`].
    Quantized(Quantized),
}

impl Slab {
    /// The weights, dequantized and laid out `[output][input]`.
    pub fn to_f32(&self) -> Vec<f32> {
        match &self.data {
            SlabData::Dense(floats) => floats.to_f32(),
            SlabData::Quantized(quantized) => {
                let row = |output| (0..self.inputs.len()).map(move |input| quantized.weight(output, input));
                (0..self.outputs.len()).flat_map(row).collect()
            }
        }
    }

    /// The slab cut down to some of its outputs.
    pub fn crop(&self, outputs: &Range<usize>) -> Self {
        let kept = outputs.start - self.outputs.start..outputs.end - self.outputs.start;
        let data = match &self.data {
            SlabData::Dense(Floats { float, bytes }) => {
                let row_bytes = self.inputs.len() * float.bytes();
                SlabData::Dense(Floats {
                    float: *float,
                    bytes: bytes[kept.start * row_bytes..kept.end * row_bytes].to_vec(),
                })
            }
            SlabData::Quantized(whole) => SlabData::Quantized(whole.crop(kept)),
        };
        Self { outputs: outputs.clone(), inputs: self.inputs.clone(), data }
    }

    /// A dense slab with zeros after each output's weights, up to `inputs`. A quantized one stays as it is.
    pub fn padded(self, inputs: usize) -> Self {
        let SlabData::Dense(Floats { float, bytes }) = &self.data else { return self };
        if self.inputs.len() == inputs {
            return self;
        }
        let mut padded = vec![0; self.outputs.len() * inputs * float.bytes()];
        let rows = bytes.chunks(self.inputs.len() * float.bytes());
        for (into, row) in padded.chunks_mut(inputs * float.bytes()).zip(rows) {
            into[..row.len()].copy_from_slice(row);
        }
        Self { inputs: 0..inputs, data: SlabData::Dense(Floats { float: *float, bytes: padded }), ..self }
    }

    /// The same slab in `format`, rounded to nearest where that is narrower.
    pub fn convert(self, format: Format) -> Self {
        let data = match (&self.data, format) {
            (SlabData::Dense(floats), Format::Dense(float)) if floats.float == float => return self,
            (SlabData::Quantized(held), Format::Quantized(grouping)) if held.grouping == grouping => return self,
            (_, Format::Dense(float)) => SlabData::Dense(Floats::from_f32(float, &self.to_f32())),
            (_, Format::Quantized(grouping)) => {
                SlabData::Quantized(Quantized::round(grouping, &self.to_f32(), self.inputs.len()))
            }
        };
        Self { data, ..self }
    }
}
