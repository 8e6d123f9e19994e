//! Checks the files that an earlier run wrote, and clears away those that must be written again.

use halfbyte::internal::Files;
use halfbyte_core::Result;
use halfbyte_core::checkpoint::{Tensor, Tensors};

use crate::calibration::Layer;
use crate::checksum::{self, Checksums};
use crate::job::Job;
use crate::output::{self, documents, shard_name};
use crate::report::Report;
use crate::settings::{Listener, Progress};
use crate::workdir::{self, CONFIG, REPORT, Workdir};

/// What a finished folder needs.
pub enum Need {
    Nothing,
    /// Files that are made from the source alone.
    Copies,
    /// Layers, which take the calibration text.
    Layers,
}

/// Compares a finished folder with its report and its source, and says what differs. It writes nothing.
pub fn examine(job: &Job, report: &Report, listener: Listener) -> Result<Need> {
    let config = job.config();
    let layers = config.layers.len();
    let written = &report.sha256;
    let mut damaged = Vec::new();
    for index in 0..=layers {
        listener(Progress::Step { task: "checking", done: index, total: layers + 1 });
        damaged.extend((!is_intact(job, index, written)).then_some(index));
    }
    match damaged.first() {
        Some(&index) if index < layers => return Ok(Need::Layers),
        Some(_) => return Ok(Need::Copies),
        None => {}
    }

    let mut stale = documents::leftovers(job, written)?;
    for name in documents::names(job)? {
        if !documents::holds(job, &name, &output::document(job, &name)?) {
            stale.push(name);
        }
    }
    if !stale.is_empty() {
        listener(Progress::Notice(&format!("mending what differs from the source: {}", stale.join(", "))));
        return Ok(Need::Copies);
    }
    workdir::remove_state(&job.settings.output);
    let doubt = if written.is_empty() { "; its report has no checksums, so its numbers were not checked" } else { "" };
    listener(Progress::Notice(&format!("the folder already holds this very conversion{doubt}")));
    Ok(Need::Nothing)
}

/// Removes a finished folder's damaged shards and its copies of files that the source has lost. Without a shard it is
/// no model, so `config.json` goes too.
pub fn clear(job: &Job, workdir: &Workdir, written: &mut Checksums, listener: Listener) -> Result<()> {
    for name in documents::leftovers(job, written)? {
        documents::save_edits(workdir, &name, &[], written, listener)?;
        workdir.remove(&name)?;
    }
    let names = documents::names(job)?;
    written.retain(|name, _| names.contains(name) || name.ends_with(".safetensors"));
    if clear_shards(job, workdir, job.config().layers.len() + 1, written, listener)? {
        documents::save_edits(workdir, CONFIG, &output::document(job, CONFIG)?, written, listener)?;
        workdir.remove(CONFIG)?;
    }
    Ok(())
}

/// Makes a finished folder an unfinished one, whose checksums are saved as the state called `name`.
pub fn unfinish(job: &Job, workdir: &Workdir, report: Report, name: &str, listener: Listener) -> Result<()> {
    let mut written = report.sha256;
    clear(job, workdir, &mut written, listener)?;
    workdir.save_state(name, &written)?;
    workdir.remove(REPORT)
}

/// Checks the first `count` shards, and says whether any was lost or damaged. Afterwards `written` has the others.
pub fn clear_shards(
    job: &Job,
    workdir: &Workdir,
    count: usize,
    written: &mut Checksums,
    listener: Listener,
) -> Result<bool> {
    let mut is_any_damaged = false;
    for index in 0..count {
        let name = shard_name(index, job.config());
        if is_intact(job, index, written) {
            if !written.contains_key(&name) {
                written.insert(name.clone(), workdir.checksum(&name)?);
            }
            continue;
        }
        is_any_damaged = true;
        written.remove(&name);
        listener(Progress::Notice(&format!("{name} is lost or damaged, and will be written again")));
        // A shard that still opens may be one that someone has changed on purpose.
        match output::read_shard(&Files::new(workdir.folder()), &name) {
            Ok(_) => workdir.set_aside(&name, listener)?,
            Err(_) => workdir.remove(&name)?,
        }
    }
    Ok(is_any_damaged)
}

/// Whether the output's file called `name` is as it was `written`.
pub fn has_checksum(job: &Job, name: &str, written: &Checksums) -> bool {
    let found = || checksum::of_file(&job.settings.output.join(name));
    written.get(name).is_some_and(|expected| found().is_ok_and(|found| found == *expected))
}

/// A shard with no checksum can only be held to its length, and its tensors' names and shapes.
fn is_intact(job: &Job, index: usize, written: &Checksums) -> bool {
    let name = shard_name(index, job.config());
    if written.contains_key(&name) {
        return has_checksum(job, &name, written);
    }
    let files = Files::new(&job.settings.output);
    let has_its_tensors = |tensors: Tensors| match index < job.config().layers.len() {
        true => Layer::new(job.config(), index, &files, &tensors).is_ok(),
        false => outline(tensors.sorted()) == outline(output::outside_layers(job)),
    };
    output::read_shard(&files, &name).is_ok_and(has_its_tensors)
}

fn outline(tensors: Vec<&Tensor>) -> Vec<(&str, &[usize])> {
    tensors.into_iter().map(|tensor| (tensor.name.as_str(), &tensor.shape[..])).collect()
}
