//! Images, from the file to the answer.

use halfbyte::internal::Workload;
use halfbyte_test_kit::{
    Altered, Expected, F32_TOLERANCE, Halfbyte, HostBackend, VISION_SET, checkpoint, halfbyte, open, tiles,
    worst_chat_error, worst_vision_error,
};
use serde_json::json;

fn ask(model: &str, image: impl AsRef<std::ffi::OsStr>) -> Halfbyte {
    halfbyte("run", checkpoint(model)).args(["What is this?", "--image"]).args([image])
}

#[test]
fn pixels_are_upstreams() {
    let prompter = open("internvl2-awq").prompter().unwrap();
    let theirs = Expected::of("internvl2-awq").tensors["wide.pixels"].floats();
    let mut tiling = prompter.pictures().unwrap().tiling;
    tiling.patch = tiling.side;
    let ours: Vec<f32> = tiles(&prompter, "images/wide.png").iter().flat_map(|tile| tiling.patch(tile, 0)).collect();
    assert_eq!(ours.len(), theirs.len());
    assert!(ours.iter().zip(theirs).all(|(ours, theirs)| (ours - theirs).abs() <= 1e-5));
}

#[test]
fn features_are_upstreams() {
    for (name, backend) in
        VISION_SET.into_iter().flat_map(|name| HostBackend::all().map(move |backend| (name, backend)))
    {
        let error = worst_vision_error(name, backend.compile(name, 2, Workload::default()));
        assert!(error <= backend.tolerance(name), "{name} on {backend:?}: {error}");
    }
}

#[test]
fn a_tile_may_span_steps() {
    let workload = Workload { rows: Some(7), output_rows: Some(1), ..Workload::default() };
    let model = HostBackend::Reference.compile("internvl2-awq", 1, workload);
    assert!(worst_chat_error("internvl2-awq", model, |chat| chat.text == "Red, then green.") <= F32_TOLERANCE);
}

#[test]
fn chat_takes_an_image_for_the_next_message() {
    let lines = format!("/image {}\nWhat is this?\n", checkpoint("images/tall.png").display());
    let said = halfbyte("chat", checkpoint("internvl2-awq")).stdin(lines).succeeds().stdout;
    assert!(said.contains("A blue box."), "{said}");
}

#[test]
fn what_cannot_be_seen_is_refused() {
    ask("qwen2-awq", checkpoint("images/wide.png")).fails(1, &["only text"]);
    ask("internvl2-awq", "absent.png").fails(1, &["absent.png"]);
    ask("internvl2-awq", checkpoint("qwen2-awq/config.json")).fails(1, &["config.json", "not PNG"]);
    let larger =
        Altered::of("internvl2-awq").config(|config| config["vision_config"]["qk_normalization"] = json!(true));
    halfbyte("run", &larger.path).args(["hi"]).fails(1, &["config.json", "qk_normalization"]);
}
