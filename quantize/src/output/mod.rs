//! The folder that is written: a shard for each layer, one for every other tensor, and the text files.

pub mod awq;
mod config;
pub mod documents;
pub mod int8;
pub mod shard;

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use halfbyte::internal::Files;
use halfbyte_core::Result;
use halfbyte_core::checkpoint::{Source, Tensor, Tensors};
use halfbyte_core::models::{Blueprint, Config};
use halfbyte_core::weights::Float;
use pollster::block_on;
use serde_json::{Value, json};

use self::shard::Entry;
use crate::checksum;
use crate::job::Job;
use crate::report::Report;
use crate::settings::{Listener, Scheme, context};
use crate::workdir::{CONFIG, REPORT, Workdir, pretty_json};

/// Shards are numbered by layer, and the last holds all else.
pub fn shard_name(index: usize, config: &Config) -> String {
    format!("model-{:05}-of-{:05}.safetensors", index + 1, config.layers.len() + 1)
}

pub fn read_shard(files: &Files, name: &str) -> Result<Tensors> {
    let size = block_on(files.size(name))?.ok_or_else(|| Workdir::damaged(files.path(name).as_ref(), "it is gone"))?;
    block_on(Tensors::of_file(files, name, size))
}

/// Writes what `report.sha256` lacks or has out of date, but for the layers. `config.json` comes last, because it makes
/// the folder a model.
pub fn finish(job: &Job, workdir: Workdir, report: &mut Report, listener: Listener) -> Result<()> {
    let config = job.config();
    let written = &mut report.sha256;
    let last_name = shard_name(config.layers.len(), config);
    if !written.contains_key(&last_name) {
        // AWQ kernels elsewhere take f16 alone.
        let float = matches!(job.settings.scheme, Scheme::Awq { .. }).then_some(Float::F16);
        let dense_tensors = outside_layers(job);
        let entries = dense_tensors.iter().map(|tensor| Entry::copy(tensor, job.folder.source(), float)).collect();
        let mut last_shard = workdir.create_partial()?;
        shard::write(entries, &mut last_shard)?;
        workdir.publish(last_shard, &last_name)?;
        written.insert(last_name.clone(), workdir.checksum(&last_name)?);
    }

    let mut new_config = None;
    for name in documents::names(job)? {
        let content = document(job, &name)?;
        if !documents::holds(job, &name, &content) {
            documents::save_edits(&workdir, &name, &content, written, listener)?;
            if name == CONFIG {
                new_config = Some(content.clone());
            } else {
                workdir.publish_bytes(&name, &content)?;
            }
        }
        written.insert(name, checksum::of_bytes(&content));
    }
    workdir.publish_bytes(REPORT, &pretty_json(report)?)?;
    if let Some(content) = new_config {
        workdir.publish_bytes(CONFIG, &content)?;
    }
    workdir.close()
}

/// The content of the text file called `name`. The index is made from the shards, which must be written.
pub fn document(job: &Job, name: &str) -> Result<Vec<u8>> {
    match name {
        CONFIG => pretty_json(&config::quantized_config(job, &outside_layers(job))?),
        documents::INDEX => pretty_json(&shard_index(job.config(), &job.settings.output)?),
        _ => documents::read_source(job, name),
    }
}

/// The content of `model.safetensors.index.json`, from the headers of the shards as written.
fn shard_index(config: &Config, folder: &Path) -> Result<Value> {
    let files = Files::new(folder);
    let mut weight_map = BTreeMap::new();
    let mut total_size = 0;
    for name in (0..=config.layers.len()).map(|index| shard_name(index, config)) {
        for tensor in read_shard(&files, &name)?.sorted() {
            let (_, bytes) = tensor.extent();
            total_size += bytes.end - bytes.start;
            weight_map.insert(tensor.name.clone(), name.clone());
        }
    }
    Ok(json!({ "metadata": { "total_size": total_size }, "weight_map": weight_map }))
}

pub fn outside_layers<'a>(job: &'a Job) -> Vec<&'a Tensor> {
    let config = job.config();
    let recipes = (0..config.layers.len()).flat_map(|layer| Blueprint::layer(config, context(config), layer).recipes);
    let in_layers: HashSet<String> = recipes.flat_map(|recipe| recipe.parts).map(|part| part.name).collect();
    let is_table = |name: &str| job.embedding().is_ok_and(|table| table.parts[0].name == name);
    let is_duplicate = |name: &str| config.tied && name.ends_with("lm_head.weight") && !is_table(name);
    let is_unused = |name: &str| name.ends_with("rotary_emb.inv_freq") || is_duplicate(name);
    let mut tensors = job.tensors.sorted();
    tensors.retain(|tensor| !in_layers.contains(&tensor.name) && !is_unused(&tensor.name));
    tensors
}
