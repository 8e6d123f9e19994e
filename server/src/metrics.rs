//! Prometheus metrics.

use halfbyte::Model;
use halfbyte_core::step::PAGE_TOKENS;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub struct Metrics {
    /// By route and status.
    pub requests: Family<[(&'static str, String); 2], Counter>,
    /// Sequences, by finish reason.
    pub finished: Family<[(&'static str, &'static str); 1], Counter>,
    pub prompt_tokens: Counter,
    pub cached_tokens: Counter,
    pub output_tokens: Counter,
    pub latency: Histogram,
    pub queue_time: Histogram,
    pub first_token: Histogram,
    pub next_token: Histogram,
}

impl Metrics {
    pub fn new() -> Self {
        // The buckets run from 1 ms to 17 minutes.
        let seconds = || Histogram::new(exponential_buckets(0.001, 2.0, 21));
        Self {
            requests: Family::default(),
            finished: Family::default(),
            prompt_tokens: Counter::default(),
            cached_tokens: Counter::default(),
            output_tokens: Counter::default(),
            latency: seconds(),
            queue_time: seconds(),
            first_token: seconds(),
            next_token: seconds(),
        }
    }

    /// `in_line` requests wait for a place, and the engine does not know of them yet.
    pub fn render(&self, model: &Model, in_line: usize) -> String {
        let mut all = Registry::with_prefix("halfbyte");
        let stats = model.engine().status().stats;
        let counter_at = |count| {
            let counter = Counter::<u64>::default();
            counter.inc_by(count);
            counter
        };
        let preemptions = counter_at(stats.preemptions);
        let encoded_tiles = counter_at(stats.encoded_tiles);
        let counters = [
            ("prompt_tokens", "Tokens in prompts", &self.prompt_tokens),
            ("prefix_cache_hit_tokens", "Those of them that the prefix cache had", &self.cached_tokens),
            ("output_tokens", "Tokens generated", &self.output_tokens),
            ("preemptions", "Times that a sequence went back to the queue to make room", &preemptions),
            ("image_tiles_encoded", "Tiles that went through the vision tower", &encoded_tiles),
        ];
        let gauges = [
            ("sequences_running", "Sequences in the batch", stats.requests - stats.waiting),
            ("sequences_waiting", "Sequences in the queue", stats.waiting + in_line),
            ("kv_cache_used_tokens", "The KV cache that running sequences hold", stats.held_pages * PAGE_TOKENS),
            ("kv_cache_capacity_tokens", "The KV cache in all", model.summary().limits.kv_tokens()),
        ];
        all.register("requests", "Requests that have ended", self.requests.clone());
        all.register("sequences_finished", "Sequences that have ended", self.finished.clone());
        all.register("request_latency_seconds", "From a request's arrival to its end", self.latency.clone());
        all.register("request_queue_time_seconds", "From its arrival to its first step", self.queue_time.clone());
        all.register("time_to_first_token_seconds", "From a request's arrival", self.first_token.clone());
        all.register("time_per_output_token_seconds", "Between two tokens of a sequence", self.next_token.clone());
        for (name, help, counter) in counters {
            all.register(name, help, counter.clone());
        }
        for (name, help, value) in gauges {
            let gauge = Gauge::<i64>::default();
            gauge.set(value as i64);
            all.register(name, help, gauge);
        }
        let mut text = String::new();
        encode(&mut text, &all).ok();
        text
    }
}
