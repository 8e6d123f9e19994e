//! Rewrites other tools' words for what we have under another name.

use std::ffi::OsString;

use clap::{Arg, Command};
use serde_json::{Value, json};

const COMMANDS: [(&[&str], &str); 4] = [
    (&["serve", "api_server"], "serve"),
    (&["lite", "auto_awq"], "quantize"),
    (&["run-batch"], "batch"),
    (&["show"], "inspect"),
];

/// Their flag and ours. Here and below, a row counts only for a command that has our flag, and a switch stays one.
const NAMES: &[(&str, &str)] = &[
    ("-tp", "tp"),
    ("--tensor-parallel-size", "tp"),
    ("--tensor-parallel", "tp"),
    ("--api-key", "api-keys"),
    ("--max-num-seqs", "max-batch-size"),
    ("--max-num-batched-tokens", "max-prefill-token-num"),
    ("--enforce-eager", "eager-mode"),
    ("--shutdown-timeout", "drain-timeout"),
    ("--lora-modules", "adapters"),
    ("--input-file", "input"),
    ("--output-file", "output"),
    ("--verbose", "stats"),
    ("-dp", "data-parallel-size"),
    ("-pp", "pipeline-parallel-size"),
    ("-ep", "enable-expert-parallel"),
    ("-cc", "compilation-config"),
    ("-ac", "attention-config"),
    ("-sc", "speculative-config"),
];

/// Gives our values for their value, or `None` to leave their flag to the tables.
type Convert = fn(&str) -> Option<Vec<String>>;

const VALUES: &[(&str, &str, Convert)] = &[
    ("--max-model-len", "session-len", |length| one(token_count(length)?)),
    ("--quantization", "model-format", model_format),
    ("--kv-cache-dtype", "kv-cache", |name| one(["auto", "float16", "bfloat16"].contains(&name).then_some("f16")?)),
    ("--rope-scaling", "hf-overrides", |scaling| one(json!({ "rope_scaling": json_or_text(scaling) }))),
    ("--rope-theta", "hf-overrides", |theta| one(json!({ "rope_theta": json_or_text(theta) }))),
    ("--mm-processor-kwargs", "max-dynamic-patch", |settings| only_setting(settings, "max_dynamic_patch")),
    ("--mm-processor-kwargs", "max-pixels", |settings| only_setting(settings, "max_pixels")),
    ("--allowed-origins", "allow-origins", |origins| serde_json::from_str(origins).ok()),
];

/// The command line in the words that `parser` knows.
pub fn respell(parser: &Command, mut words: Vec<OsString>) -> Vec<OsString> {
    for (theirs, ours) in COMMANDS {
        if words.get(1..=theirs.len()).is_some_and(|given| given == theirs) {
            words.splice(1..=theirs.len(), [ours.into()]);
        }
    }
    let Some(command) = words.get(1).and_then(|name| parser.find_subcommand(name)) else { return words };
    if find_flag(command, "--served-model-name").is_some() {
        put_model_first(&mut words);
    }
    let mut at = 2;
    while let Some(word) = words.get(at).filter(|word| *word != "--") {
        let word = word.to_str().unwrap_or_default();
        let next = words.get(at + 1).and_then(|next| next.to_str());
        if let Some((replaced, ours)) = translate(command, word, next) {
            let count = ours.len();
            words.splice(at..at + replaced, ours.into_iter().map(OsString::from));
            at += count;
        } else {
            // The value of `--stop` or `--system` is text, even if it looks like a flag.
            let takes_text = find_flag(command, word).is_some_and(Arg::is_allow_hyphen_values_set);
            at += 1 + usize::from(takes_text);
        }
    }
    words
}

/// vLLM also takes the model as `--model`. Left in its place, it could join the list of the flag before it.
fn put_model_first(words: &mut Vec<OsString>) {
    if let Some(at) = words.iter().position(|word| word == "--model").filter(|at| at + 1 < words.len()) {
        words.remove(at);
        words[2..=at].rotate_right(1);
    } else if let Some((at, model)) =
        words.iter().enumerate().find_map(|(at, word)| Some((at, word.to_str()?.strip_prefix("--model=")?)))
    {
        words[at] = model.into();
        words[2..=at].rotate_right(1);
    }
}

/// For a flag of theirs: how many words it takes up, and ours in their place.
fn translate(command: &Command, word: &str, next: Option<&str>) -> Option<(usize, Vec<String>)> {
    let (flag, attached) = word.split_once('=').map_or((word, None), |(flag, value)| (flag, Some(value)));
    let (flag, keys) = flag.split_once('.').map_or((flag, None), |(flag, keys)| (flag, Some(keys)));
    let flag = flag.replace('_', "-");
    let has = |name: &str| find_flag(command, &format!("--{name}")).is_some();
    let with_value = if attached.is_some() { 1 } else { 2 };
    // In vLLM, `--flag.a.b 1` is `--flag '{"a": {"b": 1}}'`.
    let value = attached.or(next).map(|value| match keys {
        Some(keys) => keys.rsplit('.').fold(json_or_text(value), |inner, key| json!({ key: inner })).to_string(),
        None => value.to_owned(),
    });

    if let Some(level) = flag.strip_prefix("-O").filter(|_| has("optimization-level")) {
        let level = Some(level).filter(|level| !level.is_empty()).or(attached);
        return Some((1, vec![joined("--optimization-level", level)]));
    }
    let mut rows = VALUES.iter().filter(|(theirs, ours, _)| *theirs == flag && has(ours));
    if let Some((ours, values)) = rows.find_map(|(_, ours, convert)| Some((ours, value.as_deref().and_then(convert)?)))
    {
        return Some((with_value, values.iter().map(|value| format!("--{ours}={value}")).collect()));
    }
    let renamed = NAMES.iter().find(|(theirs, ours)| *theirs == flag && has(ours)).map(|(_, ours)| format!("--{ours}"));
    if keys.is_some() {
        let flag = renamed.or_else(|| find_flag(command, &flag).map(|_| flag))?;
        return Some((with_value, vec![joined(&flag, Some(&value?))]));
    }
    Some((1, vec![joined(&renamed?, attached)]))
}

fn find_flag<'a>(command: &'a Command, word: &str) -> Option<&'a Arg> {
    let name = word.strip_prefix("--")?;
    command.get_arguments().find(|flag| flag.get_long() == Some(name))
}

fn joined(flag: &str, value: Option<&str>) -> String {
    value.map_or_else(|| flag.to_owned(), |value| format!("{flag}={value}"))
}

fn one(value: impl ToString) -> Option<Vec<String>> {
    Some(vec![value.to_string()])
}

/// The value in a JSON object that holds nothing but `name`.
fn only_setting(settings: &str, name: &str) -> Option<Vec<String>> {
    one(json_or_text(settings).as_object().filter(|settings| settings.len() == 1)?.get(name)?)
}

fn json_or_text(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|_| text.into())
}

/// In vLLM `1k` is 1,000 and `1K` is 1,024.
fn token_count(text: &str) -> Option<u64> {
    let units = [("k", 1e3), ("K", 1024.0), ("m", 1e6), ("M", 1_048_576.0), ("", 1.0)];
    let count = units.iter().find_map(|(suffix, unit)| Some(text.strip_suffix(suffix)?.parse::<f64>().ok()? * unit))?;
    (count >= 1.0).then_some(count as u64)
}

/// vLLM's names also say which kernel to use, as `awq_marlin` does.
fn model_format(method: &str) -> Option<Vec<String>> {
    let method = method.to_ascii_lowercase();
    one(["awq", "gptq", "compressed-tensors"].into_iter().find(|format| method.contains(format))?)
}
