//! `halfbyte bench`: times the engine on random prompts, choosing tokens greedily as a real request would.

use std::time::Instant;

use anyhow::{Result, bail};
use clap::value_parser;
use halfbyte::internal::{Weights, Workload, check_built_in, open_backend, readable_bytes};
use halfbyte_core::TokenId;
use halfbyte_core::backend::Peaks;
use halfbyte_core::engine::{Engine, Event, Request, RequestId};
use halfbyte_core::random::Random;
use halfbyte_core::step::PAGE_TOKENS;
use serde_json::json;

use crate::console;
use crate::flags::{LoadFlags, load_engine, open_folder};

#[derive(clap::Args)]
pub struct Bench {
    /// Tokens in each prompt
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = value_parser!(u32).range(1..))]
    prompt_tokens: u32,
    /// Tokens to decode after each prompt has given its first
    #[arg(long, value_name = "N", default_value_t = 128)]
    new_tokens: u32,
    /// Sequences at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=1024))]
    batch: u32,
    /// Repeats; rates are their median
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    runs: u32,
    /// Make up the weights, so that only config.json is needed
    #[arg(long)]
    random_weights: bool,
    /// Afterwards, time each GPU kernel of one more run
    #[arg(long)]
    profile: bool,
    /// Afterwards, measure the processor's read bandwidth and int8 multiply rate
    #[arg(long)]
    peaks: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: LoadFlags,
}

#[derive(Default)]
struct Samples {
    prefill_rates: Vec<f64>,
    decode_rates: Vec<f64>,
    step_milliseconds: Vec<f64>,
}

impl Bench {
    pub fn execute(self) -> Result<()> {
        let options = self.load.options();
        check_built_in(&options)?;
        let batch = self.batch as usize;
        let weights = if self.random_weights { Weights::Random } else { Weights::Stored };
        let length = self.prompt_tokens as usize + self.new_tokens as usize + 1;
        let kv_tokens = batch * length.next_multiple_of(PAGE_TOKENS);
        // Random prompts get answers that repeat, which would flatter speculation.
        let workload = Workload {
            weights,
            no_speculation: true,
            kv_tokens: Some(kv_tokens),
            output_rows: Some(batch),
            ..Workload::default()
        };
        let (mut engine, summary) = load_engine(&open_folder(&self.load.model, weights)?, &options, workload)?;
        if length > summary.context {
            bail!(
                "the run needs {length} tokens, but the context holds {}; use fewer or raise --session-len",
                summary.context
            );
        }

        let mut random = Random::new(1);
        let mut samples = Samples::default();
        let mut prompts = |tokens: u32| -> Vec<Vec<TokenId>> {
            (0..batch)
                .map(|_| (0..tokens).map(|_| TokenId(random.below(summary.vocabulary) as u32)).collect())
                .collect()
        };
        // A warm-up run wakes the threads and sizes the buffers.
        measure(&mut engine, prompts(self.prompt_tokens.min(32)), self.new_tokens.min(2), &mut Samples::default())?;
        for _ in 0..self.runs {
            measure(&mut engine, prompts(self.prompt_tokens), self.new_tokens, &mut samples)?;
        }

        let mut kernel_times = Vec::new();
        if self.profile {
            engine.profile(true);
            measure(&mut engine, prompts(self.prompt_tokens), self.new_tokens.min(8), &mut Samples::default())?;
            for (kernel, seconds) in engine.profile(false) {
                let median_us = quantile(&seconds, 0.5).unwrap_or(0.0) * 1e6;
                kernel_times.push((kernel, seconds.len(), median_us));
            }
            if kernel_times.is_empty() {
                console::notice(format_args!("the {} backend does not time single kernels", summary.backend));
            }
        }

        let Samples { prefill_rates, decode_rates, step_milliseconds: steps } = samples;
        let prefill_rate = quantile(&prefill_rates, 0.5);
        let decode_rate = quantile(&decode_rates, 0.5);
        let mean = (!steps.is_empty()).then(|| steps.iter().sum::<f64>() / steps.len() as f64);
        let p50 = quantile(&steps, 0.5);
        let p95 = quantile(&steps, 0.95);
        let peak = peak_resident_bytes();
        drop(engine);
        let peaks = if self.peaks { open_backend(&options)?.0.peaks()? } else { None };
        if self.peaks && peaks.is_none() {
            console::notice(format_args!("the {} backend does not measure its peaks", summary.backend));
        }
        if self.json {
            return console::emit_json(&json!({
                "prompt_tokens_per_s": prefill_rate,
                "decode_tokens_per_s": decode_rate,
                "latency_ms": { "mean": mean, "p50": p50, "p95": p95 },
                "bytes_per_token": summary.bytes_per_token,
                "peak_rss_bytes": peak,
                "peaks": peaks,
                "backend": summary.backend,
                "kernels": summary.kernels,
                "profile": Vec::from_iter(kernel_times.iter().map(|(kernel, launches, median)| {
                    json!({ "kernel": kernel, "launches": launches, "median_us": median })
                })),
            }));
        }
        let show = |number: Option<f64>| number.map_or("-".into(), |number| format!("{number:.1}"));
        console::emit_table(&[
            ("prompt", format!("{} tokens/s", show(prefill_rate))),
            ("decode", format!("{} tokens/s", show(decode_rate))),
            ("between tokens", format!("{} ms mean, {} p50, {} p95", show(mean), show(p50), show(p95))),
            ("read per token", readable_bytes(summary.bytes_per_token)),
            ("peak memory", peak.map_or("unknown on this system".into(), readable_bytes)),
        ])?;
        if let Some(Peaks { bytes_per_second, multiplies_per_second }) = peaks {
            let bytes = readable_bytes(bytes_per_second as u64);
            let multiplies = multiplies_per_second / 1e9;
            console::emit(format_args!(
                "at best this machine reads {bytes}/s and does {multiplies:.0} G int8 multiplies/s\n"
            ))?;
        }
        for (kernel, launches, median) in &kernel_times {
            console::emit(format_args!("{median:9.1} µs × {launches:<5} {kernel}\n"))?;
        }
        Ok(())
    }
}

/// Prefill lasts until every sequence has its first token. Decode is all that follows.
fn measure(engine: &mut Engine, prompts: Vec<Vec<TokenId>>, new_tokens: u32, samples: &mut Samples) -> Result<()> {
    let last = RequestId(prompts.len() as u64 - 1);
    let prompt_tokens: usize = prompts.iter().map(Vec::len).sum();
    for (id, prompt) in (0..).zip(prompts) {
        engine.add(RequestId(id), Request { prompt, max_tokens: new_tokens as usize + 1, ..Request::default() })?;
    }
    let start = Instant::now();
    while !step(engine)?.contains(&last) {}
    samples.prefill_rates.push(prompt_tokens as f64 / start.elapsed().as_secs_f64());

    let start = Instant::now();
    let mut decoded = 0;
    while engine.stats().requests > 0 {
        let step_start = Instant::now();
        decoded += step(engine)?.len();
        samples.step_milliseconds.push(step_start.elapsed().as_secs_f64() * 1e3);
    }
    if decoded > 0 {
        samples.decode_rates.push(decoded as f64 / start.elapsed().as_secs_f64());
    }
    Ok(())
}

/// Runs a step, and returns the requests that got a token.
fn step(engine: &mut Engine) -> Result<Vec<RequestId>> {
    let events = pollster::block_on(engine.step())?.into_iter().filter_map(|(id, event)| match event {
        Event::Token(_) => Some(Ok(id)),
        Event::Failed(error) => Some(Err(error.into())),
        Event::Reused(_) | Event::Logits(_) | Event::Logprobs(_) | Event::Finished(_) => None,
    });
    events.collect()
}

/// Interpolates between the two nearest samples.
fn quantile(samples: &[f64], share: f64) -> Option<f64> {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = share * sorted.len().checked_sub(1)? as f64;
    let below = sorted[rank.floor() as usize];
    let above = sorted[rank.ceil() as usize];
    Some(below + (above - below) * rank.fract())
}

/// Linux's high-water mark of this process's resident memory.
fn peak_resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.trim().strip_suffix("kB")?;
    Some(kibibytes.trim().parse::<u64>().ok()? * 1024)
}
