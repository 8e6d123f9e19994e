//! Identifies a conversion, so that only the same one resumes in a folder.

use halfbyte_core::Result;
use pollster::block_on;
use ring::digest::{Context, SHA256};

use crate::job::Job;
use crate::settings::Scheme;
use crate::text::{file, max_file_bytes};
use crate::text_source::TextSource;

/// How much of each tensor goes into the fingerprint. Any fine-tune changes some of it.
const SAMPLED_BYTES: u64 = 4096;

/// A hash of all that the output's bytes depend on, apart from the backend.
pub fn fingerprint(job: &Job) -> Result<String> {
    let mut hash = Context::new(&SHA256);
    let source = job.folder.source();
    let mut scheme = job.settings.scheme.clone();
    if let Scheme::Awq { calibration: Some(calibration), .. } = &mut scheme
        && let TextSource::File(path) = calibration.source.clone()
    {
        hash.update(&file::read_start(&path, max_file_bytes(calibration))?);
        // The file's content counts, and not its path.
        calibration.source = TextSource::File(Default::default());
    }
    let version = env!("CARGO_PKG_VERSION");
    let config = job.config();
    hash.update(format!("{version} {scheme:?} {} {config:?}", job.settings.seed).as_bytes());
    for tensor in job.tensors.sorted() {
        let (file, bytes) = tensor.extent();
        hash.update(tensor.name.as_bytes());
        hash.update(&block_on(source.read(file, bytes.start..bytes.end.min(bytes.start + SAMPLED_BYTES)))?);
    }
    Ok(hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}
