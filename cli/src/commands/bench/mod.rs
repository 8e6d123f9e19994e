//! `halfbyte bench`: times the engine on random prompts or a real one, sampling each token as a request would.

mod requests;
mod timing;

use anyhow::{Result, bail};
use clap::value_parser;
use halfbyte::internal::{Weights, Workload, check_built_in, open_backend, readable_bytes};
use halfbyte_core::backend::Peaks;
use halfbyte_core::engine::DraftStats;
use halfbyte_core::sampling::SamplingParams;
use halfbyte_core::screen::HeadCounts;
use halfbyte_core::step::PAGE_TOKENS;
use serde_json::json;

use crate::console;
use crate::flags::{LoadFlags, SamplingFlags, load_engine, open_folder};
use requests::{RealPrompt, Requests};
use timing::{Samples, quantile};

/// No backend verifies more rows in a step.
const DRAFT_ROWS: usize = 8;

#[derive(clap::Args)]
pub struct Bench {
    /// Answer this message as `run` would, with the model's own sampling [default: random tokens, and greedy]
    #[arg(long, value_name = "TEXT", conflicts_with = "prompt_tokens", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Tokens in each random prompt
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
    #[command(flatten, next_help_heading = "Sampling (greedy by default without --prompt)")]
    sampling: SamplingFlags,
}

impl Bench {
    pub fn execute(self) -> Result<()> {
        let options = self.load.options()?;
        let answer_options = self.sampling.options()?;
        check_built_in(&options)?;
        let batch = self.batch as usize;
        let weights = if self.random_weights { Weights::Random } else { Weights::Stored };
        // A real prompt needs the tokenizer, which comes with the stored weights.
        let folder = open_folder(&self.load.model, if self.prompt.is_some() { Weights::Stored } else { weights })?;
        let real_prompt = self.prompt.as_deref().map(|text| RealPrompt::new(&folder, text)).transpose()?;
        let prompt_tokens = real_prompt.as_ref().map_or(self.prompt_tokens as usize, RealPrompt::tokens);
        let new_tokens = self.new_tokens as usize;
        let length = prompt_tokens + new_tokens + 1;
        let kv_tokens = batch * length.next_multiple_of(PAGE_TOKENS);
        // Random prompts get answers that repeat, which would flatter speculation. So it is off unless a drafter is named.
        let drafts = options.drafter.is_some();
        let workload = Workload {
            weights,
            no_speculation: !drafts,
            kv_tokens: Some(kv_tokens),
            output_rows: Some(if drafts { batch.max(DRAFT_ROWS) } else { batch }),
            ..Workload::default()
        };
        let (mut engine, summary) = load_engine(&folder, &options, workload)?;
        if length > summary.context {
            bail!(
                "the run needs {length} tokens, but the context holds {}; use fewer or raise --session-len",
                summary.context
            );
        }

        let mut requests = Requests::new(real_prompt, answer_options, batch, &summary)?;
        let sampling = requests.sampling();
        // A warm-up run wakes the threads, and sizes the buffers with one full step.
        let warm_up_tokens = prompt_tokens.min(summary.limits.rows.div_ceil(batch));
        Samples::default().measure(&mut engine, requests.warm_up(warm_up_tokens, new_tokens.min(2)))?;
        engine.take_head_counts();
        let mut samples = Samples::default();
        for _ in 0..self.runs {
            samples.measure(&mut engine, requests.run(prompt_tokens, new_tokens))?;
        }
        let head = engine.take_head_counts();

        let mut kernel_times = Vec::new();
        if self.profile {
            engine.profile(true);
            Samples::default().measure(&mut engine, requests.run(prompt_tokens, new_tokens.min(8)))?;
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
        let drafter = summary.drafter.is_some().then(|| engine.stats().drafter);
        drop(engine);
        let peaks = if self.peaks { open_backend(&options)?.0.peaks()? } else { None };
        if self.peaks && peaks.is_none() {
            console::notice(format_args!("the {} backend does not measure its peaks", summary.backend));
        }
        let kv_format = summary.kv_format.name();
        if self.json {
            return console::emit_json(&json!({
                "prompt_tokens": prompt_tokens,
                "sampling": sampling,
                "head": head,
                "drafter": drafter,
                "prompt_tokens_per_s": prefill_rate,
                "decode_tokens_per_s": decode_rate,
                "latency_ms": { "mean": mean, "p50": p50, "p95": p95 },
                "bytes_per_token": summary.bytes_per_token,
                "kv_cache": kv_format,
                "kv_bytes_per_token": summary.kv_bytes_per_token,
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
            ("sampling", describe_sampling(&sampling)),
            ("head", head.map_or("not counted on this backend".into(), describe_head)),
            ("read per token", readable_bytes(summary.bytes_per_token)),
            ("KV cache", format!("{} a token, in {kv_format}", readable_bytes(summary.kv_bytes_per_token))),
            ("peak memory", peak.map_or("unknown on this system".into(), readable_bytes)),
        ])?;
        if let Some(DraftStats { steps, drafted, accepted, .. }) = drafter {
            console::emit(format_args!(
                "the drafter took {steps} steps; {accepted} of its {drafted} tokens were right\n"
            ))?;
        }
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

/// The settings that change anything.
fn describe_sampling(sampling: &SamplingParams) -> String {
    let is_sampled = sampling.temperature > 0.0;
    let settings = [
        ("top-k", sampling.top_k as f32, is_sampled && sampling.top_k > 0),
        ("top-p", sampling.top_p, is_sampled && sampling.top_p < 1.0),
        ("min-p", sampling.min_p, is_sampled && sampling.min_p > 0.0),
        ("repetition penalty", sampling.repetition_penalty, sampling.repetition_penalty != 1.0),
        ("presence penalty", sampling.presence_penalty, sampling.presence_penalty != 0.0),
        ("frequency penalty", sampling.frequency_penalty, sampling.frequency_penalty != 0.0),
    ];
    let kind = if is_sampled { format!("temperature {}", sampling.temperature) } else { "greedy".into() };
    let in_effect = settings.iter().filter(|(_, _, is_in_effect)| *is_in_effect);
    in_effect.fold(kind, |text, (name, value, _)| format!("{text}, {name} {value}"))
}

fn describe_head(HeadCounts { screened, full, rescored }: HeadCounts) -> String {
    let tokens = screened + full;
    format!("{screened} of {tokens} tokens screened, {:.0} rows rescored for each", rescored as f64 / tokens as f64)
}

/// Linux's high-water mark of this process's resident memory.
fn peak_resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.trim().strip_suffix("kB")?;
    Some(kibibytes.trim().parse::<u64>().ok()? * 1024)
}
