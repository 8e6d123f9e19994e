//! A large image shares the engine with other requests, within the memory that was set aside for it.

use halfbyte::internal::{Summary, Weights, Workload, compile, encode_chat, load_plan, open_backend, shards};
use halfbyte::{Image, ImageOptions, LoadOptions, Message};
use halfbyte_core::TokenId;
use halfbyte_core::engine::{Engine, Event, Request, RequestId};
use halfbyte_core::load::Host;
use halfbyte_test_kit::{Altered, HostBackend, VISION_SET, open};

const TEXT: RequestId = RequestId(0);
const IMAGE: RequestId = RequestId(1);
/// Qwen2.5-VL's pixels for a token.
const CELL: usize = 28 * 28;

fn grey(width: usize, height: usize, level: u8) -> Image {
    Image::from_rgb(width as u32, vec![level; 3 * width * height]).unwrap()
}

fn cpu() -> LoadOptions {
    let mut options = HostBackend::cpu().next().unwrap().options(1);
    options.no_speculation = true;
    options
}

/// A request for one token about `image`.
fn about(name: &str, model: &Summary, image: Image) -> halfbyte::Result<Request> {
    let mut prompter = open(name).prompter().unwrap();
    prompter.follow(model);
    let prompt = encode_chat(&prompter, &[Message::user("What is this?").with_image(image)])?;
    Ok(Request { prompt: prompt.tokens, tiles: prompt.tiles, max_tokens: 1, ..Request::default() })
}

/// An image of 600 tokens for Qwen, or as many tiles as the model takes.
fn large(level: u8) -> Image {
    let mut options = ImageOptions::default();
    options.max_pixels = Some(600 * CELL);
    grey(840, 560, level).with_options(options)
}

fn engine(name: &str) -> (Engine, Summary) {
    compile(&open(name), &cpu(), Workload { rows: Some(16), ..Workload::default() }).unwrap().into_engine()
}

/// Who got a token in the engine's next step.
fn step(engine: &mut Engine) -> Vec<RequestId> {
    let events = pollster::block_on(engine.step()).unwrap().into_iter();
    events.filter_map(|(id, event)| matches!(event, Event::Token(_)).then_some(id)).collect()
}

#[test]
fn another_request_gets_a_token_in_every_step_while_an_image_is_encoded() {
    for name in ["qwen2_5-vl-awq", "qwen3-vl-w4a16", "smolvlm"] {
        let (mut engine, model) = engine(name);
        engine.add(TEXT, Request { prompt: vec![TokenId(5)], max_tokens: 3000, ..Request::default() }).unwrap();
        engine.add(IMAGE, about(name, &model, large(0)).unwrap()).unwrap();
        let mut steps = 0;
        while engine.stats().encoded_tiles == 0 {
            assert_eq!(step(&mut engine), [TEXT], "{name}");
            steps += 1;
        }
        assert!(steps > if name == "smolvlm" { 2 } else { 50 }, "{name}: {steps}");
        while step(&mut engine) == [TEXT] {}
        assert_eq!(engine.stats().requests, 1, "{name}");
    }
}

#[test]
fn a_cancelled_image_is_not_finished_and_spoils_no_other() {
    let name = "qwen3-vl-w4a16";
    let logits = |is_interrupted: bool| {
        let (mut engine, model) = engine(name);
        if is_interrupted {
            engine.add(TEXT, about(name, &model, large(0)).unwrap()).unwrap();
            assert!((0..20).all(|_| step(&mut engine).is_empty()) && !engine.is_idle());
            engine.cancel(TEXT);
            assert!(step(&mut engine).is_empty() && engine.is_idle());
        }
        let request = about(name, &model, grey(300, 200, 200)).unwrap();
        engine.add(IMAGE, Request { logits_from: Some(request.prompt.len() - 1), ..request }).unwrap();
        loop {
            if let Some((_, Event::Logits(logits))) = pollster::block_on(engine.step()).unwrap().into_iter().next() {
                assert_eq!(engine.stats().encoded_tiles, 1);
                return logits;
            }
        }
    };
    assert_eq!(logits(true), logits(false));
}

#[test]
fn the_same_bytes_in_another_shape_are_another_image() {
    let name = "qwen2_5-vl-awq";
    let (mut engine, model) = engine(name);
    for (count, [width, height]) in [(1, [112, 56]), (2, [56, 112]), (2, [112, 56])] {
        engine.add(IMAGE, about(name, &model, grey(width, height, 9)).unwrap()).unwrap();
        while engine.stats().requests > 0 {
            step(&mut engine);
        }
        assert_eq!(engine.stats().encoded_tiles, count);
    }
}

#[test]
fn a_dot_is_seen_and_a_strip_is_seen_or_refused_by_its_limit() {
    for name in VISION_SET {
        let (mut engine, model) = engine(name);
        for [width, height] in [[1, 1], [20, 8000], [8000, 20], [1, 200]] {
            match about(name, &model, grey(width, height, 0)) {
                Ok(request) => {
                    engine.add(IMAGE, request).unwrap();
                    while step(&mut engine).is_empty() {
                        assert!(!engine.is_idle(), "{name}, {width} × {height}");
                    }
                }
                Err(error) => {
                    assert!(width + height > 8000 && error.to_string().contains("limit is 200 to 1"), "{error}")
                }
            }
        }
    }
}

#[test]
fn the_limit_on_pixels_comes_down_to_what_memory_and_the_context_hold() {
    let name = "qwen2_5-vl-awq";
    let altered =
        Altered::of(name).json("preprocessor_config.json", |file| file["max_pixels"] = (16_384 * CELL).into());
    let folder = open(altered.path.to_str().unwrap());
    let load = |host: Host| {
        let plan = load_plan(&folder, &cpu(), Weights::Stored, &shards(&folder, &cpu()).unwrap()[0]).unwrap().unwrap();
        pollster::block_on(plan.compile(open_backend(&cpu()).unwrap().0, Workload::default(), host)).unwrap().summary
    };
    let long = Host { context: Some(20_000), ..Host::default() };
    // A token has four patches, each with 4.4 kB in the tower's stores and caches, and a quarter of 700 MB holds 10,000.
    for (host, tokens, reason) in [
        (long.clone(), 16_384..16_385, None),
        (Host { max_pixels: Some(100 * CELL), ..long.clone() }, 100..101, None),
        (Host { free_bytes: Some(700_000_000), ..long }, 9_900..10_100, Some("the vision tower would take 285 MB")),
        (Host::default(), 2048..2049, Some("would fill the context of 4096 tokens")),
    ] {
        let model = load(host);
        let pixels = model.tiling.unwrap().max_pixels;
        assert!(tokens.contains(&(pixels / CELL)), "{pixels}");
        let notice = model.notices.iter().find(|notice| notice.contains(&format!("scaled down to {pixels} pixels")));
        assert_eq!(notice.map(|notice| reason.is_some_and(|reason| notice.contains(reason))), reason.map(|_| true));

        let photo = grey(4000, 3500, 0);
        let seen = about(name, &model, photo.clone()).unwrap().tiles[0].1.tokens;
        assert!(seen <= pixels / CELL && seen > pixels / CELL * 8 / 10, "{seen}");
        let mut options = ImageOptions::default();
        options.max_pixels = Some(1 << 24);
        let refusal = about(name, &model, photo.with_options(options)).unwrap_err().to_string();
        assert!(refusal.contains("memory is set aside for") && refusal.contains("--max-pixels"), "{refusal}");
    }
}
