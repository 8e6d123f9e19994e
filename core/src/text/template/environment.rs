//! Sets minijinja up as transformers sets up Jinja, with limits on the work and the memory of one render.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::sync::Arc;

use chrono::NaiveDateTime;
use minijinja::machinery::{Instruction, get_compiled_template};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Rest, ValueOrKwargs};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value, functions};

use super::arguments::invalid;
use super::ledger::{Ledger, admit};
use super::library::Library;
use super::{guards, syntax};

/// How deep macros and blocks may nest, in minijinja's units. It fits a 2 MiB stack even in a debug build.
const MAX_RECURSION: usize = 250;
/// `%c` makes 24 bytes of two.
const MAX_TIME_BYTES_PER_FORMAT_BYTE: usize = 16;

/// The message of a template's `raise_exception`.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Refusal(pub String);

/// Compiles templates by name, or says what is wrong with one.
pub(super) fn new(templates: impl Iterator<Item = (&'static str, String)>) -> Result<Environment<'static>, String> {
    let library = Arc::new(Library::new());
    let mut environment = library.environment();
    let config = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(config.map_err(|cause| cause.to_string())?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_recursion_limit(MAX_RECURSION);
    for (name, source) in templates {
        let source = syntax::check(&source, environment.syntax())?;
        environment.add_template_owned(name, source).map_err(|cause| cause.to_string())?;
    }
    route_through_library(&mut environment, library);
    guards::register(&mut environment);
    add_functions(&mut environment);
    Ok(environment)
}

/// Has `library` run the templates' filters and methods, and print their values.
fn route_through_library(environment: &mut Environment, library: Arc<Library>) {
    let mut filters = BTreeSet::new();
    for (_, template) in environment.templates() {
        let program = &get_compiled_template(&template).instructions;
        for instruction in (0..).map_while(|at| program.get(at)) {
            if let Instruction::ApplyFilter(name, ..) = instruction {
                filters.insert((*name).to_owned());
            }
        }
    }
    for name in filters.into_iter().filter(|name| library.has_filter(name)) {
        let library = Arc::clone(&library);
        environment.add_filter(name.clone(), move |state: &mut State, arguments: Rest<ValueOrKwargs>| {
            library.filter(state, &name, arguments)
        });
    }
    let for_methods = Arc::clone(&library);
    environment.set_unknown_method_callback(move |state, value, name, arguments| {
        for_methods.method(state, value, name, arguments)
    });
    environment.set_formatter(move |output, state, value| {
        let text = match value.as_str() {
            Some(text) => text,
            None => &library.print(state, value)?,
        };
        Ledger::of(state).write(text.len())?;
        Ok(output.write_str(text)?)
    });
}

fn add_functions(environment: &mut Environment) {
    environment.add_function("raise_exception", |message: &Value| -> Result<Value, Error> {
        Err(Error::from(ErrorKind::InvalidOperation).with_source(Refusal(message.to_string())))
    });
    environment.add_function("dict", |state: &mut State, fields: Option<Value>, keywords: Kwargs| {
        admit(state, functions::dict(fields, keywords)?)
    });
    environment.add_function("namespace", |state: &mut State, fields: Option<ValueOrKwargs>| {
        let fields = fields.map(|fields| admit(state, fields.into_value())).transpose()?;
        Ledger::of(state).hold(functions::namespace(fields.map(Into::into))?)
    });
    // It prints every variable at once, and transformers has no such function.
    environment.remove_global("debug");
}

/// The function that formats `now` as Python formats a time without a zone.
pub(super) fn strftime_now(now: NaiveDateTime) -> Value {
    Value::from_function(move |state: &mut State, format: &str| {
        Ledger::of(state).write(format.len().saturating_mul(MAX_TIME_BYTES_PER_FORMAT_BYTE))?;
        let parts = format.split("%%").map(|part| part.replace("%f", "%6f").replace("%z", "").replace("%Z", ""));
        let mut text = String::new();
        match write!(text, "{}", now.format(&parts.collect::<Vec<_>>().join("%%"))) {
            Ok(()) => Ok(text),
            Err(_) => Err(invalid(format!("strftime_now does not know the format {format:?}"))),
        }
    })
}
