//! The embedding model on the reference and the CPU, and what is refused in its folder.

use halfbyte::{Backend, EmbedOptions, GenerateOptions, LoadOptions, Model, Report};
use halfbyte_core::conformance::row_error;
use halfbyte_test_kit::embeddings::{
    assert_embeddings, assert_embeddings_on_two_ranks, assert_generates_while_it_embeds, whole_language_model,
    worst_embedding_error,
};
use halfbyte_test_kit::{
    Altered, EMBEDDER, Expected, F32_TOLERANCE, FRANCE, HostBackend, Tensor, checkpoint, halfbyte,
};
use serde_json::{Value, json};

const POOLING: &str = "1_Pooling/config.json";
const PROMPTS: &str = "config_sentence_transformers.json";

fn load(folder: impl AsRef<std::path::Path>) -> halfbyte::Result<Model> {
    Model::load(folder, &HostBackend::cpu().next().unwrap().options(1))
}

fn embed(model: &Model, text: &str) -> halfbyte::Result<Vec<f32>> {
    Ok(model.embed(&[text], &EmbedOptions::default())?.remove(0))
}

/// The tokens of a greedy answer.
fn answer(model: &Model) -> Vec<u32> {
    let mut options = GenerateOptions::default();
    options.max_tokens = Some(12);
    options.temperature = Some(0.0);
    options.ignore_eos = true;
    let mut answer = model.generate(&model.raw_prompt(FRANCE).unwrap(), &options).unwrap();
    answer.by_ref().for_each(|text| drop(text.unwrap()));
    assert_eq!(answer.token_ids().len(), 12);
    answer.token_ids().to_vec()
}

fn length(vector: &[f32]) -> f32 {
    vector.iter().map(|x| x * x).sum::<f32>().sqrt()
}

fn set(file: &str, name: &str, value: Value) -> Altered {
    Altered::of(EMBEDDER).json(file, |settings| settings[name] = value)
}

fn with_final_gains(folder: Altered, gain: f32) -> Altered {
    folder.tensors(|tensors| drop(tensors.insert("norm.weight".into(), Tensor::f32(&[128], &[gain; 128]))))
}

#[test]
fn embeddings_are_upstreams_in_batches_in_chunks_and_after_a_prefix_hit() {
    for backend in HostBackend::all() {
        assert_embeddings(&backend.options(2));
    }
    for backend in [Backend::Reference, Backend::Cpu] {
        assert_embeddings_on_two_ranks(backend);
    }
}

#[test]
fn a_whole_language_model_generates_while_it_embeds() {
    for backend in HostBackend::all() {
        assert_generates_while_it_embeds(&backend.options(2));
    }
}

#[test]
fn a_whole_language_model_with_a_head_of_its_own_chats_and_embeds() {
    let untied = whole_language_model().config(|config| config["tie_word_embeddings"] = json!(false));
    let folder = untied.tensors(|tensors| {
        tensors.insert("lm_head.weight".into(), tensors["model.embed_tokens.weight"].clone());
    });
    let model = load(&folder.path).unwrap();
    assert!(model.can_chat() && model.can_embed());
    assert!(worst_embedding_error(&model) <= F32_TOLERANCE);
    let plain = whole_language_model().without("modules.json");
    assert_eq!(answer(&model), answer(&load(&plain.path).unwrap()));
}

#[test]
fn a_whole_language_model_is_benched_and_quantized_whatever_its_pooling() {
    let quantized = |folder: Altered| {
        halfbyte("bench", &folder.path)
            .args(["--backend=cpu", "--prompt-tokens=8", "--new-tokens=4", "--runs=1"])
            .succeeds();
        let output = folder.home.path().join("quantized");
        halfbyte("quantize", &folder.path).args(["--w-bits=8", "--backend=cpu", "-o"]).args([&output]).succeeds();
        answer(&load(&output).unwrap())
    };
    let plain = quantized(whole_language_model().without("modules.json"));
    assert_eq!(quantized(whole_language_model()), plain);
    assert_eq!(quantized(whole_language_model().without(POOLING)), plain);
}

#[test]
fn eval_gives_the_logits_of_an_embedding_models_tied_head() {
    assert!(Expected::of(EMBEDDER).worst_error(&checkpoint(EMBEDDER), &[]) <= F32_TOLERANCE);
}

#[test]
fn other_spellings_of_the_folder_give_the_same_vectors() {
    let newer = Altered::of(EMBEDDER)
        .config(|config| config["architectures"] = json!(["Qwen3Model"]))
        .json(POOLING, |pooling| *pooling = json!({"embedding_dimension": 128, "pooling_mode": "lasttoken"}))
        .json("modules.json", |modules| {
            modules[1]["type"] = json!("sentence_transformers.sentence_transformer.modules.pooling.Pooling");
        });
    let headless = whole_language_model().config(|config| config["tie_word_embeddings"] = json!(false));
    let untied = set("config.json", "tie_word_embeddings", json!(false));
    for folder in [newer, headless, untied] {
        let model = load(&folder.path).unwrap();
        assert!(worst_embedding_error(&model) <= F32_TOLERANCE && !model.can_chat());
    }
}

#[test]
fn the_default_prompt_and_the_lack_of_a_normalize_module_are_followed() {
    let folder = set(PROMPTS, "default_prompt_name", json!("query"))
        .json("modules.json", |modules| modules.as_array_mut().unwrap().truncate(2));
    let ours = embed(&load(&folder.path).unwrap(), FRANCE).unwrap();
    let unit = Vec::from_iter(ours.iter().map(|x| x / length(&ours)));
    assert!(row_error(&unit, &Expected::of(EMBEDDER).tensors["embeddings"].floats()[..128]) <= F32_TOLERANCE);

    // An RMS norm leaves a mean square of 1, before its gains.
    let plain = with_final_gains(folder, 1.0);
    let ours = embed(&load(&plain.path).unwrap(), FRANCE).unwrap();
    assert!((length(&ours) - 128f32.sqrt()).abs() < 1e-3);
}

/// Copies of `folder` whose embedding settings are unsupported or damaged, each with words of the reason.
fn unable_to_embed(folder: &Altered) -> Vec<(Altered, &'static str)> {
    let set = |file: &str, name: &str, value: Value| folder.copy().json(file, |settings| settings[name] = value);
    let cut = |file: &str| folder.copy().bytes(file, |bytes| bytes.truncate(9));
    let module = |index: usize, class: &str, path: &str| {
        folder.copy().json("modules.json", |modules| modules[index] = json!({"type": class, "path": path}))
    };
    vec![
        (set(POOLING, "pooling_mode_lasttoken", json!(false)), "config.json: pooling by `mean` is not supported"),
        (set(POOLING, "pooling_mode_cls_token", json!(true)), "`cls_token` and `lasttoken`"),
        (set(POOLING, "pooling_mode", json!(["lasttoken", "max"])), "`lasttoken` and `max`"),
        (folder.copy().without(POOLING), "has no 1_Pooling/config.json"),
        (module(2, "sentence_transformers.models.Dense", "2_Dense"), "Dense in `2_Dense`"),
        (module(1, "custom_st.Pooling", "1_Pooling"), "custom_st.Pooling"),
        (set("config.json", "is_causal", json!(false)), "`is_causal` false"),
        (set("sentence_bert_config.json", "do_lower_case", json!(true)), "`do_lower_case` true"),
        (set("sentence_bert_config.json", "modality_config", json!({"message": {}})), "`modality_config`"),
        (set(PROMPTS, "default_prompt_name", json!("passage")), "no prompt `passage`; it has `query`, `document`"),
        (cut("modules.json"), "modules.json: "),
        (cut(POOLING), "1_Pooling/config.json: "),
        (cut(PROMPTS), "config_sentence_transformers.json: "),
    ]
}

#[test]
fn a_model_that_can_neither_generate_nor_embed_is_refused_with_the_reason() {
    for (folder, reason) in unable_to_embed(&Altered::of(EMBEDDER)) {
        let error = load(&folder.path).err().expect(reason).to_string();
        assert!(error.contains(reason), "{error}");
    }
}

#[test]
fn a_whole_language_model_that_cannot_embed_says_why_and_generates() {
    let plain = whole_language_model().without("modules.json");
    let expected = answer(&load(&plain.path).unwrap());
    let options = HostBackend::cpu().next().unwrap().options(1);
    for (folder, reason) in unable_to_embed(&whole_language_model()) {
        let mut is_told = false;
        let listen = |report: Report| is_told |= matches!(report, Report::Notice(notice) if notice.contains(reason));
        let model = Model::load_reporting(&folder.path, &options, listen).unwrap();
        assert!(is_told && model.can_chat() && !model.can_embed(), "{reason}");
        let error = embed(&model, FRANCE).unwrap_err();
        assert!(matches!(&error, halfbyte::Error::Request(message) if message.contains(reason)), "{error}");
        assert_eq!(answer(&model), expected, "{reason}");
    }
}

#[test]
fn a_model_needs_a_head_to_generate_and_a_pooling_to_embed() {
    let embedder = load(checkpoint(EMBEDDER)).unwrap();
    assert!(embedder.can_embed() && !embedder.can_chat());
    let refusal = embedder.generate(&embedder.raw_prompt(FRANCE).unwrap(), &GenerateOptions::default()).err().unwrap();
    assert!(refusal.to_string().contains("is an embedding model"), "{refusal}");
    for (command, arguments) in [("run", &[FRANCE][..]), ("chat", &[]), ("bench", &[])] {
        let outcome = halfbyte(command, checkpoint(EMBEDDER)).args(arguments).outcome();
        assert!(outcome.code == Some(1) && outcome.stderr.contains("is an embedding model"), "{}", outcome.stderr);
    }

    let output = tempfile::tempdir().unwrap();
    let outcome = halfbyte("quantize", checkpoint(EMBEDDER)).args(["-o"]).args([output.path()]).outcome();
    assert!(outcome.code == Some(1) && outcome.stderr.contains("is an embedding model"), "{}", outcome.stderr);

    // A reranker has modules, but no pooling.
    let reranker = Altered::of("qwen2-awq").json("modules.json", |modules| {
        *modules = json!([{"type": "sentence_transformers.models.Transformer", "path": ""}]);
    });
    let generator = load(&reranker.path).unwrap();
    assert!(!generator.can_embed() && generator.can_chat());
    assert!(embed(&generator, FRANCE).unwrap_err().to_string().contains("gives no embeddings"));
}

#[test]
fn a_text_may_fill_the_context_and_is_never_cut() {
    let mut options = LoadOptions::default();
    options.backend = Backend::Cpu;
    options.session_len = 8.try_into().ok();
    let model = Model::load(checkpoint(EMBEDDER), &options).unwrap();
    let paris = &Expected::of(EMBEDDER).embeddings[3].text;
    assert!(embed(&model, paris).is_ok());
    let error = model.embed(&["a", &format!("{paris}a")], &EmbedOptions::default()).unwrap_err().to_string();
    assert!(error.starts_with("text 1: the prompt has 9 tokens"), "{error}");
}

#[test]
fn an_overflow_is_an_error_and_not_a_vector() {
    let folder = with_final_gains(Altered::of(EMBEDDER), f32::MAX);
    let error = embed(&load(&folder.path).unwrap(), FRANCE).unwrap_err().to_string();
    assert!(error.contains("NaN or infinite embedding"), "{error}");
}
