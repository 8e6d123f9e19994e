//! Decides, before anything is loaded, whether a model fits and how much KV cache it gets.

use super::Host;
use crate::backend::MemoryNeeds;
use crate::models::Config;
use crate::step::PAGE_TOKENS;
use crate::{Error, Result};

/// The most that the KV cache may grow to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CacheSize {
    /// Of the memory that the weights and working space leave.
    Percent(f64),
    /// However much memory that takes.
    Tokens(usize),
}

const USUAL_PERCENT: f64 = 80.0;

/// The memory that is left for the KV cache.
pub struct KvBudget {
    pub capacity: usize,
    kv_bytes_per_token: u64,
}

impl KvBudget {
    pub fn new(
        on_device: Option<u64>,
        on_host: Option<u64>,
        weight_bytes: u64,
        needs: MemoryNeeds,
        size: Option<CacheSize>,
    ) -> Result<Self> {
        let within = |percent| {
            let capacity = kv_capacity(on_device, on_host, weight_bytes, needs, percent)?;
            Ok(Self { capacity, kv_bytes_per_token: needs.kv_bytes_per_token })
        };
        match size.unwrap_or(CacheSize::Percent(USUAL_PERCENT)) {
            CacheSize::Percent(percent) => within(percent),
            CacheSize::Tokens(tokens) => {
                let all = within(100.0)?;
                Ok(Self { capacity: all.require(tokens, "lower --cache-max-entry-count")?, ..all })
            }
        }
    }

    fn size(&self, tokens: usize) -> String {
        readable_bytes(self.kv_bytes_per_token.saturating_mul(tokens as u64))
    }

    pub fn require(&self, tokens: usize, fix: &str) -> Result<usize> {
        let (needed, capacity, budget) = (self.size(tokens), self.capacity, self.size(self.capacity));
        let problem =
            format!("{tokens} tokens need {needed} of KV cache, but there is room for {capacity} ({budget}); {fix}");
        if tokens <= capacity { Ok(tokens) } else { Err(Error::Memory(problem)) }
    }

    pub fn context(&self, config: &Config, host: &Host, notices: &mut Vec<String>) -> Result<usize> {
        let (own, longest) = (config.rope.own_context(), config.rope.longest_context());
        let asked = host.context;
        let wanted = asked.unwrap_or(own.min(host.usual_context.unwrap_or(own)));
        let window = config.sliding_window.filter(|&window| window < wanted);
        if let Some(window) = window {
            let cause = format!("the model's attention slides after {window} tokens, which is not implemented");
            if asked.is_some() {
                return Err(Error::Request(format!("{cause}; lower --session-len from {wanted} to {window}")));
            }
            notices.push(format!("{cause}; the context ends there"));
        }
        let wanted = window.unwrap_or(wanted);
        if asked.is_some() {
            self.require(wanted, "lower --session-len")?;
        } else if wanted > self.capacity {
            let (capacity, needed) = (self.capacity, self.size(wanted));
            notices.push(format!(
                "context shortened from {wanted} to {capacity} tokens: {needed} of KV cache would not fit"
            ));
        }
        if wanted > longest {
            notices.push(format!("the model was made for {longest} tokens, not {wanted}; expect nonsense beyond that"));
        }
        Ok(wanted.min(self.capacity))
    }
}

/// The tokens of KV cache that fit beside the weights, in whole pages. At least one page, or an error.
/// `on_device` is what is free there, if the backend has memory of its own.
fn kv_capacity(
    on_device: Option<u64>,
    on_host: Option<u64>,
    weight_bytes: u64,
    needs: MemoryNeeds,
    percent: f64,
) -> Result<usize> {
    let free = on_device.or(on_host).unwrap_or(u64::MAX);
    let (fixed_bytes, page_bytes) = (weight_bytes + needs.working_bytes, needs.kv_bytes_per_token * PAGE_TOKENS as u64);
    let pages = (free.saturating_sub(fixed_bytes) as f64 * percent / 100.0) as u64 / page_bytes;
    if pages == 0 {
        let (needed, free) = (
            readable_bytes(fixed_bytes.saturating_add((page_bytes as f64 * 100.0 / percent) as u64)),
            readable_bytes(free),
        );
        let (memory, or_else) = if on_device.is_some() {
            ("GPU memory", ", --tp for more cards, or --backend cpu")
        } else {
            ("memory", "")
        };
        return Err(Error::Memory(format!(
            "the model needs {needed} of {memory}, but {free} is available; \
             use a smaller model, --quantize int4 for a dense one{or_else}"
        )));
    }
    let tokens = usize::try_from(pages).unwrap_or(usize::MAX).saturating_mul(PAGE_TOKENS);
    Ok(needs.max_kv_tokens.map_or(tokens, |most| tokens.min(most)))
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

    const NEEDS: MemoryNeeds =
        MemoryNeeds { working_bytes: 200_000_000, kv_bytes_per_token: 100_000, max_kv_tokens: None };

    #[test]
    fn the_cache_gets_its_share_of_what_the_weights_leave() {
        assert_eq!(kv_capacity(Some(2_200_000_000), None, 1_000_000_000, NEEDS, 80.0).unwrap(), 8000);
    }

    #[test]
    fn a_model_beyond_memory_is_refused_with_both_numbers() {
        let message = kv_capacity(Some(4_000_000_000), None, 5_000_000_000, NEEDS, 80.0).unwrap_err().to_string();
        assert!(message.contains("needs 5.20 GB") && message.contains("4.00 GB is available"), "{message}");
    }
}
