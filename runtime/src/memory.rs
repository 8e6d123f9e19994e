//! Decides, before anything is loaded, whether a model fits and how much KV cache it gets.

use halfbyte_core::step::PAGE_TOKENS;
use halfbyte_core::{Error, Result};
use sysinfo::{Pid, Process, ProcessRefreshKind, ProcessesToUpdate, System};

/// Kept free for activations, logits and the tokenizer.
const WORKING_BYTES: u64 = 200_000_000;
/// The most of the remaining memory that the KV cache may grow into.
const KV_PERCENT: u64 = 80;

/// The memory that this process can still take: the system's, within any cgroup limit. `None` where that is unknown.
pub fn available() -> Option<u64> {
    let (mut system, pid) = (System::new().ok()?, Pid::from_u32(std::process::id()));
    system.refresh_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, ProcessRefreshKind::nothing());
    let limits = system.process(pid).and_then(Process::cgroup_limits).or_else(|| system.cgroup_limits());
    // A cgroup's own "free" counts cached files as used, though they give way.
    let in_cgroup = limits.map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    (system.total_memory() > 0).then(|| system.available_memory().min(in_cgroup))
}

/// The tokens of KV cache that fit beside the weights, in whole pages. At least one page, or an error.
pub fn kv_capacity(available: u64, weight_bytes: u64, kv_bytes_per_token: u64) -> Result<usize> {
    let page_bytes = kv_bytes_per_token * PAGE_TOKENS as u64;
    let pages = available.saturating_sub(weight_bytes + WORKING_BYTES) / 100 * KV_PERCENT / page_bytes;
    if pages == 0 {
        return Err(Error::Memory(format!(
            "the model needs {} of memory, but {} is available; use a smaller or quantized model",
            readable_bytes(weight_bytes + WORKING_BYTES + page_bytes * 100 / KV_PERCENT),
            readable_bytes(available),
        )));
    }
    Ok(usize::try_from(pages).unwrap_or(usize::MAX).saturating_mul(PAGE_TOKENS))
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

    #[test]
    fn the_cache_gets_its_share_of_what_the_weights_leave() {
        assert_eq!(kv_capacity(2_200_000_000, 1_000_000_000, 100_000).unwrap(), 8000);
    }

    #[test]
    fn a_model_beyond_memory_is_refused_with_both_numbers() {
        let message = kv_capacity(4_000_000_000, 5_000_000_000, 1000).unwrap_err().to_string();
        assert!(message.contains("needs 5.20 GB") && message.contains("4.00 GB is available"), "{message}");
    }
}
