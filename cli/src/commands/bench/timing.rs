//! Times one run of requests on an engine.

use std::time::Instant;

use anyhow::Result;
use halfbyte_core::engine::{Engine, Event, Request, RequestId};

#[derive(Default)]
pub struct Samples {
    pub prefill_rates: Vec<f64>,
    pub decode_rates: Vec<f64>,
    pub step_milliseconds: Vec<f64>,
}

impl Samples {
    /// Prefill lasts until every sequence has its first token. Decode is all that follows.
    pub fn measure(&mut self, engine: &mut Engine, requests: Vec<Request>) -> Result<()> {
        let last = RequestId(requests.len() as u64 - 1);
        let prompt_tokens: usize = requests.iter().map(|request| request.prompt.len()).sum();
        let reused_before = engine.stats().reused_tokens;
        for (id, request) in (0..).zip(requests) {
            engine.add(RequestId(id), request)?;
        }
        let start = Instant::now();
        while !step(engine)?.contains(&last) {}
        let seconds = start.elapsed().as_secs_f64();
        let reused = (engine.stats().reused_tokens - reused_before) as usize;
        // A real prompt is in the prefix cache after its first run, and what is left of it says little.
        if reused == 0 || self.prefill_rates.is_empty() {
            self.prefill_rates.push((prompt_tokens - reused) as f64 / seconds);
        }

        let start = Instant::now();
        let mut decoded = 0;
        while engine.stats().requests > 0 {
            let step_start = Instant::now();
            decoded += step(engine)?.len();
            self.step_milliseconds.push(step_start.elapsed().as_secs_f64() * 1e3);
        }
        if decoded > 0 {
            self.decode_rates.push(decoded as f64 / start.elapsed().as_secs_f64());
        }
        Ok(())
    }
}

/// Runs a step, and returns the requests that got a token.
fn step(engine: &mut Engine) -> Result<Vec<RequestId>> {
    let events = pollster::block_on(engine.step())?.into_iter().filter_map(|(id, event)| match event {
        Event::Token(_) => Some(Ok(id)),
        Event::Failed(error) => Some(Err(error.into())),
        Event::Reused(_) | Event::Logits(_) | Event::Logprobs(_) | Event::Embedding(_) | Event::Finished(_) => None,
    });
    events.collect()
}

/// Interpolates between the two nearest samples.
pub fn quantile(samples: &[f64], share: f64) -> Option<f64> {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = share * sorted.len().checked_sub(1)? as f64;
    let below = sorted[rank.floor() as usize];
    let above = sorted[rank.ceil() as usize];
    Some(below + (above - below) * rank.fract())
}
