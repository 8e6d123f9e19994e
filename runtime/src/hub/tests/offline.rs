//! Doing without the hub.

use std::time::Duration;

use halfbyte_core::checkpoint::EmbeddingConfig;
use halfbyte_core::models::Vision;
use serde_json::json;

use super::fixture::*;
use super::server::Response;

#[test]
fn offline_uses_the_cache_and_makes_no_request() {
    let mut hub = Fixture::new();
    hub.assert_fetches();
    hub.server.take();
    hub.set("HF_HUB_OFFLINE", "True");
    hub.assert_fetches();
    assert!(hub.server.take().is_empty());
    assert_eq!(hub.notices(), "");
}

#[test]
fn offline_without_every_weight_is_an_error() {
    let mut hub = Fixture::new();
    hub.set("HF_HUB_OFFLINE", 1);
    hub.assert_fails(&["owner/name", "no whole copy", "HF_HUB_OFFLINE"]);
    hub.plant("refs/main", FIRST);
    let index = json!({"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}).to_string();
    for (name, text) in [(CONFIG, "{}"), (INDEX, &index), ("a.safetensors", "a"), ("b.safetensors", "b")] {
        hub.assert_fails(&["no whole copy"]);
        hub.plant(&format!("snapshots/{FIRST}/{name}"), text);
    }
    hub.fetch().unwrap();
}

#[test]
fn cache_from_huggingface_hub_serves_offline_with_a_notice_for_documents_in_doubt() {
    for has_tree in [false, true] {
        let mut hub = Fixture::new();
        hub.set("HF_HUB_OFFLINE", 1);
        hub.plant("refs/main", FIRST);
        hub.plant(&format!("snapshots/{FIRST}/{CONFIG}"), "{}");
        hub.plant(&format!("snapshots/{FIRST}/{WEIGHTS}"), CONTENT);
        if has_tree {
            hub.plant(&format!("trees/{FIRST}.json"), &json!({"files": {CONFIG: {}, WEIGHTS: {}}}).to_string());
        }
        hub.assert_fetches();
        assert_eq!(hub.notices().contains(DOCUMENTS[1]), !has_tree);
    }
}

#[test]
fn hub_that_is_down_gets_one_try_before_the_cache_is_used() {
    let outages: [fn() -> Response; 5] = [
        Response::default,
        || Response::default().stall(),
        || Response::new(503, ""),
        || Response::new(429, ""),
        || Response::new(200, "<html>Sign in to use this network</html>"),
    ];
    for outage in outages {
        let mut hub = Fixture::new();
        hub.assert_fetches();
        hub.server.take();
        hub.timeout = Duration::from_millis(300);
        hub.intercept(move |_, _| outage());
        hub.assert_fetches();
        assert!(hub.server.take().len() <= 1);
        assert!(hub.notices().contains("using the cached copy"));
    }
}

#[test]
fn hub_that_is_down_with_nothing_cached_is_an_error() {
    let hub = Fixture::new();
    hub.intercept(|_, _| Response::default());
    hub.assert_fails(&["no whole copy", "127.0.0.1"]);
}

#[test]
fn refusal_is_not_hidden_by_the_cache() {
    let hub = Fixture::new();
    hub.assert_fetches();
    hub.intercept(|_, _| Response::new(401, ""));
    hub.assert_fails(&["401", "HF_HUB_OFFLINE=1"]);
}

#[test]
fn pinned_copy_with_no_record_of_embedding_or_image_settings_needs_no_hub() {
    let mut hub = Fixture::new();
    hub.assert_fetches();
    hub.intercept(|_, _| Response::new(401, ""));
    let documents = [&DOCUMENTS, EmbeddingConfig::FILES, &Vision::PROCESSOR_FILES].concat();
    let pinned = format!("owner/name@{FIRST}");
    hub.model(&pinned).fetch(&documents, true, &mut |_| {}).unwrap();
    hub.set("HF_HUB_OFFLINE", 1);
    hub.model(&pinned).fetch(&documents, true, &mut |report| panic!("{report:?}")).unwrap();
}
