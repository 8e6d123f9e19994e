//! Our word-by-word pipeline against the `tokenizers` crate's, which takes a whole text at once.

use halfbyte_core::random::Random;
use halfbyte_core::text::Tokenizer;
use serde_json::{Value, json};

use crate::folders::{cases, checkpoint, folder, tokenizer_json};

const PARTS: [&str; 32] = [
    "a",
    "the",
    "hall",
    "end",
    "l",
    "A",
    "'s",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "\u{A0}",
    "\u{1}",
    "1",
    "2020",
    "½",
    ",",
    "!?",
    "。",
    "é",
    "e\u{301}",
    "\u{323}",
    "İ",
    "한",
    "你",
    "🌍",
    "▁",
    "<s>",
    "<|im_end|>",
    "<new>",
    "_",
];

fn pick<T: Clone>(random: &mut Random, choices: &[T]) -> T {
    choices[random.below(choices.len())].clone()
}

fn text(random: &mut Random, parts: usize) -> String {
    (0..parts).map(|_| pick(random, &PARTS)).collect()
}

fn normalizer(random: &mut Random) -> Value {
    let plain = ["NFC", "NFD", "NFKC", "NFKD", "Lowercase", "Nmt", "StripAccents"];
    let choices = [
        json!({"type": pick(random, &plain)}),
        json!({"type": pick(random, &plain)}),
        json!({"type": "Prepend", "prepend": "▁"}),
        json!({"type": "Replace", "pattern": {"String": pick(random, &[" ", "!?"])}, "content": "▁"}),
        json!({"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}),
        json!({"type": "Strip", "strip_left": random.below(2) == 0, "strip_right": random.below(2) == 0}),
    ];
    pick(random, &choices)
}

fn pre_tokenizer(random: &mut Random) -> Value {
    let behavior = pick(random, &["Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"]);
    let patterns = [json!({"String": " "}), json!({"String": "!?"}), json!({"Regex": r"\d{1,3}|l*|\s+(?!\S)"})];
    let flag = random.below(2) == 0;
    let scheme = pick(random, &["first", "always", "never"]);
    let choices = [
        json!({"type": "Split", "pattern": pick(random, &patterns), "behavior": behavior, "invert": flag}),
        json!({"type": "Split", "pattern": pick(random, &patterns), "behavior": behavior, "invert": false}),
        json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": flag}),
        json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": flag}),
        json!({"type": "ByteLevel", "add_prefix_space": flag, "trim_offsets": true, "use_regex": random.below(4) == 0}),
        json!({"type": "Digits", "individual_digits": flag}),
        json!({"type": "Punctuation", "behavior": behavior}),
        json!({"type": "CharDelimiterSplit", "delimiter": "l"}),
        json!({"type": pick(random, &["Whitespace", "WhitespaceSplit", "BertPreTokenizer"])}),
    ];
    pick(random, &choices)
}

/// A SentencePiece-style vocabulary with any options, any stages, and added tokens with any flags.
fn random_tokenizer(random: &mut Random) -> Value {
    let mut file = tokenizer_json("pieces");
    let normalizers = Vec::from_iter((0..random.below(3)).map(|_| normalizer(random)));
    file["normalizer"] = json!({"type": "Sequence", "normalizers": normalizers});
    let pre_tokenizers = Vec::from_iter((0..random.below(4)).map(|_| pre_tokenizer(random)));
    file["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": pre_tokenizers});
    let model = &mut file["model"];
    for option in ["fuse_unk", "byte_fallback", "ignore_merges"] {
        model[option] = (random.below(2) == 0).into();
    }
    model["unk_token"] = pick(random, &[json!("<unk>"), Value::Null]);
    // With this byte gone, 🌍 is unknown while 你 is not. No merge makes the new piece.
    let vocab = model["vocab"].as_object_mut().unwrap();
    let id = vocab.remove("<0xF0>").unwrap();
    vocab.insert("hall".into(), id);
    for (content, id) in ["<new>", "end", "a<"].into_iter().zip(1000..) {
        let mut token = json!({"id": id, "content": content, "special": false});
        for flag in ["single_word", "lstrip", "rstrip", "normalized"] {
            token[flag] = (random.below(3) == 0).into();
        }
        file["added_tokens"].as_array_mut().unwrap().push(token);
    }
    file
}

fn check(file: &Value, texts: impl IntoIterator<Item = String>) {
    let ours = Tokenizer::new(&folder(&json!({"files": {"tokenizer.json": file}}))).unwrap();
    let theirs: tokenizers::Tokenizer = file.to_string().parse().unwrap();
    for text in texts {
        let ids = Vec::from_iter(ours.encode(&text).unwrap().iter().map(|token| token.0));
        let stages = ["normalizer", "pre_tokenizer", "added_tokens"].map(|stage| file[stage].to_string());
        let shown = &text[..text.floor_char_boundary(200)];
        assert!(ids == theirs.encode_fast(&*text, false).unwrap().get_ids(), "{shown:?} with {}", stages.join("\n"));
    }
}

#[test]
fn any_stages_give_the_ids_of_the_tokenizers_crate() {
    for seed in 0..400 {
        let mut random = Random::new(seed);
        let file = random_tokenizer(&mut random);
        check(&file, (0..20).map(|parts| text(&mut random, parts)));
    }
}

#[test]
fn words_of_many_windows_give_the_ids_of_the_tokenizers_crate() {
    let mut random = Random::new(1);
    let mut lowercase = tokenizer_json("pieces");
    lowercase["normalizer"] = json!({"type": "Lowercase"});
    for file in ["qwen2-awq", "llama3-bf16", "mistral-window", "pieces"].map(tokenizer_json).iter().chain([&lowercase])
    {
        let endless = [" ", "l", "the", "🌍", "你好", "e\u{301}"].map(|part| part.repeat(10_001 / part.len()) + "a");
        let letters = String::from_iter((0..5000).map(|_| pick(&mut random, &PARTS[..5])));
        check(file, endless.into_iter().chain([letters, text(&mut random, 4000)]));
    }
}

#[test]
fn token_longer_than_a_window_is_still_found() {
    let run = |doublings: u32| "a".repeat(1 << doublings);
    let mut file = tokenizer_json("pieces");
    let vocab = serde_json::Map::from_iter((0..14).map(|id| (run(id), id.into())));
    let merges = Vec::from_iter((0..13).map(|id| [run(id), run(id)]));
    file["model"] = json!({"type": "BPE", "vocab": vocab, "merges": merges});
    check(&file, ["a".repeat(20_001)]);
}

#[test]
fn long_runs_of_whitespace_encode_as_upstream() {
    for case in cases("long.json") {
        let text: Vec<(String, usize)> = serde_json::from_value(case["text"].clone()).unwrap();
        let text = String::from_iter(text.iter().map(|(part, count)| part.repeat(*count)));
        let ids = Tokenizer::new(&folder(&case)).unwrap().encode(&text).unwrap();
        let runs = Vec::from_iter(ids.chunk_by(PartialEq::eq).map(|run| (run[0], run.len())));
        assert_eq!(json!(runs), case["ids"]);
    }
}

#[test]
fn counting_tokens_is_exact_and_reads_no_further_than_the_limit() {
    let tokenizer = Tokenizer::new(&checkpoint("qwen2-awq")).unwrap();
    assert_eq!([4, 5].map(|limit| tokenizer.has_more_tokens("1234<|im_end|>", limit).unwrap()), [true, false]);

    // This one fails on any word with an unknown letter.
    let model = json!({"vocab": {"a": 0}, "merges": [], "unk_token": "<missing>"});
    let patch = json!({"model": model, "normalizer": null, "pre_tokenizer": {"type": "WhitespaceSplit"}});
    let fragile = Tokenizer::new(&folder(&json!({"base": "pieces", "patch": patch}))).unwrap();
    assert!(fragile.has_more_tokens("a a a z", 2).unwrap());
    assert!(fragile.has_more_tokens("a a a z", 3).unwrap_err().to_string().contains("<missing>"));
}
