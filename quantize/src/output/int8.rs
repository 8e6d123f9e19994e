//! A layer as int8 in compressed-tensors' `pack-quantized` layout, streamed from the source a few rows at a time.

use std::cell::RefCell;
use std::rc::Rc;

use halfbyte_core::Result;
use halfbyte_core::checkpoint::Source;
use halfbyte_core::weights::Bits;
use pollster::block_on;
use safetensors::Dtype;

use super::shard::{self, Entry, dtype, narrow};
use super::tensors::SavedTensor;
use crate::job::Job;
use crate::rounding::round_symmetric;
use crate::workdir::PartialFile;

const ROWS_PER_READ: usize = 32;

pub fn write(job: &Job, layer: usize, file: &mut PartialFile) -> Result<()> {
    let source = job.folder.source();
    let mut entries = Vec::new();
    for tensor in SavedTensor::of_layer(job, layer)? {
        match tensor.is_quantized {
            true => entries.extend(matrix_entries(&tensor, source)?),
            false => entries.push(Entry::copy(tensor.origin, source, None)),
        }
    }
    shard::write(entries, file)
}

fn matrix_entries<'a>(tensor: &SavedTensor<'a>, source: &'a dyn Source) -> Result<[Entry<'a>; 3]> {
    let &SavedTensor { origin, first_row, outputs, inputs, .. } = tensor;
    let float = origin.float()?;
    let matrix = origin.reshaped(&origin.shape, &[origin.shape.iter().product::<usize>() / inputs, inputs])?;
    // The levels are written first, and leave their scales here.
    let scales = Rc::new(RefCell::new(Vec::new()));
    let chosen_scales = Rc::clone(&scales);
    let write_levels = move |file: &mut PartialFile| {
        let mut levels = vec![0; inputs.next_multiple_of(4)];
        for first in (0..outputs).step_by(ROWS_PER_READ) {
            let rows = first_row + first..first_row + outputs.min(first + ROWS_PER_READ);
            let rows = block_on(matrix.read_floats(source, rows, 0..inputs))?;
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
        tensor.shape_entry(),
        Entry::new(name("packed"), Dtype::I32, &[outputs, inputs.div_ceil(4)], write_levels),
        Entry::new(name("scale"), dtype(float), &[outputs, 1], move |file| {
            file.write(&narrow(&scales.borrow(), float, origin)?)
        }),
    ])
}
