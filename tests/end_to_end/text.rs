//! From a prompt to streamed text, through the whole program. The text layer's own tests are in `core/tests/text`.

use halfbyte_test_kit::{Altered, Expected, FRANCE, Halfbyte, HostBackend, PARIS, checkpoint, halfbyte};
use serde_json::json;

fn run(prompt: &str) -> Halfbyte {
    halfbyte("run", checkpoint("qwen2-awq")).args([prompt])
}

#[test]
fn head_rows_beyond_the_tokenizer_are_never_sampled() {
    const TOKENS: usize = 485;
    const HIDDEN: usize = 256;
    // Makes a padding row the best by far wherever the answer's first token is good.
    let first = Expected::of("qwen2-awq").chats[0].output_ids[0].index();
    let altered = Altered::of("qwen2-awq").numbers("model.embed_tokens.weight", |table| {
        for at in TOKENS * HIDDEN..table.len() {
            table[at] = 5.0 * table[first * HIDDEN + at % HIDDEN];
        }
    });
    for backend in HostBackend::all() {
        let run = || halfbyte("run", &altered.path).args([FRANCE]).args(backend.flags());
        assert_eq!(run().json()["text"], PARIS);
        let wild =
            run().args(["--temperature=100", "--top-k=0", "--seed=1", "--ignore-eos", "--max-tokens=200"]).json();
        let ids: Vec<usize> = serde_json::from_value(wild["output_ids"].clone()).unwrap();
        assert!(ids.len() == 200 && ids.iter().all(|&id| id < TOKENS), "{ids:?}");
    }
}

#[test]
fn streamed_text_equals_unstreamed_text() {
    assert_eq!(run("Greet me in Chinese.").succeeds().stdout, "你好，世界！🌍\n");
    let wild = || run("x").args(["--temperature=50", "--seed=3", "--max-tokens=300", "--ignore-eos"]);
    assert_eq!(wild().succeeds().stdout, format!("{}\n", wild().json()["text"].as_str().unwrap()));
}

#[test]
fn output_ends_before_a_stop_string() {
    let cases = [
        ("Write two paragraphs.", "\n\n", "First paragraph."),
        (FRANCE, "nce is P", "The capital of Fra"),
        (FRANCE, "---", PARIS),
    ];
    for (prompt, stop, text) in cases {
        assert_eq!(run(prompt).args(["--stop", "never", "--stop", stop]).succeeds().stdout, format!("{text}\n"));
        assert_eq!(run(prompt).args(["--stop", stop]).json()["finish_reason"], "stop");
    }
}

#[test]
fn a_prompt_has_one_bos_with_a_template_and_without() {
    for flags in [&["hi"][..], &["hi", "--raw"]] {
        let answer = halfbyte("run", checkpoint("llama3-bf16")).args(flags).args(["--max-tokens=0"]).json();
        let ids = answer["prompt_ids"].as_array().unwrap();
        assert!(ids[0] == 480 && ids[1] != 480, "{ids:?}");
    }
}

#[test]
fn a_piped_prompt_works_however_it_was_saved() {
    let utf16: Vec<u8> = format!("\u{FEFF}{FRANCE}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [format!("{FRANCE}\n").into_bytes(), format!("\u{FEFF}{FRANCE}\r\n").into_bytes(), utf16] {
        let answer = halfbyte("run", checkpoint("qwen2-awq")).stdin(bytes).json();
        assert_eq!(answer["prompt_ids"], json!(Expected::of("qwen2-awq").chats[0].prompt_ids));
    }
    halfbyte("run", checkpoint("qwen2-awq")).stdin(*b"caf\xE9").fails(1, &["standard input", "UTF-8"]);
    halfbyte("run", checkpoint("qwen2-awq")).stdin(vec![b'a'; 17 << 20]).fails(1, &["standard input", "limit"]);
}

#[test]
fn a_base_model_continues_raw_text_and_says_so() {
    let base =
        Altered::of("qwen2-awq").json("tokenizer_config.json", |settings| settings["chat_template"] = json!(null));
    let run = || halfbyte("run", &base.path).args(["Hello, world!", "--max-tokens=2"]);
    assert!(run().succeeds().stderr.contains("no chat template"));
    assert_eq!(run().json()["prompt_ids"], json!([39, 68, 382, 78, 11, 329, 355, 75, 67, 0]));
}

#[test]
fn a_broken_template_is_an_error_that_raw_avoids() {
    let broken = Altered::of("qwen2-awq").bytes("chat_template.jinja", |bytes| *bytes = b"{% if %}".into());
    halfbyte("run", &broken.path).args(["hi"]).fails(1, &["chat_template.jinja"]);
    halfbyte("run", &broken.path).args(["hi", "--raw", "--max-tokens=1"]).succeeds();
}

#[test]
fn the_context_bounds_prompt_and_answer() {
    let length = Expected::of("qwen2-awq").chats[0].prompt_ids.len();
    run(FRANCE).args(["--session-len=20"]).fails(1, &[&format!("has {length} tokens"), "holds 20"]);
    let answer = run(FRANCE).args([format!("--session-len={}", length + 2)]).json();
    assert_eq!((answer["output_ids"].as_array().unwrap().len(), &answer["finish_reason"]), (2, &json!("length")));
}

#[test]
fn a_raw_prompt_is_continued_with_its_space_and_a_chat_is_answered_without() {
    let run = |arguments: &[&str]| halfbyte("run", checkpoint("mistral-window")).args(arguments).json();
    let chat = run(&[FRANCE]);
    let raw = run(&[&format!("[INST] {FRANCE} [/INST]"), "--raw"]);
    assert_eq!((&raw["prompt_ids"], &raw["output_ids"]), (&chat["prompt_ids"], &chat["output_ids"]));
    assert_eq!((&chat["text"], &raw["text"]), (&json!(PARIS), &json!(format!(" {PARIS}"))));
}
