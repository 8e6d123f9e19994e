//! Text to ids and back.

use halfbyte_core::TokenId;
use halfbyte_core::random::Random;
use halfbyte_core::text::Tokenizer;
use serde_json::{Value, json};

use crate::folders::{CHECKPOINTS, cases, checkpoint, checkpoints, expected, folder, ids, tokenizer_json};

fn check(case: &Value) {
    let name = &case["name"];
    let tokenizer = Tokenizer::new(&folder(case)).unwrap_or_else(|error| panic!("{name}: {error}"));
    assert_eq!(tokenizer.vocabulary(), case["vocabulary"], "{name}");
    assert_eq!(json!(tokenizer.end_token()), case["end_token"], "{name}");
    for row in case["texts"].as_array().unwrap() {
        let text = row["text"].as_str().unwrap();
        assert_eq!(tokenizer.encode(text).unwrap(), ids(&row["ids"]), "{name}: {text:?}");
        assert_eq!(tokenizer.encode_raw_prompt(text).unwrap(), ids(&row["raw_ids"]), "{name}: {text:?}");
        assert_eq!(tokenizer.decode(&ids(&row["ids"])).unwrap(), row["decoded"], "{name}");
    }
}

#[test]
fn checkpoints_encode_and_decode_as_upstream() {
    for name in CHECKPOINTS.into_iter().chain(["internlm2-awq", "internvl2-awq", "qwen1-bf16", "qwen-vl-gptq"]) {
        let tokenizer = Tokenizer::new(&checkpoint(name)).unwrap();
        for row in expected(name, "texts") {
            assert_eq!(tokenizer.encode(row["text"].as_str().unwrap()).unwrap(), ids(&row["ids"]), "{name}");
        }
        for chat in expected(name, "chats").iter().filter(|chat| chat["messages"][0]["content"].is_string()) {
            assert_eq!(tokenizer.encode(chat["prompt"].as_str().unwrap()).unwrap(), ids(&chat["prompt_ids"]), "{name}");
            assert_eq!(tokenizer.decode(&ids(&chat["output_ids"])).unwrap(), chat["text"], "{name}");
        }
    }
}

#[test]
fn vocab_and_merges_without_tokenizer_json_give_the_same_ids() {
    for case in cases("tokenizers.json").iter().filter(|case| case["base"] == "vocab") {
        check(case);
    }
}

#[test]
fn tokenizer_json_and_its_settings_combine_as_upstream() {
    for case in cases("tokenizers.json").iter().filter(|case| case["base"] != "vocab") {
        check(case);
    }
}

#[test]
fn prompt_that_writes_its_own_bos_has_one_not_two() {
    let tokenizer = Tokenizer::new(&checkpoint("llama3-bf16")).unwrap();
    let chat = &expected("llama3-bf16", "chats")[0];
    let prompt = chat["prompt"].as_str().unwrap();
    let prompt_ids = ids(&chat["prompt_ids"]);
    let without_bos = prompt.strip_prefix("<|begin_of_text|>").unwrap();
    assert_eq!(tokenizer.encode(prompt).unwrap(), prompt_ids);
    assert_eq!(tokenizer.encode_raw_prompt(prompt).unwrap(), prompt_ids);
    assert_eq!(tokenizer.encode_raw_prompt(without_bos).unwrap(), prompt_ids);
}

#[test]
fn end_token_named_only_in_the_special_tokens_map_is_found() {
    let files = json!({
        "tokenizer_config.json": {"added_tokens_decoder": {}},
        "special_tokens_map.json": {"eos_token": {"content": "<|im_end|>"}},
    });
    let tokenizer = Tokenizer::new(&folder(&json!({"base": "qwen2-awq", "files": files}))).unwrap();
    assert_eq!(tokenizer.end_token(), Some(TokenId(482)));
}

#[test]
fn unusable_folders_are_refused_with_file_and_cause() {
    let patched = |patch| json!({"base": "pieces", "patch": patch});
    let model = |vocab, merges| patched(json!({"model": {"vocab": vocab, "merges": merges}}));
    let class = |name| json!({"base": "vocab", "files": {"tokenizer_config.json": {"tokenizer_class": name}}});
    let mut bad_merges = class("Qwen2Tokenizer");
    bad_merges["files"]["merges.txt"] = "#version: 0.2\na\n".into();
    let table = [
        (json!({}), "model: has no tokenizer.json"),
        (json!({"base": "vocab"}), "no `tokenizer_class`"),
        (class("BartTokenizer"), "`BartTokenizer`"),
        (bad_merges, "merges.txt: line 2"),
        (json!({"files": {"tokenizer.json": "{\"decoder\": {\"ty"}}), "tokenizer.json: cannot be read"),
        (
            json!({"base": "pieces", "files": {"tokenizer_config.json": {"eos_token": 2}}}),
            "tokenizer_config.json: has 2",
        ),
        (model(json!({"a": 0, "b": 1}), json!(["a b"])), "tokenizer.json: is damaged: merging `a` and `b`"),
        (model(json!({"a": u32::MAX}), json!([])), "token id 4294967295"),
        (patched(json!({"model": {"type": "Unigram", "vocab": [["a", 0.0]]}})), "a `Unigram` model"),
        (patched(json!({"normalizer": {"type": "Precompiled"}})), "a `Precompiled` normalizer"),
        (patched(json!({"decoder": {"type": "WordPiece"}})), "WordPiece"),
        (patched(json!({"post_processor": {"type": "TemplateProcessing", "single": []}})), "TemplateProcessing"),
    ];
    for (case, cause) in table {
        let error = Tokenizer::new(&folder(&case)).err().expect(cause).to_string();
        assert!(error.contains(cause), "{error}");
    }
}

/// The JSON pointer of every value inside `value`.
fn pointers(value: &Value, prefix: &str) -> Vec<String> {
    let fields = value.as_object().into_iter().flatten().map(|(key, inner)| (key.replace('/', "~1"), inner));
    let items = value.as_array().into_iter().flatten().enumerate().map(|(index, inner)| (index.to_string(), inner));
    let inner = fields.chain(items).flat_map(|(key, inner)| pointers(inner, &format!("{prefix}/{key}")));
    inner.chain([prefix.to_owned()]).collect()
}

#[test]
fn no_damaged_field_causes_a_panic() {
    let mut file = tokenizer_json("pieces");
    file["model"]["vocab"] = json!({"<unk>": 0, "▁": 1, "a": 2, "▁a": 3, "<0x0A>": 4});
    file["model"]["merges"] = json!([["▁", "a"]]);
    file["pre_tokenizer"] = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"});
    file["post_processor"] = tokenizer_json("llama3-bf16")["post_processor"].take();
    file["post_processor"]["special_tokens"]["<|begin_of_text|>"]["ids"] = json!([0]);
    let run = |file: &Value| {
        let tokenizer = Tokenizer::new(&folder(&json!({"files": {"tokenizer.json": file}})))?;
        tokenizer.decode(&tokenizer.encode_raw_prompt("a <s> é\n a")?)
    };
    run(&file).unwrap();
    for pointer in pointers(&file, "") {
        for damage in [json!(null), json!(""), json!("é"), json!(u32::MAX), json!([]), json!({}), json!(true)] {
            let mut damaged = file.clone();
            *damaged.pointer_mut(&pointer).unwrap() = damage.clone();
            assert!(std::panic::catch_unwind(|| run(&damaged)).is_ok(), "{pointer} = {damage}");
        }
    }
}

#[test]
fn no_damaged_sentencepiece_or_tiktoken_file_causes_a_panic() {
    let mut random = Random::new(5);
    for (name, file) in [("internlm2-awq", "tokenizer.model"), ("qwen1-bf16", "qwen.tiktoken")] {
        let intact = std::fs::read(checkpoints().join(name).join(file)).unwrap();
        let mut opened = 0;
        for round in 0..150 {
            let mut bytes = intact.clone();
            let mut documents = checkpoint(name);
            for _ in 0..1 + round % 2 {
                bytes[random.below(intact.len())] =
                    [random.bits() as u8, intact[random.below(intact.len())]][random.below(2)];
            }
            bytes.truncate(if round % 5 == 0 { random.below(intact.len()) } else { intact.len() });
            if let Ok(tokenizer) = documents.insert(file, bytes).and_then(|()| Tokenizer::new(&documents)) {
                tokenizer.encode("Hello, 世界\n 12").and_then(|ids| tokenizer.decode(&ids)).ok();
                opened += 1;
            }
        }
        assert!((1..150).contains(&opened), "{file}: {opened}");
    }
}
