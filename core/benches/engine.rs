//! The host's work for one decode step: the engine over a backend that does nothing. `cargo xtask bench --only engine`
//! runs this, and reads the microseconds a step that it prints as JSON.

use std::collections::VecDeque;
use std::time::Instant;

use halfbyte_core::backend::{Executor, Limits, ProgramId, Ticket};
use halfbyte_core::engine::{Engine, EngineConfig, Request, RequestId};
use halfbyte_core::graph::CachePool;
use halfbyte_core::random::Random;
use halfbyte_core::sampling::SamplingParams;
use halfbyte_core::step::{Output, PAGE_TOKENS, RowOutput, Step};
use halfbyte_core::{Pending, Result, TokenId, ready};

const VOCABULARY: usize = 151_936;
const PROMPT_TOKENS: usize = 1024;
const TIMED_STEPS: usize = 1024;
/// With room for the tokens that early sequences decode while later ones are still in prefill.
const CONTEXT: usize = 4096;

/// Answers every output row with a random token, so the list of penalties grows as fast as it can.
struct NullBackend {
    random: Random,
    /// The output rows of each step in flight.
    in_flight: VecDeque<usize>,
}

impl Executor for NullBackend {
    fn submit(&mut self, _: ProgramId, step: &Step) -> Result<Ticket> {
        self.in_flight.push_back(std::hint::black_box(step).output_rows.len());
        Ok(Ticket(0))
    }

    fn read(&mut self, _: Ticket) -> Pending<'_, Output> {
        let rows = 0..self.in_flight.pop_front().unwrap_or(0);
        let row_outputs = rows.map(|_| RowOutput { token: Some(any_token(&mut self.random)), logits: None });
        ready(Ok(Output { row_outputs: row_outputs.collect(), taps: Vec::new() }))
    }
}

fn any_token(random: &mut Random) -> TokenId {
    TokenId(random.below(VOCABULARY) as u32)
}

/// With CUDA's limits and depth, and prompt lookup on.
fn microseconds_per_step(batch: usize, sampling: SamplingParams) -> Result<f64> {
    let config = EngineConfig {
        limits: Limits {
            rows: 2048,
            output_rows: batch.max(64),
            pages: vec![batch * CONTEXT / PAGE_TOKENS],
            slots: 0,
            steps_in_flight: 2,
        },
        pools: vec![CachePool { window: None }],
        context: CONTEXT,
        vocabulary: VOCABULARY,
        adapters: 0,
        speculation_budget: 8,
        idle_cache_tokens: None,
        drafter: None,
    };
    let backend = NullBackend { random: Random::new(1), in_flight: VecDeque::new() };
    let mut engine = Engine::new(Box::new(backend), ProgramId(0), None, config);
    let mut random = Random::new(2);
    for id in 0..batch as u64 {
        let prompt = (0..PROMPT_TOKENS).map(|_| any_token(&mut random)).collect();
        engine.add(RequestId(id), Request { prompt, max_tokens: CONTEXT, sampling, ..Request::default() })?;
    }
    let mut step = || pollster::block_on(engine.step()).map(|events| events.len());
    // Prefill is over once every sequence gets a token from a step.
    while step()? < batch {}

    let start = Instant::now();
    for _ in 0..TIMED_STEPS {
        assert_eq!(step()?, batch, "every sequence must decode one token in each step");
    }
    Ok(start.elapsed().as_secs_f64() * 1e6 / TIMED_STEPS as f64)
}

fn main() -> Result<()> {
    let qwen2_5 = SamplingParams {
        temperature: 0.7,
        top_k: 20,
        top_p: 0.8,
        repetition_penalty: 1.1,
        ..SamplingParams::default()
    };
    let mut results = Vec::new();
    for batch in [1, 256] {
        for (name, sampling) in [("greedy", SamplingParams::default()), ("Qwen2.5's sampling", qwen2_5)] {
            let microseconds = microseconds_per_step(batch, sampling)?;
            results.push(serde_json::json!({ "batch": batch, "sampling": name, "step_us": microseconds }));
        }
    }
    println!("{}", serde_json::Value::from(results));
    Ok(())
}
