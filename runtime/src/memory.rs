//! Decides, before anything is loaded, whether a model fits and how much KV cache it gets.

use halfbyte_core::backend::Demand;
use halfbyte_core::step::PAGE_TOKENS;
use halfbyte_core::{Error, Result};
use sysinfo::{Pid, Process, ProcessRefreshKind, ProcessesToUpdate, System};

/// The most of the remaining memory that the KV cache may grow into.
const KV_PERCENT: u64 = 80;

/// The memory that this process can still take: the system's, within any cgroup limit. `None` where that is unknown.
fn available() -> Option<u64> {
    let (mut system, pid) = (System::new().ok()?, Pid::from_u32(std::process::id()));
    system.refresh_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, ProcessRefreshKind::nothing());
    let limits = system.process(pid).and_then(Process::cgroup_limits).or_else(|| system.cgroup_limits());
    // A cgroup's own "free" counts cached files as used, though they give way.
    let in_cgroup = limits.map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    (system.total_memory() > 0).then(|| system.available_memory().min(in_cgroup))
}

/// The tokens of KV cache that fit beside the weights, in whole pages. At least one page, or an error.
/// `on_device` is what is free there, if the backend has memory of its own.
pub fn kv_capacity(on_device: Option<u64>, weight_bytes: u64, demand: Demand) -> Result<usize> {
    let free = on_device.or_else(available).unwrap_or(u64::MAX);
    let (fixed_bytes, page_bytes) =
        (weight_bytes + demand.working_bytes, demand.kv_bytes_per_token * PAGE_TOKENS as u64);
    let pages = free.saturating_sub(fixed_bytes) / 100 * KV_PERCENT / page_bytes;
    if pages == 0 {
        let (needed, free) = (readable_bytes(fixed_bytes + page_bytes * 100 / KV_PERCENT), readable_bytes(free));
        let (memory, or_else) = if on_device.is_some() { ("GPU memory", ", or --backend cpu") } else { ("memory", "") };
        return Err(Error::Memory(format!(
            "the model needs {needed} of {memory}, but {free} is available; \
             use a smaller model, --quantize int4 for a dense one{or_else}"
        )));
    }
    let tokens = usize::try_from(pages).unwrap_or(usize::MAX).saturating_mul(PAGE_TOKENS);
    Ok(demand.most_kv_tokens.map_or(tokens, |most| tokens.min(most)))
}

/// A size in decimal units.
pub fn readable_bytes(bytes: u64) -> String {
    match bytes {
        1_000_000_000.. => format!("{:.2} GB", bytes as f64 / 1e9),
        1_000_000.. => format!("{:.0} MB", bytes as f64 / 1e6),
        _ => format!("{:.1} kB", bytes as f64 / 1e3),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DEMAND: Demand = Demand { working_bytes: 200_000_000, kv_bytes_per_token: 100_000, most_kv_tokens: None };

    #[test]
    fn the_cache_gets_its_share_of_what_the_weights_leave() {
        assert_eq!(kv_capacity(Some(2_200_000_000), 1_000_000_000, DEMAND).unwrap(), 8000);
    }

    #[test]
    fn a_model_beyond_memory_is_refused_with_both_numbers() {
        let message = kv_capacity(Some(4_000_000_000), 5_000_000_000, DEMAND).unwrap_err().to_string();
        assert!(message.contains("needs 5.20 GB") && message.contains("4.00 GB is available"), "{message}");
    }
}
