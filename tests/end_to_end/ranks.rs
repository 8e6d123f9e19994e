//! `--tp` on the processor, and how models are sharded.

use std::collections::BTreeMap;
use std::ops::Range;

use halfbyte::Backend;
use halfbyte_core::models::{AttentionConfig, Blueprint, Config, DenseMlp, Layer, Mixer, Mlp, Shard};
use halfbyte_core::random::Random;
use halfbyte_core::weights::Role;
use halfbyte_test_kit::{
    Altered, Expected, F32_TOLERANCE, FRANCE, HostBackend, checkpoint, compiled, halfbyte, open, tensor_parallel_cases,
    worst_chat_error,
};
use serde_json::{Value, json};

#[test]
fn any_count_of_ranks_gives_upstreams_logits_and_answers() {
    for (name, ranks) in tensor_parallel_cases(&[2, 3, 4, 7]) {
        let flag = format!("--tp={ranks}");
        let cpu = HostBackend::cpu().next().unwrap();
        let error = Expected::of(name).worst_error(&checkpoint(name), &["--backend=reference", &flag]);
        assert!(error <= F32_TOLERANCE, "{name} on {ranks} reference ranks: {error}");
        let error = Expected::of(name).worst_error(&checkpoint(name), &["--backend=cpu", &flag]);
        let error = error.max(worst_chat_error(name, compiled(name, Backend::Cpu, ranks), |_| true));
        assert!(error <= cpu.tolerance(name), "{name} on {ranks} ranks: {error}");
    }
}

#[test]
fn sampling_and_penalties_see_every_ranks_tokens() {
    let flags = [
        FRANCE,
        "--temperature=30",
        "--top-k=0",
        "--seed=4",
        "--repetition-penalty=3",
        "--max-tokens=30",
        "--ignore-eos",
    ];
    let sampled =
        |ranks| halfbyte("run", checkpoint("qwen2-f16")).args(flags).args([ranks]).json()["output_ids"].take();
    assert_eq!(sampled("--tp=1"), sampled("--tp=2"));
}

#[test]
fn a_rank_that_cannot_load_ends_the_others() {
    let damaged =
        Altered::of("qwen2-awq").tensors(|tensors| drop(tensors.remove("model.layers.1.mlp.down_proj.scales")));
    halfbyte("run", &damaged.path).args([FRANCE, "--tp=2"]).fails(1, &["down_proj"]);
    // Only the first rank reads the vision tower.
    let blind = Altered::of("internvl2-awq").tensors(|tensors| drop(tensors.remove("mlp1.1.weight")));
    halfbyte("run", &blind.path).args([FRANCE, "--tp=2"]).fails(1, &["mlp1.1.weight"]);
}

fn assert_even(sizes: impl Iterator<Item = usize> + Clone, unit: usize) {
    let min = sizes.clone().min().unwrap();
    let max = sizes.max().unwrap();
    assert!(min > 0 && max.div_ceil(unit) - min.div_ceil(unit) <= 1, "{min} to {max} in units of {unit}");
}

fn assert_sharded_well(config: &Config, group: usize, ranks: usize) {
    let attention = config.layers[0].attention().unwrap();
    let mlp = config.layers[0].dense_mlp().unwrap();
    let shards = Shard::split(config, Some(group), ranks).unwrap();
    assert_even(shards.iter().map(|shard| shard.heads(attention).len()), 1);
    assert_even(shards.iter().map(|shard| shard.tokens.len()), 1);
    if mlp.intermediate / group >= ranks {
        assert!(shards.iter().all(|shard| shard.mlp_channels(mlp).start.is_multiple_of(group)));
        assert_even(shards.iter().map(|shard| shard.mlp_channels(mlp).len()), group);
    }

    // By tensor: its size, and the rectangles that ranks take.
    let mut taken = BTreeMap::<String, (usize, Vec<[Range<usize>; 2]>)>::new();
    for recipe in shards.iter().flat_map(|shard| Blueprint::of_rank(config, 64, shard).recipes) {
        // Every rank needs all of a norm.
        for part in recipe.parts.iter().filter(|part| recipe.role != Role::Vector || part.name.ends_with("bias")) {
            let entry = taken.entry(part.name.clone()).or_insert((part.stored_outputs * recipe.stored_inputs, vec![]));
            entry.1.push([part.outputs.clone(), recipe.inputs.clone()]);
        }
    }
    let whole = Blueprint::new(config, 64).recipes.into_iter().flat_map(|recipe| recipe.parts);
    assert!(whole.filter(|part| !part.name.contains("norm")).all(|part| taken.contains_key(&part.name)));
    let kv_heads_held: usize = shards.iter().map(|shard| shard.kv_heads(attention).len()).sum();
    assert!(kv_heads_held < attention.kv_heads + ranks);
    for (name, (size, rectangles)) in taken {
        // Ranks may share a KV head, so each head is a block of its own, and counts once.
        let is_kv = name.contains("k_proj") || name.contains("v_proj");
        let mut blocks = Vec::new();
        for [outputs, inputs] in &rectangles {
            let height = if is_kv { attention.head_dim } else { outputs.len() };
            blocks.extend(outputs.clone().step_by(height).map(|top| [top..top + height, inputs.clone()]));
        }
        blocks.sort_unstable_by_key(|[outputs, inputs]| (outputs.start, outputs.end, inputs.start, inputs.end));
        if is_kv {
            blocks.dedup();
        }
        for [[outputs, inputs], [next_outputs, next_inputs]] in blocks.array_windows() {
            assert!(outputs.end <= next_outputs.start || inputs.end <= next_inputs.start, "{name} overlaps");
        }
        let covered: usize = blocks.iter().map(|[outputs, inputs]| outputs.len() * inputs.len()).sum();
        assert_eq!(covered, size, "{name}");
    }
}

#[test]
fn shards_of_random_shapes_cover_every_weight_once_and_evenly() {
    let mut random = Random::new(11);
    let base = open("qwen2-awq").checkpoint.config;
    for _ in 0..500 {
        let kv_heads = 1 + random.below(8);
        let group = 32 << random.below(3);
        let heads = kv_heads * (1 + random.below(7));
        let tied = random.below(2) == 0;
        let max_groups = 1 << random.below(9);
        let intermediate = group * (1 + random.below(max_groups));
        let vocabulary = 60 + random.below(9999);
        let output_bias = random.below(2) == 0;
        let mlp_bias = random.below(2) == 0;
        let attention = AttentionConfig { heads, kv_heads, output_bias, ..base.layers[0].attention().unwrap().clone() };
        let layer = Layer {
            mixer: Mixer::Attention(attention),
            mlp: Mlp::Dense(DenseMlp { bias: mlp_bias, ..DenseMlp::new(intermediate) }),
        };
        let config = Config { layers: vec![layer; 2], vocabulary, tied, ..base.clone() };
        assert_sharded_well(&config, group, 1 + random.below(heads.min(intermediate / 8)));
    }
}

#[test]
fn inspect_splits_qwen_72b_with_its_231_groups() {
    let shapes = json!({
        "hidden_size": 8192, "intermediate_size": 29568, "num_attention_heads": 64, "num_key_value_heads": 8,
        "num_hidden_layers": 80, "vocab_size": 152064, "tie_word_embeddings": false,
    });
    let large = Altered::of("qwen2-awq").without("model.safetensors");
    let large = large.config(|config| config.as_object_mut().unwrap().extend(shapes.as_object().unwrap().clone()));
    for (ranks, groups) in [(2, &[115, 116][..]), (4, &[57, 58, 58, 58]), (8, &[28, 29, 29, 29, 29, 29, 29, 29])] {
        let found = halfbyte("inspect", &large.path).args([format!("--tp={ranks}")]).json();
        let each = |number: fn(&Value) -> &Value| {
            found["ranks"].as_array().unwrap().iter().map(move |rank| number(rank).as_u64().unwrap())
        };
        let channels = each(|rank| &rank["mlp_channels"]["end"]).zip(each(|rank| &rank["mlp_channels"]["start"]));
        assert_eq!(
            Vec::from_iter(channels.map(|(end, start)| (end - start) as f64 / 128.0)),
            Vec::from_iter(groups.iter().map(|&count| f64::from(count)))
        );
        assert_eq!(each(|rank| &rank["kv_bytes_per_token"]).sum::<u64>(), found["kv_bytes_per_token"]);
        let share_of_weights =
            each(|rank| &rank["weight_bytes"]).sum::<u64>() as f64 / found["weight_bytes"].as_f64().unwrap();
        assert!((1.0..1.001).contains(&share_of_weights), "{share_of_weights}");
    }
    assert!(halfbyte("inspect", &large.path).args(["--tp=2"]).succeeds().stdout.contains("heads 32–63, KV heads 4–7"));
}
