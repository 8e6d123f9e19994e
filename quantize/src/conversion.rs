//! A conversion from start to end.
//!
//! Two residual streams pass through the layers side by side: the dense model's, and that of the layers quantized so
//! far. Each layer is calibrated on the second, written, and then run from its file to give the next layer's input.

use std::ops::Range;

use halfbyte::internal::{Files, Folder, open_backend};
use halfbyte_core::Result;
use halfbyte_core::graph::Graph;

use crate::calibration::{Layer, ResidualStream, Runner, Streams, Windows, total_rows};
use crate::checksum::Checksums;
use crate::fingerprint::fingerprints;
use crate::job::Job;
use crate::mending::{self, Need};
use crate::report::Report;
use crate::settings::{Progress, Settings};
use crate::text::Corpus;
use crate::workdir::{CHECKSUMS, Opened, Workdir};
use crate::{awq, memory, output, quality};

const CORPUS: &str = "tokens.json";
/// Each finished layer's error. Saving this file is what finishes a layer.
const ERRORS: &str = "layers.json";

/// Passes of a layer over each window: dense, quantized, and one for its last Hessian or, if held out, for its error.
const PASSES: usize = 3;

/// Writes the model in `folder` as `settings` say, or goes on from where the same call was stopped, or mends what it
/// left.
pub fn quantize(folder: &Folder, settings: Settings, listener: &mut dyn FnMut(Progress<'_>)) -> Result<Report> {
    let mut job = Job::new(folder, settings, listener)?;
    let (backend, reasons) = open_backend(&job.settings.load)?;
    let name = backend.device().backend;
    let details = [vec![backend.device().description.clone()], reasons].concat().join("; ");
    listener(Progress::Notice(&format!("layers run on the {name} backend: {details}")));
    memory::check(&job, &*backend, listener)?;

    let output = &job.settings.output;
    let opened = Workdir::open(output, folder.path(), &fingerprints(&job, listener)?)?;
    job.version = opened.version();
    let (workdir, finished) = match opened {
        Opened::Unfinished(workdir) => (workdir, None),
        Opened::Finished(mut report) => match mending::examine(&job, &report, listener)? {
            Need::Nothing => return Ok(*report),
            Need::Copies => {
                let workdir = Workdir::reopen(output, &report)?;
                mending::clear(&job, &workdir, &mut report.sha256, listener)?;
                output::finish(&job, workdir, &mut report, listener)?;
                return Ok(*report);
            }
            Need::Layers => (Workdir::reopen(output, &report)?, Some(*report)),
        },
    };
    let corpus = match workdir.load_state(CORPUS)? {
        Some(corpus) => corpus,
        None => Corpus::gather(&job, listener).inspect_err(|_| workdir.abandon())?,
    };
    workdir.save_state(CORPUS, &corpus)?;
    // Until here a failure leaves a finished folder as it was.
    if let Some(report) = finished {
        mending::unfinish(&job, &workdir, report, listener)?;
    }

    let mut written: Checksums = workdir.load_state(CHECKSUMS)?.unwrap_or_default();
    let mut errors: Vec<f64> = workdir.load_state(ERRORS)?.unwrap_or_default();
    output::merge::resume(&job, &workdir, &written, listener)?;
    if mending::clear_shards(&job, &workdir, errors.len(), &mut written, listener)? {
        // Only the latest layer's input is kept, so the text passes through every layer again.
        errors.clear();
        workdir.save_state(ERRORS, &errors)?;
    }

    let windows = Windows::of(&corpus);
    let mut runner = Runner::new(backend, &windows, listener);
    convert_layers(&job, &workdir, &mut runner, &corpus, &windows, &mut errors, &mut written)?;
    let outputs = Streams::open(&workdir, errors.len(), job.config().hidden)?;
    let report = quality::report(&job, &mut runner, &corpus, &windows, &outputs, errors, workdir.fingerprint())?;
    drop(runner);
    let mut report = Report { sha256: written, ..report };
    output::finish(&job, workdir, &mut report, listener)?;
    Ok(report)
}

/// Converts the layers after those in `errors`, and adds each one's own error on the held-out text.
fn convert_layers(
    job: &Job,
    workdir: &Workdir,
    runner: &mut Runner,
    corpus: &Corpus,
    windows: &Windows,
    errors: &mut Vec<f64>,
    written: &mut Checksums,
) -> Result<()> {
    let layers = job.config().layers.len();
    if errors.is_empty() {
        Streams::embed(job, workdir, corpus)?;
    } else {
        runner.notice(&format!("resuming after layer {} of {layers}", errors.len()));
    }
    let rows_per_layer = PASSES * total_rows(&windows.all());
    runner.begin_task("layers", errors.len() * rows_per_layer, layers * rows_per_layer);
    let holders = output::layout::holders(job, written);
    for (index, name) in holders[..layers].iter().enumerate().skip(errors.len()) {
        errors.push(convert_layer(job, index, name, workdir, runner, windows, written)?);
        workdir.save_state(CHECKSUMS, written)?;
        workdir.save_state(ERRORS, errors)?;
        Streams::discard(workdir, index);
    }
    Streams::remove_spares(workdir);
    Ok(())
}

/// Writes a layer to the file called `name`. One that is already `written` is only run.
fn convert_layer(
    job: &Job,
    index: usize,
    name: &str,
    workdir: &Workdir,
    runner: &mut Runner,
    windows: &Windows,
    written: &mut Checksums,
) -> Result<f64> {
    let config = job.config();
    let inputs = Streams::open(workdir, index, config.hidden)?;

    let dense = Layer::new(config, index, job.folder.source(), &job.tensors)?;
    let is_due = !written.contains_key(name);
    let mut quantizer = if is_due { awq::LayerQuantizer::new(job, &dense)? } else { None };
    let calibration_rows = total_rows(&windows.calibration);
    dense.load(runner)?;
    let graph = dense.graph(&[dense.out().input, dense.residual()], &[dense.residual()]);
    let target = ResidualStream::write(workdir, &Streams::dense_name(index + 1), config.hidden, |send| {
        runner.run_windows(&graph, &inputs.dense, &windows.all(), |backend, rows, input, [mixed, middle, output]| {
            if let Some(quantizer) = quantizer.as_mut().filter(|_| rows.start < calibration_rows) {
                quantizer.observe(backend, [input, mixed, middle])?;
            }
            send(output)
        })
    })?;
    let mut middle = None;
    if is_due {
        let samples =
            awq::Samples { input: &inputs.quantized, target: &target, windows: &windows.calibration, workdir };
        let rounded = quantizer.map(|quantizer| quantizer.finish(runner, &samples)).transpose()?;
        let mut part = workdir.create_partial()?;
        if let Some((weights, between_blocks)) = rounded {
            output::int4::write(job, index, &weights, &mut part)?;
            middle = between_blocks;
        } else {
            output::int8::write(job, index, &mut part)?;
        }
        workdir.publish(part, name)?;
        written.insert(name.into(), workdir.checksum(name)?);
    }
    dense.release(runner);

    let files = Files::new(workdir.folder());
    let quantized = Layer::new(&job.saved_config, index, &files, &output::shard::read(&files, name)?)?;
    quantized.load(runner)?;
    let result = [quantized.residual()];
    let whole = quantized.graph(&[], &result);
    ResidualStream::write(workdir, &Streams::quantized_name(index + 1), config.hidden, |send| {
        let mut run = |graph: &Graph, input: &ResidualStream, windows: &[Range<usize>]| {
            runner.run_windows(graph, input, windows, |_, _, _, [output]| send(output))
        };
        match &middle {
            Some(middle) => run(&quantized.mlp_graph(&result), middle, &windows.calibration)?,
            None => run(&whole, &inputs.quantized, &windows.calibration)?,
        }
        run(&whole, &inputs.quantized, &windows.held_out)
    })?;
    let error = quality::layer_error(&quantized, runner, &inputs.dense, &target, &windows.held_out)?;
    quantized.release(runner);
    Ok(error)
}
