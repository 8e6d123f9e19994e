//! Fetches one commit of a model, from the cache where that is enough.

use std::path::{Path, PathBuf};

use halfbyte_core::checkpoint::EmbeddingConfig;
use halfbyte_core::models::Vision;
use halfbyte_core::{Error, Result};

use super::api::{Api, Listing};
use super::cache::Cache;
use super::download;
use super::failure::Failure;
use super::id::ModelId;
use super::integrity::Condition;
use super::names::FileName;
use super::settings::Settings;
use super::snapshot::Snapshot;
use super::weights::{listed_entries, shards};
use crate::gguf;
use crate::report::{Report, Reporter};

/// A model on the hub, and its place in the cache that is shared with `huggingface_hub`.
pub struct HubModel {
    pub(super) id: ModelId,
    pub(super) settings: Settings,
}

impl HubModel {
    /// `None` unless `name` is a hub id. Makes no request.
    ///
    /// Reads the variables that `huggingface_hub` reads: `HF_HOME`, `HF_HUB_CACHE`, `HF_TOKEN`, `HF_ENDPOINT`,
    /// `HF_HUB_OFFLINE`, `HTTPS_PROXY` and their kin. `cache` overrules them.
    pub fn find(name: &Path, cache: Option<PathBuf>) -> Result<Option<Self>> {
        let Some(id) = name.to_str().and_then(ModelId::parse) else { return Ok(None) };
        let settings = Settings::from_env()?;
        Ok(Some(Self { id, settings: Settings { cache: cache.unwrap_or(settings.cache), ..settings } }))
    }

    /// Returns a folder with one commit of the model, downloading what the cache lacks or holds damaged.
    ///
    /// The folder has those of `documents` that the repository has and, if `weights`, the weights that a loader would
    /// choose. Offline, or when the hub does not answer, the cached commit is used.
    pub fn fetch(&self, documents: &[&str], weights: bool, report: Reporter) -> Result<PathBuf> {
        let id = &self.id;
        let documents = documents.iter().map(|name| document_name(name)).collect::<Result<Vec<_>>>()?;
        let cache = Cache::new(&self.settings, id);
        let current = cache.current();
        let survey = current.as_ref().map(|snapshot| snapshot.survey(&documents, weights, report)).unwrap_or_default();
        let files_that_are = |condition| {
            Vec::from_iter(survey.iter().filter(|(_, found)| *found == condition).map(|(file, _)| file.as_str()))
        };
        // Settings are fetched before weights, and one notice is enough.
        for file in files_that_are(Condition::Edited).into_iter().filter(|_| weights) {
            report(Report::Notice(&format!("the cached {file} of {id} has been edited; delete it to get the hub's")));
        }
        let damaged = files_that_are(Condition::Damaged);
        let cached = current.filter(|snapshot| damaged.is_empty() && snapshot.can_serve(&documents, weights));
        // A commit never changes, so for a whole copy of one the hub can only supply hashes.
        let is_final =
            id.commit().is_some() && cached.as_ref().is_some_and(|snapshot| in_doubt(snapshot, &documents).is_empty());
        if let Some(snapshot) = &cached
            && is_final
            && snapshot.unaccounted(&documents).is_empty()
            && files_that_are(Condition::Unidentified).is_empty()
        {
            return Ok(snapshot.folder());
        }
        if self.settings.offline {
            return match cached {
                Some(snapshot) => Ok(use_unchecked(id, &snapshot, &documents, report)),
                None => Err(self.not_cached(&damaged, "HF_HUB_OFFLINE is set; unset it to download the model")),
            };
        }

        let api = Api::new(&self.settings, id)?;
        let listing = if cached.is_some() { api.probe_listing() } else { api.listing(report) };
        match (listing, cached) {
            (Ok(listing), _) => update(id, &api, &cache, &listing, &documents, weights, report),
            (Err(Failure::Fatal(error)), None) => Err(error),
            (Err(Failure::Fatal(error)), Some(_)) if !is_final => {
                Err(Error::Download(format!("{error}; or set HF_HUB_OFFLINE=1 to use the cached copy")))
            }
            (Err(failure), None) => Err(self.not_cached(&damaged, &failure.with_advice())),
            (Err(failure), Some(snapshot)) => {
                report(Report::Notice(&format!("{failure}; using the cached copy of {id}")));
                Ok(use_unchecked(id, &snapshot, &documents, report))
            }
        }
    }

    fn not_cached(&self, damaged: &[&str], reason: &str) -> Error {
        let id = &self.id;
        let current = Cache::new(&self.settings, id).current();
        if let Some(advice) = current.and_then(|snapshot| gguf::advice_on_folder(&snapshot.folder())) {
            return Error::Download(format!("{id}: the cached copy {advice}"));
        }
        let cache = self.settings.cache.display();
        let damage =
            if damaged.is_empty() { String::new() } else { format!(" (damaged or changed: {})", damaged.join(", ")) };
        Error::Download(format!("{id}: there is no whole copy in {cache}{damage}, and {reason}"))
    }
}

fn document_name(name: &str) -> Result<FileName> {
    FileName::parse(name).ok_or_else(|| Error::Download(format!("{name:?} is not a path inside a repository")))
}

/// The documents that the cache may lack. Those of embedding models and image processors do not count: few models have
/// them, and the first release kept no record of them.
fn in_doubt<'a>(snapshot: &Snapshot, documents: &'a [FileName]) -> Vec<&'a str> {
    let is_rare = |name: &&str| EmbeddingConfig::FILES.contains(name) || Vision::PROCESSOR_FILES.contains(name);
    snapshot.unaccounted(documents).into_iter().filter(|name| !is_rare(name)).collect()
}

/// Another program may have cached only the documents that it needed, and without the hub nobody can say whether the
/// rest exist. Refusing would make most such caches useless offline.
fn use_unchecked(id: &ModelId, snapshot: &Snapshot, documents: &[FileName], report: Reporter) -> PathBuf {
    let names = in_doubt(snapshot, documents).join(", ");
    if !names.is_empty() {
        report(Report::Notice(&format!(
            "the cached copy of {id} has no {names}; run once online to fetch any that exist"
        )));
    }
    snapshot.folder()
}

/// Brings the listed commit into the cache, small files first, and only then points the revision at it.
fn update(
    id: &ModelId,
    api: &Api,
    cache: &Cache,
    listing: &Listing,
    documents: &[FileName],
    weights: bool,
    report: Reporter,
) -> Result<PathBuf> {
    // Some GGUF repositories have good settings, which are all that a caller without `weights` reads.
    let advice = gguf::advice_on_files(&listing.files);
    let refusal = advice.map(|advice| Error::Download(format!("{id}: the repository {advice}")));
    if let Some(refusal) = &refusal
        && (weights || !documents.iter().any(|document| listing.has(document)))
    {
        return Err(refusal.clone());
    }
    let _lock = cache.exclude_removal();
    let snapshot = cache.snapshot(listing.commit.clone());
    let entries = if weights { listed_entries(id, listing, &snapshot.named_weight_files())? } else { Vec::new() };
    snapshot.create()?;
    let mut fetch = |file: &FileName| download::ensure(api, cache, &snapshot, file, report);
    for document in documents {
        if listing.has(document) {
            fetch(document)?;
        } else {
            snapshot.mark_absent(document);
        }
    }
    if let Some(refusal) = refusal.filter(|_| snapshot.checkpoint().is_err()) {
        return Err(refusal);
    }
    for entry in &entries {
        fetch(entry)?;
        let shards = shards(entry, &snapshot.path(entry))?;
        if let Some(shard) = shards.iter().find(|shard| !listing.has(shard)) {
            return Err(Error::Download(format!(
                "{id}: {entry} names {shard}, which the repository lacks; try another revision"
            )));
        }
        for shard in &shards {
            fetch(shard)?;
        }
    }

    // A look at a newer commit's documents must not take the older weights away from offline runs.
    let strands_weights = !snapshot.has_weights() && cache.current().is_some_and(|old| old.has_weights());
    if !strands_weights && let Err(error) = cache.set_current(&listing.commit) {
        report(Report::Notice(&format!("{error}; offline runs will not find this version of {id}")));
    }
    Ok(snapshot.folder())
}
