//! A bound on a conversion's resident memory, from the model's shapes. Each term is an upper bound.

use halfbyte::internal::{free_memory, readable_bytes};
use halfbyte_core::backend::Backend;
use halfbyte_core::checkpoint::WeightPlan;
use halfbyte_core::graph::Graph;
use halfbyte_core::text::FILES;
use halfbyte_core::weights::Bits;
use halfbyte_core::{Error, Result};
use pollster::block_on;

use crate::awq::{CHUNK_OUTPUTS, SAMPLED_OUTPUTS, staging_bytes};
use crate::calibration::{Block, Layer};
use crate::job::Job;
use crate::output::layout::largest_part_bytes;
use crate::quality::HEAD_SLICE;
use crate::settings::{Listener, Progress, STEP_ROWS, Scheme};
use crate::text::{self, HELD_OUT_LENGTH, HELD_OUT_WINDOWS, generated};
use crate::text_source::TextSource;

/// The program itself, its buffers, and what the allocator keeps.
const FIXED_BYTES: u64 = 80 << 20;
const GPU_DRIVER_BYTES: u64 = 1 << 30;
/// A tokenizer's tables, for each byte of its files.
const TOKENIZER_GROWTH: u64 = 12;
/// The inputs and outputs of one layer, in the dense model and in the quantized one, and the latter's middle.
const STREAMS_ON_DISK: u64 = 5;
/// A row's place in an expert's list, which may have room for twice as many.
const ROUTE_BYTES: u64 = 40;
const F32: u64 = size_of::<f32>() as u64;

/// Refuses a conversion that could pass the limit.
pub fn check(job: &Job, backend: &dyn Backend, listener: Listener) -> Result<()> {
    let hidden = job.config().hidden;
    let calibration = job.settings.scheme.calibration();
    let fixed = fixed_bytes(job, backend)?;
    let head = (HEAD_SLICE * (hidden + 6 * HELD_OUT_LENGTH)) as u64 * F32;
    let layers = (0..job.config().layers.len()).map(|layer| layer_bytes(job, layer, backend));
    let converting = fixed + layers.collect::<Result<Vec<_>>>()?.into_iter().fold(head, u64::max);
    let generates_text = calibration.is_some_and(|calibration| calibration.source == TextSource::Model);
    let generating = if generates_text { fixed + generating_bytes(job, backend)? } else { 0 };

    let asked = job.settings.max_memory.unwrap_or(u64::MAX);
    let free = free_memory().unwrap_or(u64::MAX);
    let limit = match asked <= free {
        true => format!("--max-memory is {}", readable_bytes(asked)),
        false => format!("{} is available", readable_bytes(free)),
    };
    let to_convert = readable_bytes(converting);
    if converting > asked.min(free) {
        let or_else = if calibration.is_some() { ", or use --w-bits 8, which needs less" } else { "" };
        return Err(Error::Memory(format!(
            "converting a layer needs up to {to_convert}, but {limit}; allow more{or_else}"
        )));
    }
    if generating > asked.min(free) {
        let to_generate = readable_bytes(generating);
        return Err(Error::Memory(format!(
            "the whole model needs up to {to_generate} to write its own calibration text, but {limit}; \
             give --calib-dataset, which needs {to_convert}"
        )));
    }
    let rows = calibration.map_or(HELD_OUT_WINDOWS * HELD_OUT_LENGTH, text::needed_tokens);
    let memory = readable_bytes(converting.max(generating));
    let disk = readable_bytes(STREAMS_ON_DISK * (rows * hidden) as u64 * F32 + largest_part_bytes(job));
    listener(Progress::Notice(&format!("this takes at most {memory} of memory, and {disk} of disk beside the result")));
    Ok(())
}

/// What every stage holds: the program, any GPU driver, the tokenizer and the text.
fn fixed_bytes(job: &Job, backend: &dyn Backend) -> Result<u64> {
    let mut tokenizer_files = 0;
    for name in FILES {
        tokenizer_files += block_on(job.folder.source().size(name))?.unwrap_or(0);
    }
    let driver = if matches!(backend.device().backend, "cpu" | "reference") { 0 } else { GPU_DRIVER_BYTES };
    let text = job.settings.scheme.calibration().map_or(0, text::max_gathering_bytes);
    Ok(FIXED_BYTES + driver + TOKENIZER_GROWTH * tokenizer_files + text)
}

/// The peak while one layer is run and quantized.
fn layer_bytes(job: &Job, index: usize, backend: &dyn Backend) -> Result<u64> {
    let layer = Layer::new(job.config(), index, job.folder.source(), &job.tensors)?;
    let graph = &layer.blueprint.graph;
    let hidden = job.config().hidden;
    let calibration = job.settings.scheme.calibration();
    let window = calibration.map_or(0, |calibration| calibration.length).max(HELD_OUT_LENGTH) as u64;
    let top_k = layer.experts().map_or(0, |experts| experts.top_k);
    let in_experts = layer.experts().map_or(0, |experts| top_k * (hidden + layer.plan.spec(experts.down).inputs));
    let activations = (4 * STEP_ROWS * (total_width(graph) + in_experts)) as u64 * F32;
    let memory = window * graph.kv_bytes_per_token() + graph.slot_bytes();
    let running = resident_bytes(&layer.plan, backend) + activations + memory;
    if matches!(job.settings.scheme, Scheme::Int8) {
        return Ok(running);
    }

    let spec = |id| layer.plan.spec(id);
    let specs = Vec::from_iter(layer.recipes().filter(|&(id, _)| layer.quantizes(id)).map(|(id, _)| spec(id)));
    // A block's readers are rounded together, and are larger than its writer.
    let of_readers = |block: &Block| block.readers.iter().map(|&(_, id)| spec(id).bytes()).sum::<u64>();
    let dense = of_readers(&layer.mixer).max(of_readers(&layer.mlp));
    // At most 5 bits a weight, in three copies: the quantizer's, the backend's, and the one that is read back.
    let quantized = 3 * specs.iter().map(|spec| (spec.outputs * spec.inputs) as u64 * 5 / 8).sum::<u64>();
    let widest = specs.iter().map(|spec| spec.inputs).max().unwrap_or(0);
    let chunks =
        (((job.threads.current_num_threads() + 1) * 4 * CHUNK_OUTPUTS).max(SAMPLED_OUTPUTS) * widest) as u64 * F32;
    let Some(calibration) = calibration else { return Ok(running + dense + quantized + chunks) };

    let mixed = spec(layer.out().weight).inputs;
    // The error products are there twice while they are parted from their Hessian.
    let hessians = (2 * hidden * hidden + mixed * mixed).max(widest * (widest + 2 * hidden)) as u64 * F32;
    let is_staged = backend.device().backend != "cpu";
    let staged = if is_staged { staging_bytes((2 * hidden + mixed).max(widest + hidden)) } else { 0 };
    let routes = (top_k * calibration.samples * calibration.length) as u64 * ROUTE_BYTES;
    Ok(running + dense + quantized + chunks + hessians + staged + routes)
}

/// The peak while the whole model, in 4 bits, generates its own calibration text.
fn generating_bytes(job: &Job, backend: &dyn Backend) -> Result<u64> {
    let mut plan = block_on(WeightPlan::new(&job.blueprint.recipes, None, &job.tensors, job.folder.source()))?;
    plan.round_to(Bits::Four)?;
    let graph = &job.blueprint.graph;
    let activations = (2 * STEP_ROWS * total_width(graph)) as u64 * F32;
    let logits = (4 * generated::BATCH * job.config().vocabulary) as u64 * F32;
    let kv_cache = (generated::BATCH * generated::SEQUENCE_TOKENS) as u64 * graph.kv_bytes_per_token();
    let states = 4 * generated::BATCH as u64 * graph.slot_bytes();
    Ok(resident_bytes(&plan, backend) + activations + logits + kv_cache + states)
}

/// The numbers in one row of every value of `graph`.
fn total_width(graph: &Graph) -> usize {
    graph.values.iter().map(|value| value.width).sum()
}

/// The host memory that the weights take, which is none on a device with memory of its own.
fn resident_bytes(plan: &WeightPlan, backend: &dyn Backend) -> u64 {
    if backend.device().free_bytes.is_some() {
        0
    } else {
        plan.specs().map(|spec| backend.footprint(spec).resident).sum()
    }
}
