//! Filters and methods, each call of which gets only the fuel that pays for a render's room.
//!
//! Most of minijinja's check their fuel before they allocate, at a step for 64 bytes. Those that do not are made to.

use std::fmt::{self, Write};

use minijinja::value::{Kwargs, Rest, StringInput, ValueOrKwargs};
use minijinja::{Environment, Error, ErrorKind, State, Value, filters};

use super::arguments::invalid;
use super::fuel::{BYTES_IN_A_STEP, FUEL, pay_for_parts};
use super::ledger::{Ledger, admit};
use super::{methods, print};

/// These also pay a step for each comparison or test, so they get fuel for more rooms.
const COMPARING_FILTERS: [&str; 8] =
    ["sort", "dictsort", "groupby", "unique", "select", "selectattr", "reject", "rejectattr"];
const COMPARING_ROOMS: usize = 4;
/// `map('map', 'map', …)` recurses once for each argument.
const MAX_MAP_ARGUMENTS: usize = 32;

pub(super) struct Library(Environment<'static>);

impl Library {
    pub fn new() -> Self {
        let mut environment = Environment::new();
        environment.set_fuel(Some(FUEL));
        environment.add_filter("tojson", print::tojson);
        environment.add_filter("string", print::string);
        environment.add_filter("trim", |state: &State, value: &Value, characters: Option<&str>| {
            print::string(state, value).map(|text| methods::strip(&text, "strip", characters).to_owned())
        });
        environment.add_filter("split", split);
        environment.add_filter("lines", |state: &State, text: &Value| {
            pay_for_parts(state, text.as_str().unwrap_or_default().lines()).and_then(|()| filters::lines(text))
        });
        environment.add_filter("sort", sort);
        environment.add_filter("join", join);
        environment.add_filter("sum", sum);
        environment.add_filter("pprint", pprint);
        // In Python, None cannot be iterated, and anything with a length and an index is a sequence.
        environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_test("sequence", |value: &Value| {
            use minijinja::value::ValueKind::{Iterable, Map, Seq, String, Undefined};
            matches!(value.kind(), Undefined | String | Seq | Map)
                || (value.kind() == Iterable && value.len().is_some())
        });
        Self(environment)
    }

    /// An environment with the same tests and the same names of filters.
    pub fn environment(&self) -> Environment<'static> {
        self.0.clone()
    }

    pub fn has_filter(&self, name: &str) -> bool {
        matches!(self.0.empty_state().perform_test("filter", &[name.into()]), Ok(true))
    }

    pub fn filter(&self, state: &mut State, name: &str, arguments: Rest<ValueOrKwargs>) -> Result<Value, Error> {
        if name == "map" && arguments.len() > MAX_MAP_ARGUMENTS {
            return Err(invalid(format!("`map` takes at most {MAX_MAP_ARGUMENTS} arguments")));
        }
        let rooms = if COMPARING_FILTERS.contains(&name) { COMPARING_ROOMS } else { 1 };
        let value = self.confine(state, rooms, |inner| inner.apply_filter(name, &arguments.into_values()))?;
        admit(state, value)
    }

    pub fn method(&self, state: &mut State, value: &Value, name: &str, arguments: &[Value]) -> Result<Value, Error> {
        let value = self.confine(state, 1, |inner| methods::call(inner, value, name, arguments))?;
        admit(state, value)
    }

    /// Python's `str`.
    pub fn print(&self, state: &mut State, value: &Value) -> Result<String, Error> {
        self.confine(state, 1, |inner| print::string(inner, value))
    }

    /// Runs `work` in a state of its own with fuel for so many `rooms`, and has the render pay what it used.
    fn confine<T>(
        &self,
        state: &mut State,
        rooms: usize,
        work: impl FnOnce(&mut State) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let remaining = |state: &State| state.fuel_levels().map_or(0, |(_, remaining)| remaining);
        let allowance = (Ledger::of(state).room() / BYTES_IN_A_STEP * rooms) as u64;
        let runs_short_of_steps = remaining(state) <= allowance;
        let mut inner = self.0.empty_state();
        inner.consume_fuel(FUEL - allowance.min(remaining(state)))?;
        let fuel_before = remaining(&inner);
        let outcome = work(&mut inner);
        state.consume_fuel(fuel_before - remaining(&inner))?;
        outcome.map_err(|error| match error.kind() {
            ErrorKind::OutOfFuel if !runs_short_of_steps => Ledger::of(state).out_of_room(),
            _ => error,
        })
    }
}

fn split(state: &State, text: &Value, separator: Option<&str>, cuts: Option<i64>) -> Result<Value, Error> {
    let whole = text.as_str().unwrap_or_default();
    let max_parts = cuts.and_then(|cuts| usize::try_from(cuts).ok()).unwrap_or(usize::MAX);
    match separator {
        Some(separator) => pay_for_parts(state, whole.split(separator).take(max_parts))?,
        None => pay_for_parts(state, whole.split_whitespace().take(max_parts))?,
    }
    filters::split(text, separator.map(Into::into), cuts)
}

/// A sort by several attributes copies each of them from each item.
fn sort(state: &mut State, items: Value, keywords: Kwargs) -> Result<Value, Error> {
    if let Some(paths) = keywords.peek::<Option<&str>>("attribute")?.filter(|paths| paths.contains(',')) {
        paths.split(',').try_for_each(|path| pay_for_attribute(state, &items, path.trim()))?;
    }
    filters::sort(state, items, keywords)
}

fn join(
    state: &mut State,
    items: &Value,
    separator: Option<StringInput>,
    path: Option<&str>,
    keywords: Kwargs,
) -> Result<Value, Error> {
    if let Some(path) = path.or(keywords.peek("attribute")?) {
        pay_for_attribute(state, items, path)?;
    }
    filters::join(state, items, separator, path, keywords)
}

fn sum(
    state: &mut State,
    items: Value,
    path: Option<&str>,
    start: Option<Value>,
    keywords: Kwargs,
) -> Result<Value, Error> {
    if let Some(path) = path.or(keywords.peek("attribute")?) {
        pay_for_attribute(state, &items, path)?;
    }
    filters::sum(state, items, path, start, keywords)
}

/// Pays for a copy of every item's attribute. The extent of `items` does not bound that, if they are namespaces.
fn pay_for_attribute(state: &mut State, items: &Value, path: &str) -> Result<(), Error> {
    let keywords = Kwargs::from_iter([("attribute", Value::from(path)), ("default", Value::from(""))]);
    let attributes = state.apply_filter("map", &[items.clone(), keywords.into()])?;
    print::string(state, &attributes).map(drop)
}

/// Its indentation makes a deep value many times larger.
fn pprint(state: &State, value: &Value) -> Result<String, Error> {
    struct Capped {
        text: String,
        max_bytes: u64,
    }
    impl Write for Capped {
        fn write_str(&mut self, more: &str) -> fmt::Result {
            self.text.push_str(more);
            if self.text.len() as u64 > self.max_bytes { Err(fmt::Error) } else { Ok(()) }
        }
    }
    let fuel = state.fuel_levels().map_or(0, |(_, remaining)| remaining);
    let mut capped = Capped { text: String::new(), max_bytes: fuel * BYTES_IN_A_STEP as u64 };
    write!(capped, "{value:#?}").map_err(|_| ErrorKind::OutOfFuel)?;
    Ok(capped.text)
}
