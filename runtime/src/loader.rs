//! Loads a folder onto one of this machine's backends.

use std::path::Path;

use halfbyte_core::backend::Backend;
use halfbyte_core::checkpoint::{Method, Source};
use halfbyte_core::load::{Companions, Compiled, DraftSource, Host, LoadPlan, Weights, Workload};
use halfbyte_core::models::{Checkpoint, Shard};
use halfbyte_core::weights::Bits;
use halfbyte_core::{Error, Result};
use pollster::block_on;
use sysinfo::{Pid, Process, ProcessRefreshKind, ProcessesToUpdate, System};

use crate::devices::{open_backend, open_rank};
use crate::drafter::open_draft_model;
use crate::files::Files;
use crate::folder::{Fetch, Folder, expand_home};
use crate::{Drafter, LoadOptions, Quantize, Report, ranks};

/// `options`, with a folder in place of a draft model's hub id. Loading would download it too, but could not `report`.
pub fn download_drafter(
    options: &LoadOptions,
    cache: Option<&Path>,
    fetch: Fetch,
    report: &mut dyn FnMut(Report<'_>),
) -> Result<LoadOptions> {
    let mut options = options.clone();
    if let Some(Drafter::Model(path)) = options.drafter.as_mut().filter(|_| !options.no_speculation) {
        *path = Folder::open_in(cache, path, fetch, report)?.path().into();
    }
    Ok(options)
}

/// Each rank's part of the model.
pub fn shards(folder: &Folder, options: &LoadOptions) -> Result<Vec<Shard>> {
    let Checkpoint { config, declared, .. } = &folder.checkpoint;
    Shard::split(config, declared.as_ref().and_then(|declared| declared.group()), options.ranks())
}

/// Finds and checks every tensor without reading any. `None` if stored weights are wanted and the folder has none.
pub fn load_plan<'a>(
    folder: &'a Folder,
    options: &LoadOptions,
    weights: Weights,
    shard: &Shard,
) -> Result<Option<LoadPlan<'a>>> {
    let load_plan = block_on(LoadPlan::of_rank(folder.source(), &folder.checkpoint, weights, shard))?;
    load_plan.map(|load_plan| with_formats(load_plan, folder, options)).transpose()
}

/// Checks and sets the formats that `options` name.
fn with_formats<'a>(mut load_plan: LoadPlan<'a>, folder: &Folder, options: &LoadOptions) -> Result<LoadPlan<'a>> {
    let found = load_plan.plan.method().map_or("hf", Method::name);
    if let Some(claimed) = options.model_format.as_ref().filter(|claimed| !claimed.eq_ignore_ascii_case(found)) {
        let problem = format!("--model-format says `{claimed}`, but the tensors are `{found}`; leave the flag out");
        return Err(Error::file(folder.source().name(), problem));
    }
    match options.quantize {
        Some(Quantize::Int4) => load_plan.round_to(Bits::Four)?,
        Some(Quantize::Int8) => load_plan.round_to(Bits::Eight)?,
        None => {}
    }
    if options.int8_vision {
        load_plan.round_tower();
    }
    load_plan.set_kv_format(options.kv_format());
    Ok(load_plan)
}

/// Loads a model onto the backend that `options` ask for.
pub fn compile(folder: &Folder, options: &LoadOptions, workload: Workload) -> Result<Compiled> {
    if options.ranks() == 1 {
        return compile_on(|| open_backend(options), folder, options, workload);
    }
    // Free memory is measured once, before any rank has taken its part.
    let free_bytes = free_memory().map(|bytes| bytes / options.ranks() as u64);
    let shards = shards(folder, options)?;
    let folder = folder.clone();
    let options = options.clone();
    // The host joins the ranks' logits and samples, so every step is read before the next is submitted.
    let workload = Workload { steps_in_flight: Some(1), ..workload };
    ranks::start(shards, workload.step_timeout, move |shard, communicator| {
        compile_shard(&folder, &options, workload, shard, || {
            let (backend, reasons) = open_rank(&options, shard.rank)?;
            Ok((backend, Host { free_bytes, reasons, communicator: Some(communicator), ..Host::default() }))
        })
    })
}

/// Loads a model onto the backend that `open` starts, with any reasons for that choice.
pub fn compile_on(
    open: impl FnOnce() -> Result<(Box<dyn Backend>, Vec<String>)>,
    folder: &Folder,
    options: &LoadOptions,
    workload: Workload,
) -> Result<Compiled> {
    compile_shard(folder, options, workload, &Shard::whole(&folder.checkpoint.config), || {
        let (backend, reasons) = open()?;
        // A GPU's driver takes memory as it opens, so this is measured after it.
        Ok((backend, Host { free_bytes: free_memory(), reasons, ..Host::default() }))
    })
}

/// Checks the folder first, because opening a device can be slow.
fn compile_shard(
    folder: &Folder,
    options: &LoadOptions,
    workload: Workload,
    shard: &Shard,
    open: impl FnOnce() -> Result<(Box<dyn Backend>, Host)>,
) -> Result<Compiled> {
    let workload = Workload { no_speculation: workload.no_speculation || options.no_speculation, ..workload };
    let weights = workload.weights;
    let draft_model;
    let drafter = match options.drafter.as_ref().filter(|_| !workload.no_speculation) {
        Some(Drafter::Model(path)) if shard.rank == 0 => {
            draft_model = open_draft_model(folder, path, weights)?;
            Some(DraftSource::Model(draft_model.source(), &draft_model.checkpoint))
        }
        Some(Drafter::Mtp) => Some(DraftSource::Mtp),
        _ => None,
    };
    let adapter_folders = options.adapters.iter().map(|(_, path)| adapter_folder(path)).collect::<Result<Vec<_>>>()?;
    let named = options.adapters.iter().zip(&adapter_folders);
    let adapters = named.map(|((name, _), files)| (name.clone(), files as &dyn Source)).collect();
    let companions = Companions { adapters, drafter };
    let plan = block_on(LoadPlan::with_companions(folder.source(), &folder.checkpoint, weights, shard, companions))?;
    let mut plan = with_formats(plan, folder, options)?;
    let (backend, host) = open()?;
    if options.int8_embedding {
        plan.round_embedding(&*backend);
    }
    let [context, max_pixels] = [options.session_len, options.max_pixels].map(|limit| limit.map(usize::from));
    let host = Host { context, max_pixels, ..host };
    let mut compiled = block_on(plan.compile(backend, workload, host))?;
    if options.drafter.is_some() && workload.no_speculation {
        compiled.summary.notices.push("--draft-model changes nothing: speculation is off".into());
    }
    Ok(compiled)
}

fn adapter_folder(path: &Path) -> Result<Files> {
    let path = expand_home(path);
    if !path.is_dir() {
        return Err(Error::file(path.display(), "no such folder; give the one that holds adapter_config.json"));
    }
    Ok(Files::new(&path))
}

/// The memory that this process can still take: the system's, within any cgroup limit. `None` where that is unknown.
pub fn free_memory() -> Option<u64> {
    let mut system = System::new().ok()?;
    let pid = Pid::from_u32(std::process::id());
    system.refresh_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, ProcessRefreshKind::nothing());
    let limits = system.process(pid).and_then(Process::cgroup_limits).or_else(|| system.cgroup_limits());
    // A cgroup's own "free" counts cached files as used, though they give way.
    let in_cgroup = limits.map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    (system.total_memory() > 0).then(|| system.available_memory().min(in_cgroup))
}
