//! Streamed decoding and stop strings.

use std::sync::Arc;

use halfbyte_core::TokenId;
use halfbyte_core::text::{TextOffsets, TextStream, Tokenizer};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::json;

use crate::folders::{folder, tokenizer_json};

/// A byte-level tokenizer and a SentencePiece-style one.
const BASES: [&str; 2] = ["qwen2-awq", "pieces"];

fn tokenizer(base: &str) -> Arc<Tokenizer> {
    Arc::new(Tokenizer::new(&folder(&json!({"base": base}))).unwrap())
}

/// What each push returned, then what `finish` did, and whether a stop string matched.
fn stream(tokenizer: &Arc<Tokenizer>, tokens: &[TokenId], stops: &[impl ToString]) -> (Vec<String>, bool) {
    let mut stream = TextStream::new(tokenizer.clone(), &stops.iter().map(ToString::to_string).collect::<Vec<_>>());
    let mut pieces: Vec<_> = tokens.iter().map(|&token| stream.push(token).unwrap()).collect();
    pieces.push(stream.finish().unwrap());
    (pieces, stream.stopped())
}

fn for_all<S: Strategy>(inputs: S, property: impl Fn(S::Value)) {
    let config = Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() };
    let outcome = TestRunner::new(config).run(&inputs, |input| {
        property(input);
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn character_split_over_tokens_streams_whole() {
    for base in BASES {
        let tokenizer = tokenizer(base);
        let (pieces, _) = stream(&tokenizer, &tokenizer.encode("你🌍").unwrap(), &[""]);
        assert!(pieces.len() > 7);
        assert_eq!(pieces.iter().filter(|piece| !piece.is_empty()).collect::<Vec<_>>(), ["你", "🌍"]);
    }
}

#[test]
fn unfinished_character_is_replaced_at_the_end_and_spares_the_one_before() {
    for (base, end) in [("qwen2-awq", "\u{FFFD}"), ("pieces", "\u{FFFD}\u{FFFD}\u{FFFD}")] {
        let tokenizer = tokenizer(base);
        let tokens = tokenizer.encode("你🌍").unwrap();
        let (pieces, _) = stream(&tokenizer, &tokens[..tokens.len() - 1], &[""]);
        assert_eq!(pieces.last().unwrap(), end);
        assert_eq!(pieces.concat(), format!("你{end}"));
    }
}

#[test]
fn stop_string_spanning_tokens_or_inside_one_is_never_streamed() {
    let table: [(&str, &[&str], &str, bool); 8] = [
        ("one\n\ntwo", &["\n\n"], "one", true),
        ("The capital of France", &["l of F"], "The capita", true),
        ("The capital of France", &["pit"], "The ca", true),
        ("a你🌍b", &["🌍"], "a你", true),
        ("xxxy", &["xxy"], "x", true),
        ("wxyz", &["xy", "wxyz"], "", true),
        ("wxy", &["xy", "wxyz"], "w", true),
        ("one\n", &["", "\n\n"], "one\n", false),
    ];
    for tokenizer in BASES.map(tokenizer) {
        for (text, stops, shown, stopped) in table {
            let (pieces, matched) = stream(&tokenizer, &tokenizer.encode(text).unwrap(), stops);
            assert_eq!((pieces.concat().as_str(), matched), (shown, stopped), "{text:?} with {stops:?}");
        }
    }
}

#[test]
fn text_is_held_no_longer_than_needed() {
    let tokenizer = tokenizer("qwen2-awq");
    let mut stream = TextStream::new(tokenizer.clone(), &["12".into()]);
    let steps = [("0", "0", false), ("1", "", false), ("3", "13", false), ("1", "", false), ("2", "", true)];
    for (digit, shown, stopped) in steps {
        assert_eq!(stream.push(tokenizer.encode(digit).unwrap()[0]).unwrap(), shown);
        assert_eq!(stream.stopped(), stopped);
    }
}

#[test]
fn long_run_of_invalid_bytes_is_not_held_back() {
    for tokenizer in BASES.map(tokenizer) {
        let last_byte = *tokenizer.encode("🌍").unwrap().last().unwrap();
        let (pieces, _) = stream(&tokenizer, &[last_byte; 20_000], &["\n\n"]);
        assert!(pieces[..20_000].iter().all(|piece| piece == "\u{FFFD}"));
    }
}

#[test]
fn any_ids_stream_to_what_the_tokenizers_crate_decodes() {
    for base in BASES {
        let ours = tokenizer(base);
        let theirs: tokenizers::Tokenizer = tokenizer_json(base).to_string().parse().unwrap();
        let beyond = ours.vocabulary() as u32 + 5;
        for_all(vec(prop_oneof![0..beyond, 256..beyond], 0..12), |ids| {
            let tokens: Vec<_> = ids.iter().copied().map(TokenId).collect();
            let text = stream(&ours, &tokens, &[""]).0.concat();
            assert_eq!(text, ours.decode(&tokens).unwrap());
            // With byte fallback, the crate also replaces the valid neighbours of an invalid byte.
            if base != "pieces" || !text.contains('\u{FFFD}') {
                assert_eq!(text, theirs.decode(&ids, true).unwrap());
            }
        });
    }
}

#[test]
fn stream_is_the_text_cut_before_the_earliest_stop_string() {
    let text =
        |parts| vec(select(&["a", "the", " ", "\n", "é", "🌍", "\u{FFFD}"][..]), parts).prop_map(|all| all.concat());
    for tokenizer in BASES.map(tokenizer) {
        for_all((text(0..24), vec(text(0..4), 0..4)), |(text, stops)| {
            let cut = stops.iter().filter(|stop| !stop.is_empty()).filter_map(|stop| text.find(stop)).min();
            let (pieces, stopped) = stream(&tokenizer, &tokenizer.encode(&text).unwrap(), &stops);
            assert_eq!(pieces.concat(), text[..cut.unwrap_or(text.len())]);
            assert_eq!(stopped, cut.is_some());
        });
    }
}

#[test]
fn completion_continues_its_prompt_wherever_the_ids_are_cut() {
    let metaspace = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"});
    for (base, decoder) in [("qwen2-awq", None), ("pieces", None), ("pieces", Some(metaspace))] {
        let mut file = tokenizer_json(base);
        file["decoder"] = decoder.unwrap_or(file["decoder"].take());
        let ours = Arc::new(Tokenizer::new(&folder(&json!({"files": {"tokenizer.json": file}}))).unwrap());
        let theirs: tokenizers::Tokenizer = file.to_string().parse().unwrap();
        let parts = ["the", " the", " a", " ", "é", "你", "🌍", "<s>", "<|im_end|>"];
        for_all(vec(select(parts.to_vec()), 0..8), |parts| {
            let tokens = ours.encode(&parts.concat()).unwrap();
            let whole = theirs.decode(&Vec::from_iter(tokens.iter().map(|token| token.0)), true).unwrap();
            for cut in 0..=tokens.len() {
                let (prompt, completion) = tokens.split_at(cut);
                let mut stream = TextStream::new(ours.clone(), &[]);
                stream.continue_from(prompt);
                let mut text = ours.decode_prompt(prompt);
                text.extend(completion.iter().map(|&token| stream.push(token).unwrap()));
                assert_eq!(text + &stream.finish().unwrap(), whole, "cut at {cut}");
            }
        });
    }
}

#[test]
fn offsets_in_an_echoed_text_are_those_of_the_tokenizers_crate() {
    let ours = tokenizer("pieces");
    let theirs: tokenizers::Tokenizer = tokenizer_json("pieces").to_string().parse().unwrap();
    for text in ["the end", "hall, é a", "the</s>hall a", "<s>the the"] {
        let encoding = theirs.encode_char_offsets(text, false).unwrap();
        // The BOS that a raw prompt gets is not in its text.
        let tokens = Vec::from_iter([&[1], encoding.get_ids()].concat().into_iter().map(TokenId));
        let skipped = usize::from(text.starts_with("<s>"));
        let tokens = &tokens[skipped..];
        let mut offsets = TextOffsets::new(&ours, tokens, Some(text), false);
        let found = Vec::from_iter(tokens.iter().map(|&token| offsets.next(&ours, token)));
        let starts = [0].into_iter().chain(encoding.get_offsets().iter().map(|(start, _)| *start));
        assert_eq!(found, Vec::from_iter(starts.skip(skipped)), "{text}");
        assert_eq!(offsets.next(&ours, tokens[1]), text.chars().count());
    }
}
