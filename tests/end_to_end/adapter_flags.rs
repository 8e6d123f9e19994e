//! `--adapters`, as far as loading.

use halfbyte_test_kit::{Expected, F32_TOLERANCE, FRANCE, checkpoint, halfbyte};
use serde_json::json;

fn adapter() -> String {
    checkpoint("qwen2-lora").display().to_string()
}

#[test]
fn eval_scores_with_the_first_adapter_on_any_number_of_ranks() {
    let expected = Expected::of("qwen2-lora");
    let base = checkpoint("qwen2-awq");
    assert!(expected.worst_error(&base, &["--backend=reference"]) > 10.0 * F32_TOLERANCE);
    for ranks in ["--tp=1", "--tp=2"] {
        let error =
            expected.worst_error(&base, &["--adapters", &format!("a={}", adapter()), "--backend=reference", ranks]);
        assert!(error <= F32_TOLERANCE, "{error} with {ranks}");
    }
}

#[test]
fn each_spelling_names_its_adapters_in_order() {
    let [first, second] = ["b", "a"].map(|name| format!("{name}={}", adapter()));
    let module = json!({ "name": "c", "path": adapter(), "base_model_name": "any" }).to_string();
    for (flags, names) in [
        (&["--adapters", &first, &second][..], "b, a"),
        (&["--adapters", &adapter()], "default"),
        (&["--lora-modules", &first, &module], "b, c"),
    ] {
        let log = halfbyte("run", checkpoint("qwen2-awq")).args([FRANCE]).args(flags).succeeds().stderr;
        assert!(log.contains(&format!("LoRA:    {names}\n")), "{log}");
    }
}

#[test]
fn a_faulty_list_is_refused() {
    let named = format!("a={}", adapter());
    for (values, code, words) in [
        (&[&*named, &named][..], 1, "two adapters are called `a`"),
        (&["a=/no/such/adapter"], 1, "/no/such/adapter: no such folder"),
        (&[&named, "b"], 2, "--adapters b: write each adapter as NAME=FOLDER"),
        (&["a="], 2, "NAME=FOLDER"),
    ] {
        halfbyte("run", checkpoint("qwen2-awq")).args([FRANCE, "--adapters"]).args(values).fails(code, &[words]);
    }
}
