//! Loads a folder onto one of this machine's backends.

use halfbyte_core::backend::Backend;
use halfbyte_core::checkpoint::Method;
use halfbyte_core::load::{Compiled, Host, Survey, Weights, Workload, no_weights};
use halfbyte_core::weights::Bits;
use halfbyte_core::{Error, Result};
use pollster::block_on;
use sysinfo::{Pid, Process, ProcessRefreshKind, ProcessesToUpdate, System};

use crate::devices::open_backend;
use crate::folder::Folder;
use crate::{LoadOptions, Quantize};

/// Finds and checks every tensor without reading any. `None` if stored weights are wanted and the folder has none.
pub fn survey<'a>(folder: &'a Folder, options: &LoadOptions, weights: Weights) -> Result<Option<Survey<'a>>> {
    let Some(mut survey) = block_on(Survey::new(folder.source(), &folder.checkpoint, weights))? else {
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
    compile_on(|| open_backend(options), folder, options, workload)
}

/// Loads a model onto the backend that `open` starts, with any reasons for that choice.
pub fn compile_on(
    open: impl FnOnce() -> Result<(Box<dyn Backend>, Vec<String>)>,
    folder: &Folder,
    options: &LoadOptions,
    workload: Workload,
) -> Result<Compiled> {
    let survey = survey(folder, options, workload.weights)?.ok_or_else(|| no_weights(folder.source()))?;
    let ((backend, reasons), context) = (open()?, options.session_len.map(usize::from));
    block_on(survey.compile(
        backend,
        workload,
        Host { free_bytes: free_memory(), context, usual_context: None, reasons },
    ))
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
