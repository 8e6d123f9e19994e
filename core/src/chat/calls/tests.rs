use std::sync::Arc;

use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};

use super::{CallParser, CallRules, SYNTAXES, Syntax};
use crate::chat::delta::Delta;
use crate::chat::tools::{Tool, ToolCall};
use crate::random::Random;

fn syntax(name: &str) -> &'static Syntax {
    SYNTAXES.iter().rfind(|syntax| syntax.names.contains(&name)).unwrap()
}

fn object(value: Value) -> Map<String, Value> {
    serde_json::from_value(value).unwrap()
}

/// The deltas of a text that comes in these pieces, joined, and without the random ids.
fn parse<'a>(syntax: &'static Syntax, pieces: impl IntoIterator<Item = &'a str>) -> Vec<Delta> {
    let properties = json!({
        "s": { "type": "string" },
        "n": { "type": "number" },
        "b": { "type": "boolean" },
        "maybe": { "anyOf": [{ "type": "string" }, { "type": "null" }] },
        "o": { "$ref": "#/$defs/O" },
        "loop": { "$ref": "#/properties/loop" },
    });
    let schema = object(json!({ "properties": properties, "$defs": { "O": { "type": ["object", "array"] } } }));
    let rules = CallRules { syntax, tools: vec![Tool::new("f", "", schema)], is_restricted: false };
    let mut parser = CallParser::new(Arc::new(rules));
    let mut deltas = Vec::new();
    for piece in pieces {
        parser.push(piece, false, &mut deltas);
    }
    parser.push("", true, &mut deltas);
    for delta in &mut deltas {
        match delta {
            Delta::CallStart { id, .. } => id.clear(),
            Delta::Call(call) => call.id.clear(),
            _ => {}
        }
    }
    deltas
}

/// The text as it is, with each call as `«name arguments»` and each broken one marked.
fn summary(deltas: &[Delta]) -> String {
    String::from_iter(deltas.iter().map(|delta| match delta {
        Delta::Text(text) => text.clone(),
        Delta::Call(call) => format!("«{} {}»", call.name, call.arguments),
        Delta::CallBroken => "✗".into(),
        _ => String::new(),
    }))
}

fn cut<'a>(mut text: &'a str, random: &mut Random) -> Vec<&'a str> {
    let mut pieces = Vec::new();
    while !text.is_empty() {
        let (piece, rest) = text.split_at(text.ceil_char_boundary(random.below(9)));
        pieces.push(piece);
        text = rest;
    }
    pieces
}

/// A syntax, what a model writes, and its [`summary`], which is empty if that is the text itself.
const REPLIES: &[(&str, &str, &str)] = &[
    ("hermes", " a < b <tool_ca \n", ""),
    ("hermes", "So:\n<tool_call>\n{\"name\": \"f\"}\n</tool_call>\n", "So:«f {}»"),
    ("hermes", r#"<tool_call>{"name":"f","arguments":{"a":1e400}}"#, r#"«f {"a":1e400}»"#),
    (
        "hermes",
        r#"<tool_call>{"name":"f","arguments":{"a":"</tool_call>"}}</tool_call>"#,
        r#"«f {"a":"</tool_call>"}»"#,
    ),
    ("hermes", r#"<tool_call>{"name":"f","arguments":"{\"a\":1}"}</tool_call>"#, r#"«f {"a":1}»"#),
    ("hermes", r#"<tool_call>{"name": "f", "parameters": {"a": 1}}</tool_call> Done."#, r#"«f {"a": 1}»Done."#),
    ("hermes", r#"<tool_call>{"arguments": {"a": 1}, "name": "made_up"}</tool_call>"#, r#"«made_up {"a": 1}»"#),
    ("hermes", "<tool_call>{\"name\": \"f\", \"arguments\": {\"a\": 1}\n</tool_call>", r#"«f {"a": 1}»"#),
    (
        "hermes",
        r#"<tool_call>{'name': 'f', 'arguments': {'a': [True, None,], 'b': 'it\'s "x"'}}"#,
        r#"«f {"a": [true, null], "b": "it's \"x\""}»"#,
    ),
    (
        "hermes",
        "<tool_call>{\"name\": \"f\", \"arguments\": {\"a\": \"\\d\n\\u00e9\\user\"}}",
        r#"«f {"a": "\\d\n\u00e9\\user"}»"#,
    ),
    (
        "hermes",
        "<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>",
        r#"«f {"n": 1}»"#,
    ),
    ("hermes", r#"<tool_call>{"name": "f", "arguments": ["Rome"]}</tool_call>"#, ""),
    ("hermes", r#"<tool_call>{"name": "f", "city": "Rome"}</tool_call>"#, ""),
    ("hermes", "Use <tool_call>oops</tool_call> tags", ""),
    ("hermes", r#"<tool_call>{"name":"f","argu"#, ""),
    ("hermes", r#"{"name": "f", "arguments": {}}"#, ""),
    ("hermes", r#"<tool_call>{"name":"f","arguments":{"a": "Ro"#, r#"✗<tool_call>{"name":"f","arguments":{"a": "Ro"#),
    (
        "hermes",
        r#"<tool_call>{"name":"f","arguments":{"a": 01}}<tool_call>{"name":"f"}"#,
        r#"✗<tool_call>{"name":"f","arguments":{"a": 01}}«f {}»"#,
    ),
    ("qwen3_xml", "<tool_call>\n<function=f>\n</function>\n</tool_call>", "«f {}»"),
    (
        "qwen3_xml",
        "Hm.\n\n<function=f>\n<parameter=s>\n42\n</parameter>\n<parameter=n>\n42\n</parameter>\n</function>",
        r#"Hm.«f {"s": "42", "n": 42}»"#,
    ),
    (
        "qwen3_xml",
        "<function=f><parameter=s>\n\n a < b\n</parameter> c\n\n</parameter></function>",
        r#"«f {"s": "\n a < b\n</parameter> c\n"}»"#,
    ),
    (
        "qwen3_xml",
        "<function=f>\n<parameter=b>\nTrue\n<parameter=maybe>\nNone\n</function>",
        r#"«f {"b": true, "maybe": null}»"#,
    ),
    (
        "qwen3_xml",
        "<function=f><parameter=maybe>7</parameter><parameter=o>{'a': 1}</parameter></function>",
        r#"«f {"maybe": "7", "o": {"a": 1}}»"#,
    ),
    (
        "qwen3_xml",
        "<function=f><parameter=n>many</parameter><parameter=loop>[1]</parameter></tool_call>",
        r#"«f {"n": "many", "loop": [1]}»"#,
    ),
    ("qwen3_xml", "<function=f><parameter=s>cut", "✗<function=f><parameter=s>cut"),
    ("llama3", r#"{"name": "f", "parameters": {"a": 1}}; {"name": "f", "parameters": {}}"#, r#"«f {"a": 1}»«f {}»"#),
    ("llama3", r#"<|python_tag|>{"type": "function", "name": "g", "parameters": {}}"#, "«g {}»"),
    ("llama3", r#"{"name": "Ada", "parameters": {}}"#, ""),
    ("llama3", r#"[1] {"name": "f", "parameters": {}}"#, ""),
    ("llama3", r#" {"age": 3, "name": "f"}"#, ""),
    (
        "mistral",
        r#"[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "a"}, {"name": "g", "arguments": {}}]"#,
        "«f {}»«g {}»",
    ),
    ("mistral", r#"Hm[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]g[CALL_ID]abcdefghi[ARGS]{}"#, r#"Hm«f {"a": 1}»«g {}»"#),
    ("internlm", "Hm.<|action_start|><|plugin|>\n{\"name\": \"f\", \"parameters\": {}}<|action_end|>\n", "Hm.«f {}»"),
    ("granite", r#"<|tool_call|>[{"name": "f", "arguments": {}}, {"name": "g", "arguments": {}}]"#, "«f {}»«g {}»"),
    ("granite", r#"<tool_call>[{"arguments": {"a": 1}, "name": "f"}]"#, r#"«f {"a": 1}»"#),
    ("phi4_mini_json", r#"<|tool_call|>[{"name": "f", "arguments": {}}]<|/tool_call|>"#, "«f {}»"),
    ("phi4_mini_json", r#"functools[{"name": "f", "arguments": {}}]"#, "«f {}»"),
    ("phi4_mini_json", r#"[{"name": "f", "arguments": {}}]"#, "«f {}»"),
    ("phi4_mini_json", "import functools\nx = {}", ""),
];

#[test]
fn what_models_write_is_read_as_they_meant_it() {
    for &(name, text, expected) in REPLIES {
        let expected = if expected.is_empty() { text } else { expected };
        assert_eq!(summary(&parse(syntax(name), [text])), expected, "{name}: {text}");
    }
}

#[test]
fn calls_of_every_syntax_come_back_the_same_however_they_are_cut() {
    let words =
        ["a", " ", "\n", "é🙂", "\"", "'", "\\", "{", "]", "42", "null", "<tool_call>", "</tool_call>", "\u{1}", ", "];
    for (seed, syntax) in (0..3000).zip(SYNTAXES.iter().cycle()) {
        let mut random = Random::new(seed);
        let calls = Vec::from_iter((0..1 + random.below(3)).map(|_| {
            let text = String::from_iter((0..random.below(8)).map(|_| words[random.below(words.len())]));
            let mut arguments = object(json!({ "s": text, "n": -1.5, "b": false, "o": [{ "k": text }, null] }));
            arguments.retain(|_, _| random.below(4) > 0);
            arguments
        }));
        let text = syntax.write(calls.iter().map(|arguments| ("f", arguments.clone())));
        let deltas = parse(syntax, cut(&text, &mut random));
        assert_eq!(deltas, parse(syntax, [&text[..]]), "{text}");
        assert_eq!(deltas.len(), 3 * calls.len(), "{text}");
        for (told, arguments) in deltas.chunks(3).zip(&calls) {
            let [Delta::CallStart { name, .. }, Delta::CallArguments(streamed), Delta::Call(call)] = told else {
                panic!("{text}: {told:?}")
            };
            assert_eq!((name, streamed), (&call.name, &call.arguments));
            assert_eq!(&serde_json::from_str::<Map<_, _>>(streamed).unwrap(), arguments, "{text}");
        }
    }
}

#[test]
fn damaged_replies_lose_no_text_give_only_objects_and_do_not_depend_on_cuts() {
    for (seed, &(name, whole, _)) in (0..20_000).zip(REPLIES.iter().cycle()) {
        let mut random = Random::new(seed);
        let (_, other, _) = REPLIES[random.below(REPLIES.len())];
        let mut place = |text: &str| text.ceil_char_boundary(random.below(text.len() + 1));
        let text = [&whole[..place(whole)], &other[place(other)..]].concat();
        let deltas = parse(syntax(name), [&text[..]]);
        assert_eq!(parse(syntax(name), cut(&text, &mut random)), deltas, "{name}: {text}");
        let mut calls = 0;
        for delta in &deltas {
            if let Delta::Call(ToolCall { arguments, .. }) = delta {
                calls += 1;
                assert!(arguments.starts_with('{') && serde_json::from_str::<IgnoredAny>(arguments).is_ok(), "{text}");
            }
        }
        assert!(calls > 0 || summary(&deltas).replace('✗', "") == text, "{name}: {text}");
    }
}

#[test]
fn a_string_argument_is_passed_on_before_it_ends() {
    for (name, start) in
        [("hermes", r#"<tool_call>{"name": "f", "arguments": {"s": "Ro"#), ("qwen3_xml", "<function=f><parameter=s>Ro")]
    {
        assert_eq!(parse(syntax(name), [start])[1], Delta::CallArguments(r#"{"s": "Ro"#.into()));
    }
}
