//! Which revision of a hub model is meant, and where it is kept.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use halfbyte::LoadOptions;
use halfbyte::internal::{Fetch, Folder, HubCache, download_drafter, expand_home};

use crate::console;

#[derive(Args)]
pub struct HubFlags {
    /// The hub model's branch, tag or commit
    #[arg(long)]
    revision: Option<String>,
    #[command(flatten)]
    cache: CacheFlags,
}

impl HubFlags {
    pub fn open(&self, mut model: PathBuf) -> Result<Folder> {
        match &self.revision {
            Some(_) if model.is_dir() => console::notice("--revision changes nothing: the model is a folder"),
            Some(revision) => model.as_mut_os_string().push(format!("@{revision}")),
            None => {}
        }
        Ok(Folder::open_in(self.cache.download_dir.as_deref(), &model, Fetch::Everything, &mut console::reporter())?)
    }

    /// Fetches any draft model that `options` name, into the same cache.
    pub fn download_drafter(&self, options: &LoadOptions) -> Result<LoadOptions> {
        let cache = self.cache.download_dir.as_deref();
        Ok(download_drafter(options, cache, Fetch::Everything, &mut console::reporter())?)
    }
}

#[derive(Args)]
pub struct CacheFlags {
    /// Where hub models are kept [default: the standard hub cache]
    #[arg(long, value_name = "FOLDER")]
    download_dir: Option<PathBuf>,
}

impl CacheFlags {
    pub fn open(&self) -> Result<HubCache> {
        Ok(HubCache::new(self.download_dir.as_deref().map(expand_home))?)
    }
}
