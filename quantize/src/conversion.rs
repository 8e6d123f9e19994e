//! A conversion from start to end.
//!
//! Two residual streams pass through the layers side by side: the dense model's, and that of the layers rounded so
//! far. Each layer is fitted to the second, written, and then run from its file to move that stream on.

use halfbyte::internal::{Files, Folder, open_backend, thread_allowance};
use halfbyte_core::checkpoint::{Recipe, Tensors, WeightPlan};
use halfbyte_core::graph::Op;
use halfbyte_core::load::no_weights;
use halfbyte_core::models::Blueprint;
use halfbyte_core::{Error, Result};
use pollster::block_on;

use crate::layer::Layer;
use crate::output::workdir::{Opened, Workdir};
use crate::output::{self, fingerprint, shard_name};
use crate::quality::{self, Report};
use crate::runner::Runner;
use crate::settings::{Listener, Progress, Scheme, Settings, context};
use crate::stream::{self, Stream, Windows};
use crate::text::Corpus;
use crate::{awq, memory};

const CORPUS: &str = "tokens.json";
/// Each finished layer's error. Saving it is what finishes a layer.
const ERRORS: &str = "layers.json";

/// What every stage of a conversion needs.
pub(crate) struct Job<'a> {
    pub folder: &'a Folder,
    pub tensors: Tensors,
    pub blueprint: Blueprint,
    pub settings: Settings,
    pub threads: rayon::ThreadPool,
}

/// Writes the model in `folder` as `settings` say, or goes on from where the same call was stopped.
pub fn quantize(folder: &Folder, settings: Settings, listener: &mut dyn FnMut(Progress<'_>)) -> Result<Report> {
    let job = Job::new(folder, settings, listener)?;
    let (backend, reasons) = open_backend(&job.settings.load)?;
    let (name, device) = (backend.device().backend, [vec![backend.device().description.clone()], reasons].concat());
    listener(Progress::Notice(&format!("layers run on the {name} backend: {}", device.join("; "))));
    memory::check(&job, &*backend, listener)?;

    let workdir = match Workdir::open(&job.settings.output, folder.path(), fingerprint(&job)?)? {
        Opened::Finished(report) => {
            listener(Progress::Notice("the folder already holds this very conversion"));
            return Ok(*report);
        }
        Opened::Unfinished(workdir) => workdir,
    };
    let corpus = match workdir.recall(CORPUS)? {
        Some(corpus) => corpus,
        None => Corpus::gather(&job, listener).inspect_err(|_| workdir.abandon())?,
    };
    workdir.remember(CORPUS, &corpus)?;

    let windows = Windows::of(&corpus);
    let mut runner = Runner::new(backend, windows.longest(), listener);
    let errors = job.convert_layers(&workdir, &mut runner, &corpus, &windows)?;
    let streams = Stream::pair(&workdir, errors.len(), folder.checkpoint.config.hidden)?;
    let report = quality::report(&job, &mut runner, (&corpus, &windows), &streams, errors, workdir.fingerprint())?;
    output::finish(&job, workdir, &report)?;
    Ok(report)
}

impl<'a> Job<'a> {
    fn new(folder: &'a Folder, settings: Settings, listener: Listener) -> Result<Self> {
        let (source, config) = (folder.source(), &folder.checkpoint.config);
        let tensors = block_on(Tensors::open(source))?.ok_or_else(|| no_weights(source))?;
        let blueprint = Blueprint::new(config, context(config));
        if let Some(method) = block_on(WeightPlan::new(&blueprint.recipes, None, &tensors, source))?.method() {
            let problem = format!("is already quantized, as {method}; give the model's dense folder");
            return Err(Error::file(source.name(), problem));
        }
        let count = settings.load.threads.unwrap_or_else(thread_allowance).get();
        let threads = rayon::ThreadPoolBuilder::new().num_threads(count).build();
        let threads = threads
            .map_err(|cause| Error::Backend(format!("cannot start {count} threads: {cause}; lower --threads")))?;
        let settings = Settings { scheme: settings.scheme.fitted(config, listener)?, ..settings };
        Ok(Self { folder, tensors, blueprint, settings, threads })
    }

    pub fn embedding(&self) -> Result<&Recipe> {
        match self.blueprint.graph.ops.first() {
            Some(Op::Embed { table, .. }) => Ok(&self.blueprint.recipes[table.0]),
            _ => Err(Error::Request("the model has no embedding table".into())),
        }
    }

    /// Returns each layer's own error on the held-out text.
    fn convert_layers(
        &self,
        workdir: &Workdir,
        runner: &mut Runner,
        corpus: &Corpus,
        windows: &Windows,
    ) -> Result<Vec<f64>> {
        let layers = self.folder.checkpoint.config.layers;
        let mut errors: Vec<f64> = workdir.recall(ERRORS)?.unwrap_or_default();
        if errors.is_empty() {
            stream::embed(self, workdir, corpus)?;
        } else {
            runner.notice(&format!("resuming after layer {} of {layers}", errors.len()));
        }
        let (fitted, held_out) = (Windows::rows(&windows.calibration), Windows::rows(&windows.held_out));
        let rows_in_layer = 4 * fitted + 3 * held_out;
        runner.begin("layers", errors.len() * rows_in_layer, layers * rows_in_layer);
        for index in errors.len()..layers {
            errors.push(self.convert_layer(index, workdir, runner, windows)?);
            workdir.remember(ERRORS, &errors)?;
            Stream::discard(workdir, index);
        }
        Ok(errors)
    }

    fn convert_layer(&self, index: usize, workdir: &Workdir, runner: &mut Runner, windows: &Windows) -> Result<f64> {
        let (config, all) = (&self.folder.checkpoint.config, windows.all());
        let [dense_in, rounded_in] = Stream::pair(workdir, index, config.hidden)?;
        let [dense_name, rounded_name] = Stream::names(index + 1);

        let dense = Layer::new(config, index, self.folder.source(), &self.tensors)?;
        dense.load(runner)?;
        let dense_out = dense.advance(runner, &dense_in, &all, workdir, &dense_name)?;
        let (name, draft) = (shard_name(index, config), workdir.draft()?);
        let shard = match &self.settings.scheme {
            Scheme::Int8 => output::int8::write(&dense, draft)?,
            Scheme::Awq { .. } => {
                let fitting = awq::Fitting { input: &rounded_in, target: &dense_out, windows: &windows.calibration };
                output::awq::write(&dense, &awq::round(self, &dense, runner, &fitting)?, draft)?
            }
        };
        workdir.publish(shard, &name)?;
        dense.release(runner);

        let files = Files::new(workdir.folder());
        let written = output::read_shard(&files, &name)?;
        let rounded = Layer::new(config, index, &files, &written)?;
        rounded.load(runner)?;
        rounded.advance(runner, &rounded_in, &all, workdir, &rounded_name)?;
        let error = quality::layer_error(&rounded, runner, [&dense_in, &dense_out], &windows.held_out)?;
        rounded.release(runner);
        Ok(error)
    }
}
