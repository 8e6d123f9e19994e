//! The embedding model on the reference and the CPU, and what is refused in its folder.

use halfbyte::{Backend, EmbedOptions, GenerateOptions, LoadOptions, Model};
use halfbyte_core::conformance::row_error;
use halfbyte_test_kit::embeddings::{assert_embeddings, assert_embeddings_on_two_ranks, worst_embedding_error};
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
    let prefixed = Altered::of(EMBEDDER).tensors(|tensors| {
        *tensors = std::mem::take(tensors).into_iter().map(|(name, tensor)| (format!("model.{name}"), tensor)).collect()
    });
    let untied = set("config.json", "tie_word_embeddings", json!(false));
    for folder in [newer, prefixed, untied] {
        assert!(worst_embedding_error(&load(&folder.path).unwrap()) <= F32_TOLERANCE);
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

#[test]
fn what_is_not_implemented_is_refused_by_name() {
    let module = |index: usize, class: &str, path: &str| {
        Altered::of(EMBEDDER).json("modules.json", |modules| modules[index] = json!({"type": class, "path": path}))
    };
    for (folder, problem) in [
        (set(POOLING, "pooling_mode_lasttoken", json!(false)), "config.json: pooling by `mean` is not supported"),
        (set(POOLING, "pooling_mode_cls_token", json!(true)), "`cls_token` and `lasttoken`"),
        (set(POOLING, "pooling_mode", json!(["lasttoken", "max"])), "`lasttoken` and `max`"),
        (Altered::of(EMBEDDER).without(POOLING), "has no 1_Pooling/config.json"),
        (module(2, "sentence_transformers.models.Dense", "2_Dense"), "Dense in `2_Dense`"),
        (module(1, "custom_st.Pooling", "1_Pooling"), "custom_st.Pooling"),
        (set("config.json", "is_causal", json!(false)), "`is_causal` false"),
        (set("sentence_bert_config.json", "do_lower_case", json!(true)), "`do_lower_case` true"),
        (set("sentence_bert_config.json", "modality_config", json!({"message": {}})), "`modality_config`"),
        (set(PROMPTS, "default_prompt_name", json!("passage")), "no prompt `passage`; it has `query`, `document`"),
    ] {
        let error = load(&folder.path).err().expect(problem).to_string();
        assert!(error.contains(problem), "{error}");
    }
}

#[test]
fn a_model_either_embeds_or_generates() {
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
