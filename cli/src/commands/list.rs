//! `halfbyte list`: the models in the hub cache.

use std::time::SystemTime;

use anyhow::Result;
use halfbyte::internal::{CachedModel, CachedRevision, Readiness, readable_bytes};
use indicatif::HumanDuration;
use serde_json::{Value, json};

use crate::console;
use crate::flags::CacheFlags;

const HEADINGS: [&str; 6] = ["MODEL", "SIZE", "FORMAT", "STATUS", "MODIFIED", "REVISIONS"];

#[derive(clap::Args)]
pub struct List {
    /// Print one JSON object, with each revision and why it cannot run
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cache: CacheFlags,
}

impl List {
    pub fn execute(self) -> Result<()> {
        let models = self.cache.open()?.models()?;
        if self.json {
            return console::emit_json(&json!({"models": Vec::from_iter(models.iter().map(model_json))}));
        }
        let rows = Vec::from_iter([HEADINGS.map(String::from)].into_iter().chain(models.iter().map(row)));
        let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
        let widths = Vec::from_iter((0..HEADINGS.len()).map(width));
        for row in &rows {
            let line = String::from_iter(row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}  ")));
            console::emit(format_args!("{}\n", line.trim_end()))?;
        }
        Ok(())
    }
}

/// The status of a revision, and the reason for it. A model with no revision has only begun to download.
fn status(revision: Option<&CachedRevision>) -> (&'static str, Option<&str>) {
    match revision.map(|revision| &revision.readiness) {
        Some(Readiness::Whole) => ("whole", None),
        Some(Readiness::Unsupported(problem)) => ("unsupported", Some(problem)),
        Some(Readiness::Incomplete(problem)) => ("incomplete", Some(problem)),
        None => ("incomplete", None),
    }
}

/// A model's format and status are those of its first revision.
fn row(model: &CachedModel) -> [String; HEADINGS.len()] {
    let first = model.revisions.first();
    let name = |revision: &CachedRevision| match revision.refs.as_slice() {
        [] => revision.commit[..7].to_owned(),
        refs => refs.join("="),
    };
    [
        model.id.clone(),
        readable_bytes(model.bytes),
        first.and_then(|revision| revision.format).unwrap_or("-").to_owned(),
        status(first).0.to_owned(),
        format!("{} ago", HumanDuration(model.modified.elapsed().unwrap_or_default())),
        Vec::from_iter(model.revisions.iter().map(name)).join(", "),
    ]
}

fn model_json(model: &CachedModel) -> Value {
    let first = model.revisions.first();
    json!({
        "id": model.id,
        "bytes": model.bytes,
        "format": first.and_then(|revision| revision.format),
        "status": status(first).0,
        "modified": model.modified.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs(),
        "revisions": Vec::from_iter(model.revisions.iter().map(revision_json)),
    })
}

fn revision_json(revision: &CachedRevision) -> Value {
    let (status, problem) = status(Some(revision));
    json!({
        "commit": revision.commit,
        "refs": revision.refs,
        "folder": revision.folder.to_string_lossy(),
        "format": revision.format,
        "status": status,
        "problem": problem,
    })
}
