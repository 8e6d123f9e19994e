//! An embedding model: texts in, vectors out.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Duration;

use halfbyte_core::chat::{Embedder, Problem};
use halfbyte_core::engine::{Event, Request};
use halfbyte_core::{Error, Result};

use crate::engine_thread::{CancelOnDrop, stopped};
use crate::model::Model;
use crate::reply::public_error;

const REPORT_INTERVAL: Duration = Duration::from_millis(100);

/// How [`Model::embed`] makes its vectors. Start from `default()`, and set what you need.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EmbedOptions {
    /// Which of the model's own prompts goes before each text, such as `query`. By default, the model's default.
    pub prompt_name: Option<String>,
    /// Keeps only a vector's first numbers, before it is scaled to unit length. By default, all.
    pub dimensions: Option<usize>,
}

impl Model {
    /// Whether the model gives embeddings. One that was saved as a whole language model generates text too.
    pub fn can_embed(&self) -> bool {
        matches!(self.summary().embedding, Ok(Some(_)))
    }

    /// The vector of each text, in order. They are batched, with those of other threads too. A text that does not fit
    /// the context is refused before any runs, and never cut.
    ///
    /// ```
    /// use halfbyte::{EmbedOptions, LoadOptions, Model};
    ///
    /// # let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/checkpoints/qwen3-embedding");
    /// // A folder, or a hub id such as "Qwen/Qwen3-Embedding-0.6B".
    /// let model = Model::load(folder, &LoadOptions::default())?;
    /// let mut options = EmbedOptions::default();
    /// let documents = model.embed(&["The capital of France is Paris.", "1, 2, 3, 4, 5, 6, 7, 8, 9, 10."], &options)?;
    /// options.prompt_name = Some("query".into());
    /// let query = model.embed(&["What is the capital of France?"], &options)?.remove(0);
    ///
    /// let cosine = |document: &[f32]| document.iter().zip(&query).map(|(a, b)| a * b).sum::<f32>();
    /// assert!(cosine(&documents[0]) > cosine(&documents[1]));
    /// # Ok::<(), halfbyte::Error>(())
    /// ```
    pub fn embed(&self, texts: &[impl AsRef<str>], options: &EmbedOptions) -> Result<Vec<Vec<f32>>> {
        self.embed_reporting(texts, options, &|_| {})
    }

    /// Like [`Self::embed`], and tells `report` how many texts are done, at least ten times a second.
    #[doc(hidden)]
    pub fn embed_reporting(
        &self,
        texts: &[impl AsRef<str>],
        options: &EmbedOptions,
        report: &dyn Fn(usize),
    ) -> Result<Vec<Vec<f32>>> {
        let embedder = Embedder::new(
            self.prompter().tokenizer(),
            self.summary(),
            options.prompt_name.as_deref(),
            options.dimensions,
        )?;
        let request = |(index, text): (usize, &str)| {
            report(0);
            let request = embedder.encode(text).map_err(Problem::from).and_then(|tokens| embedder.request(tokens));
            request.map_err(|problem| Error::Request(format!("text {index}: {}", public_error(problem))))
        };
        let requests: Vec<_> = texts.iter().map(AsRef::as_ref).enumerate().map(request).collect::<Result<_>>()?;

        let window = self.summary().limits.sequences_to_queue();
        let mut requests = requests.into_iter();
        let mut running = VecDeque::new();
        let mut vectors = Vec::new();
        loop {
            for request in requests.by_ref().take(window - running.len()) {
                running.push_back(Running::start(self, request)?);
            }
            let Some(oldest) = running.pop_front() else { return Ok(vectors) };
            let vector = oldest.wait(|| report(vectors.len()))?;
            vectors.push(embedder.shape.apply(vector));
            report(vectors.len());
        }
    }
}

/// One text in the engine. Dropping it stops the work.
struct Running {
    _guard: CancelOnDrop,
    events: Receiver<Option<Event>>,
}

impl Running {
    fn start(model: &Model, request: Request) -> Result<Self> {
        let (listener, events) = channel();
        let handle = model.engine().submit(request, move |event| drop(listener.send(event)))?;
        Ok(Self { _guard: CancelOnDrop(handle), events })
    }

    fn wait(self, meanwhile: impl Fn()) -> Result<Vec<f32>> {
        loop {
            match self.events.recv_timeout(REPORT_INTERVAL) {
                Ok(Some(Event::Embedding(vector))) => return Ok(vector),
                Ok(Some(Event::Failed(error))) => return Err(error),
                Ok(Some(_)) | Err(RecvTimeoutError::Timeout) => meanwhile(),
                Ok(None) | Err(RecvTimeoutError::Disconnected) => return Err(stopped()),
            }
        }
    }
}
