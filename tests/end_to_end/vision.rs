//! Images, from the file to the answer.

use halfbyte::Backend;
use halfbyte::internal::{Workload, compile};
use halfbyte_test_kit::vision::{assert_sees, small_steps, worst_feature_error, worst_vision_error};
use halfbyte_test_kit::{
    Altered, Expected, F32_TOLERANCE, FRANCE, Halfbyte, HostBackend, INT8_TOLERANCE, PARIS, VISION_SET, checkpoint,
    halfbyte, open,
};
use serde_json::json;

fn ask(model: impl AsRef<std::path::Path>, image: impl AsRef<std::ffi::OsStr>) -> Halfbyte {
    halfbyte("run", checkpoint("").join(model)).args(["What is this?", "--image"]).args([image])
}

#[test]
fn features_and_answers_are_upstreams() {
    for (name, backend) in
        VISION_SET.into_iter().flat_map(|name| HostBackend::all().map(move |backend| (name, backend)))
    {
        let error = worst_vision_error(name, backend.compile(name, 2, Workload::default()));
        println!("{name} {backend:?}: {error:.5}");
        assert!(error <= backend.tolerance(name), "{name} on {backend:?}: {error}");
    }
}

#[test]
fn two_ranks_see_in_steps_that_end_inside_an_image() {
    assert_sees(Backend::Reference, 2, small_steps());
    let cpu = HostBackend::cpu().next().unwrap();
    let mut options = cpu.options(2);
    options.tensor_parallel = 2.try_into().ok();
    for name in VISION_SET {
        let error = worst_vision_error(name, compile(&open(name), &options, small_steps()).unwrap());
        assert!(error <= cpu.tolerance(name), "{name}: {error}");
    }
}

/// At two rows a step, even InternVL's 16 patches come in chunks, and its class token has one to itself.
#[test]
fn a_tower_gives_the_same_rows_in_chunks_of_any_height() {
    for (name, rows) in VISION_SET.into_iter().flat_map(|name| [2, 3].map(|rows| (name, rows))) {
        let mut model = HostBackend::Reference.compile(name, 1, Workload { rows: Some(rows), ..small_steps() });
        let error = worst_feature_error(name, &mut model);
        assert!(error <= F32_TOLERANCE, "{name} at {rows} rows: {error}");
    }
}

#[test]
fn an_int8_tower_gives_the_same_answers_in_less_memory() {
    for (name, backend) in VISION_SET.into_iter().flat_map(|name| HostBackend::cpu().map(move |cpu| (name, cpu))) {
        let mut options = backend.options(2);
        options.int8_vision = true;
        let model = compile(&open(name), &options, Workload::default()).unwrap();
        let dense = backend.compile(name, 2, Workload::default()).summary;
        assert!(model.summary.resident_bytes < dense.resident_bytes, "{name}");
        assert!(model.summary.kernels.iter().any(|kernel| kernel.contains("int8")), "{name}");
        let error = worst_vision_error(name, model);
        assert!(error <= INT8_TOLERANCE, "{name} on {backend:?}: {error}");
    }
    let flags = [FRANCE, "--quantize-vision=int8", "--max-pixels=9"];
    let said = halfbyte("run", checkpoint("qwen2-awq")).args(flags).succeeds().stderr;
    assert!(said.contains("--quantize-vision changes nothing") && said.contains("--max-pixels changes nothing"));
}

#[test]
fn chat_takes_an_image_for_the_next_message() {
    let lines = format!("/image {}\nWhat is this?\n", checkpoint("images/tall.png").display());
    let said = halfbyte("chat", checkpoint("internvl2-awq")).stdin(lines).succeeds().stdout;
    assert!(said.contains("A blue box."), "{said}");
}

#[test]
fn a_folder_runs_wherever_transformers_saves_its_tower_and_its_processor() {
    let processor = std::fs::read(checkpoint("qwen2-vl/preprocessor_config.json")).unwrap();
    let processor: serde_json::Value = serde_json::from_slice(&processor).unwrap();
    let nested = |name: String| match name.strip_prefix("model.") {
        Some(rest) => format!("model.language_model.{rest}"),
        None => format!("model.{name}"),
    };
    let altered = Altered::of("qwen2-vl")
        .tensors(|all| *all = std::mem::take(all).into_iter().map(|(name, tensor)| (nested(name), tensor)).collect());
    std::fs::remove_file(altered.path.join("preprocessor_config.json")).unwrap();
    std::fs::write(altered.path.join("processor_config.json"), json!({ "image_processor": processor }).to_string())
        .unwrap();
    let answer = ask(&altered.path, checkpoint("images/wide.png")).json();
    let chat = Expected::of("qwen2-vl").chats.into_iter().find(|chat| chat.text == answer["text"]).unwrap();
    assert_eq!([&answer["text"], &answer["prompt_ids"]], [&json!("A red ellipse."), &json!(chat.prompt_ids)]);
}

/// The first takes only texts, and the second only lists, as SmolVLM's published template does.
#[test]
fn a_template_gets_messages_in_the_form_that_it_takes() {
    let of_texts = Altered::of("qwen2_5-vl-awq");
    std::fs::remove_file(of_texts.path.join("chat_template.json")).unwrap();
    let of_lists = Altered::of("smolvlm").json("chat_template.json", |file| {
        let template = file["chat_template"].as_str().unwrap();
        let lenient = "[{'type': 'text', 'text': turn.content}] if turn.content is string else ";
        assert!(template.contains(lenient));
        file["chat_template"] = template.replace(lenient, "").into();
    });
    for (name, altered) in [("qwen2_5-vl-awq", of_texts), ("smolvlm", of_lists)] {
        for chat in Expected::of(name).chats {
            let Some(arguments) = chat.arguments() else { continue };
            let answer = halfbyte("run", &altered.path).args(&arguments).json();
            assert_eq!(answer["prompt_ids"], json!(chat.prompt_ids), "{name}");
        }
    }
}

#[test]
fn a_copy_without_its_tower_takes_only_text() {
    let blind = Altered::of("qwen3-vl-w4a16").tensors(|tensors| tensors.retain(|name, _| !name.contains("visual.")));
    let outcome = halfbyte("run", &blind.path).args([FRANCE]).succeeds();
    assert!(outcome.stdout.contains(PARIS) && outcome.stderr.contains("no `visual` is saved"), "{}", outcome.stderr);
    ask(&blind.path, checkpoint("images/wide.png")).fails(1, &["only text"]);
}

#[test]
fn what_cannot_be_seen_is_refused() {
    ask("qwen2-awq", checkpoint("images/wide.png")).fails(1, &["only text"]);
    ask("internvl2-awq", "absent.png").fails(1, &["absent.png"]);
    ask("internvl2-awq", checkpoint("qwen2-awq/config.json")).fails(1, &["config.json", "not PNG"]);
}

#[test]
fn settings_that_would_be_misread_are_refused_by_name() {
    let cases = [
        ("internvl2-awq", "config.json", "/vision_config/norm_type", json!("batch_norm")),
        ("internvl3-hf", "config.json", "/vision_config/image_size", json!([56, 112])),
        ("internvl3-hf", "config.json", "/vision_config/use_mean_pooling", json!(false)),
        ("qwen2-vl", "config.json", "/rope_scaling/mrope_section", json!([8, 12, 13])),
        ("qwen2_5-vl-awq", "config.json", "/vision_config/window_size", json!(14)),
        ("qwen3-vl-w4a16", "config.json", "/vision_config/deepstack_visual_indexes", json!([0, 1, 2, 3])),
        ("qwen3-vl-w4a16", "config.json", "/vision_config/deepstack_visual_indexes", json!([1, 9])),
        ("qwen3-vl-w4a16", "config.json", "/vision_config/num_position_embeddings", json!(65)),
        ("qwen2-vl", "preprocessor_config.json", "/patch_size", json!(14)),
        ("qwen2-vl", "preprocessor_config.json", "/max_pixels", json!(0)),
        ("smolvlm", "preprocessor_config.json", "/image_std", json!([0.5, 0, 0.5])),
        ("smolvlm", "preprocessor_config.json", "/resample", json!(0)),
        ("smolvlm", "preprocessor_config.json", "/do_resize", json!(false)),
        ("smolvlm", "preprocessor_config.json", "/size/longest_edge", json!(4096)),
    ];
    for (name, file, field, value) in cases {
        let altered = Altered::of(name).json(file, |settings| *settings.pointer_mut(field).unwrap() = value);
        halfbyte("run", &altered.path).args(["hi"]).fails(1, &[file, field.rsplit('/').next().unwrap()]);
    }
}
