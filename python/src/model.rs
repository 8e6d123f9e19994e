//! A loaded model, which jobs share until it is closed.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, PoisonError, RwLock};

use anyhow::{Context, Result};
use halfbyte::EmbedOptions;
use halfbyte_core::image::Layout;
use pyo3::prelude::*;
use serde::Deserialize;

use crate::answers::{self, Call};
use crate::job::{Job, Worker};
use crate::json;
use crate::trials::Trials;
use crate::trim::TrimOnDrop;

/// Each job holds the lock to read for as long as it runs, so that closing can wait for them all.
type Shared = Arc<RwLock<Option<(halfbyte::Model, TrimOnDrop)>>>;

#[pyclass(frozen, module = "halfbyte._native")]
pub struct Model {
    shared: Shared,
    closed: Arc<AtomicBool>,
    trials: Arc<Trials>,
    /// The process that has its threads.
    #[pyo3(get)]
    process: u32,
    #[pyo3(get)]
    backend: String,
    #[pyo3(get)]
    device: String,
    #[pyo3(get)]
    kernels: Vec<String>,
    #[pyo3(get)]
    session_len: usize,
    #[pyo3(get)]
    can_chat: bool,
    #[pyo3(get)]
    can_see: bool,
    /// InternVL's own limit on an image's tiles.
    #[pyo3(get)]
    max_dynamic_patch: Option<usize>,
    #[pyo3(get)]
    can_tile: bool,
}

#[derive(Deserialize)]
struct Embedding {
    texts: Vec<String>,
    prompt_name: Option<String>,
    dimensions: Option<usize>,
}

impl Model {
    pub fn new(model: halfbyte::Model) -> Self {
        let tiling = model.summary().tiling;
        Self {
            closed: Arc::default(),
            trials: Arc::default(),
            process: std::process::id(),
            backend: model.backend().to_owned(),
            device: model.summary().device.clone(),
            kernels: model.kernels().to_vec(),
            session_len: model.session_len(),
            can_chat: model.can_chat(),
            can_see: model.can_see(),
            max_dynamic_patch: match tiling.map(|tiling| tiling.layout) {
                Some(Layout::NearestGrid { max_tiles, .. }) => Some(max_tiles),
                _ => None,
            },
            can_tile: tiling.is_some_and(|tiling| tiling.can_tile()),
            shared: Arc::new(RwLock::new(Some((model, TrimOnDrop)))),
        }
    }

    fn job<T>(&self, work: impl FnOnce(&halfbyte::Model, &Worker) -> Result<T> + Send + 'static) -> Job
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let shared = Arc::clone(&self.shared);
        Job::start_until(Arc::clone(&self.closed), move |worker| {
            let model = shared.read().unwrap_or_else(PoisonError::into_inner);
            worker.stop_if_cancelled();
            let (model, _) = model.as_ref().context("the model is closed")?;
            work(model, worker)
        })
    }
}

#[pymethods]
impl Model {
    fn answer(&self, call: Call) -> Job {
        let trials = Arc::clone(&self.trials);
        self.job(move |model, worker| answers::run(model, &trials, call, worker))
    }

    fn embed(&self, call: String) -> Job {
        self.job(move |model, worker| {
            let Embedding { texts, prompt_name, dimensions } = json::decode(&call)?;
            let mut options = EmbedOptions::default();
            options.prompt_name = prompt_name;
            options.dimensions = dimensions;
            let report = |done| worker.progress("texts", done as u64, texts.len() as u64);
            Ok(model.embed_reporting(&texts, &options, &report)?)
        })
    }

    /// Cancels the model's jobs. This one is done when its memory is free.
    fn close(&self) -> Job {
        self.closed.store(true, Ordering::Relaxed);
        let shared = Arc::clone(&self.shared);
        Job::start(move |_| {
            *shared.write().unwrap_or_else(PoisonError::into_inner) = None;
            Ok(())
        })
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        // A forked child has none of the model's threads, and would wait forever for them to end.
        if self.process != std::process::id() {
            std::mem::forget(Arc::clone(&self.shared));
        }
    }
}
