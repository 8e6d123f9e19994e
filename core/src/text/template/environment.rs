//! Sets minijinja up as transformers sets up Jinja, with limits on the work of one render.

use std::fmt::Write;

use chrono::NaiveDateTime;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value};

use super::arguments::invalid;
use super::{methods, print};

/// The steps that one render may take. A step is an instruction, or 64 bytes of text made or read.
pub(super) const FUEL: u64 = 20_000_000;

/// How deep macros and blocks may nest, in minijinja's units. It fits a 2 MiB stack even in a debug build.
const MAX_RECURSION: usize = 250;

/// The message of a template's `raise_exception`.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Refusal(pub String);

pub(super) fn new() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(FUEL));
    environment.set_recursion_limit(MAX_RECURSION);
    environment.set_unknown_method_callback(methods::call);
    environment.set_formatter(|output, state, value| match value.as_str() {
        Some(text) => Ok(output.write_str(text)?),
        None => Ok(output.write_str(&print::string(state, value)?)?),
    });
    environment.add_function("raise_exception", |message: &Value| -> Result<Value, Error> {
        Err(Error::from(ErrorKind::InvalidOperation).with_source(Refusal(message.to_string())))
    });
    environment.add_filter("tojson", print::tojson);
    environment.add_filter("string", print::string);
    environment.add_filter("trim", |state: &State, value: &Value, characters: Option<&str>| {
        print::string(state, value).map(|text| methods::strip(&text, "strip", characters).to_owned())
    });
    // In Python, None cannot be iterated, and anything with a length and an index is a sequence.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        use ValueKind::{Iterable, Map, Seq, String, Undefined};
        matches!(value.kind(), Undefined | String | Seq | Map) || (value.kind() == Iterable && value.len().is_some())
    });
    Ok(environment)
}

/// The function that formats `now` as Python formats a time without a zone.
pub(super) fn strftime_now(now: NaiveDateTime) -> Value {
    Value::from_function(move |format: &str| {
        let parts = format.split("%%").map(|part| part.replace("%f", "%6f").replace("%z", "").replace("%Z", ""));
        let mut text = String::new();
        match write!(text, "{}", now.format(&parts.collect::<Vec<_>>().join("%%"))) {
            Ok(()) => Ok(text),
            Err(_) => Err(invalid(format!("strftime_now does not know the format {format:?}"))),
        }
    })
}
