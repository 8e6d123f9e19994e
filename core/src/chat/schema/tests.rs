//! Schemas through llguidance itself. tests/server/test_schemas.py holds `cases.json` against Python's `jsonschema`.

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::ApproximateTokEnv;
use llguidance::{ParserFactory, TokenParser};
use serde_json::{Map, Value, json};

use super::{Budget, Schema};
use crate::random::Random;

fn schema(keywords: &Value, strict: bool) -> Schema {
    Schema { keywords: keywords.as_object().unwrap().clone(), strict }
}

fn grammar(keywords: &Value, strict: bool) -> Result<TokenParser, String> {
    let rule = schema(keywords, strict).rule(&mut Budget::default())?;
    let mut factory = ParserFactory::new(&ApproximateTokEnv::single_byte_env(), Default::default(), &[]).unwrap();
    let parser = factory.quiet().create_parser(TopLevelGrammar::from_lark(format!("start: {rule}")));
    let mut parser = parser.map_err(|fault| fault.to_string())?;
    parser.start_without_prompt();
    Ok(parser)
}

fn takes(grammar: &TokenParser, value: &Value) -> bool {
    let mut parser = grammar.clone();
    let bytes = Vec::from_iter(value.to_string().bytes().map(u32::from));
    parser.validate_tokens_raw(&bytes).unwrap() == bytes.len()
        && bytes.iter().all(|&byte| parser.consume_token(byte).is_ok())
        && parser.is_accepting()
}

fn check(keywords: &Value, value: &Value) -> Result<(), String> {
    schema(keywords, true).validator(&mut Budget::default())?.check(&value.to_string())
}

/// Each definition wraps a reference to the next, and the last is `null`.
fn chain(length: usize, wrap: impl Fn(Value) -> Value) -> Value {
    let links = (0..length).map(|at| (at.to_string(), wrap(json!({ "$ref": format!("#/$defs/{}", at + 1) }))));
    let definitions = Map::from_iter(links.chain([(length.to_string(), json!({ "type": "null" }))]));
    json!({ "$ref": "#/$defs/0", "$defs": definitions })
}

#[test]
fn an_invalid_value_is_stopped_by_the_grammar_or_else_caught_at_the_end() {
    let cases: Vec<Value> = serde_json::from_str(include_str!("cases.json")).unwrap();
    for (case, strict) in cases.iter().flat_map(|case| [(case, true), (case, false)]) {
        let grammar = grammar(&case["schema"], strict).unwrap_or_else(|fault| panic!("{}: {fault}", case["name"]));
        let kinds = [("valid", (true, true)), ("invalid", (false, false)), ("caught_at_the_end", (true, false))];
        for (kind, expected) in kinds {
            for value in case[kind].as_array().into_iter().flatten() {
                let outcome = (takes(&grammar, value), check(&case["schema"], value).is_ok());
                assert_eq!(outcome, expected, "{}: {value}", case["name"]);
            }
        }
    }
}

/// Its objects have only the property `a`, so that no value has them in the wrong order.
fn random_schema(random: &mut Random, depth: usize) -> Value {
    let small = random.below(3);
    let choice = random.below(if depth == 0 { 9 } else { 18 });
    let mut inner = || random_schema(random, depth - 1);
    match choice {
        0 => json!({ "type": (["integer", "string", "object"][small]) }),
        1 => json!({ "type": &["null", "array", "boolean", "number"][small..] }),
        2 => json!({ "enum": &[json!(true), json!("a"), json!(1), json!(null)][small..] }),
        3 => json!({ "minimum": small }),
        4 => json!({ "exclusiveMaximum": small }),
        5 => json!({ "maxLength": small }),
        6 => json!({ "minItems": small }),
        7 | 8 => json!({ "required": ["a"] }),
        9 | 10 => json!({ "properties": { "a": inner() } }),
        11 => json!({ "prefixItems": [inner()] }),
        12 => json!({ "allOf": [inner(), inner()] }),
        13 => json!({ "anyOf": [inner(), inner()] }),
        14 | 15 => json!({ "oneOf": [inner(), inner()] }),
        16 => json!({ "not": inner() }),
        _ => json!({ "if": inner(), "then": inner(), "else": inner() }),
    }
}

#[test]
fn the_grammar_of_any_combination_of_exact_keywords_takes_just_the_valid_values() {
    let scalars = json!([null, true, false, -1, 0, 1, 2, "", "a", "ab", "abc", [], {}]);
    let wrapped = |value: &Value| [value.clone(), json!([value]), json!([value, 0]), json!({ "a": value })];
    let values = Vec::from_iter(scalars.as_array().unwrap().iter().flat_map(wrapped));
    let mut random = Random::new(0);
    let mut inexact = Vec::new();
    for _ in 0..300 {
        let keywords = json!({ "oneOf": [random_schema(&mut random, 2), random_schema(&mut random, 1)] });
        let validator = schema(&keywords, true).validator(&mut Budget::default()).unwrap();
        let grammar = grammar(&keywords, true);
        for value in &values {
            let is_taken = grammar.as_ref().is_ok_and(|grammar| takes(grammar, value));
            let is_valid = validator.check(&value.to_string()).is_ok();
            assert!(is_taken || !is_valid, "{keywords} forbids {value}");
            inexact.extend((is_taken && !is_valid).then(|| keywords.to_string()));
        }
    }
    // No keyword of llguidance's says that a number is not an integer.
    inexact.retain(|keywords| !keywords.contains("integer"));
    assert_eq!(inexact.first(), None);
}

#[test]
fn a_keyword_that_makes_no_sense_is_refused_only_in_a_strict_schema() {
    let cases = [
        (json!({ "type": "float" }), "`type` at #/properties/a must be null, boolean"),
        (json!({ "required": true }), "`required` at #/properties/a must be a list of property names"),
        (json!({ "minLength": -1 }), "must be a whole number"),
        (json!({ "multipleOf": 0 }), "must be above 0"),
        (json!({ "items": 3 }), "must have an object or a boolean"),
        (json!({ "pattern": "(" }), "is not a regular expression"),
        (json!({ "pattern": r"(a)\1" }), "back-reference"),
        (json!({ "pattern": r"\p{L}".repeat(1000) }), "past their limit"),
        (json!({ "$ref": "other.json" }), "nothing is fetched"),
        (json!({ "type": "integer", "minimum": 2, "maximum": 1 }), "no value can meet it"),
    ];
    for (property, expected) in cases {
        let keywords = json!({ "type": "object", "properties": { "a": property }, "required": ["a"] });
        let fault = grammar(&keywords, true).err().unwrap();
        assert!(fault.contains(expected), "{fault}");
        assert!(takes(&grammar(&keywords, false).unwrap(), &json!({ "a": "aa" })), "{keywords}");
    }
}

#[test]
fn a_failed_check_says_where_and_why() {
    let keywords = json!({ "properties": { "rows": { "items": { "uniqueItems": true } } } });
    let fault = check(&keywords, &json!({ "rows": [[1], [2, 2]] })).unwrap_err();
    assert_eq!(fault, "the value at /rows/1 repeats an item, against `uniqueItems`");
}

#[test]
fn checks_that_would_take_years_or_all_the_stack_are_stopped() {
    let cases = [
        (chain(60, |link| json!({ "anyOf": [link, link] })), json!(1)),
        (chain(1500, |link| json!({ "anyOf": [link, false], "unevaluatedItems": false })), json!([1])),
        (json!({ "$ref": "#" }), json!(1)),
        (json!({ "not": { "not": { "$ref": "#" }, "type": "integer" } }), json!(1)),
        (json!({ "pattern": "(?=.*b)" }), json!("a".repeat(10_000))),
    ];
    for (keywords, value) in cases {
        assert!(check(&keywords, &value).unwrap_err().contains("too many steps"));
        grammar(&keywords, false).unwrap();
    }
}

#[test]
fn checks_that_only_look_costly_are_done() {
    let node = |tag| json!({ "prefixItems": [{ "$ref": "#" }, { "const": tag }] });
    let nested = (0..100).fold(json!(null), |inner, _| json!([inner, 2]));
    check(&json!({ "anyOf": [node(1), node(2)] }), &nested).unwrap();
    check(&chain(4990, |link| link), &json!(null)).unwrap();
    let fault = check(&json!({ "pattern": "^(a+)+$" }), &json!("a".repeat(10_000) + "b")).unwrap_err();
    assert!(fault.contains("does not match"), "{fault}");
}

#[test]
fn the_schemas_of_a_request_share_one_budget() {
    let costly = schema(&chain(60, |link| json!({ "anyOf": [link, link] })), false);
    let mut budget = Budget::default();
    let fault = (0..128).find_map(|_| costly.rule(&mut budget).err()).unwrap();
    assert!(fault.contains("too much work together"), "{fault}");
}
