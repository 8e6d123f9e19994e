//! `--tp` on simulated cards, with a stand-in for NCCL that refuses any call out of order.

use halfbyte_test_kit::{
    Expected, F32_TOLERANCE, FRANCE, Halfbyte, PARIS, any_backend, checkpoint, embeddings, halfbyte,
    tensor_parallel_cases, vision,
};
use serde_json::json;

use crate::process::in_own_processes;

fn on_cards(command: &str, name: &str, ranks: usize) -> Halfbyte {
    halfbyte(command, checkpoint(name)).args([format!("--tp={ranks}")]).simulating("DEVICES", ranks)
}

#[test]
fn ranks_give_upstreams_logits() {
    for (name, ranks) in tensor_parallel_cases(&[2]).chain([("qwen2-awq-odd", 3), ("qwen2-awq-odd", 4)]) {
        let error = Expected::of(name).worst_error_of(on_cards("eval", name, ranks).args(["--backend=cuda"]));
        assert!(error <= F32_TOLERANCE, "{name} on {ranks} ranks: {error}");
    }
}

#[test]
fn an_adapter_gives_pefts_logits_on_one_card_and_on_two() {
    let adapter = format!("--adapters=tuned={}", checkpoint("qwen2-lora").display());
    for ranks in [1, 2] {
        let eval = on_cards("eval", "qwen2-awq", ranks).args([&adapter, "--backend=cuda"]);
        let error = Expected::of("qwen2-lora").worst_error_of(eval);
        assert!(error <= F32_TOLERANCE, "{ranks} ranks: {error}");
    }
}

/// Runs again in a process of its own. The simulator cannot block, so beside an unfinished all-reduce it would fail
/// the calls of other tests that wait for the whole card.
#[test]
fn ranks_keep_a_window_in_chunks_and_after_a_prefix_hit() {
    let two_cards = [("HALFBYTE_SIM_DEVICES", "2")];
    in_own_processes(&[&two_cards], || any_backend::assert_windowed_logits(halfbyte::Backend::Cuda, 2));
}

#[test]
fn ranks_see_in_steps_that_end_inside_an_image() {
    let two_cards = [("HALFBYTE_SIM_DEVICES", "2")];
    in_own_processes(&[&two_cards], || vision::assert_sees(halfbyte::Backend::Cuda, 2, vision::small_steps()));
}

#[test]
fn ranks_give_upstreams_embeddings() {
    let two_cards = [("HALFBYTE_SIM_DEVICES", "2")];
    in_own_processes(&[&two_cards], || embeddings::assert_embeddings_on_two_ranks(halfbyte::Backend::Cuda));
}

#[test]
fn decoding_replays_the_all_reduces_inside_one_graph_a_rank() {
    for (name, chat) in [("qwen2-awq-odd", 0), ("internvl2-awq", 4)] {
        let chat = &Expected::of(name).chats[chat];
        let (answer, trace) =
            on_cards("run", name, 2).args(chat.arguments().unwrap()).args(["--no-speculation"]).traced();
        assert_eq!([&answer["output_ids"], &answer["backend"]], [&json!(chat.output_ids), &json!("cuda")]);
        let count = |key: &str, value: &str| trace.iter().filter(|event| event[key] == value).count();
        let recorded = trace.iter().filter(|event| event["collective"] == "all-reduce" && event["in_graph"] == true);
        // A launch has five all-reduces: the embedding's, and two in each of two layers.
        let launches = 2 * chat.output_ids.len();
        assert_eq!((count("call", "cuGraphLaunch"), recorded.count()), (launches, 5 * launches));
        assert_eq!((count("call", "ncclCommDestroy"), count("call", "ncclCommAbort")), (2, 0));
    }
}

#[test]
fn too_few_cards_or_no_nccl_is_an_error_before_loading_and_never_a_fallback() {
    let run = |ranks| on_cards("run", "qwen2-awq", ranks).args([FRANCE]);
    run(2).simulating("DEVICES", 1).fails(1, &["--tp 2 needs 2 cards", "sees 1"]);
    run(2).simulating("DEVICES", 0).env("CUDA_VISIBLE_DEVICES", "7").fails(1, &["sees no card"]);

    let libraries = std::env::var("LD_LIBRARY_PATH").unwrap();
    let driver_alone = tempfile::tempdir().unwrap();
    let driver = std::env::split_paths(&libraries).map(|folder| folder.join("libcuda.so")).find(|file| file.exists());
    std::fs::copy(driver.unwrap(), driver_alone.path().join("libcuda.so")).unwrap();
    run(2).env("LD_LIBRARY_PATH", driver_alone.path()).fails(1, &["libnccl.so.2 was not found"]);
    assert_eq!(run(1).env("LD_LIBRARY_PATH", driver_alone.path()).json()["text"], PARIS);
}

#[test]
fn a_broken_link_fails_the_load_at_whichever_stage_it_shows() {
    let stages = [
        ("init", "did not connect the cards"),
        ("connect", "did not start its first all-reduce"),
        ("transfer", "did not finish its first all-reduce"),
    ];
    std::thread::scope(|scope| {
        for (stage, words) in stages {
            let run = on_cards("run", "qwen2-awq", 2).args([FRANCE]).env("HALFBYTE_CUDA_TIMEOUT", "3");
            scope.spawn(move || run.simulating("HANG_NCCL", stage).fails(1, &[words, "in 3 s", "NCCL_DEBUG=INFO"]));
        }
    });
}

#[test]
fn a_rank_that_faults_or_stalls_ends_the_request_and_frees_the_other_card() {
    for (fault, words) in
        [("FAIL_LAUNCH", ["rank 1", "ILLEGAL_ADDRESS"]), ("HANG_LAUNCH", ["did not finish", "in 10 s"])]
    {
        let trace = tempfile::NamedTempFile::new().unwrap();
        let run = on_cards("run", "qwen2-awq", 2)
            .args(["hi", "--raw", "--ignore-eos", "--json"])
            .env("HALFBYTE_TP_TIMEOUT", "10");
        run.simulating(fault, 3).simulating("TRACE", trace.path().display()).fails(1, &words);
        assert!(std::fs::read_to_string(trace).unwrap().contains("ncclCommAbort"), "{fault}");
    }
}
