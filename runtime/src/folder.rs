//! Turns what the user typed into a folder on disk.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use halfbyte_core::chat::Prompter;
use halfbyte_core::checkpoint::{Document, EmbeddingConfig, Source, read_documents};
use halfbyte_core::load::Weights;
use halfbyte_core::models::{self, Checkpoint};
use halfbyte_core::text::{self, Tokenizer};
use halfbyte_core::{Error, Result};
use pollster::block_on;

use crate::files::Files;
use crate::gguf;
use crate::hub::HubModel;
use crate::report::Report;

/// How much of a hub model to download.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fetch {
    /// Only the settings files.
    Settings,
    /// All that running it needs.
    Everything,
}

impl Fetch {
    /// As much as `weights` need.
    pub fn of(weights: Weights) -> Self {
        if weights == Weights::Random { Self::Settings } else { Self::Everything }
    }
}

/// A model's folder, with its settings read and checked.
#[derive(Clone, Debug)]
pub struct Folder {
    files: Files,
    /// What the settings say.
    pub checkpoint: Checkpoint,
    /// A Jinja file to use in place of the folder's chat template.
    pub chat_template: Option<Document>,
}

impl Folder {
    /// Opens a folder, or else downloads the hub model of that name.
    pub fn open(model: &Path, fetch: Fetch, report: &mut dyn FnMut(Report<'_>)) -> Result<Self> {
        Self::open_in(None, model, fetch, report)
    }

    /// [`Self::open`], with downloads in `cache` if that is given.
    pub fn open_in(
        cache: Option<&Path>,
        model: &Path,
        fetch: Fetch,
        report: &mut dyn FnMut(Report<'_>),
    ) -> Result<Self> {
        let path = expand_home(model);
        if path.is_dir() {
            return Self::at(path, fetch);
        }
        if let Some(advice) = gguf::advice_on_name(&path) {
            let absence = if path.exists() { "" } else { "no such folder or file; " };
            return Err(Error::file(path.display(), format!("{absence}{advice}")));
        }
        if path.exists() {
            return Err(Error::file(
                path.display(),
                "is a file; give the folder that holds config.json and safetensors",
            ));
        }
        let Some(hub_model) = HubModel::find(model, cache.map(expand_home))? else {
            return Err(Error::file(
                path.display(),
                "no such folder, and not a hub id of the form owner/name[@revision]",
            ));
        };
        let mut download = |documents: &[&str], weights| {
            hub_model.fetch(documents, weights, report).map_err(|error| match error {
                Error::Download(cause) if path.parent().is_some_and(Path::is_dir) => {
                    Error::Download(format!("there is no folder {}, and as a hub id: {cause}", path.display()))
                }
                error => error,
            })
        };
        // Settings come first, so that a model which cannot run is refused before gigabytes are fetched.
        let settings = Self::at(download(&settings_files(), false)?, Fetch::Settings)?;
        match fetch {
            Fetch::Settings => Ok(settings),
            Fetch::Everything => Self::at(download(&all_documents(), true)?, fetch),
        }
    }

    fn at(path: PathBuf, fetch: Fetch) -> Result<Self> {
        let files = Files::new(&path);
        let checkpoint = block_on(Checkpoint::open(&files));
        // Good settings beside GGUF weights serve a caller that reads nothing else.
        if (fetch == Fetch::Everything || checkpoint.is_err())
            && let Some(advice) = gguf::advice_on_folder(&path)
        {
            return Err(Error::file(files.name(), advice));
        }
        let mut checkpoint = checkpoint?;
        // Not in `Checkpoint::open`, since the npm package's older caches lack these files.
        checkpoint.config.embedding = block_on(EmbeddingConfig::open(&files, checkpoint.config.hidden));
        Ok(Self { checkpoint, files, chat_template: None })
    }

    /// Ignores any pooling, so that even a model that would only embed gives logits.
    pub fn with_head(mut self) -> Self {
        self.checkpoint.config.embedding = Ok(None);
        self
    }

    /// Has a load of this folder end in an error soon after `flag` is set.
    pub fn interruptible(mut self, flag: Arc<AtomicBool>) -> Self {
        self.files.interrupted = flag;
        self
    }

    /// Where the folder is.
    pub fn path(&self) -> &Path {
        &self.files.path
    }

    /// The folder's files.
    pub fn source(&self) -> &dyn Source {
        &self.files
    }

    /// Reads the tokenizer.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::new(&block_on(read_documents(&self.files, text::FILES))?)
    }

    /// Reads the tokenizer and the chat template.
    pub fn prompter(&self) -> Result<Prompter> {
        Prompter::new(block_on(read_documents(&self.files, text::FILES))?, &self.checkpoint, self.chat_template.clone())
    }
}

fn settings_files() -> Vec<&'static str> {
    [models::FILES, EmbeddingConfig::FILES].concat()
}

fn all_documents() -> Vec<&'static str> {
    let text_only = text::FILES.iter().filter(|name| !models::FILES.contains(name));
    settings_files().into_iter().chain(text_only.copied()).collect()
}

/// Shells leave `~` alone inside quotes, and programs that call the library have no shell.
pub fn expand_home(path: &Path) -> PathBuf {
    shellexpand::path::tilde_with_context(path, std::env::home_dir).into_owned()
}

#[test]
fn an_interrupted_load_reads_no_more() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/checkpoints/qwen2-awq");
    let flag = Arc::new(AtomicBool::new(false));
    let folder = Folder::at(path.into(), Fetch::Everything).unwrap().interruptible(Arc::clone(&flag));
    let read = || block_on(folder.clone().source().read("model.safetensors", 0..8));
    assert!(read().is_ok());
    flag.store(true, std::sync::atomic::Ordering::Relaxed);
    assert!(read().unwrap_err().to_string().contains("interrupted"));
}
