//! Which commit and which files are fetched.

use serde_json::json;

use super::fixture::*;
use super::server::Response;

#[test]
fn revision_is_pinned_to_one_commit_while_the_branch_moves() {
    let hub = Fixture::new();
    hub.push(SECOND, &[(CONFIG, "[]"), (WEIGHTS, "newer")]);
    let listing = json!({"sha": FIRST, "siblings": [{"rfilename": CONFIG}, {"rfilename": WEIGHTS}]}).to_string();
    hub.intercept(
        move |request, response| if request.gets("/main") { Response::new(200, &*listing) } else { response },
    );
    hub.assert_fetches();
    assert_eq!(read(hub.cached("refs/main")), FIRST);
}

#[test]
fn revision_with_slashes_is_escaped_in_the_address_and_nested_in_refs() {
    let hub = Fixture::new();
    hub.fetch_as("owner/name@refs/pr/1", true).unwrap();
    assert!(hub.server.take()[0].gets("/revision/refs%2Fpr%2F1"));
    assert_eq!(read(hub.cached("refs/refs/pr/1")), FIRST);
}

#[test]
fn only_the_files_needed_are_fetched() {
    let hub = Fixture::new();
    let extras = [INDEX, "onnx/model.onnx", "pytorch_model.bin", "consolidated.safetensors", "../odd"];
    let files: Vec<_> = [CONFIG, WEIGHTS].into_iter().chain(extras).map(|name| (name, name)).collect();
    hub.push(FIRST, &files);
    assert_eq!(list(hub.fetch_as("owner/name", false).unwrap()), [CONFIG]);
    assert_eq!(list(hub.fetch().unwrap()), [CONFIG, WEIGHTS]);
    assert_eq!(hub.server.take().len(), 2 * 3);
}

#[test]
fn weights_under_another_name_are_fetched_if_they_are_the_only_ones_or_the_settings_name_them() {
    let hub = Fixture::new();
    hub.push(FIRST, &[(CONFIG, "{}"), ("a.safetensors", "a"), ("adapter_model.safetensors", "x")]);
    assert_eq!(list(hub.fetch().unwrap()), ["a.safetensors", CONFIG]);

    let hub = Fixture::new();
    let config = json!({"model_type": "qwen2", "transformers_weights": "b.safetensors", "hidden_size": 8,
        "intermediate_size": 8, "vocab_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1});
    hub.push(FIRST, &[(CONFIG, &config.to_string()), ("a.safetensors", "a"), ("b.safetensors", "b")]);
    hub.assert_fails(&["several sets of weights"]);
    hub.fetch_as("owner/name", false).unwrap();
    assert_eq!(list(hub.fetch().unwrap()), ["b.safetensors", CONFIG]);
}

#[test]
fn index_brings_exactly_the_shards_that_it_names() {
    let hub = Fixture::new();
    let index = json!({"weight_map": {"x": "a.safetensors", "y": "a.safetensors", "z": "sub dir/b.safetensors"}});
    let index = format!("\u{feff}{index}");
    hub.push(FIRST, &[(INDEX, &index), ("a.safetensors", ""), ("sub dir/b.safetensors", "b"), ("c.safetensors", "c")]);
    let folder = hub.fetch().unwrap();
    assert_eq!(list(&folder), ["a.safetensors", INDEX, "sub dir"]);
    assert_eq!(read(folder.join("sub dir/b.safetensors")), "b");
}

#[test]
fn repository_without_safetensors_is_refused_before_any_download() {
    let hub = Fixture::new();
    hub.push(FIRST, &[(CONFIG, "{}"), ("model.gguf", "x"), ("sub/model.safetensors", "x")]);
    hub.assert_fails(&["owner/name", "none of model.safetensors", ".gguf"]);
    assert_eq!(hub.server.take().len(), 1);
}

#[test]
fn bad_index_is_refused_before_any_shard() {
    let naming = |shard| json!({"weight_map": {"x": "a.safetensors", "y": shard}}).to_string();
    for (index, cause) in [
        (naming("../b.safetensors"), "inside the repository"),
        (naming("b.bin"), "not a safetensors file"),
        (naming("gone.safetensors"), "gone.safetensors, which the repository lacks"),
        (json!({"weight_map": {}}).to_string(), "no shards"),
        ("{".to_owned(), "not an index"),
    ] {
        let hub = Fixture::new();
        hub.push(FIRST, &[(INDEX, &index), ("a.safetensors", "a"), ("../b.safetensors", "b"), ("b.bin", "b")]);
        hub.assert_fails(&[INDEX, cause]);
        assert!(!hub.server.take().iter().any(|request| request.gets(".safetensors")));
    }
}

#[test]
fn invalid_hashes_from_the_server_never_become_paths() {
    let hub = Fixture::new();
    hub.intercept(|_, _| Response::new(200, json!({"sha": "../escape", "siblings": []}).to_string()));
    hub.assert_fails(&["commit hash"]);
    assert!(list(hub.home.path()).is_empty());
    hub.intercept(|_, response| response.with("etag", "\"../escape\""));
    hub.assert_fails(&[CONFIG, "etag"]);
    hub.intercept(|_, response| response.with("x-repo-commit", SECOND));
    hub.assert_fails(&[CONFIG, "another commit"]);
    assert!(!hub.cached("blobs").exists());
}
