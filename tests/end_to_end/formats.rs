//! One model gives the same logits in every layout and under every label, and no single fault changes them silently.

use halfbyte_core::random::Random;
use halfbyte_test_kit::formats::{Rounded, Scheme, TOOLS, Tool, at};
use halfbyte_test_kit::{Altered, Expected, F32_TOLERANCE, halfbyte};
use safetensors::Dtype;
use serde_json::{Value, json};

const SCHEMES_PER_TOOL: usize = 4;
const FAULTS_PER_SCHEME: usize = 8;
/// Reading 8-bit zero points one off moves the logits by 1% or more, and rounding them by a millionth.
const SAME: f64 = 1e-4;

fn scheme_for(tool: &Tool, round: usize, random: &mut Random) -> Scheme {
    let draw = || {
        let group = [32, 64, 128, -1, 96, 256][random.below(6)];
        let has_act_order = group > 0 && random.below(2) == 0;
        Scheme { bits: [4, 8][random.below(2)], group, is_symmetric: round % 2 == 1, has_act_order }
    };
    std::iter::repeat_with(draw).find(|&scheme| (tool.allows)(scheme)).unwrap()
}

/// Drops or changes one tensor, and gives its name.
fn spoil_tensor(folder: Altered, random: &mut Random) -> (Altered, String) {
    let mut name = String::new();
    let folder = folder.tensors(|tensors| {
        name = tensors.keys().nth(random.below(tensors.len())).unwrap().clone();
        let mut tensor = tensors.remove(&name).unwrap();
        match random.below(4) {
            0 => {
                tensor.shape =
                    if tensor.shape.len() == 1 { vec![1, tensor.shape[0]] } else { vec![tensor.shape.iter().product()] }
            }
            1 if tensor.dtype == Dtype::I32 => tensor.dtype = Dtype::F32,
            1 if tensor.dtype == Dtype::F16 => tensor.dtype = Dtype::I16,
            _ => return,
        }
        tensors.insert(name.clone(), tensor);
    });
    (folder, name)
}

/// Drops or contradicts one setting in one place, and gives its name.
fn spoil_setting(folder: Altered, tool: &Tool, random: &mut Random) -> (Altered, String) {
    let (file, field) = tool.places[random.below(tool.places.len())];
    let mut name = String::new();
    let folder = folder.json(file, |all| {
        let mut settings = at(all, field);
        if settings.get("config_groups").is_some() && random.below(3) > 0 {
            settings = &mut settings["config_groups"]["group_0"]["weights"];
        }
        let settings = settings.as_object_mut().unwrap();
        name = settings.keys().nth(random.below(settings.len())).unwrap().clone();
        let old = settings.remove(&name).unwrap();
        if random.below(3) > 0 {
            settings.insert(name.clone(), contradiction(&name, old, random));
        }
    });
    (folder, name)
}

fn contradiction(name: &str, old: Value, random: &mut Random) -> Value {
    let choices = match name {
        _ if old.is_boolean() => json!([true, false]),
        "bits" | "w_bit" | "num_bits" => json!([3, 4, 8]),
        "group_size" | "q_group_size" => json!([32, 64, 96, 128, -1]),
        "quant_method" | "method" => json!(["awq", "gptq", "auto-round", "hqq"]),
        "version" | "format" | "checkpoint_format" => {
            json!(["gemm", "gemv", "gptq", "gptq_v2", "pack-quantized", "marlin"])
        }
        "packing_format" | "backend" => json!(["auto_round", "auto_round:auto_gptq", "auto_round:auto_awq"]),
        "actorder" => json!(["group", "weight", null]),
        "strategy" => json!(["group", "channel", "tensor"]),
        _ => json!([null]),
    };
    let others = Vec::from_iter(choices.as_array().unwrap().iter().filter(|&choice| *choice != old));
    others.get(random.below(others.len().max(1))).map_or(Value::Null, |&other| other.clone())
}

fn outcome(expected: &Expected, folder: &Altered) -> Result<(f64, String), String> {
    expected.try_worst_error_of(halfbyte("eval", &folder.path).args(["--backend=reference"]))
}

#[test]
fn every_layout_and_label_gives_the_same_logits_and_a_fault_gives_those_or_its_name() {
    let seed = std::env::var("HALFBYTE_SEED").map_or(20, |seed| seed.parse().unwrap());
    let mut random = Random::new(seed);
    let mut misreads = Vec::new();
    let mut refusals = 0;
    for (tool, round) in TOOLS.iter().flat_map(|tool| (0..SCHEMES_PER_TOOL).map(move |round| (tool, round))) {
        let model = Rounded::new(scheme_for(tool, round, &mut random), &mut random);
        let case = format!("{}, {:?}", tool.name, model.scheme);
        let expected = model.expected();
        let intact = model.written_by(tool);
        let (error, log) = outcome(&expected, &intact).unwrap_or_else(|error| panic!("{case}: {error}"));
        assert!(error <= SAME, "{case}: {error}");

        assert!(!log.contains("following"), "{case}: {log}");

        for fault in 0..FAULTS_PER_SCHEME {
            let (folder, name) = match fault % 2 {
                0 => spoil_tensor(intact.copy(), &mut random),
                _ => spoil_setting(intact.copy(), tool, &mut random),
            };
            let outcome = outcome(&expected, &folder);
            let holds = match &outcome {
                Ok((error, _)) => *error <= SAME,
                Err(error) => error.contains(&name) && !error.contains("download"),
            };
            misreads.extend((!holds).then(|| format!("{case}, spoiling `{name}`: {outcome:?}")));
            refusals += usize::from(outcome.is_err());
        }
    }
    assert!(misreads.is_empty(), "{}", misreads.join("\n"));
    let faults = TOOLS.len() * SCHEMES_PER_TOOL * FAULTS_PER_SCHEME;
    assert!(faults / 4 < refusals && refusals < faults * 3 / 4, "{refusals} of {faults}");
}

#[test]
fn every_layout_splits_over_two_ranks() {
    let mut random = Random::new(21);
    for (round, tool) in TOOLS.iter().enumerate() {
        let model = Rounded::new(scheme_for(tool, round, &mut random), &mut random);
        let error = model.expected().worst_error(&model.written_by(tool).path, &["--backend=reference", "--tp=2"]);
        assert!(error <= F32_TOLERANCE, "{}, {:?}: {error}", tool.name, model.scheme);
    }
}
