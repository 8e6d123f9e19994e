//! A bound on a conversion's resident memory, from the model's shapes. Each term is the most that it can be.

use halfbyte::internal::{free_memory, readable_bytes};
use halfbyte_core::backend::Backend;
use halfbyte_core::checkpoint::WeightPlan;
use halfbyte_core::text::FILES;
use halfbyte_core::weights::{Bits, WeightSpec};
use halfbyte_core::{Error, Result};
use pollster::block_on;

use crate::awq::CHUNK;
use crate::conversion::Job;
use crate::layer::Layer;
use crate::quality::HEAD_SLICE;
use crate::runner::STEP_ROWS;
use crate::settings::{Listener, Progress, Scheme};
use crate::text::{self, HELD_OUT_LENGTH, HELD_OUT_WINDOWS, TextSource, written};

/// The program itself, its buffers, and what the allocator keeps.
const FIXED_BYTES: u64 = 80 << 20;
const GPU_DRIVER_BYTES: u64 = 1 << 30;
/// A tokenizer's tables, for each byte of its files.
const TOKENIZER_GROWTH: u64 = 12;
const F32: u64 = size_of::<f32>() as u64;

/// Refuses a conversion that could pass the limit.
pub fn check(job: &Job, backend: &dyn Backend, listener: Listener) -> Result<()> {
    let (config, calibration) = (&job.folder.checkpoint.config, job.settings.scheme.calibration());
    let sizes = FILES.iter().map(|name| Ok(block_on(job.folder.source().size(name))?.unwrap_or(0)));
    let driver = if matches!(backend.device().backend, "cpu" | "reference") { 0 } else { GPU_DRIVER_BYTES };
    let fixed =
        FIXED_BYTES + driver + TOKENIZER_GROWTH * sizes.sum::<Result<u64>>()? + calibration.map_or(0, text::most_bytes);
    let head = (HEAD_SLICE * (config.hidden + 6 * HELD_OUT_LENGTH)) as u64 * F32;
    let converting = fixed + layer_bytes(job, backend)?.max(head);
    let writes = calibration.is_some_and(|calibration| calibration.source == TextSource::Model);
    let writing = if writes { fixed + writing_bytes(job, backend)? } else { 0 };

    let (asked, free) = (job.settings.max_memory.unwrap_or(u64::MAX), free_memory().unwrap_or(u64::MAX));
    let limit = match asked <= free {
        true => format!("--max-memory is {}", readable_bytes(asked)),
        false => format!("{} is available", readable_bytes(free)),
    };
    let [to_convert, to_write] = [converting, writing].map(readable_bytes);
    if converting > asked.min(free) {
        let or_else = if calibration.is_some() { ", or use --w-bits 8, which needs less" } else { "" };
        return Err(Error::Memory(format!(
            "converting a layer needs up to {to_convert}, but {limit}; allow more{or_else}"
        )));
    }
    if writing > asked.min(free) {
        return Err(Error::Memory(format!(
            "the whole model needs up to {to_write} to write its own calibration text, but {limit}; \
             give --calib-dataset, which needs {to_convert}"
        )));
    }
    let rows = calibration.map_or(HELD_OUT_WINDOWS * HELD_OUT_LENGTH, text::needed_tokens);
    let [memory, spill] = [converting.max(writing), 4 * (rows * config.hidden) as u64 * F32].map(readable_bytes);
    listener(Progress::Notice(&format!(
        "this takes at most {memory} of memory, and {spill} of disk beside the result"
    )));
    Ok(())
}

fn layer_bytes(job: &Job, backend: &dyn Backend) -> Result<u64> {
    let layer = Layer::new(&job.folder.checkpoint.config, 0, job.folder.source(), &job.tensors)?;
    let (graph, calibration) = (&layer.blueprint.graph, job.settings.scheme.calibration());
    let widths: usize = graph.values.iter().map(|value| value.width).sum();
    let window = calibration.map_or(0, |calibration| calibration.length).max(HELD_OUT_LENGTH) as u64;
    let running =
        resident(&layer.plan, backend) + (4 * STEP_ROWS * widths) as u64 * F32 + window * graph.kv_bytes_per_token();
    if matches!(job.settings.scheme, Scheme::Int8) {
        return Ok(running);
    }

    let specs = layer.linears.each_ref().map(|linear| layer.plan.spec(linear.weight));
    let largest = specs.iter().map(WeightSpec::bytes).max().unwrap_or(0);
    // At most 5 bits a weight: ours, the backend's, and the one that is read back.
    let rounded = 3 * specs.iter().map(|spec| (spec.outputs * spec.inputs) as u64 * 5 / 8).sum::<u64>();
    let [qkv, out, gate_up, down] = specs.map(|spec| spec.inputs as u64);
    let chunks = (job.threads.current_num_threads() + 1) as u64 * 4 * CHUNK as u64 * down.max(qkv) * F32;
    let grams = (qkv * qkv + out * out + gate_up * gate_up).max(down * (down + qkv)) * F32;
    Ok(running + largest + rounded + chunks + calibration.map_or(0, |_| grams))
}

fn writing_bytes(job: &Job, backend: &dyn Backend) -> Result<u64> {
    let mut plan = block_on(WeightPlan::new(&job.blueprint.recipes, None, &job.tensors, job.folder.source()))?;
    plan.round_to(Bits::Four)?;
    let (graph, vocabulary) = (&job.blueprint.graph, job.folder.checkpoint.config.vocabulary);
    let widths: usize = graph.values.iter().map(|value| value.width).sum();
    let working = (2 * STEP_ROWS * widths + 4 * written::BATCH * vocabulary) as u64 * F32;
    Ok(resident(&plan, backend) + working + (written::BATCH * written::PIECE) as u64 * graph.kv_bytes_per_token())
}

fn resident(plan: &WeightPlan, backend: &dyn Backend) -> u64 {
    if backend.device().free_bytes.is_some() {
        0
    } else {
        plan.specs().map(|spec| backend.footprint(spec).resident).sum()
    }
}
