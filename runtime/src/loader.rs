//! Loads a folder onto one of this machine's backends.

use halfbyte_core::backend::Backend;
use halfbyte_core::checkpoint::{Checkpoint, Method};
use halfbyte_core::load::{Compiled, Host, Survey, Weights, Workload, no_weights};
use halfbyte_core::ranks::{Member, Share};
use halfbyte_core::weights::Bits;
use halfbyte_core::{Error, Result};
use pollster::block_on;
use sysinfo::{Pid, Process, ProcessRefreshKind, ProcessesToUpdate, System};

use crate::devices::{open_backend, open_rank};
use crate::folder::Folder;
use crate::{LoadOptions, Quantize, ranks};

/// Each rank's part of the model.
pub fn shares(folder: &Folder, options: &LoadOptions) -> Result<Vec<Share>> {
    let Checkpoint { config, declared, .. } = &folder.checkpoint;
    Share::split(config, declared.as_ref().and_then(|declared| declared.group), options.ranks())
}

/// Finds and checks every tensor without reading any. `None` if stored weights are wanted and the folder has none.
pub fn survey<'a>(
    folder: &'a Folder,
    options: &LoadOptions,
    weights: Weights,
    share: &Share,
) -> Result<Option<Survey<'a>>> {
    let Some(mut survey) = block_on(Survey::of_rank(folder.source(), &folder.checkpoint, weights, share))? else {
        return Ok(None);
    };
    let found = survey.plan.method().map_or("hf", Method::name);
    if let Some(claimed) = options.model_format.as_ref().filter(|claimed| !claimed.eq_ignore_ascii_case(found)) {
        let problem = format!("--model-format says `{claimed}`, but the tensors are `{found}`; leave the flag out");
        return Err(Error::file(folder.source().name(), problem));
    }
    match options.quantize {
        Some(Quantize::Int4) => survey.round_to(Bits::Four)?,
        Some(Quantize::Int8) => survey.round_to(Bits::Eight)?,
        None => {}
    }
    Ok(Some(survey))
}

/// Loads a model onto the backend that `options` ask for.
pub fn compile(folder: &Folder, options: &LoadOptions, workload: Workload) -> Result<Compiled> {
    if options.ranks() == 1 {
        return compile_on(|| open_backend(options), folder, options, workload);
    }
    // Measured once, before any rank has taken its part.
    let (free_bytes, shares) = (free_memory().map(|bytes| bytes / options.ranks() as u64), shares(folder, options)?);
    let (folder, options) = (folder.clone(), options.clone());
    ranks::start(shares, move |share, member| {
        let open = || open_rank(&options, share.rank);
        compile_share(open, (&folder, &options, workload), (share, Some(member)), || free_bytes)
    })
}

/// Loads a model onto the backend that `open` starts, with any reasons for that choice.
pub fn compile_on(
    open: impl FnOnce() -> Result<(Box<dyn Backend>, Vec<String>)>,
    folder: &Folder,
    options: &LoadOptions,
    workload: Workload,
) -> Result<Compiled> {
    compile_share(open, (folder, options, workload), (&Share::whole(&folder.checkpoint.config), None), free_memory)
}

fn compile_share(
    open: impl FnOnce() -> Result<(Box<dyn Backend>, Vec<String>)>,
    (folder, options, workload): (&Folder, &LoadOptions, Workload),
    (share, member): (&Share, Option<Member>),
    measure_free: impl FnOnce() -> Option<u64>,
) -> Result<Compiled> {
    let mut survey = survey(folder, options, workload.weights, share)?.ok_or_else(|| no_weights(folder.source()))?;
    survey.blueprint.graph.member = member;
    let workload = Workload { never_guesses: workload.never_guesses || options.no_speculation, ..workload };
    let ((backend, reasons), context) = (open()?, options.session_len.map(usize::from));
    // A GPU's driver takes memory as it opens.
    let free_bytes = measure_free();
    block_on(survey.compile(backend, workload, Host { free_bytes, context, usual_context: None, reasons }))
}

/// The memory that this process can still take: the system's, within any cgroup limit. `None` where that is unknown.
pub fn free_memory() -> Option<u64> {
    let (mut system, pid) = (System::new().ok()?, Pid::from_u32(std::process::id()));
    system.refresh_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, ProcessRefreshKind::nothing());
    let limits = system.process(pid).and_then(Process::cgroup_limits).or_else(|| system.cgroup_limits());
    // A cgroup's own "free" counts cached files as used, though they give way.
    let in_cgroup = limits.map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    (system.total_memory() > 0).then(|| system.available_memory().min(in_cgroup))
}
