//! Which file holds which tensors. Each layer is first written as a part of its own, and a last part has all else.
//! Consecutive parts are then merged into shards.
//!
//! The shards follow from the shapes and the settings alone, so a later run finds the same ones.

use std::collections::BTreeSet;
use std::ops::Range;

use half::f16;
use halfbyte_core::checkpoint::Tensor;
use halfbyte_core::models::Blueprint;

use super::tensors::SavedTensor;
use crate::checksum::Checksums;
use crate::job::Job;
use crate::report::Version;
use crate::settings::{Layout, context};

/// `huggingface_hub`'s default.
const MAX_SHARD_BYTES: u64 = 5_000_000_000;

/// compressed-tensors saves a matrix's shape as two i64.
const SHAPE_BYTES: usize = 16;

pub struct Shard {
    pub name: String,
    pub parts: Range<usize>,
}

/// As in `huggingface_hub`, a shard takes what comes next until its tensors would pass the limit.
pub fn shards(job: &Job) -> Vec<Shard> {
    let limit = match job.version {
        Version::FIRST => 0,
        _ => job.settings.max_shard_size.unwrap_or(MAX_SHARD_BYTES),
    };
    let mut shards: Vec<(Range<usize>, u64)> = Vec::new();
    for part in 0..part_count(job) {
        let bytes = part_bytes(job, part);
        match shards.last_mut() {
            Some((parts, size)) if *size + bytes <= limit => {
                parts.end += 1;
                *size += bytes;
            }
            _ => shards.push((part..part + 1, bytes)),
        }
    }
    let count = shards.len();
    shards.into_iter().enumerate().map(|(index, (parts, _))| Shard { name: file_name(index, count), parts }).collect()
}

/// Where no two parts share a shard, this is the shard's name too, and there is nothing to merge.
pub fn part_name(job: &Job, part: usize) -> String {
    file_name(part, part_count(job))
}

/// For each part, the file that it is to be found in: its shard if that is `written`, and else its own.
pub fn holders(job: &Job, written: &Checksums) -> Vec<String> {
    let holder = |shard: &str, part| if written.contains_key(shard) { shard.to_owned() } else { part_name(job, part) };
    shards(job).iter().flat_map(|shard| shard.parts.clone().map(|part| holder(&shard.name, part))).collect()
}

/// The source's tensors that go into the last part.
pub fn outside_layers<'a>(job: &'a Job) -> Vec<&'a Tensor> {
    let config = job.config();
    let in_layers = BTreeSet::from_iter((0..config.layers.len()).flat_map(|layer| names_in_layer(job, layer)));
    let is_table = |name: &str| job.embedding().is_ok_and(|table| table.parts[0].name == name);
    let is_duplicate = |name: &str| config.tied && name.ends_with("lm_head.weight") && !is_table(name);
    let is_unused = |name: &str| name.ends_with("rotary_emb.inv_freq") || is_duplicate(name);
    let mut tensors = job.tensors.sorted();
    tensors.retain(|tensor| !in_layers.contains(&tensor.name) && !is_unused(&tensor.name));
    tensors
}

/// The most that is on the disk twice during the merge.
pub fn largest_part_bytes(job: &Job) -> u64 {
    (0..part_count(job)).map(|part| part_bytes(job, part)).max().unwrap_or(0)
}

fn names_in_layer(job: &Job, layer: usize) -> BTreeSet<String> {
    let recipes = Blueprint::layer(job.config(), context(job.config()), layer).recipes;
    recipes.into_iter().flat_map(|recipe| recipe.parts).map(|part| part.name).collect()
}

fn part_count(job: &Job) -> usize {
    job.config().layers.len() + 1
}

fn file_name(index: usize, count: usize) -> String {
    if count == 1 { "model.safetensors".into() } else { format!("model-{:05}-of-{count:05}.safetensors", index + 1) }
}

fn part_bytes(job: &Job, part: usize) -> u64 {
    let is_int8 = job.layout() == Layout::Int8;
    let dense_bytes = |tensor: &Tensor| {
        let width = if tensor.float().is_ok() && !is_int8 { size_of::<f16>() } else { tensor.dtype.bitsize() / 8 };
        tensor.shape.iter().product::<usize>() * width
    };
    if part == job.config().layers.len() {
        return outside_layers(job).into_iter().map(dense_bytes).sum::<usize>() as u64;
    }
    let saved_bytes = |tensor: &SavedTensor| {
        let &SavedTensor { outputs, inputs, origin, .. } = tensor;
        let groups = outputs * inputs / job.settings.scheme.group().unwrap_or(inputs);
        match job.layout() {
            _ if !tensor.is_quantized => dense_bytes(origin),
            // Half a byte for each level and zero point, and an f16 for each scale.
            Layout::AwqGemm => (outputs * inputs + 5 * groups) / 2,
            Layout::PackedInt4 => outputs * inputs / 2 + 2 * groups + SHAPE_BYTES,
            Layout::Int8 => outputs * (inputs.next_multiple_of(4) + origin.dtype.bitsize() / 8) + SHAPE_BYTES,
        }
    };
    SavedTensor::of_layer(job, part).iter().flatten().map(saved_bytes).sum::<usize>() as u64
}
