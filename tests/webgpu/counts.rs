//! What can be counted without a GPU, at Qwen2.5-0.5B's shapes and within WebGPU's default limits.

use halfbyte::internal::Workload;
use halfbyte_core::TokenId;
use halfbyte_core::engine::{Request, RequestId};
use halfbyte_wgpu::{Options, Variant};

use crate::{lavapipe, synthetic};

const LAYERS: u64 = 24;
const PROMPT_TOKENS: u32 = 62;
const NEW_TOKENS: usize = 4;

#[test]
fn a_small_qwen_fits_its_budget_and_decodes_in_one_submit_with_nothing_made() {
    let backend = lavapipe::open(Options::strict(Variant { f16: true, subgroups: true }));
    let gpu = backend.gpu();
    let config = synthetic::qwen2(LAYERS as usize, [896, 4864, 151_936], [14, 2]);
    // One step at a time, so that each call of the engine is one step's work.
    let workload = Workload { steps_in_flight: Some(1), ..Workload::default() };
    let (mut engine, _) = synthetic::load(backend, &config, workload).into_engine();
    let prompt = (0..PROMPT_TOKENS).map(|index| TokenId(index * 2400)).collect();
    engine.add(RequestId(0), Request { prompt, max_tokens: 1 + NEW_TOKENS, ..Request::default() }).unwrap();
    let mut step = || {
        let before = gpu.counts();
        assert!(!pollster::block_on(engine.step()).unwrap().is_empty());
        (before, gpu.counts())
    };

    let (before, after) = step();
    assert_eq!(after.submits - before.submits, 2, "a prompt of this much work is cut once");
    // These decode steps cross into a new page.
    for _ in 0..NEW_TOKENS {
        let (before, after) = step();
        // The embedding and the rescoring run for each of the head's three buffers. Then two gathers, the int4 head,
        // the shortlist and sampling.
        assert_eq!(after.dispatches - before.dispatches, 7 * LAYERS + 11);
        assert_eq!(after.submits - before.submits, 1);
        assert_eq!(after.readbacks - before.readbacks, 1);
        assert_eq!(after.bytes_read - before.bytes_read, 4);
        assert_eq!(after.objects, before.objects);
    }

    // AWQ stores half a byte for each weight, and two and a half for each group. The head's int4 copy
    // counts without its scales.
    let projections = LAYERS * 896 * (1152 + 896 + 3 * 4864);
    let head = 151_936 * 896;
    let weights = projections / 2 + projections / 128 * 5 / 2 + 2 * head + head / 2;
    let cache = LAYERS * 2 * 128 * 2 * (u64::from(PROMPT_TOKENS) + NEW_TOKENS as u64);
    let limit = weights * 105 / 100 + cache + 64_000_000;
    let reserved = gpu.reserved_bytes().unwrap();
    println!("{} bytes in buffers, {reserved} from the driver, limit {limit}", gpu.counts().buffer_bytes);
    assert!(weights < reserved && reserved <= limit);
}
