//! A layer as int8 in compressed-tensors' `pack-quantized` layout, streamed from the source a few rows at a time.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use half::f16;
use halfbyte_core::Result;
use halfbyte_core::checkpoint::{Source, Tensor};
use halfbyte_core::weights::{Bits, Float};
use pollster::block_on;
use safetensors::Dtype;

use super::shard::{self, Entry, dtype, narrowed};
use super::workdir::PartialFile;
use crate::layer::Layer;

const ROWS_AT_ONCE: usize = 32;

pub fn write(layer: &Layer, draft: PartialFile) -> Result<PartialFile> {
    let parts = layer.recipes().flat_map(|(_, recipe)| recipe.parts.iter().map(|part| (&part.name, recipe.role)));
    let mut entries = Vec::new();
    for (name, role) in BTreeMap::from_iter(parts) {
        let tensor = layer.tensors.get(name)?;
        match role.is_projection() {
            true => entries.extend(matrix(tensor, layer.source)?),
            false => entries.push(Entry::copy(tensor, layer.source, None)),
        }
    }
    shard::write(entries, draft)
}

fn matrix<'a>(tensor: &'a Tensor, source: &'a dyn Source) -> Result<[Entry<'a>; 3]> {
    let (float, outputs, inputs) = (tensor.float()?, tensor.shape[0], tensor.shape[1]);
    // The levels are written first, and leave their scales here.
    let scales = Rc::new(RefCell::new(Vec::new()));
    let found = Rc::clone(&scales);
    let write_levels = move |draft: &mut PartialFile| {
        let mut levels = vec![0; inputs.next_multiple_of(4)];
        for first in (0..outputs).step_by(ROWS_AT_ONCE) {
            let rows = block_on(tensor.read_floats(source, first..outputs.min(first + ROWS_AT_ONCE), 0..inputs))?;
            for row in rows.to_f32().chunks(inputs) {
                found.borrow_mut().push(round_symmetric(Bits::Eight, float, row, &mut levels).0.to_f32());
                draft.write(&levels)?;
            }
        }
        Ok(())
    };
    let name = |suffix: &str| format!("{}_{suffix}", tensor.name);
    Ok([
        Entry::new(name("shape"), Dtype::I64, &[2], move |draft| draft.write(&[outputs as i64, inputs as i64])),
        Entry::new(name("packed"), Dtype::I32, &[outputs, inputs.div_ceil(4)], write_levels),
        Entry::new(name("scale"), dtype(float), &[outputs, 1], move |draft| {
            draft.write(&narrowed(&scales.borrow(), float, tensor)?)
        }),
    ])
}

/// Sets the levels, and returns their scale and zero point. Both f16 and `float` hold the scale exactly.
pub fn round_symmetric(bits: Bits, float: Float, weights: &[f32], levels: &mut [u8]) -> (f16, u8) {
    // Floats that are not negative order as their bits do, and integers vectorize.
    let largest = f32::from_bits(weights.iter().fold(0, |largest, weight| largest.max(weight.abs().to_bits())));
    let middle = bits.top().div_ceil(2) as f32;
    let scale = f16::from_f32(largest / (middle - 1.0)).clamp(f16::MIN_POSITIVE_SUBNORMAL, f16::from_f32(32_768.0));
    // bf16 has three bits fewer, and rounding up clips nothing.
    let scale = if float == Float::Bf16 { f16::from_bits(scale.to_bits().next_multiple_of(8)) } else { scale };
    let per_level = scale.to_f32().recip();
    for (level, weight) in levels.iter_mut().zip(weights) {
        *level = (weight * per_level + middle + 0.5).min(bits.top() as f32) as u8;
    }
    (scale, middle as u8)
}
