//! Real weights on real text, against perplexities that transformers measured.
//!
//! These need the hub, and a `shared` folder beside the repository with SmolLM2-135M-Instruct in AWQ and WikiText-2.

mod granite;
mod screened_head;
mod smolvlm;
mod webgpu_variants;

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

const DENSE: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

fn shared(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared").join(path)
}

fn awq() -> String {
    shared("models/smollm2-135m-awq").display().to_string()
}

fn halfbyte(args: &[&str]) -> Value {
    json_of(Command::new(env!("CARGO_BIN_EXE_halfbyte")).args(args))
}

fn json_of(command: &mut Command) -> Value {
    let output = command.arg("--json").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// The start of WikiText-2: more than any test scores. Tokenizing it all would outlast most of them.
fn text() -> String {
    std::fs::read_to_string(shared("text/wikitext-2-test.txt")).unwrap().chars().take(110_000).collect()
}

fn eval(model: &str, flags: &[&str]) -> Value {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text()).unwrap();
    halfbyte(&[&["eval", model, "--text", file.path().to_str().unwrap()], flags].concat())
}

#[track_caller]
fn assert_near(found: &Value, expected: f64, tolerance: f64) {
    let relative_error = (found.as_f64().unwrap() / expected - 1.0).abs();
    assert!(relative_error <= tolerance, "{found} is not within {tolerance} of {expected}");
}

#[test]
fn both_models_know_the_capital_of_france() {
    for model in [&[awq().as_str()][..], &[DENSE], &[DENSE, "--quantize=int4"]] {
        let answer = halfbyte(
            &[&["run"], model, &["What is the capital of France?", "--temperature=0", "--max-tokens=7"]].concat(),
        );
        assert_eq!(answer["prompt_ids"].as_array().unwrap().len(), 37);
        assert_eq!(answer["output_ids"], json!([504, 3575, 282, 4649, 314, 7042, 30]), "{model:?}");
    }
}

#[test]
fn the_awq_model_has_upstreams_perplexity_and_distance_from_the_dense_one() {
    let found = eval(&awq(), &["--windows=8", "--against", DENSE]);
    assert_near(&found["perplexity"], 24.022, 0.001);
    assert_near(&found["kl"], 0.111, 0.05);
    assert_near(&found["top1"], 0.805, 0.01);
}

/// Attention reads the levels of every token, a step's own included, so scoring a window goes through the cache.
#[test]
fn an_int8_kv_cache_raises_the_awq_models_perplexity_by_under_half_a_percent() {
    let found = eval(&awq(), &["--windows=8", "--kv-cache=int8"]);
    assert_near(&found["perplexity"], 24.022, 0.005);
    let beside_f16 = eval(&awq(), &["--windows=1", "--window=128", "--kv-cache=int8", "--against", &awq()]);
    assert!((1e-5..0.01).contains(&beside_f16["kl"].as_f64().unwrap()), "{beside_f16}");
}

/// 9 query heads on 3 KV heads, and 9 groups across them.
#[test]
fn two_uneven_ranks_give_the_awq_models_perplexity() {
    assert_near(&eval(&awq(), &["--windows=2", "--backend=cpu", "--tp=2"])["perplexity"], 17.216, 0.005);
}

#[test]
fn webgpu_gives_the_awq_models_answer_and_perplexity() {
    let answer = halfbyte(&[
        "run",
        &awq(),
        "What is the capital of France?",
        "--temperature=0",
        "--max-tokens=7",
        "--backend=wgpu",
    ]);
    assert_eq!([&answer["text"], &answer["backend"]], ["The capital of France is Paris.", "wgpu"]);
    assert_near(&eval(&awq(), &["--windows=2", "--backend=wgpu"])["perplexity"], 17.216, 0.005);
}

#[test]
fn the_cuda_kernels_give_the_references_tokens_on_the_simulator() {
    let greedy = ["What is the capital of France?", "--temperature=0", "--max-tokens=7"];
    let top_k = ["Once upon a", "--raw", "--temperature=1", "--top-k=20", "--top-p=0.95", "--seed=3", "--max-tokens=4"];
    let top_p = ["My favourite", "--raw", "--temperature=1", "--top-p=0.9", "--seed=4", "--max-tokens=3"];
    for flags in [&greedy[..], &top_k, &top_p] {
        let mut run = Command::new(env!("CARGO_BIN_EXE_halfbyte"));
        run.args(["run", &awq(), "--backend=cuda"]).args(flags).env("HALFBYTE_SIM_SM", "90");
        let answer = json_of(run.env("LD_LIBRARY_PATH", std::env::var_os("HALFBYTE_STAND_IN_DRIVER").unwrap()));
        let reference = halfbyte(&[&["run", &awq(), "--backend=reference"], flags].concat());
        println!("{}", answer["text"]);
        assert_eq!(
            [&answer["output_ids"], &answer["backend"]],
            [&reference["output_ids"], &json!("cuda")],
            "{flags:?}"
        );
    }
}

#[test]
fn the_dense_model_has_upstreams_perplexity_as_it_is_and_rounded() {
    assert_near(&eval(DENSE, &["--windows=8"])["perplexity"], 21.187, 0.005);
    assert_near(&eval(DENSE, &["--windows=8", "--quantize=int8"])["perplexity"], 21.201, 0.005);
    assert_near(&eval(DENSE, &["--windows=8", "--quantize=int4"])["perplexity"], 26.558, 0.01);
}
