//! Which text files the folder gets, and how one gives way without the loss of anyone's edits.

use std::fs;
use std::path::Path;

use halfbyte_core::models::Vision;
use halfbyte_core::{Error, Result, text};

use super::layout::shards;
use crate::checksum::{self, Checksums};
use crate::job::Job;
use crate::settings::Listener;
use crate::workdir::{CONFIG, Workdir};

pub const INDEX: &str = "model.safetensors.index.json";

/// Every text file but the report and the card. A lone shard has no index.
pub fn names(job: &Job) -> Result<Vec<String>> {
    let mut names = copied_names(job.folder.path())?;
    names.extend((shards(job).len() > 1).then(|| INDEX.into()));
    names.push(CONFIG.into());
    Ok(names)
}

/// The copies of files that the source no longer has. Where nothing says what was `written`, any may be such a copy.
pub fn leftovers(job: &Job, written: &Checksums) -> Result<Vec<String>> {
    let in_source = copied_names(job.folder.path())?;
    let mut names = copied_names(&job.settings.output)?;
    names.retain(|name| !in_source.contains(name) && (written.is_empty() || written.contains_key(name)));
    Ok(names)
}

pub fn read_source(job: &Job, name: &str) -> Result<Vec<u8>> {
    let path = job.folder.path().join(name);
    fs::read(&path).map_err(|cause| unreadable(&path, cause))
}

/// Whether the output's file called `name` has exactly this content.
pub fn holds(job: &Job, name: &str, content: &[u8]) -> bool {
    fs::read(job.settings.output.join(name)).is_ok_and(|found| found == content)
}

/// Sets a file aside before it is removed or replaced, unless it is as it was `written` or only the start of its
/// `successor`.
pub fn save_edits(
    workdir: &Workdir,
    name: &str,
    successor: &[u8],
    written: &Checksums,
    listener: Listener,
) -> Result<()> {
    let path = workdir.folder().join(name);
    let is_ours =
        |found: Vec<u8>| successor.starts_with(&found) || written.get(name) == Some(&checksum::of_bytes(&found));
    if !path.exists() || fs::read(&path).is_ok_and(is_ours) { Ok(()) } else { workdir.set_aside(name, listener) }
}

fn copied_names(folder: &Path) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder).map_err(|cause| unreadable(folder, cause))? {
        let path = entry.map_err(|cause| unreadable(folder, cause))?.path();
        let name = path.file_name().and_then(|name| name.to_str());
        names.extend(name.filter(|name| is_copied(name) && path.is_file()).map(String::from));
    }
    names.sort();
    Ok(names)
}

fn unreadable(path: &Path, cause: std::io::Error) -> Error {
    Error::file(path.display(), format!("cannot be read: {cause}"))
}

/// The tokenizer, templates, generation settings and licence, and any code that other runtimes load the model with.
fn is_copied(name: &str) -> bool {
    let is_text_file = text::FILES.contains(&name) && name != CONFIG;
    let is_settings = name == "generation_config.json" || Vision::PROCESSOR_FILES.contains(&name);
    let is_licence = (name.starts_with("LICENSE") || name.starts_with("NOTICE")) && !name.ends_with(".bak");
    is_text_file || is_settings || is_licence || name.ends_with(".py")
}
