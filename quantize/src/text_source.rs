//! The places that calibration text can come from, with the hub's data sets that lmdeploy has names for.

use std::path::{Path, PathBuf};

use halfbyte_core::{Error, Result};

/// Where calibration text comes from.
#[derive(Clone, Debug, PartialEq)]
pub enum TextSource {
    /// The model writes it.
    Model,
    /// Plain text, or JSON records.
    File(PathBuf),
    /// A data set on the hub.
    Hub(&'static Dataset),
}

impl TextSource {
    /// A file that exists, or else a data set by lmdeploy's name for it.
    pub fn find(name: PathBuf) -> Result<Self> {
        if name.is_file() {
            return Ok(Self::File(name));
        }
        if let Some(dataset) = find_dataset(&name) {
            return Ok(Self::Hub(dataset));
        }
        if name.is_dir() {
            return Err(Error::file(name.display(), "is a folder; give one text or JSONL file"));
        }
        let names = DATASETS.each_ref().map(|dataset| dataset.name).join(", ");
        Err(Error::file(name.display(), format!("no such file, and not one of the data sets {names}")))
    }
}

impl std::fmt::Display for TextSource {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Model => out.write_str("the model's own text"),
            Self::File(path) => path.file_name().unwrap_or_default().display().fmt(out),
            Self::Hub(dataset) => out.write_str(dataset.name),
        }
    }
}

/// The first training file of a data set.
#[derive(Debug, PartialEq)]
pub struct Dataset {
    pub name: &'static str,
    pub repository: &'static str,
    pub path: &'static str,
}

const fn dataset(name: &'static str, repository: &'static str, path: &'static str) -> Dataset {
    Dataset { name, repository, path }
}

static DATASETS: [Dataset; 7] = [
    dataset("wikitext2", "Salesforce/wikitext", "wikitext-2-raw-v1/train-00000-of-00001.parquet"),
    dataset("c4", "allenai/c4", "en/c4-train.00000-of-01024.json.gz"),
    dataset("pileval", "mit-han-lab/pile-val-backup", "val.jsonl.zst"),
    dataset("gsm8k", "openai/gsm8k", "main/train-00000-of-00001.parquet"),
    dataset("neuralmagic_calibration", "neuralmagic/calibration", "llm.parquet"),
    dataset("open-platypus", "garage-bAInd/Open-Platypus", "data/train-00000-of-00001-4fe2df04669d1669.parquet"),
    dataset("openwebtext", "Skylion007/openwebtext", "plain_text/train-00000-of-00080.parquet"),
];

fn find_dataset(name: &Path) -> Option<&'static Dataset> {
    DATASETS.iter().find(|dataset| name.as_os_str().eq_ignore_ascii_case(dataset.name))
}
