//! Identifies a conversion, so that only the same one resumes in a folder.

mod version_1;

use halfbyte_core::Result;
use halfbyte_core::checkpoint::read_documents;
use pollster::block_on;
use ring::digest::{Context, SHA256};
use serde_json::{Value, json};

use crate::checksum::hex;
use crate::job::Job;
use crate::settings::{Listener, Progress, Scheme};
use crate::text::{file, max_file_bytes};
use crate::text_source::TextSource;

/// How much of each tensor format 1 hashed.
const SAMPLED_BYTES: usize = 4096;
const CHUNK_BYTES: u64 = 1 << 20;

/// Hashes of all that the output's bytes depend on, apart from the backend. The first is for a new conversion, and the
/// others are what earlier formats gave the same one.
pub fn fingerprints(job: &Job, listener: Listener) -> Result<Vec<String>> {
    let mut scheme = job.settings.scheme.clone();
    let mut start = Context::new(&SHA256);
    if let Scheme::Awq { calibration: Some(calibration), .. } = &mut scheme
        && let TextSource::File(path) = calibration.source.clone()
    {
        start.update(&file::read_start(&path, max_file_bytes(calibration))?);
        // The file's content counts, and not its path.
        calibration.source = TextSource::File(Default::default());
    }
    let documents = block_on(read_documents(job.folder.source(), &["config.json"]))?;
    let config: Value = documents.get("config.json").map(|document| document.json()).transpose()?.unwrap_or_default();
    let [mut whole, mut sampled] =
        [settings_text(job, &scheme, &config), version_1::text(job, &scheme, &config)].map(|text| {
            let mut hash = start.clone();
            hash.update(text.as_bytes());
            hash
        });
    let tensors = job.tensors.sorted();
    for (done, tensor) in tensors.iter().enumerate() {
        listener(Progress::Step { task: "reading", done, total: tensors.len() });
        whole.update(tensor.name.as_bytes());
        sampled.update(tensor.name.as_bytes());
        let (file, bytes) = tensor.extent();
        for start in bytes.clone().step_by(CHUNK_BYTES as usize) {
            let chunk = block_on(job.folder.source().read(file, start..bytes.end.min(start + CHUNK_BYTES)))?;
            whole.update(&chunk);
            if start == bytes.start {
                sampled.update(&chunk[..chunk.len().min(SAMPLED_BYTES)]);
            }
        }
    }
    // Format 1 had no limit on shards, so a conversion with one is never among those.
    let earlier = job.settings.max_shard_size.is_none().then(|| hex(sampled.finish()));
    Ok([hex(whole.finish())].into_iter().chain(earlier).collect())
}

/// The options and `config.json`, whatever its spacing or order. No type of ours shapes it, so those are free to change.
fn settings_text(job: &Job, scheme: &Scheme, config: &Value) -> String {
    let scheme = match scheme {
        Scheme::Int8 => json!("int8"),
        Scheme::Awq { group, symmetric, calibration } => {
            let calibration = calibration.as_ref().map(|calibration| {
                let source = match calibration.source {
                    TextSource::Model => "model",
                    TextSource::File(_) => "file",
                    TextSource::Hub(dataset) => dataset.name,
                };
                json!({ "source": source, "samples": calibration.samples, "length": calibration.length })
            });
            json!({ "group": group, "symmetric": symmetric, "calibration": calibration })
        }
    };
    let mut settings = json!({ "scheme": scheme, "seed": job.settings.seed, "config": config });
    if let Some(size) = job.settings.max_shard_size {
        settings["max_shard_size"] = size.into();
    }
    settings.sort_all_objects();
    settings.to_string()
}
