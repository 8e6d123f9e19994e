//! What can be counted without a GPU, at Qwen2.5-0.5B's shapes and within WebGPU's default limits.

use std::rc::Rc;

use halfbyte::LoadOptions;
use halfbyte::internal::Workload;
use halfbyte_core::TokenId;
use halfbyte_core::engine::{Engine, Request, RequestId};
use halfbyte_wgpu::{Gpu, Options, Variant};
use serde_json::json;

use crate::{lavapipe, synthetic};

const LAYERS: u64 = 24;
const VOCABULARY: usize = 151_936;

fn strict() -> Options {
    Options::strict(Variant { f16: true, subgroups: true, dot4: false })
}

fn load(
    options: Options,
    [layers, vocabulary]: [usize; 2],
    load_options: &LoadOptions,
    workload: Workload,
) -> (Engine, Rc<Gpu>) {
    let backend = lavapipe::open(options);
    let gpu = backend.gpu();
    let config = synthetic::qwen2(layers, [896, 4864, vocabulary], [14, 2]);
    (synthetic::try_load(backend, &config, load_options, workload).unwrap().into_engine().0, gpu)
}

fn ask(engine: &mut Engine, prompt_tokens: u32, max_tokens: usize) {
    // No two prompts share a prefix.
    let prompt = (0..prompt_tokens).map(|index| TokenId(prompt_tokens + index)).collect();
    engine.add(RequestId(0), Request { prompt, max_tokens, ..Request::default() }).unwrap();
}

#[test]
fn a_small_qwen_fits_its_budget_and_decodes_in_one_submit_with_nothing_made() {
    const PROMPT_TOKENS: u32 = 62;
    const NEW_TOKENS: usize = 4;
    // One step at a time, so that each call of the engine is one step's work.
    let workload = Workload { steps_in_flight: Some(1), ..Workload::default() };
    let (mut engine, gpu) = load(strict(), [LAYERS as usize, VOCABULARY], &LoadOptions::default(), workload);
    let at_load = gpu.counts();
    assert!(at_load.submits > 400 && at_load.most_loading_submits <= 34, "{at_load:?}");
    ask(&mut engine, PROMPT_TOKENS, 1 + NEW_TOKENS);
    let mut step = || {
        let before = gpu.counts();
        assert!(!pollster::block_on(engine.step()).unwrap().is_empty());
        (before, gpu.counts())
    };

    // The embedding and the rescoring run for each of the head's three buffers. Then two gathers, the int4 head,
    // the scan, the shortlist and sampling.
    let dispatches = 6 * LAYERS + 12;
    let (before, after) = step();
    assert_eq!(after.submits - before.submits, 2, "a prompt of this much work is cut once");
    assert_eq!(after.dispatches - before.dispatches, dispatches);
    // These decode steps cross into a new page.
    for _ in 0..NEW_TOKENS {
        let (before, after) = step();
        assert_eq!(after.dispatches - before.dispatches, dispatches);
        assert_eq!(after.submits - before.submits, 1);
        assert_eq!(after.readbacks - before.readbacks, 1);
        assert_eq!(after.bytes_read - before.bytes_read, 4);
        assert_eq!(after.objects, before.objects);
    }

    // AWQ stores half a byte for each weight, and two and a half for each group. The head's int4 copy
    // counts without its scales.
    let projections = LAYERS * 896 * (1152 + 896 + 3 * 4864);
    let head = VOCABULARY as u64 * 896;
    let weights = projections / 2 + projections / 128 * 5 / 2 + 2 * head + head / 2;
    let cache = LAYERS * 2 * 128 * 2 * (u64::from(PROMPT_TOKENS) + NEW_TOKENS as u64);
    let limit = weights * 105 / 100 + cache + 64_000_000;
    let reserved = gpu.reserved_bytes().unwrap();
    println!("{} bytes in buffers, {reserved} from the driver, limit {limit}", gpu.counts().buffer_bytes);
    assert!(weights < reserved && reserved <= limit);
}

#[test]
fn with_an_int8_embedding_it_takes_under_420_mb() {
    let mut options = LoadOptions::default();
    options.int8_embedding = true;
    let (mut engine, gpu) = load(strict(), [LAYERS as usize, VOCABULARY], &options, Workload::default());
    ask(&mut engine, 1, 1);
    pollster::block_on(engine.step()).unwrap();
    let reserved = gpu.reserved_bytes().unwrap();
    println!("{} bytes in buffers, {reserved} from the driver", gpu.counts().buffer_bytes);
    assert!((330_000_000..420_000_000).contains(&reserved));
}

#[test]
fn a_browser_waits_for_the_first_token_alone_and_then_16_times_for_64() {
    let options = Options {
        steps_per_wait: Options::BROWSER_STEPS_PER_WAIT,
        ..Options::strict(Variant { dot4: true, ..Variant::default() })
    };
    let (mut engine, gpu) = load(
        options,
        [LAYERS as usize, VOCABULARY],
        &LoadOptions::default(),
        Workload { no_speculation: true, ..Workload::default() },
    );
    ask(&mut engine, 5, 1 + 64);
    pollster::block_on(engine.step()).unwrap();
    let first = gpu.counts();
    assert_eq!(first.waits, 1);
    let mut tokens = 0;
    while engine.stats().requests > 0 {
        pollster::block_on(engine.step()).unwrap();
        tokens += 1;
        assert_eq!(gpu.counts().readbacks - first.readbacks, u64::next_multiple_of(tokens, 4));
    }
    assert_eq!([tokens, gpu.counts().waits - first.waits], [64, 16]);
}

/// The workgroups that end a launch's name in a profile.
fn grid(name: &str) -> [usize; 2] {
    let (x, y) = name.rsplit(", ").next().unwrap().trim_end_matches(" workgroups").split_once(" × ").unwrap();
    [x, y].map(|size| size.parse().unwrap())
}

/// The bytes that a launch of `gemv` is dispatched over: 32 outputs for each workgroup, whether it finds work or not.
fn gemv_bytes(name: &str) -> usize {
    let (format, inputs) = name.split_once(" → ").unwrap().0.rsplit_once(", ").unwrap();
    let bytes_for_128 = match format.trim_start_matches("gemv ").trim_start_matches("of experts, ") {
        "int4 g128" => 64 + 4,
        "f16" => 256,
        other => panic!("{other}"),
    };
    grid(name).iter().product::<usize>() * 32 * inputs.parse::<usize>().unwrap() / 128 * bytes_for_128
}

/// At the shapes of Granite 3.1 1B: 8 of 32 experts.
#[test]
fn a_decoded_token_of_an_expert_model_reads_at_most_1_1_times_its_active_weights() {
    let [layers, hidden, channels, vocabulary] = [2, 1024, 512, 64];
    let mut config = synthetic::qwen2(layers, [hidden, channels, vocabulary], [16, 8]);
    config["model_type"] = json!("qwen3_moe");
    let sizes =
        [("head_dim", 64), ("moe_intermediate_size", channels), ("num_experts", 32), ("num_experts_per_tok", 8)];
    for (key, size) in sizes {
        config[key] = json!(size);
    }
    let workload = Workload { steps_in_flight: Some(1), no_speculation: true, ..Workload::default() };
    let model = synthetic::load(lavapipe::open(strict()), &config, workload);
    let mut engine = model.into_engine().0;
    ask(&mut engine, 1, 2);
    pollster::block_on(engine.step()).unwrap();
    engine.profile(true);
    pollster::block_on(engine.step()).unwrap();
    let profile = engine.profile(false);
    let launches = || profile.iter().flat_map(|(name, times)| times.iter().map(move |_| name));
    let read: usize = launches().filter(|name| name.starts_with("gem")).map(|name| gemv_bytes(name)).sum();

    // As AWQ stores them, with the routers and the head in f16.
    let projections = layers * hidden * (2048 + 1024 + 8 * 3 * channels);
    let active = projections / 2 + projections / 128 * 5 / 2 + 2 * hidden * (layers * 32 + vocabulary);
    let ratio = read as f64 / active as f64;
    println!("{read} bytes for {active} active: {ratio:.3}");
    assert!((0.99..=1.1).contains(&ratio), "{ratio}: {:?}", profile.keys());
    let is_of_experts =
        |name: &&String| ["gemv of experts", "route", "group", "mix"].iter().any(|own| name.starts_with(own));
    assert_eq!(launches().filter(is_of_experts).count(), 4 * layers);
}

/// The heights are the least that each kernel takes, and the least with a second tile of rows. Of two layers, only the
/// first runs its MLP on every row.
#[test]
fn every_prefill_product_has_at_least_56_workgroups() {
    let (mut engine, _) = load(strict(), [2, 4096], &LoadOptions::default(), Workload::default());
    for rows in [5, 17, 65, 193] {
        ask(&mut engine, rows, 1);
        engine.profile(true);
        pollster::block_on(engine.step()).unwrap();
        let profile = engine.profile(false);
        let grids =
            profile.keys().filter(|name| name.starts_with("gem")).map(|name| (name.starts_with("gemm"), grid(name)));
        // A `gemv` with one workgroup of rows is the last layer's or the head's, on the output row.
        let sizes = Vec::from_iter(grids.filter(|&(is_gemm, [x, _])| is_gemm || x > 1).map(|(_, [x, y])| x * y));
        assert!(sizes.len() == 4 && sizes.iter().all(|&size| size >= 56), "{rows} rows: {:?}", profile.keys());
    }
}
