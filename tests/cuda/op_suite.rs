//! The suite that every backend passes. It runs once for each PTX target.

use std::collections::{HashMap, HashSet};

use halfbyte_core::conformance::{Suite, check};
use halfbyte_test_kit::any_gpu::assert_all_passed;
use serde_json::Value;

use crate::process::in_own_processes;

/// The PTX that the simulated card runs.
fn target() -> String {
    let capability = std::env::var("HALFBYTE_SIM_SM").map_or(80, |text| text.parse().unwrap());
    [90, 80, 75].into_iter().find(|&target| target <= capability).unwrap().to_string()
}

fn assert_conforms(suite: Suite) {
    let verdicts = pollster::block_on(check(&mut *halfbyte_cuda::open().unwrap(), suite, 0)).unwrap();
    let target = target();
    assert!(verdicts.iter().all(|verdict| verdict.kernel.starts_with(&format!("sm_{target} "))));
    assert_all_passed(&format!("{suite:?}"), verdicts);
}

#[test]
fn kernels_agree_with_the_reference_at_awkward_shapes() {
    assert_conforms(Suite::Awkward);
}

#[test]
fn kernels_agree_with_the_reference_at_real_shapes() {
    assert_conforms(Suite::RealShapes);
}

/// The tile and its splits depend on the SMs, and a few of them take the tiles that a real card does for large matrices.
#[test]
fn every_gemm_tile_of_every_format_agrees_with_the_reference_whole_and_split() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let trace = ("HALFBYTE_SIM_TRACE", file.path().to_str().unwrap());
    // Of the cards that run a target, the first has the most shared memory, and so the most tiles.
    let target = target();
    let cards =
        ["3", "5"].map(|multiprocessors| [("HALFBYTE_SIM_SM", &*target), ("HALFBYTE_SIM_SMS", multiprocessors), trace]);
    if !in_own_processes(&[&cards[0], &cards[1]], || assert_conforms(Suite::Tiles)) {
        return;
    }

    let mut launches: HashMap<(String, bool), HashSet<String>> = HashMap::new();
    for line in std::fs::read_to_string(&file).unwrap().lines().filter(|line| line.contains("gemm_")) {
        let launch: Value = serde_json::from_str(line).unwrap();
        // Split-k's scratch has two parts of 128 KiB and a count for each SM.
        let is_parts = |read: &Value| read["allocation_bytes"].as_u64().unwrap().is_multiple_of(2 * (128 << 10) + 4);
        let is_split = launch["reads"].as_array().unwrap().iter().any(is_parts);
        launches
            .entry((launch["kernel"].as_str().unwrap().into(), is_split))
            .or_default()
            .insert(launch["module_hash"].to_string());
    }
    assert_eq!(launches.len(), 8);
    for ((kernel, is_split), formats) in launches {
        // Turing has no room for the largest tile of f16 weights.
        let expected = if kernel == "gemm_128" && target == "75" { 6 } else { 7 };
        assert_eq!(formats.len(), expected, "{kernel}, split: {is_split}");
    }
}

#[test]
fn experts_agree_with_the_reference() {
    assert_conforms(Suite::Experts);
}

#[test]
fn delta_net_agrees_with_the_reference() {
    assert_conforms(Suite::DeltaNet);
}

#[test]
fn adapters_agree_with_the_reference() {
    assert_conforms(Suite::Adapters);
}

#[test]
fn attention_agrees_with_the_reference_over_an_int8_cache() {
    assert_conforms(Suite::Int8Cache);
}

#[test]
fn attention_agrees_with_the_reference_at_wide_heads() {
    assert_conforms(Suite::WideHeads);
}

#[test]
fn attention_agrees_with_the_reference_far_into_a_huge_cache() {
    assert_conforms(Suite::Far);
}
