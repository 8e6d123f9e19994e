//! A quantized layer in AWQ's GEMM layout, under the source's own tensor names.

use std::collections::BTreeMap;

use halfbyte_core::Result;
use halfbyte_core::checkpoint::{OUTPUT_OF_NIBBLE, Recipe, Tensor};
use halfbyte_core::weights::{Bits, Float, Quantized};
use safetensors::Dtype;

use super::shard::{self, Entry, narrow};
use crate::awq::{CHUNK_OUTPUTS, QuantizedLayer};
use crate::calibration::Layer;
use crate::workdir::PartialFile;

pub fn write(layer: &Layer, quantized: &QuantizedLayer, file: &mut PartialFile) -> Result<()> {
    let mut entries = Vec::new();
    for (id, recipe) in layer.recipes() {
        for (name, outputs) in unfuse(recipe) {
            let tensor = layer.tensors.get(name)?;
            if let Some(chunks) = quantized.matrices.get(&id) {
                entries.extend(matrix_entries(tensor, chunks, &outputs));
            } else {
                let numbers = Vec::from_iter(outputs.iter().map(|&output| quantized.vectors[&id][output]));
                let bytes = narrow(&numbers, Float::F16, tensor)?;
                entries.push(Entry::new(name.into(), Dtype::F16, &tensor.shape, move |file| file.write(&bytes)));
            }
        }
    }
    shard::write(entries, file)
}

/// For each tensor of a fused weight, the weight's output that holds each of the tensor's own.
fn unfuse(recipe: &Recipe) -> BTreeMap<&str, Vec<usize>> {
    let mut tensors = BTreeMap::new();
    let mut fused_output = 0;
    for part in &recipe.parts {
        let outputs = tensors.entry(part.name.as_str()).or_insert_with(|| vec![0; part.stored_outputs]);
        for output in &mut outputs[part.outputs.clone()] {
            *output = fused_output;
            fused_output += 1;
        }
    }
    tensors
}

/// The `qweight`, `qzeros` and `scales` that replace `tensor`, which is these `outputs` of the fused weight.
fn matrix_entries<'a>(tensor: &'a Tensor, chunks: &'a [Quantized], outputs: &[usize]) -> [Entry<'a>; 3] {
    let n_outputs = outputs.len();
    let inputs = tensor.shape[1];
    let groups = inputs / chunks[0].grouping.group;
    let name = |suffix: &str| format!("{}{suffix}", tensor.name.trim_end_matches("weight"));
    let locate_outputs =
        || Vec::from_iter(outputs.iter().map(|output| (&chunks[output / CHUNK_OUTPUTS], output % CHUNK_OUTPUTS)));

    let columns = locate_outputs();
    let qweight = Entry::new(name("qweight"), Dtype::I32, &[inputs, n_outputs / 8], move |file| {
        for row in 0..inputs / 8 {
            let words = gather(&columns, row, |chunk| &chunk.words);
            for input in 0..8 {
                file.write(&pack(&words, |word| Bits::Four.level_in(word, input)))?;
            }
        }
        Ok(())
    });
    let columns = locate_outputs();
    let qzeros = Entry::new(name("qzeros"), Dtype::I32, &[groups, n_outputs / 8], move |file| {
        for group in 0..groups {
            file.write(&pack(&gather(&columns, group, |chunk| &chunk.zeros), u32::from))?;
        }
        Ok(())
    });
    let columns = locate_outputs();
    let scales = Entry::new(name("scales"), Dtype::F16, &[groups, n_outputs], move |file| {
        for group in 0..groups {
            let scales = Vec::from_iter(gather(&columns, group, |chunk| &chunk.scales).into_iter().map(f32::from));
            file.write(&narrow(&scales, Float::F16, tensor)?)?;
        }
        Ok(())
    });
    [qweight, qzeros, scales]
}

/// One row of the chunks' `array`. Each of `columns` is a chunk and an output within it.
fn gather<T: Copy>(columns: &[(&Quantized, usize)], row: usize, array: impl Fn(&Quantized) -> &Vec<T>) -> Vec<T> {
    columns.iter().map(|(chunk, column)| array(chunk)[row * chunk.outputs + column]).collect()
}

/// Packs eight outputs to a word, in AWQ's interleaved order.
fn pack<T: Copy>(outputs: &[T], nibble: impl Fn(T) -> u32) -> Vec<u32> {
    let word =
        |eight: &[T; 8]| OUTPUT_OF_NIBBLE.iter().rev().fold(0, |word, &output| word << 4 | nibble(eight[output]));
    outputs.as_chunks().0.iter().map(word).collect()
}
