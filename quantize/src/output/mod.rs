//! The folder that is written: a shard for each layer, one for every other tensor, and the text files.

pub mod awq;
pub mod int8;
mod settings;
pub mod shard;
pub mod workdir;

use std::collections::{BTreeMap, HashSet};
use std::fs;

use halfbyte::internal::Files;
use halfbyte_core::checkpoint::{Source, Tensor, Tensors};
use halfbyte_core::models::{Blueprint, Config};
use halfbyte_core::weights::Float;
use halfbyte_core::{Error, Result, text};
use pollster::block_on;
use ring::digest::{Context, SHA256};
use serde_json::json;

use crate::Report;
use crate::conversion::Job;
use crate::settings::{Scheme, context};
use crate::text::{TextSource, file, most_file_bytes};
use shard::Entry;
use workdir::{CONFIG, REPORT, Workdir};

/// As much of each tensor goes into the fingerprint. Any fine-tune changes some of it.
const SAMPLED_BYTES: u64 = 4096;

/// Shards are numbered by layer, and the last holds all else.
pub fn shard_name(index: usize, config: &Config) -> String {
    format!("model-{:05}-of-{:05}.safetensors", index + 1, config.layers + 1)
}

pub fn read_shard(files: &Files, name: &str) -> Result<Tensors> {
    let size = block_on(files.size(name))?.ok_or_else(|| Workdir::damaged(files.path(name).as_ref(), "it is gone"))?;
    block_on(Tensors::of_file(files, name, size))
}

/// Stands for all that the output's bytes depend on, apart from the backend.
pub fn fingerprint(job: &Job) -> Result<String> {
    let (mut hash, source) = (Context::new(&SHA256), job.folder.source());
    let mut scheme = job.settings.scheme.clone();
    if let Scheme::Awq { calibration: Some(calibration), .. } = &mut scheme
        && let TextSource::File(path) = calibration.source.clone()
    {
        hash.update(&file::read_start(&path, most_file_bytes(calibration))?);
        // Its content counts, and not its place.
        calibration.source = TextSource::File(Default::default());
    }
    let (version, config) = (env!("CARGO_PKG_VERSION"), &job.folder.checkpoint.config);
    hash.update(format!("{version} {scheme:?} {} {config:?}", job.settings.seed).as_bytes());
    for tensor in job.tensors.sorted() {
        let (file, bytes) = tensor.extent();
        hash.update(tensor.name.as_bytes());
        hash.update(&block_on(source.read(file, bytes.start..bytes.end.min(bytes.start + SAMPLED_BYTES)))?);
    }
    Ok(hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}

/// Writes all that is not a layer. The settings come last, because they make the folder a model.
pub fn finish(job: &Job, workdir: Workdir, report: &Report) -> Result<()> {
    let (config, source, rest) = (&job.folder.checkpoint.config, job.folder.source(), outside_layers(job));
    // AWQ kernels elsewhere take f16 alone.
    let float = matches!(job.settings.scheme, Scheme::Awq { .. }).then_some(Float::F16);
    let entries = rest.iter().map(|tensor| Entry::copy(tensor, source, float)).collect();
    workdir.publish(shard::write(entries, workdir.draft()?)?, &shard_name(config.layers, config))?;

    let (files, mut weight_map, mut total_size) = (Files::new(workdir.folder()), BTreeMap::new(), 0);
    for name in (0..=config.layers).map(|index| shard_name(index, config)) {
        for tensor in read_shard(&files, &name)?.sorted() {
            total_size += tensor.extent().1.end - tensor.extent().1.start;
            weight_map.insert(tensor.name.clone(), name.clone());
        }
    }
    copy_documents(job, &workdir)?;
    workdir.publish_json(
        "model.safetensors.index.json",
        &json!({ "metadata": { "total_size": total_size }, "weight_map": weight_map }),
    )?;
    workdir.publish_json(REPORT, report)?;
    workdir.publish_json(CONFIG, &settings::config(job, &rest)?)?;
    workdir.close()
}

fn outside_layers<'a>(job: &'a Job) -> Vec<&'a Tensor> {
    let config = &job.folder.checkpoint.config;
    let layers = (0..config.layers).flat_map(|layer| Blueprint::layer(config, context(config), layer).recipes);
    let written: HashSet<String> = layers.flat_map(|recipe| recipe.parts).map(|part| part.name).collect();
    let is_unused =
        |name: &str| name.ends_with("rotary_emb.inv_freq") || (config.tied && name.ends_with("lm_head.weight"));
    job.tensors
        .sorted()
        .into_iter()
        .filter(|tensor| !written.contains(&tensor.name) && !is_unused(&tensor.name))
        .collect()
}

/// The tokenizer, templates, generation settings and licence, and any code that other runtimes load the model with.
fn copy_documents(job: &Job, workdir: &Workdir) -> Result<()> {
    let folder = job.folder.path();
    let unreadable = |cause| Error::file(folder.display(), format!("cannot be read: {cause}"));
    for entry in fs::read_dir(folder).map_err(unreadable)? {
        let path = entry.map_err(unreadable)?.path();
        let Some(name) = path.file_name().and_then(|name| name.to_str()).filter(|&name| name != CONFIG) else {
            continue;
        };
        let is_known =
            text::FILES.contains(&name) || ["generation_config.json", "preprocessor_config.json"].contains(&name);
        if path.is_file()
            && (is_known || name.ends_with(".py") || name.starts_with("LICENSE") || name.starts_with("NOTICE"))
        {
            let mut draft = workdir.draft()?;
            draft.write(&fs::read(&path).map_err(unreadable)?)?;
            workdir.publish(draft, name)?;
        }
    }
    Ok(())
}
