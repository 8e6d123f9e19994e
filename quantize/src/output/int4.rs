//! A layer in 4 bits: in AWQ's GEMM layout, or in compressed-tensors' `pack-quantized`.

use halfbyte_core::Result;
use halfbyte_core::checkpoint::OUTPUT_OF_NIBBLE;
use halfbyte_core::weights::{Bits, Float, Quantized};
use safetensors::Dtype;

use super::shard::{self, Entry, narrow};
use super::tensors::SavedTensor;
use crate::awq::QuantizedLayer;
use crate::job::Job;
use crate::settings::Layout;
use crate::workdir::PartialFile;

pub fn write(job: &Job, layer: usize, quantized: &QuantizedLayer, file: &mut PartialFile) -> Result<()> {
    let tensors = SavedTensor::of_layer(job, layer)?;
    let mut entries = Vec::new();
    for tensor in &tensors {
        if tensor.is_quantized {
            let matrix =
                Matrix { tensor, layer: quantized, group: job.settings.scheme.group().unwrap_or(tensor.inputs) };
            entries.extend(if job.layout() == Layout::AwqGemm { matrix.awq() } else { matrix.pack_quantized() });
            continue;
        }
        let row = |(id, output)| &quantized.floats[&id][output * tensor.inputs..][..tensor.inputs];
        let numbers = tensor.fused_outputs().into_iter().flat_map(row).map(|number| number - tensor.offset);
        let bytes = narrow(&Vec::from_iter(numbers), Float::F16, tensor.origin)?;
        entries.push(Entry::new(tensor.name.clone(), Dtype::F16, &tensor.origin.shape, move |file| file.write(&bytes)));
    }
    shard::write(entries, file)
}

/// One of a tensor's outputs: a fused weight, and the output there.
type Column<'a> = (&'a Quantized, usize);

#[derive(Clone, Copy)]
struct Matrix<'a> {
    tensor: &'a SavedTensor<'a>,
    layer: &'a QuantizedLayer,
    group: usize,
}

impl<'a> Matrix<'a> {
    fn columns(self) -> Vec<Column<'a>> {
        self.tensor.fused_outputs().iter().map(|(id, output)| (&self.layer.matrices[id], *output)).collect()
    }

    fn groups(self) -> usize {
        self.tensor.inputs / self.group
    }

    fn entry(
        self,
        suffix: &str,
        dtype: Dtype,
        shape: &[usize],
        write: impl FnOnce(&[Column], &mut PartialFile) -> Result<()> + 'a,
    ) -> Entry<'a> {
        Entry::new(format!("{}.{suffix}", self.tensor.module()), dtype, shape, move |file| write(&self.columns(), file))
    }

    fn write_scales(self, scales: Vec<half::f16>, file: &mut PartialFile) -> Result<()> {
        file.write(&narrow(&Vec::from_iter(scales.into_iter().map(f32::from)), Float::F16, self.tensor.origin)?)
    }

    fn awq(self) -> [Entry<'a>; 3] {
        let &SavedTensor { outputs, inputs, .. } = self.tensor;
        let groups = self.groups();
        let qweight = self.entry("qweight", Dtype::I32, &[inputs, outputs / 8], move |columns, file| {
            for row in 0..inputs / 8 {
                let words = across(columns, row, |matrix| &matrix.words);
                (0..8).try_for_each(|input| file.write(&pack(&words, |word| Bits::Four.level_in(word, input))))?;
            }
            Ok(())
        });
        let qzeros = self.entry("qzeros", Dtype::I32, &[groups, outputs / 8], move |columns, file| {
            (0..groups).try_for_each(|group| file.write(&pack(&across(columns, group, |it| &it.zeros), u32::from)))
        });
        let scales = self.entry("scales", Dtype::F16, &[groups, outputs], move |columns, file| {
            (0..groups).try_for_each(|group| self.write_scales(across(columns, group, |it| &it.scales), file))
        });
        [qweight, qzeros, scales]
    }

    /// Its groups are symmetric, so it has no zero points.
    fn pack_quantized(self) -> [Entry<'a>; 3] {
        let &SavedTensor { outputs, inputs, .. } = self.tensor;
        [
            self.tensor.shape_entry(),
            self.entry("weight_packed", Dtype::I32, &[outputs, inputs / 8], |columns, file| {
                columns.iter().try_for_each(|column| file.write(&down(column, |matrix| &matrix.words)))
            }),
            self.entry("weight_scale", Dtype::F16, &[outputs, self.groups()], move |columns, file| {
                columns.iter().try_for_each(|column| self.write_scales(down(column, |matrix| &matrix.scales), file))
            }),
        ]
    }
}

/// One row of each column's `array`.
fn across<T: Copy>(columns: &[Column], row: usize, array: impl Fn(&Quantized) -> &Vec<T>) -> Vec<T> {
    columns.iter().map(|(matrix, output)| array(matrix)[row * matrix.outputs + output]).collect()
}

/// Every row of one column's `array`.
fn down<T: Copy>((matrix, output): &Column, array: impl Fn(&Quantized) -> &Vec<T>) -> Vec<T> {
    array(matrix)[*output..].iter().step_by(matrix.outputs).copied().collect()
}

/// Packs eight outputs to a word, in AWQ's interleaved order.
fn pack<T: Copy>(outputs: &[T], nibble: impl Fn(T) -> u32) -> Vec<u32> {
    let word =
        |eight: &[T; 8]| OUTPUT_OF_NIBBLE.iter().rev().fold(0, |word, &output| word << 4 | nibble(eight[output]));
    outputs.as_chunks().0.iter().map(word).collect()
}
