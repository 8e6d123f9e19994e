//! What can be tuned without a card: sectors, bank conflicts, instructions and calls, at Qwen2.5-7B's shapes.

use halfbyte_test_kit::halfbyte;
use serde_json::{Value, json};

/// Inputs and outputs of qkv, out, gate-up and down.
const LAYER: [(u64, u64); 4] = [(3584, 4608), (3584, 3584), (3584, 37888), (18944, 3584)];
/// A ninth of the real vocabulary, which only means fewer N tiles for the same kernel.
const VOCABULARY: u64 = 16896;
const MULTIPROCESSORS: u64 = 132;

fn trace(layers: usize, awq: bool, flags: &[&str]) -> Vec<Value> {
    let folder = tempfile::tempdir().unwrap();
    let config = json!({
        "model_type": "qwen2", "hidden_size": 3584, "intermediate_size": 18944, "vocab_size": VOCABULARY,
        "num_attention_heads": 28, "num_key_value_heads": 4, "num_hidden_layers": layers, "tie_word_embeddings": true,
        "quantization_config": awq.then(|| json!({ "quant_method": "awq", "group_size": 128 })),
    });
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let bench = halfbyte("bench", folder.path()).args(["--backend=cuda", "--random-weights", "--runs=1"]).args(flags);
    bench.simulating("SMS", MULTIPROCESSORS).traced().1
}

fn count(object: &Value, field: &str) -> u64 {
    object[field].as_u64().unwrap()
}

#[test]
fn a_decoded_token_reads_each_weight_once_in_one_graph_launch() {
    let formats = [(4, 128, 2, &[][..]), (8, 32, 1, &["--quantize=int8"]), (16, 0, 1, &[])];
    for (bits, group, layers, flags) in formats {
        let trace = trace(layers, bits == 4, &[flags, &["--prompt-tokens=1", "--new-tokens=2"]].concat());
        // Everything from one token's graph launch to the next token's.
        let launches: Vec<usize> = (0..trace.len()).filter(|&at| trace[at]["call"] == "cuGraphLaunch").collect();
        let token = &trace[launches[launches.len() - 2]..launches[launches.len() - 1]];

        let calls: Vec<&str> = token.iter().filter_map(|event| event["call"].as_str()).collect();
        assert_eq!(
            calls,
            ["cuGraphLaunch", "cuMemcpyDtoHAsync_v2", "cuEventRecord", "cuEventQuery", "cuMemcpyHtoDAsync_v2"]
        );
        let kernels: Vec<&Value> = token.iter().filter(|event| event["kernel"].is_string()).collect();
        // Outside the layers: the embedding, two gathers, the head and sampling.
        assert_eq!(kernels.len(), 7 * layers + 5);
        assert!(kernels.iter().all(|kernel| kernel["in_graph"] == true));

        let gemvs: Vec<&Value> = kernels.into_iter().filter(|kernel| kernel["kernel"] == "gemv").collect();
        let screened_head = ((3584, VOCABULARY), 4, 128);
        let matrices: Vec<_> =
            LAYER.repeat(layers).into_iter().map(|shape| (shape, bits, group)).chain([screened_head]).collect();
        assert_eq!(gemvs.len(), matrices.len());
        for (gemv, ((inputs, outputs), bits, group)) in gemvs.into_iter().zip(matrices) {
            let weights =
                gemv["reads"].as_array().unwrap().iter().max_by_key(|read| count(read, "distinct_sectors")).unwrap();
            let level_bytes = inputs * outputs * bits / 8;
            let groups = (inputs * outputs).checked_div(group).unwrap_or(0);
            // Each group has an f16 scale and a zero point.
            let stored_bytes = level_bytes + groups * (16 + bits) / 8;
            let read_ratio = 32.0 * count(weights, "sectors") as f64 / stored_bytes as f64;
            let blocks = count(gemv, "blocks");
            println!("{bits} bits, {inputs} → {outputs}: {read_ratio:.4} of the stored bytes, {blocks} blocks");
            assert_eq!(weights["sectors"], weights["distinct_sectors"], "{gemv}");
            assert_eq!(count(weights, "bytes_in_16_byte_loads"), level_bytes, "{gemv}");
            assert!(read_ratio <= 1.03 && blocks >= MULTIPROCESSORS, "{gemv}");
        }
    }
}

#[test]
fn int4_main_loops_are_lean_and_free_of_bank_conflicts() {
    // Prefill is one step of 64 rows, and decode one of 16.
    let trace = trace(2, true, &["--batch=16", "--prompt-tokens=4", "--new-tokens=1"]);
    for (name, limit) in [("gemm_16", 10.0), ("gemm_64", 4.0)] {
        let loops: Vec<&Value> =
            trace.iter().filter(|event| event["kernel"] == name).map(|kernel| &kernel["main_loop"]).collect();
        assert!(loops.len() >= LAYER.len());
        let per_mma =
            loops.iter().map(|main| count(main, "instructions") as f64 / count(main, "mma") as f64).fold(0.0, f64::max);
        println!("{name}: at most {per_mma:.2} instructions per mma");
        assert!(per_mma <= limit, "{name}: {per_mma}");
        assert!(loops.iter().all(|main| main["bank_conflicts"] == 0), "{name}");
    }
}
