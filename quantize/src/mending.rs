//! Checks the files that an earlier run wrote, and clears away those that must be written again.

use halfbyte::internal::Files;
use halfbyte_core::Result;
use halfbyte_core::checkpoint::{Tensor, Tensors};

use crate::calibration::Layer;
use crate::checksum::{self, Checksums};
use crate::job::Job;
use crate::licence::CARD;
use crate::output::{self, card, documents, layout, shard};
use crate::report::Report;
use crate::settings::{Listener, Progress};
use crate::workdir::{self, CHECKSUMS, CONFIG, REPORT, Workdir};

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
    let layers = job.config().layers.len();
    let written = &report.sha256;
    let mut damaged = Vec::new();
    for (part, name) in files_to_check(job, layers + 1, written) {
        listener(Progress::Step { task: "checking", done: part, total: layers + 1 });
        damaged.extend((!is_intact(job, part, &name, written)).then_some(part));
    }
    match damaged.first() {
        Some(&part) if part < layers => return Ok(Need::Layers),
        Some(_) => return Ok(Need::Copies),
        None => {}
    }

    let mut stale = documents::leftovers(job, written)?;
    for name in documents::names(job)? {
        if !documents::holds(job, &name, &output::document(job, &name)?) {
            stale.push(name);
        }
    }
    if card::content(job, report)?.is_some_and(|card| card::is_due(job, report, &card)) {
        stale.push(CARD.into());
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
    written.retain(|name, _| names.contains(name) || name == CARD || name.ends_with(".safetensors"));
    if clear_shards(job, workdir, job.config().layers.len() + 1, written, listener)? {
        documents::save_edits(workdir, CONFIG, &output::document(job, CONFIG)?, written, listener)?;
        workdir.remove(CONFIG)?;
    }
    Ok(())
}

/// Makes a finished folder an unfinished one, whose checksums are saved in its state.
pub fn unfinish(job: &Job, workdir: &Workdir, report: Report, listener: Listener) -> Result<()> {
    let mut written = report.sha256;
    clear(job, workdir, &mut written, listener)?;
    workdir.save_state(CHECKSUMS, &written)?;
    workdir.remove(REPORT)
}

/// Checks the weights that are `written`, and the first `count` parts in any case, and says whether any file was lost
/// or damaged. Afterwards `written` has the others.
pub fn clear_shards(
    job: &Job,
    workdir: &Workdir,
    count: usize,
    written: &mut Checksums,
    listener: Listener,
) -> Result<bool> {
    let mut is_any_damaged = false;
    for (part, name) in files_to_check(job, count, written) {
        if is_intact(job, part, &name, written) {
            if !written.contains_key(&name) {
                written.insert(name.clone(), workdir.checksum(&name)?);
            }
            continue;
        }
        is_any_damaged = true;
        written.remove(&name);
        listener(Progress::Notice(&format!("{name} is lost or damaged, and will be written again")));
        // A shard that still opens may be one that someone has changed on purpose.
        match shard::read(&Files::new(workdir.folder()), &name) {
            Ok(_) => workdir.set_aside(&name, listener)?,
            Err(_) => workdir.remove(&name)?,
        }
    }
    Ok(is_any_damaged)
}

/// Each file that is `written` or holds one of the first `count` parts, with the first part that it holds.
fn files_to_check(job: &Job, count: usize, written: &Checksums) -> Vec<(usize, String)> {
    let mut files = Vec::from_iter(layout::holders(job, written).into_iter().enumerate());
    files.retain(|(part, name)| *part < count || written.contains_key(name));
    files.dedup_by(|(_, one), (_, other)| one == other);
    files
}

/// A file with no checksum has one part, and can only be held to its length, and its tensors' names and shapes.
fn is_intact(job: &Job, part: usize, name: &str, written: &Checksums) -> bool {
    if let Some(expected) = written.get(name) {
        return checksum::of_file(&job.settings.output.join(name)).is_ok_and(|found| found == *expected);
    }
    let files = Files::new(&job.settings.output);
    let has_its_tensors = |tensors: Tensors| match part < job.config().layers.len() {
        true => Layer::new(&job.saved_config, part, &files, &tensors).is_ok(),
        false => outline(tensors.sorted()) == outline(layout::outside_layers(job)),
    };
    shard::read(&files, name).is_ok_and(has_its_tensors)
}

fn outline(tensors: Vec<&Tensor>) -> Vec<(&str, &[usize])> {
    tensors.into_iter().map(|tensor| (tensor.name.as_str(), &tensor.shape[..])).collect()
}
