//! A rounded layer in AWQ's GEMM layout, under the source's own tensor names.

use std::collections::BTreeMap;

use halfbyte_core::Result;
use halfbyte_core::checkpoint::{OUTPUT_OF_NIBBLE, Recipe, Tensor};
use halfbyte_core::weights::{Bits, Float, Quantized};
use safetensors::Dtype;

use super::shard::{self, Entry, narrowed};
use super::workdir::PartialFile;
use crate::awq::{CHUNK, Rounded};
use crate::layer::Layer;

pub fn write(layer: &Layer, rounded: &Rounded, draft: PartialFile) -> Result<PartialFile> {
    let mut entries = Vec::new();
    for (id, recipe) in layer.recipes() {
        for (name, outputs) in unfuse(recipe) {
            let tensor = layer.tensors.get(name)?;
            if let Some(chunks) = rounded.matrices.get(&id) {
                entries.extend(matrix(tensor, chunks, &outputs));
            } else {
                let numbers = Vec::from_iter(outputs.iter().map(|&output| rounded.vectors[&id][output]));
                let bytes = narrowed(&numbers, Float::F16, tensor)?;
                entries.push(Entry::new(name.into(), Dtype::F16, &tensor.shape, move |draft| draft.write(&bytes)));
            }
        }
    }
    shard::write(entries, draft)
}

/// For each tensor of a weight, which of the weight's outputs its own are.
fn unfuse(recipe: &Recipe) -> BTreeMap<&str, Vec<usize>> {
    let (mut tensors, mut fused) = (BTreeMap::new(), 0..);
    for part in &recipe.parts {
        let outputs = tensors.entry(part.name.as_str()).or_insert_with(|| vec![0; part.stored_outputs]);
        outputs[part.outputs.clone()].iter_mut().zip(&mut fused).for_each(|(output, fused)| *output = fused);
    }
    tensors
}

fn matrix<'a>(tensor: &'a Tensor, chunks: &'a [Quantized], outputs: &[usize]) -> [Entry<'a>; 3] {
    let (count, inputs) = (outputs.len(), tensor.shape[1]);
    let groups = inputs / chunks[0].grouping.group;
    let name = |suffix: &str| format!("{}{suffix}", tensor.name.trim_end_matches("weight"));
    let places = || Vec::from_iter(outputs.iter().map(|output| (&chunks[output / CHUNK], output % CHUNK)));

    let own = places();
    let levels = Entry::new(name("qweight"), Dtype::I32, &[inputs, count / 8], move |draft| {
        (0..inputs / 8).try_for_each(|row| {
            let words = gather(&own, row, |chunk| &chunk.words);
            (0..8).try_for_each(|input| draft.write(&pack(&words, |word| Bits::Four.level_in(word, input))))
        })
    });
    let own = places();
    let zeros = Entry::new(name("qzeros"), Dtype::I32, &[groups, count / 8], move |draft| {
        (0..groups).try_for_each(|group| draft.write(&pack(&gather(&own, group, |chunk| &chunk.zeros), u32::from)))
    });
    let own = places();
    let scales = Entry::new(name("scales"), Dtype::F16, &[groups, count], move |draft| {
        (0..groups).try_for_each(|group| {
            let scales = Vec::from_iter(gather(&own, group, |chunk| &chunk.scales).into_iter().map(f32::from));
            draft.write(&narrowed(&scales, Float::F16, tensor)?)
        })
    });
    [levels, zeros, scales]
}

/// One row of an array, for outputs that are each a lane of some chunk.
fn gather<T: Copy>(outputs: &[(&Quantized, usize)], row: usize, array: impl Fn(&Quantized) -> &Vec<T>) -> Vec<T> {
    outputs.iter().map(|(chunk, lane)| array(chunk)[row * chunk.outputs + lane]).collect()
}

fn pack<T: Copy>(outputs: &[T], nibble: impl Fn(T) -> u32) -> Vec<u32> {
    let word =
        |eight: &[T; 8]| OUTPUT_OF_NIBBLE.iter().rev().fold(0, |word, &output| word << 4 | nibble(eight[output]));
    outputs.as_chunks().0.iter().map(word).collect()
}
