//! Pixels, token counts and positions are those of each model's own processor.

use halfbyte::{Image, ImageOptions};
use halfbyte_core::image::{Filter, Layout, Tiling};
use halfbyte_core::models::PatchOrder;
use halfbyte_test_kit::{Expected, VISION_SET, checkpoint, open, tiles};
use serde_json::{Value, json};

fn tiling_of(name: &str) -> Tiling {
    open(name).checkpoint.config.vision.unwrap().tiling
}

/// Upstream's cases for a real model's processor: a size, and what becomes of it.
fn plans(family: &str) -> impl Iterator<Item = ([usize; 2], Value)> + use<> {
    let mut all: Value =
        serde_json::from_slice(&std::fs::read(checkpoint("expected/image_plans.json")).unwrap()).unwrap();
    let cases: Vec<Value> = serde_json::from_value(all[family].take()).unwrap();
    assert!(cases.len() > 100);
    cases.into_iter().map(|case| (serde_json::from_value(case["size"].clone()).unwrap(), case))
}

fn options(min_pixels: Option<usize>, max_pixels: Option<usize>, low_detail: bool) -> ImageOptions {
    let mut options = ImageOptions::default();
    options.min_pixels = min_pixels;
    options.max_pixels = max_pixels;
    options.low_detail = low_detail;
    options
}

fn count(value: &Value) -> Option<usize> {
    value.as_u64().map(|count| count as usize)
}

#[test]
fn pixels_are_upstreams() {
    for name in VISION_SET {
        let Some(theirs) = Expected::of(name).tensors.remove("wide.pixels") else {
            assert_eq!(name, "qwen-vl-gptq");
            continue;
        };
        let tiling = tiling_of(name);
        let mut ours = Vec::new();
        for tile in tiles(&open(name).prompter().unwrap(), "images/wide.png") {
            if let Layout::AnySize { .. } = tiling.layout {
                let patches = PatchOrder::merging(2).arrange(tile.size.map(|side| side / tiling.patch)).patches;
                patches.into_iter().for_each(|patch| tiling.write_patch(&tile, patch, &mut ours));
            } else {
                Tiling { patch: tile.size[0], ..tiling }.write_patch(&tile, 0, &mut ours);
            }
        }
        let theirs = theirs.floats();
        assert_eq!(ours.len(), theirs.len(), "{name}");
        assert!(ours.iter().zip(theirs).all(|(ours, theirs)| (ours - theirs).abs() <= 1e-5), "{name}");
    }
}

#[test]
fn qwen_resizes_as_its_processors_do() {
    for (family, cell, min_pixels, max_pixels) in
        [("qwen2-vl", 28, 3136, 12_845_056), ("qwen3-vl", 32, 65_536, 1 << 24)]
    {
        let tiling = Tiling { min_pixels, max_pixels, ..Tiling::new(Layout::AnySize { cell }, cell / 2, 1 << 16) };
        for (size, case) in plans(family) {
            let ours = tiling.sizes(size, &options(count(&case["min_pixels"]), count(&case["max_pixels"]), false));
            assert_eq!(json!(ours.ok().map(|sizes| sizes[0])), case["resized"], "{family}: {case}");
        }
    }
}

#[test]
fn smolvlm_and_internvl_cut_as_their_processors_do() {
    for (size, case) in plans("smolvlm") {
        let edge = count(&case["longest_edge"]).unwrap_or(2048);
        let layout = Layout::LongestEdge { side: 512, edge, splits: case["do_image_splitting"] != false };
        let ours = Tiling::new(layout, 16, 64).sizes(size, &ImageOptions::default()).unwrap();
        assert_eq!(json!(ours), json!(case["resizes"].as_array().unwrap()[..2]), "{case}");
    }
    let layout = Layout::NearestGrid { side: 448, min_tiles: 1, max_tiles: 12, thumbnail: true };
    for (size, case) in plans("internvl") {
        let ours = Tiling::new(layout, 14, 256).sizes(size, &ImageOptions::default()).unwrap();
        assert_eq!(json!(ours[0].map(|side| side / 448)), case["tiles"], "{case}");
    }
}

#[test]
fn every_filter_gives_pillows_bytes() {
    let filters = [("lanczos", Filter::Lanczos), ("bilinear", Filter::Bilinear), ("bicubic", Filter::Bicubic)];
    for (size, case) in plans("pillow") {
        let filter = filters.iter().find(|(name, _)| case["filter"] == *name).unwrap().1;
        let noise = Vec::from_iter((0..3 * size[0] * size[1]).map(|at| (at * at % 257) as u8));
        let resized = filter.resize(&noise, size, serde_json::from_value(case["resized"].clone()).unwrap());
        let checksum: usize = (1..).zip(resized).map(|(place, byte)| place * usize::from(byte)).sum();
        assert_eq!(checksum, case["checksum"], "{case}");
    }
}

#[test]
fn an_images_options_bound_its_tokens_in_every_layout() {
    let tokens = |name: &str, options: ImageOptions| -> usize {
        let image = Image::from_rgb(900, vec![0; 3 * 900 * 600]).unwrap().with_options(options);
        let tiling = Tiling { tokens: if name.contains("qwen") { 9999 } else { 4 }, ..tiling_of(name) };
        tiling.cut(&image).unwrap().iter().map(|tile| tile.tokens).sum()
    };
    // InternVL's tiles have 56 × 56 pixels and SmolVLM's 64 × 64, and both four tokens. Qwen has one for 28 × 28.
    for (name, options, expected) in [
        ("internvl3", options(None, None, false), 4 * (3 * 2 + 1)),
        ("internvl3", options(None, Some(3 * 56 * 56 - 1), false), 4 * (2 + 1)),
        ("internvl3", options(None, None, true), 4),
        ("smolvlm", options(None, None, false), 4 * (3 * 2 + 1)),
        ("smolvlm", options(None, Some(5 * 64 * 64), false), 4 * (2 * 2 + 1)),
        ("smolvlm", options(None, Some(1), false), 4),
        ("smolvlm", options(None, None, true), 4),
        ("qwen2_5-vl-awq", options(None, Some(1 << 20), false), 32 * 21),
        ("qwen2_5-vl-awq", options(Some(4 * 900 * 600), None, false), 65 * 43),
        ("qwen2_5-vl-awq", options(None, Some(1), false), 1),
    ] {
        assert_eq!(tokens(name, options), expected, "{name} with {options:?}");
    }
    let real = Tiling { max_pixels: 1 << 24, tokens: 1 << 14, ..tiling_of("qwen2_5-vl-awq") };
    assert_eq!(real.sizes([900, 600], &options(None, None, true)).unwrap(), [[616, 392]]);
}
