//! A dense matrix in the type that it is stored in, which is widened to f32 only a chunk at a time.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use halfbyte_core::Result;
use halfbyte_core::weights::{Float, Floats, Format, Quantized, Slab, SlabData, WeightId, WeightSpec};
use pollster::block_on;
use rayon::prelude::*;

use crate::calibration::Layer;

/// The outputs that one thread quantizes at a time.
pub const CHUNK_OUTPUTS: usize = 128;

pub struct DenseMatrix {
    pub id: WeightId,
    floats: Floats,
    pub outputs: usize,
    pub inputs: usize,
}

impl DenseMatrix {
    pub fn read(layer: &Layer, id: WeightId) -> Result<Self> {
        let WeightSpec { outputs, inputs, format, .. } = layer.plan.spec(id);
        let float = if let Format::Dense(float) = format { float } else { Float::F32 };
        let row_bytes = inputs * float.bytes();
        let mut bytes = vec![0; outputs * row_bytes];
        block_on(layer.plan.read(id, layer.source, async |slab: Slab| {
            if let SlabData::Dense(floats) = slab.data {
                bytes[slab.outputs.start * row_bytes..][..floats.bytes.len()].copy_from_slice(&floats.bytes);
            }
            Ok(())
        }))?;
        Ok(Self { id, floats: Floats { float, bytes }, outputs, inputs })
    }

    pub fn rows(&self, outputs: Range<usize>) -> Vec<f32> {
        let float = self.floats.float;
        let row_bytes = self.inputs * float.bytes();
        Floats { float, bytes: self.floats.bytes[outputs.start * row_bytes..outputs.end * row_bytes].to_vec() }.to_f32()
    }

    /// Calls `quantize` in parallel, with each chunk of `outputs` and its rows, and puts the results `into` their places.
    pub fn quantize_chunks(
        &self,
        outputs: Range<usize>,
        into: &mut Quantized,
        quantize: impl Fn(Range<usize>, &[f32]) -> Quantized + Sync,
    ) {
        let into = Mutex::new(into);
        outputs.clone().into_par_iter().step_by(CHUNK_OUTPUTS).with_max_len(1).for_each(|first| {
            let chunk = first..outputs.end.min(first + CHUNK_OUTPUTS);
            let quantized = quantize(chunk.clone(), &self.rows(chunk));
            into.lock().unwrap_or_else(PoisonError::into_inner).paste(first, &quantized);
        });
    }
}
