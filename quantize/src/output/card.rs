//! The model card: the hub's front matter, and the report. The source's own card is about the dense model, so only its
//! licence is carried over.

use std::fs;

use halfbyte_core::{Error, Result};
use serde::Serialize;

use super::documents;
use crate::checksum;
use crate::job::Job;
use crate::licence::{CARD, Licence};
use crate::report::{Report, Version};
use crate::settings::Layout;
use crate::workdir::REPORT;

#[derive(Serialize)]
struct FrontMatter<'a> {
    #[serde(flatten)]
    licence: Licence,
    #[serde(skip_serializing_if = "Option::is_none")]
    base_model: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    base_model_relation: Option<&'a str>,
    pipeline_tag: &'a str,
    tags: [&'a str; 2],
}

/// The card, or `None` if the folder's format has none.
pub fn content(job: &Job, report: &Report) -> Result<Option<String>> {
    if job.version == Version::FIRST {
        return Ok(None);
    }
    // Only the cache says truly which model this is. `_name_or_path` and a card's `base_model` may name its parent.
    let origin = job.folder.hub_origin();
    let base_model = origin.as_ref().map(|(repository, _)| repository.as_str());
    let copied = documents::names(job)?;
    let mut licence = job.licence.clone();
    let works_from_here = |link: &String| {
        let is_copied = copied.iter().any(|name| name == link.trim_start_matches("./"));
        link.starts_with("https://") || link.starts_with("http://") || is_copied
    };
    licence.license_link = licence.license_link.filter(works_from_here);
    let front_matter = FrontMatter {
        licence,
        base_model,
        base_model_relation: base_model.and(Some("quantized")),
        pipeline_tag: if job.config().vision.is_some() { "image-text-to-text" } else { "text-generation" },
        tags: ["halfbyte", if job.layout() == Layout::AwqGemm { "awq" } else { "compressed-tensors" }],
    };
    let front_matter = serde_yaml_ng::to_string(&front_matter).map_err(|cause| Error::Request(cause.to_string()))?;

    let architecture = job.config().architecture;
    let title = base_model.unwrap_or(architecture);
    let source = origin.as_ref().map_or(format!("a dense `{architecture}` model"), |(repository, commit)| {
        format!("[`{repository}`](https://huggingface.co/{repository}/tree/{commit})")
    });
    // Markdown leaves an indented block as text, whatever the calibration file is called.
    let row = |(name, value): (&str, String)| format!("    {name:16} {}\n", value.replace(char::is_control, " "));
    let figures = String::from_iter(report.summary().map(row));
    Ok(Some(format!(
        "---\n{front_matter}---\n\n# `{title}`, quantized\n\n\
         Made by `halfbyte quantize` from {source}.\n\n\
         The figures compare it with the dense model, on text that it was not calibrated on.\n\n\
         {figures}\n\
         [`{REPORT}`]({REPORT}) has each layer's error and the files' checksums.\n"
    )))
}

/// Whether `card` is to be written. A card is there to be added to, so one that someone has edited stays.
pub fn is_due(job: &Job, report: &Report, card: &str) -> bool {
    let Ok(found) = fs::read(job.settings.output.join(CARD)) else { return true };
    found != card.as_bytes() && report.sha256.get(CARD) == Some(&checksum::of_bytes(&found))
}
