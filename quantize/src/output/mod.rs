//! The folder that is written: a shard for each layer, one for every other tensor, and the text files.

pub mod awq;
mod config;
pub mod int8;
pub mod shard;

use std::collections::{BTreeMap, HashSet};
use std::fs;

use halfbyte::internal::Files;
use halfbyte_core::checkpoint::{Source, Tensor, Tensors};
use halfbyte_core::models::{Blueprint, Config};
use halfbyte_core::weights::Float;
use halfbyte_core::{Error, Result, text};
use pollster::block_on;
use serde_json::{Value, json};

use self::shard::Entry;
use crate::job::Job;
use crate::report::Report;
use crate::settings::{Scheme, context};
use crate::workdir::{CONFIG, REPORT, Workdir};

/// Shards are numbered by layer, and the last holds all else.
pub fn shard_name(index: usize, config: &Config) -> String {
    format!("model-{:05}-of-{:05}.safetensors", index + 1, config.layers.len() + 1)
}

pub fn read_shard(files: &Files, name: &str) -> Result<Tensors> {
    let size = block_on(files.size(name))?.ok_or_else(|| Workdir::damaged(files.path(name).as_ref(), "it is gone"))?;
    block_on(Tensors::of_file(files, name, size))
}

/// Writes all that is not a layer. `config.json` comes last, because it makes the folder a model.
pub fn finish(job: &Job, workdir: Workdir, report: &Report) -> Result<()> {
    let config = job.config();
    let dense_tensors = outside_layers(job);
    // AWQ kernels elsewhere take f16 alone.
    let float = matches!(job.settings.scheme, Scheme::Awq { .. }).then_some(Float::F16);
    let entries = dense_tensors.iter().map(|tensor| Entry::copy(tensor, job.folder.source(), float)).collect();
    let mut last_shard = workdir.create_partial()?;
    shard::write(entries, &mut last_shard)?;
    workdir.publish(last_shard, &shard_name(config.layers.len(), config))?;

    let index = shard_index(config, &workdir)?;
    copy_documents(job, &workdir)?;
    workdir.publish_json("model.safetensors.index.json", &index)?;
    workdir.publish_json(REPORT, report)?;
    workdir.publish_json(CONFIG, &config::quantized_config(job, &dense_tensors)?)?;
    workdir.close()
}

/// The content of `model.safetensors.index.json`, from the headers of the shards as written.
fn shard_index(config: &Config, workdir: &Workdir) -> Result<Value> {
    let files = Files::new(workdir.folder());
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

fn outside_layers<'a>(job: &'a Job) -> Vec<&'a Tensor> {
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

fn copy_documents(job: &Job, workdir: &Workdir) -> Result<()> {
    let folder = job.folder.path();
    let unreadable = |cause| Error::file(folder.display(), format!("cannot be read: {cause}"));
    for entry in fs::read_dir(folder).map_err(unreadable)? {
        let path = entry.map_err(unreadable)?.path();
        let Some(name) = path.file_name().and_then(|name| name.to_str()) else { continue };
        if is_copied(name) && path.is_file() {
            let mut file = workdir.create_partial()?;
            file.write(&fs::read(&path).map_err(unreadable)?)?;
            workdir.publish(file, name)?;
        }
    }
    Ok(())
}

/// The tokenizer, templates, generation settings and licence, and any code that other runtimes load the model with.
fn is_copied(name: &str) -> bool {
    let is_text_file = text::FILES.contains(&name) && name != CONFIG;
    let is_settings = ["generation_config.json", "preprocessor_config.json"].contains(&name);
    let is_licence = name.starts_with("LICENSE") || name.starts_with("NOTICE");
    is_text_file || is_settings || is_licence || name.ends_with(".py")
}
