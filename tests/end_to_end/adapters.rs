//! LoRA adapters give PEFT's numbers, and those that do not fit their base are refused.

use std::path::Path;

use halfbyte::internal::{Workload, compile};
use halfbyte::{GenerateOptions, Message, Model};
use halfbyte_core::TokenId;
use halfbyte_core::conformance::row_error;
use halfbyte_core::engine::{Engine, Event, Request, RequestId};
use halfbyte_core::graph::AdapterId;
use halfbyte_core::random::Random;
use halfbyte_test_kit::{
    Altered, Expected, F32_TOLERANCE, FRANCE, HostBackend, PARIS, Tensor, Tensors, checkpoint, halfbyte, open,
};
use serde_json::{Value, json};

const BASE: &str = "qwen2-awq";
const ADAPTER: &str = "qwen2-lora";
const SETTINGS: &str = "adapter_config.json";
const FACTORS: &str = "adapter_model.safetensors";

fn flag(adapter: &Path) -> String {
    format!("--adapters=tuned={}", adapter.display())
}

/// Each request's logits, when all are added at once.
fn logits_together(engine: &mut Engine, requests: &[Request]) -> Vec<Vec<Vec<f32>>> {
    for (id, request) in (0..).zip(requests) {
        engine.add(RequestId(id), request.clone()).unwrap();
    }
    let mut logits = vec![Vec::new(); requests.len()];
    while engine.stats().requests > 0 {
        for (RequestId(id), event) in pollster::block_on(engine.step()).unwrap() {
            if let Event::Logits(row) = event {
                logits[id as usize].push(row);
            }
        }
    }
    logits
}

#[test]
fn a_request_gets_its_own_adapters_logits_whatever_shares_its_batch_or_prefix() {
    let other = Altered::of(ADAPTER)
        .json(SETTINGS, |settings| settings["lora_alpha"] = json!(-5))
        .tensors_in(FACTORS, |tensors| tensors.retain(|name, _| name.contains("v_proj") || name.contains("up_proj")));
    let expected = Expected::of(ADAPTER);
    let last_row = *expected.rows.last().unwrap();
    let prompt = Vec::from_iter(expected.ids[..=last_row].iter().copied().map(TokenId));
    let requests = [None, Some(1), Some(0)].map(|adapter| Request {
        prompt: prompt.clone(),
        adapter: adapter.map(AdapterId),
        max_tokens: 5,
        logits_from: Some(last_row),
        ..Request::default()
    });
    for backend in HostBackend::all() {
        let load = |rows| {
            let mut options = backend.options(2);
            options.adapters = vec![("other".into(), other.path.clone()), ("tuned".into(), checkpoint(ADAPTER))];
            compile(&open(BASE), &options, Workload { rows: Some(rows), ..Workload::default() })
                .unwrap()
                .into_engine()
                .0
        };
        let alone = Vec::from_iter(requests.chunks(1).flat_map(|request| logits_together(&mut load(240), request)));
        let ours = &alone[1][0];
        let error = row_error(ours, expected.tensors["logits"].floats().rchunks(ours.len()).next().unwrap());
        assert!(error <= backend.tolerance(BASE), "{backend:?}: {error}");
        let mut unadapted = backend.compile(BASE, 2, Workload::default()).into_engine().0;
        assert!(logits_together(&mut unadapted, &requests[..1])[0] == alone[0], "{backend:?}, the base");
        assert!(alone[2] != alone[0] && alone[2] != alone[1]);

        let mut engine = load(100);
        assert!(logits_together(&mut engine, &requests) == alone, "{backend:?}");
        assert_eq!(engine.stats().reused_tokens, 0, "adapters shared a prefix");
        assert!(logits_together(&mut engine, &requests) == alone, "{backend:?}, again");
        assert!(engine.stats().reused_tokens >= 3 * 128);
    }
}

#[test]
fn every_row_is_pefts_on_every_kernel_family() {
    for backend in HostBackend::all() {
        let eval = halfbyte("eval", checkpoint(BASE)).args(backend.flags()).args([flag(&checkpoint(ADAPTER))]);
        let error = Expected::of(ADAPTER).worst_error_of(eval);
        assert!(error <= backend.tolerance(BASE), "{backend:?}: {error}");
    }
}

#[test]
fn run_and_the_library_answer_with_the_adapter() {
    let tuned = &Expected::of(ADAPTER).chats[0].text;
    assert_eq!(halfbyte("run", checkpoint(BASE)).args([FRANCE, &flag(&checkpoint(ADAPTER))]).json()["text"], **tuned);

    let mut options = HostBackend::Reference.options(1);
    options.adapters = vec![("tuned".into(), checkpoint(ADAPTER))];
    let model = Model::load(checkpoint(BASE), &options).unwrap();
    let answer = |adapter: Option<&str>| {
        let mut options = GenerateOptions::default();
        options.adapter = adapter.map(String::from);
        model.generate(&model.chat_prompt(&[Message::user(FRANCE)])?, &options)?.collect::<Result<String, _>>()
    };
    assert_eq!([answer(Some("tuned")).unwrap(), answer(None).unwrap()], [tuned, PARIS]);
    assert!(answer(Some("other")).unwrap_err().to_string().contains("`other`"));
}

/// Adds `scale * B A` to a dense weight, for random factors, and returns them as PEFT names them.
fn merge_random_update(weight: &mut Tensor, module: &str, rank: usize, scale: f32, random: &mut Random) -> Tensors {
    let [outputs, inputs] = weight.shape[..] else { panic!("{module}") };
    let [a, b] = [inputs, outputs].map(|width| Vec::from_iter((0..rank * width).map(|_| random.between(-0.1, 0.1))));
    let update = |at: usize| (0..rank).map(|r| b[at / inputs * rank + r] * a[r * inputs + at % inputs]).sum::<f32>();
    let merged = Vec::from_iter(weight.floats().iter().enumerate().map(|(at, number)| number + scale * update(at)));
    *weight = Tensor::f32(&[outputs, inputs], &merged);
    let name = |letter| format!("base_model.model.{module}.lora_{letter}.weight");
    Tensors::from([(name('A'), Tensor::f32(&[rank, inputs], &a)), (name('B'), Tensor::f32(&[outputs, rank], &b))])
}

/// Qwen3.5 loads its queries reordered and apart from their gates, and cuts DeltaNet's inputs three ways among ranks.
#[test]
fn an_adapter_equals_its_update_merged_into_a_dense_base() {
    let modules = [
        ("layers.0.linear_attn.in_proj_qkv", 4, 3.0),
        ("layers.0.linear_attn.in_proj_z", 16, 3.0),
        ("layers.0.linear_attn.out_proj", 4, 3.0),
        ("layers.0.mlp.up_proj", 9, 5.0),
        ("layers.1.linear_attn.in_proj_a", 1, 3.0),
        ("layers.3.self_attn.q_proj", 4, 3.0),
        ("layers.3.self_attn.k_proj", 4, 3.0),
    ];
    let mut random = Random::new(3);
    let mut factors = Tensors::new();
    let merged = Altered::of("qwen3_5-awq").unsharded().tensors(|tensors| {
        for (module, rank, alpha) in modules {
            let weight = tensors.get_mut(&format!("model.language_model.{module}.weight")).unwrap();
            let scale = alpha / (rank as f32).sqrt();
            factors.extend(merge_random_update(weight, &format!("model.{module}"), rank, scale, &mut random));
        }
    });
    let settings = json!({"peft_type": "LORA", "lora_alpha": 3, "use_rslora": true, "alpha_pattern": {"up_proj": 5}});
    let adapter = Altered::of(ADAPTER).json(SETTINGS, |own| *own = settings).tensors_in(FACTORS, |own| *own = factors);

    let eval = halfbyte("eval", &merged.path).args(["--backend=reference"]);
    let expected = Expected::computed_by(eval, Expected::of("qwen3_5-awq").ids[..48].into());
    let error =
        |flags: &[&str]| expected.worst_error(&checkpoint("qwen3_5-awq"), &[&["--backend=reference"], flags].concat());
    assert!(error(&[]) > 10.0 * F32_TOLERANCE);
    for ranks in ["--tp=1", "--tp=2"] {
        let error = error(&[ranks, &flag(&adapter.path)]);
        assert!(error <= F32_TOLERANCE, "{error} with {ranks}");
    }
}

#[test]
fn an_adapter_that_does_not_fit_is_refused_by_name_before_any_weight_is_read() {
    const DOWN: &str = "base_model.model.model.layers.0.mlp.down_proj.lora_A.weight";
    let setting = |name: &str, value: Value| Altered::of(ADAPTER).json(SETTINGS, |settings| settings[name] = value);
    let with_module = |module: &str, rank: usize| {
        Altered::of(ADAPTER).tensors_in(FACTORS, |tensors| {
            for (letter, shape) in [('A', [rank, 8]), ('B', [8, rank])] {
                let name = format!("base_model.model.{module}.lora_{letter}.weight");
                tensors.insert(name, Tensor::f32(&shape, &vec![0.0; 8 * rank]));
            }
        })
    };
    let with_bias = |tensors: &mut Tensors| drop(tensors.insert("o_proj.bias".into(), Tensor::f32(&[1], &[1.0])));
    let cases = [
        (setting("use_dora", json!(true)), [SETTINGS, "`use_dora`"]),
        (setting("modules_to_save", json!(["lm_head"])), [SETTINGS, "`modules_to_save`"]),
        (setting("peft_type", json!("IA3")), [SETTINGS, "`IA3`"]),
        (setting("init_lora_weights", json!("pissa_niter_4")), [SETTINGS, "`pissa_niter_4`"]),
        (setting("alpha_pattern", json!({"(": 1})), [SETTINGS, "cannot be used"]),
        (Altered::of(ADAPTER).without(SETTINGS), ["has no adapter_config.json", "PEFT"]),
        (Altered::of(ADAPTER).without(FACTORS), ["has no adapter_model.safetensors", "PEFT"]),
        (Altered::of(ADAPTER).tensors_in(FACTORS, |tensors| drop(tensors.remove(DOWN))), [FACTORS, DOWN]),
        (Altered::of(ADAPTER).tensors_in(FACTORS, with_bias), ["o_proj.bias", "no LoRA factor"]),
        (with_module("lm_head", 2), ["lm_head.lora_A", "adapts no projection"]),
        (with_module("model.layers.9.mlp.up_proj", 2), ["layers.9", "adapts no projection"]),
        (with_module("model.layers.0.mlp.up_proj", 2), ["shape [8, 8]", "trained on"]),
        (with_module("model.layers.0.mlp.up_proj", 257), ["up_proj", "from 1 to 256"]),
    ];
    // Reading this base's first weight fails in other words.
    let unreadable = Altered::of(BASE).numbers("model.embed_tokens.weight", |numbers| numbers.fill(f32::NAN));
    for (adapter, words) in cases {
        halfbyte("run", &unreadable.path).args([FRANCE, &flag(&adapter.path)]).fails(1, &words);
    }
}
