//! A layer as int8 in compressed-tensors' `pack-quantized` layout, streamed from the source a few rows at a time.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use halfbyte_core::Result;
use halfbyte_core::checkpoint::{Source, Tensor};
use halfbyte_core::weights::Bits;
use pollster::block_on;
use safetensors::Dtype;

use super::shard::{self, Entry, dtype, narrow};
use crate::calibration::Layer;
use crate::rounding::round_symmetric;
use crate::workdir::PartialFile;

const ROWS_PER_READ: usize = 32;

pub fn write(layer: &Layer, file: &mut PartialFile) -> Result<()> {
    let parts = layer.recipes().flat_map(|(_, recipe)| recipe.parts.iter().map(|part| (&part.name, recipe.role)));
    let mut entries = Vec::new();
    for (name, role) in BTreeMap::from_iter(parts) {
        let tensor = layer.tensors.get(name)?;
        match role.is_projection() {
            true => entries.extend(matrix_entries(tensor, layer.source)?),
            false => entries.push(Entry::copy(tensor, layer.source, None)),
        }
    }
    shard::write(entries, file)
}

fn matrix_entries<'a>(tensor: &'a Tensor, source: &'a dyn Source) -> Result<[Entry<'a>; 3]> {
    let float = tensor.float()?;
    let outputs = tensor.shape[0];
    let inputs = tensor.shape[1];
    // The levels are written first, and leave their scales here.
    let scales = Rc::new(RefCell::new(Vec::new()));
    let chosen_scales = Rc::clone(&scales);
    let write_levels = move |file: &mut PartialFile| {
        let mut levels = vec![0; inputs.next_multiple_of(4)];
        for first in (0..outputs).step_by(ROWS_PER_READ) {
            let rows = block_on(tensor.read_floats(source, first..outputs.min(first + ROWS_PER_READ), 0..inputs))?;
            for row in rows.to_f32().chunks(inputs) {
                let (scale, _) = round_symmetric(Bits::Eight, float, row, &mut levels);
                chosen_scales.borrow_mut().push(scale.to_f32());
                file.write(&levels)?;
            }
        }
        Ok(())
    };
    let name = |suffix: &str| format!("{}_{suffix}", tensor.name);
    Ok([
        Entry::new(name("shape"), Dtype::I64, &[2], move |file| file.write(&[outputs as i64, inputs as i64])),
        Entry::new(name("packed"), Dtype::I32, &[outputs, inputs.div_ceil(4)], write_levels),
        Entry::new(name("scale"), dtype(float), &[outputs, 1], move |file| {
            file.write(&narrow(&scales.borrow(), float, tensor)?)
        }),
    ])
}
