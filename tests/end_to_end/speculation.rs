//! Draft models and MTP heads on the reference and the CPU, and their flags.

use halfbyte::{Backend, Drafter};
use halfbyte_core::engine::Request;
use halfbyte_core::sampling::SamplingParams;
use halfbyte_test_kit::any_backend::{events_of, tokens_of};
use halfbyte_test_kit::drafters::{self, assert_upstreams_answer, eager_to_draft, worst_mtp_error};
use halfbyte_test_kit::{
    Altered, EMBEDDER, Expected, F32_TOLERANCE, FRANCE, INT8_TOLERANCE, PARIS, Tensor, checkpoint, compiled, halfbyte,
};
use serde_json::json;

fn draft_model(name: &str) -> Drafter {
    Drafter::Model(checkpoint(name))
}

#[test]
fn right_drafts_are_accepted_and_wrong_ones_change_no_answer() {
    for backend in [Backend::Reference, Backend::Cpu] {
        drafters::a_model_accepts_all_that_its_twin_drafts(backend);
        drafters::an_mtp_heads_rejected_drafts_change_no_answer(backend);
    }
}

#[test]
fn a_sharded_model_takes_drafts_from_its_first_rank() {
    let stats = assert_upstreams_answer("qwen3_5-awq", draft_model("qwen3_5-awq"), Backend::Cpu, 2);
    assert_eq!(stats.accepted, stats.drafted);
    assert_upstreams_answer("qwen3_5-awq", Drafter::Mtp, Backend::Cpu, 2);
}

#[test]
fn an_mtp_head_gives_the_logits_of_an_independent_computation() {
    for (backend, tolerance) in [(Backend::Reference, F32_TOLERANCE), (Backend::Cpu, INT8_TOLERANCE)] {
        for ranks in [1, 2] {
            let error = worst_mtp_error(backend, ranks);
            assert!(error <= tolerance, "{error} on {ranks} ranks of {backend:?}");
        }
    }
}

#[test]
fn a_sampled_answer_is_the_same_with_any_drafter_and_a_twin_draws_the_same_noise() {
    let sampling =
        SamplingParams { temperature: 4.0, top_k: 40, repetition_penalty: 1.2, seed: 7, ..Default::default() };
    let prompt = Expected::of("qwen3_5-awq").chats.remove(0).prompt_ids;
    let request = Request { prompt, max_tokens: 150, sampling, ..Request::default() };
    let plain = tokens_of(events_of(&mut compiled("qwen3_5-awq", Backend::Cpu, 1).into_engine().0, request.clone()));
    let drafters = [draft_model("qwen3_5-awq"), draft_model("qwen3_5-moe-w4a16"), Drafter::Mtp];
    let [twin, other, mtp] = drafters.map(|drafter| {
        let (mut engine, _) = eager_to_draft("qwen3_5-awq", drafter.clone(), Backend::Cpu, 1).into_engine();
        assert_eq!(tokens_of(events_of(&mut engine, request.clone())), plain, "{drafter:?}");
        engine.stats().drafter
    });
    assert!(twin.accepted > 50 && twin.accepted == twin.drafted, "{twin:?}");
    assert!([other, mtp].iter().all(|stats| stats.drafted > stats.accepted + 50), "{other:?} {mtp:?}");
}

#[test]
fn a_draft_model_may_be_padded_to_more_tokens_or_fewer() {
    for vocabulary in [485, 640] {
        let padded =
            Altered::of("qwen2-f16").config(|config| config["vocab_size"] = json!(vocabulary)).tensors(|all| {
                let table = all.get_mut("model.embed_tokens.weight").unwrap();
                let mut numbers = table.floats();
                numbers.resize(vocabulary * table.shape[1], 0.0);
                *table = Tensor::f32(&[vocabulary, table.shape[1]], &numbers);
            });
        let stats = assert_upstreams_answer("qwen2-w4a16", Drafter::Model(padded.path.clone()), Backend::Cpu, 1);
        assert_eq!(stats.accepted, stats.drafted, "{vocabulary}");
    }
}

#[test]
fn an_mtp_head_with_experts_runs() {
    let flags = ["--random-weights", "--draft-model=mtp", "--prompt-tokens=8", "--new-tokens=100", "--runs=1"];
    let layers = |config: &mut serde_json::Value| {
        config["text_config"]["num_hidden_layers"] = json!(16);
        config["text_config"]["layer_types"] = json!(["linear_attention", "full_attention"].repeat(8));
    };
    let deep = Altered::of("qwen3_5-moe-w4a16").config(layers);
    let report = halfbyte("bench", &deep.path).args(flags).json();
    assert!(report["drafter"]["drafted"].as_u64().unwrap() > 0, "{report}");
}

#[test]
fn each_spelling_loads_its_drafter_and_the_summary_names_it() {
    let twin = checkpoint("qwen3_5-moe-w4a16").display().to_string();
    let config = json!({ "method": "draft_model", "model": twin, "num_speculative_tokens": 3 }).to_string();
    let model = format!("drafter: the model {twin}");
    let mtp = "drafter: the model's MTP head";
    for (flags, words) in [
        (&["--draft-model", &twin][..], &*model),
        (&["--speculative-config", &config], &model),
        (&["--speculative-draft-model", &twin], &model),
        (&["--draft-model", "mtp"], mtp),
        (&["--speculative-config.method", "qwen3_next_mtp"], mtp),
        (&["--speculative-algorithm", "qwen3_5_mtp"], mtp),
        (&["--draft-model", "mtp", "--no-speculation"], "--draft-model changes nothing: speculation is off"),
    ] {
        let outcome = halfbyte("run", checkpoint("qwen3_5-awq")).args([FRANCE]).args(flags).succeeds();
        assert!(outcome.stdout.contains(PARIS) && outcome.stderr.contains(words), "{flags:?}: {}", outcome.stderr);
    }
}

#[test]
fn quantize_rounds_the_draft_model_too() {
    let kernels = |flags: &[&str]| {
        let run = halfbyte("run", checkpoint("qwen2-w4a16")).args([FRANCE, "--draft-model"]);
        let log = run.args([checkpoint("qwen2-f16")]).args(flags).succeeds().stderr;
        log.lines().find(|line| line.starts_with("kernels:")).unwrap().to_owned()
    };
    assert_ne!(kernels(&[]), kernels(&["--quantize=int4"]));
}

#[test]
fn a_drafter_that_does_not_fit_is_refused_by_name() {
    let path = |name: &str| checkpoint(name).display().to_string();
    for (base, drafter, words) in [
        ("qwen2-awq", path("llama3-bf16"), &["llama3-bf16", "qwen2-awq", "another tokenizer: token"][..]),
        ("qwen2-awq", path("no-such-model"), &["no-such-model", "no such folder"]),
        ("qwen2-awq", "mtp".into(), &["qwen2-awq", "has no MTP head", "declares none"]),
        ("qwen3_5-moe-w4a16", "mtp".into(), &["has no MTP head", "without the `mtp.*` tensors"]),
        (EMBEDDER, path(EMBEDDER), &["is an embedding model"]),
    ] {
        halfbyte("run", checkpoint(base)).args([FRANCE, "--draft-model", &drafter]).fails(1, words);
    }
}
