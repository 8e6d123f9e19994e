//! The folder that is written: the shards and the text files.

pub mod card;
mod config;
pub mod documents;
pub mod int4;
pub mod int8;
pub mod layout;
pub mod merge;
pub mod shard;
mod tensors;

use std::collections::BTreeMap;

use halfbyte::internal::Files;
use halfbyte_core::Result;
use halfbyte_core::weights::Float;
use serde_json::{Value, json};

use self::layout::{Shard, outside_layers};
use self::shard::Entry;
use crate::checksum;
use crate::job::Job;
use crate::licence::CARD;
use crate::report::Report;
use crate::settings::{Listener, Scheme};
use crate::workdir::{CONFIG, REPORT, Workdir, pretty_json};

/// Writes what `report.sha256` lacks or has out of date, but for the layers. `config.json` comes last, because it makes
/// the folder a model.
pub fn finish(job: &Job, workdir: Workdir, report: &mut Report, listener: Listener) -> Result<()> {
    let written = &mut report.sha256;
    let last_name = layout::holders(job, written).remove(job.config().layers.len());
    if !written.contains_key(&last_name) {
        // AWQ kernels elsewhere take f16 alone.
        let float = matches!(job.settings.scheme, Scheme::Awq { .. }).then_some(Float::F16);
        let dense_tensors = outside_layers(job);
        let entries = dense_tensors.iter().map(|tensor| Entry::copy(tensor, job.folder.source(), float)).collect();
        let mut last_part = workdir.create_partial()?;
        shard::write(entries, &mut last_part)?;
        workdir.publish(last_part, &last_name)?;
        written.insert(last_name.clone(), workdir.checksum(&last_name)?);
    }
    merge::merge(job, &workdir, written, listener)?;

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
    if let Some(card) = card::content(job, report)? {
        if card::is_due(job, report, &card) {
            workdir.publish_bytes(CARD, card.as_bytes())?;
        }
        report.sha256.insert(CARD.into(), checksum::of_bytes(card.as_bytes()));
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
        documents::INDEX => pretty_json(&shard_index(job)?),
        _ => documents::read_source(job, name),
    }
}

/// The content of `model.safetensors.index.json`, from the headers of the shards as written.
fn shard_index(job: &Job) -> Result<Value> {
    let files = Files::new(&job.settings.output);
    let mut weight_map = BTreeMap::new();
    let mut total_size = 0;
    for Shard { name, .. } in layout::shards(job) {
        for tensor in shard::read(&files, &name)?.sorted() {
            let (_, bytes) = tensor.extent();
            total_size += bytes.end - bytes.start;
            weight_map.insert(tensor.name.clone(), name.clone());
        }
    }
    Ok(json!({ "metadata": { "total_size": total_size }, "weight_map": weight_map }))
}
