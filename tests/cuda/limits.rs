//! The largest steps run, in memory that was counted and taken at load.

use halfbyte::internal::{Fetch, Folder, Weights, Workload, compile};
use halfbyte::{Backend, LoadOptions};
use halfbyte_core::TokenId;
use halfbyte_core::conformance::row_error;
use halfbyte_core::engine::{Engine, Event, Request, RequestId};
use halfbyte_core::load::{CacheSize, Compiled};
use halfbyte_core::random::Random;
use halfbyte_core::sampling::SamplingParams;
use halfbyte_test_kit::any_backend::{events_of, tokens_of};
use halfbyte_test_kit::{F32_TOLERANCE, FRANCE, PARIS, checkpoint, compiled_for, halfbyte, open, tiles};
use serde_json::json;

use crate::process::in_own_processes;

fn serving(percent: f64) -> Workload {
    Workload { shared_cache: Some(CacheSize::Percent(percent)), ..Workload::default() }
}

/// The narrowest model that has kernels, with random weights.
fn narrow_model(backend: Backend, layers: usize, vocabulary: usize, context: usize, workload: Workload) -> Compiled {
    let home = tempfile::tempdir().unwrap();
    let config = json!({
        "model_type": "qwen2", "hidden_size": 64, "intermediate_size": 64, "vocab_size": vocabulary,
        "num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": layers,
        "max_position_embeddings": context, "tie_word_embeddings": true,
    });
    std::fs::write(home.path().join("config.json"), config.to_string()).unwrap();
    let folder = Folder::open(home.path(), Fetch::Settings, &mut |_| {}).unwrap();
    let mut options = LoadOptions::default();
    options.backend = backend;
    compile(&folder, &options, Workload { weights: Weights::Random, ..workload }).unwrap()
}

fn add_all(engine: &mut Engine, requests: impl IntoIterator<Item = Request>) {
    for (id, request) in (0..).zip(requests) {
        engine.add(RequestId(id), request).unwrap();
    }
}

fn one_step(engine: &mut Engine) -> impl Iterator<Item = Event> + use<> {
    pollster::block_on(engine.step()).unwrap().into_iter().map(|(_, event)| event)
}

#[test]
fn one_step_prefills_8192_rows_and_one_decodes_256_sequences() {
    let mut random = Random::new(3);
    let prompts = (0..256).map(|_| Vec::from_iter((0..32).map(|_| TokenId(random.below(256) as u32))));
    let requests =
        Vec::from_iter(prompts.map(|prompt| Request { prompt, logits_from: Some(31), ..Request::default() }));
    let prefill = |backend, workload| {
        let (mut engine, _) = narrow_model(backend, 1, 256, 64, workload).into_engine();
        add_all(&mut engine, requests.clone());
        let logits =
            one_step(&mut engine).filter_map(|event| if let Event::Logits(row) = event { Some(row) } else { None });
        (Vec::from_iter(logits), engine)
    };
    let (ours, mut engine) = prefill(Backend::Cuda, serving(80.0));
    let (theirs, _) =
        prefill(Backend::Reference, Workload { rows: Some(8192), output_rows: Some(256), ..serving(80.0) });
    assert_eq!([ours.len(), theirs.len()], [256, 256]);
    for (row, (ours, theirs)) in ours.iter().zip(&theirs).enumerate() {
        assert!(row_error(ours, theirs) <= F32_TOLERANCE, "row {row}: {}", row_error(ours, theirs));
    }

    // Each sequence is biased towards a token of its own.
    let wanted = Vec::from_iter((0..256).rev().map(TokenId));
    let biased =
        |&token| Request { prompt: vec![TokenId(1)], bias: vec![(token, 1e4)], max_tokens: 2, ..Request::default() };
    add_all(&mut engine, wanted.iter().map(biased));
    for _ in 0..2 {
        assert_eq!(tokens_of(one_step(&mut engine)), wanted);
    }
}

#[test]
fn a_penalty_for_every_token_arrives_though_it_outgrows_the_pinned_buffer() {
    const VOCABULARY: u32 = 32_768;
    let workload = Workload { rows: Some(1), output_rows: Some(1), ..Workload::default() };
    let (mut engine, _) = narrow_model(Backend::Cuda, 1, VOCABULARY as usize, 64, workload).into_engine();
    let wanted = TokenId(VOCABULARY - 2);
    let bias = (0..VOCABULARY).map(TokenId).map(|token| (token, if token == wanted { 1e4 } else { -1.0 })).collect();
    let request = Request { prompt: vec![TokenId(1)], bias, max_tokens: 1, ..Request::default() };
    assert_eq!(tokens_of(events_of(&mut engine, request)), [wanted]);
}

/// The sampler fills a block's shared memory in units of 4 KiB. These vocabularies leave every quarter of one over.
#[test]
fn sampling_fits_the_shared_memory_of_a_consumer_card() {
    in_own_processes(&[&[("HALFBYTE_SIM_SM", "89")]], || {
        for vocabulary in (28_672..=77_824).step_by(16_384) {
            let workload = Workload { rows: Some(1), output_rows: Some(1), ..Workload::default() };
            let (mut engine, _) = narrow_model(Backend::Cuda, 1, vocabulary, 64, workload).into_engine();
            let wanted = TokenId(vocabulary as u32 - 1);
            let request =
                Request { prompt: vec![TokenId(1)], bias: vec![(wanted, 1e4)], max_tokens: 1, ..Request::default() };
            assert_eq!(tokens_of(events_of(&mut engine, request)), [wanted]);
        }
    });
}

#[test]
fn no_step_allocates_compiles_or_captures() {
    const BATCH: usize = 18;
    let file = tempfile::NamedTempFile::new().unwrap();
    in_own_processes(&[&[("HALFBYTE_SIM_TRACE", file.path().to_str().unwrap())]], || {
        let trace = || std::fs::read_to_string(std::env::var("HALFBYTE_SIM_TRACE").unwrap()).unwrap();
        let workload = Workload { output_rows: Some(BATCH), ..serving(1.0) };
        let (mut engine, _) = compiled_for("qwen3-vl-w4a16", Backend::Cuda, 1, workload).into_engine();
        let loading = trace();

        let sampling =
            SamplingParams { temperature: 1.0, top_p: 0.9, repetition_penalty: 1.1, ..SamplingParams::default() };
        let plain = Request { prompt: vec![TokenId(5), TokenId(6)], max_tokens: 2, ..Request::default() };
        let tile = tiles(&open("qwen3-vl-w4a16").prompter().unwrap(), "images/wide.png").remove(0);
        let image = Request { prompt: vec![TokenId(5); tile.tokens + 2], tiles: vec![(1, tile)], ..plain.clone() };
        let logprobs = Request { logits_from: Some(1), logprobs: Some(2), sampling, ..plain.clone() };
        // A grammar reaches the backend as a mask for each row.
        let masked = |index| {
            let allowed = Some((0..8 + index as u32).map(TokenId).collect());
            Request { allowed, sampling, ..plain.clone() }
        };
        for batch in [vec![plain.clone()], vec![image], vec![logprobs; BATCH], (0..BATCH).map(masked).collect()] {
            let expected = 2 * batch.len();
            add_all(&mut engine, batch);
            let mut tokens = Vec::new();
            while engine.stats().requests > 0 {
                tokens.extend(tokens_of(one_step(&mut engine)));
            }
            assert_eq!(tokens.len(), expected);
        }

        let steps = trace().split_off(loading.len());
        assert!(steps.contains("cuGraphLaunch") && steps.contains("cuLaunchKernel"));
        for call in
            ["cuMemAlloc_", "cuMemAllocHost", "cuModule", "cuEventCreate", "cuGraphInstantiate", "cuGraphUpload"]
        {
            assert!(loading.contains(call) && !steps.contains(call), "{call}");
        }
    });
}

/// The two cards differ by half a mapping unit for each layer, so on one of them every cache is rounded up by at least that.
#[test]
fn a_cache_that_takes_all_free_memory_loads() {
    let no_graphs = ("HALFBYTE_CUDA_GRAPHS", "0");
    let cards = ["900e6", "1067772160"].map(|bytes| [("HALFBYTE_SIM_MEMORY", bytes), no_graphs]);
    in_own_processes(&[&cards[0], &cards[1]], || {
        let workload = Workload { rows: Some(1), output_rows: Some(1), ..serving(100.0) };
        let summary = narrow_model(Backend::Cuda, 160, 256, 1 << 20, workload).summary;
        assert!(summary.context < 1 << 20 && summary.kv_budget_bytes > 300_000_000, "{summary:?}");
    });
}

#[test]
fn steps_shrink_with_a_notice_only_where_memory_is_short() {
    let run = |memory: u64| halfbyte("run", checkpoint("qwen2-awq")).args([FRANCE]).simulating("MEMORY", memory);
    let too_long = run(1_000_000_000).args(["--session-len=1000000"]).outcome().stderr;
    let longest = too_long.split("room for ").nth(1).unwrap().split(' ').next().unwrap();
    let cases = [
        (run(1_000_000_000), false),
        (run(1_000_000_000).args(["--session-len", longest]), true),
        (run(190_000_000), true),
    ];
    for (run, shrinks) in cases {
        let outcome = run.succeeds();
        assert_eq!(outcome.stdout.trim(), PARIS);
        assert_eq!(outcome.stderr.contains("steps shortened from 2048 tokens and 64"), shrinks, "{}", outcome.stderr);
    }
}
