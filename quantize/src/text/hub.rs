//! The hub's data sets that lmdeploy has names for. Only as much of one is fetched as is needed.

use std::cell::Cell;
use std::io::{self, BufReader, Read};
use std::path::Path;

use halfbyte::internal::DatasetFile;
use halfbyte_core::{Error, Result};

use super::{Pool, parquet, records};

/// The first training file of a data set.
#[derive(Debug, PartialEq)]
pub struct Dataset {
    pub name: &'static str,
    repository: &'static str,
    path: &'static str,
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

pub(super) fn named(name: &Path) -> Option<&'static Dataset> {
    DATASETS.iter().find(|dataset| name.as_os_str().eq_ignore_ascii_case(dataset.name))
}

pub(super) fn names() -> String {
    DATASETS.each_ref().map(|dataset| dataset.name).join(", ")
}

pub(super) fn read(Dataset { repository, path, .. }: &Dataset, most_bytes: u64, pool: &mut Pool) -> Result<()> {
    let mut read = || {
        let file = DatasetFile::new(repository, path).map_err(|error| error.to_string())?;
        let unpacked: Box<dyn Read> = match path.rsplit('.').next() {
            Some("gz") => Box::new(flate2::read::MultiGzDecoder::new(file)),
            Some("zst") => Box::new(
                ruzstd::decoding::StreamingDecoder::new(BufReader::new(file)).map_err(|cause| cause.to_string())?,
            ),
            _ => return parquet::read(file, pool),
        };
        let left = Cell::new(most_bytes);
        records::read(BufReader::new(Limited(unpacked, &left)), || left.get() == 0, pool)
    };
    read().map_err(|problem| {
        Error::Download(format!(
            "{path} of the data set {repository}: {problem}; or leave out --calib-dataset, which works offline"
        ))
    })
}

/// Like [`io::Take`], but what is left can be seen while something else owns it.
struct Limited<'a>(Box<dyn Read>, &'a Cell<u64>);

impl Read for Limited<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let count = (&mut self.0).take(self.1.get()).read(into)?;
        self.1.set(self.1.get() - count as u64);
        Ok(count)
    }
}
