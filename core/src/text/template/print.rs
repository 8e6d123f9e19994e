//! Writes values as Python's `str` and `json.dumps` do.

use minijinja::value::{Rest, ValueKind, ValueOrKwargs};
use minijinja::{Error, State, Value};

use super::arguments::{bind, invalid};
use super::fuel::{BYTES_IN_A_STEP, pay_for_bytes};
use super::ledger::MAX_DEPTH;
use super::values::Handle;

/// Python's `str`.
pub(super) fn string(state: &State, value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::String | ValueKind::Undefined => Ok(value.to_string()),
        _ => Printer::new(state, false).print(value),
    }
}

/// transformers' `tojson`, which is `json.dumps` with non-ASCII text left as it is.
pub(super) fn tojson(state: &State, value: &Value, arguments: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let [ascii, indent, separators, sorted] =
        bind(&arguments.into_values(), ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let mut printer = Printer::new(state, true);
    printer.ascii = ascii.is_some_and(|flag| flag.is_true());
    printer.sorted = sorted.is_some_and(|flag| flag.is_true());
    if let Some(indent) = indent {
        printer.comma = ",".into();
        printer.indent = Some(match indent.as_str() {
            Some(text) => text.to_owned(),
            None => {
                let width = i16::try_from(indent).map_err(|_| invalid("tojson's indent is not a small number"))?;
                " ".repeat(width.max(0) as usize)
            }
        });
    }
    if let Some(pair) = separators {
        printer.comma = pair.get_item_by_index(0)?.to_string();
        printer.colon = pair.get_item_by_index(1)?.to_string();
    }
    printer.print(value)
}

struct Printer<'a, 'template, 'env> {
    state: &'a State<'template, 'env>,
    text: String,
    /// The bytes written that fuel has not yet paid for.
    unpaid: usize,
    /// JSON, or else Python's `repr`.
    json: bool,
    ascii: bool,
    sorted: bool,
    indent: Option<String>,
    comma: String,
    colon: String,
}

impl<'a, 'template, 'env> Printer<'a, 'template, 'env> {
    fn new(state: &'a State<'template, 'env>, json: bool) -> Self {
        Self {
            state,
            text: String::new(),
            unpaid: 0,
            json,
            ascii: false,
            sorted: false,
            indent: None,
            comma: ", ".into(),
            colon: ": ".into(),
        }
    }

    fn print(mut self, value: &Value) -> Result<String, Error> {
        self.value(value, 0)?;
        Ok(self.text)
    }

    /// Consumes fuel as it writes, because a small value that shares its parts can print as a huge text.
    fn write(&mut self, text: &str) -> Result<(), Error> {
        self.unpaid += text.len();
        pay_for_bytes(self.state, self.unpaid)?;
        self.unpaid %= BYTES_IN_A_STEP;
        self.text.push_str(text);
        Ok(())
    }

    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        // A namespace can contain itself.
        if depth > MAX_DEPTH {
            return Err(invalid(format!("cannot print a value nested more than {MAX_DEPTH} deep")));
        }
        self.state.consume_fuel(1)?;
        let value = &Handle::open(value);
        match value.kind() {
            ValueKind::Map => {
                let mut keys: Vec<Value> = value.try_iter()?.collect();
                if self.sorted {
                    keys.sort();
                }
                self.list(["{", "}"], keys.into_iter(), depth, |printer, key| {
                    printer.key(&key, depth + 1)?;
                    printer.value(&value.get_item(&key)?, depth + 1)
                })
            }
            ValueKind::Seq | ValueKind::Iterable => {
                let brackets = match value.is_tuple() && !self.json {
                    true if value.len() == Some(1) => ["(", ",)"],
                    true => ["(", ")"],
                    false => ["[", "]"],
                };
                self.list(brackets, value.try_iter()?, depth, |printer, item| printer.value(&item, depth + 1))
            }
            _ => self.write(&self.scalar(value)?),
        }
    }

    fn key(&mut self, key: &Value, depth: usize) -> Result<(), Error> {
        if self.json && key.kind() != ValueKind::String {
            self.write(&json_string(&self.scalar(key)?, self.ascii))?;
        } else {
            self.value(key, depth)?;
        }
        self.write(&self.colon.clone())
    }

    fn list(
        &mut self,
        [open, close]: [&str; 2],
        items: impl Iterator<Item = Value>,
        depth: usize,
        write_item: impl Fn(&mut Self, Value) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.write(open)?;
        let mut empty = true;
        for item in items {
            if !empty {
                self.write(&self.comma.clone())?;
            }
            empty = false;
            self.new_line(depth + 1)?;
            write_item(self, item)?;
        }
        if !empty {
            self.new_line(depth)?;
        }
        self.write(close)
    }

    fn new_line(&mut self, depth: usize) -> Result<(), Error> {
        let Some(indent) = self.indent.clone() else { return Ok(()) };
        self.write("\n")?;
        (0..depth).try_for_each(|_| self.write(&indent))
    }

    fn scalar(&self, value: &Value) -> Result<String, Error> {
        Ok(match (value.kind(), value.as_str()) {
            (_, Some(text)) if self.json => json_string(text, self.ascii),
            (_, Some(text)) => python_string(text),
            (ValueKind::Number, _) if value.is_integer() => value.to_string(),
            (ValueKind::Number, _) => float(f64::try_from(value.clone())?, self.json),
            (ValueKind::Undefined, _) if !self.json => "Undefined".into(),
            _ if !self.json => value.to_string(),
            (ValueKind::None, _) => "null".into(),
            (ValueKind::Bool, _) => value.is_true().to_string(),
            (kind, _) => return Err(invalid(format!("tojson cannot write a value that is {kind}"))),
        })
    }
}

/// A float as Python writes it. Rust picks the same digits and notation, but gives the exponent no sign or padding.
fn float(number: f64, json: bool) -> String {
    let text = format!("{number:?}");
    match text.split_once('e') {
        Some((digits, exponent)) => match exponent.strip_prefix('-') {
            Some(exponent) => format!("{digits}e-{exponent:0>2}"),
            None => format!("{digits}e+{exponent:0>2}"),
        },
        None if json => text.replace("inf", "Infinity"),
        None => text.to_lowercase(),
    }
}

fn json_string(text: &str, ascii: bool) -> String {
    let quoted = serde_json::Value::from(text).to_string();
    if !ascii {
        return quoted;
    }
    let escape = |unit: u16| if unit < 0x7F { char::from(unit as u8).to_string() } else { format!("\\u{unit:04x}") };
    quoted.encode_utf16().map(escape).collect()
}

fn python_string(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let mut quoted = String::from(quote);
    for character in text.chars() {
        match (character, u32::from(character)) {
            ('\\' | '\n' | '\r' | '\t', _) => quoted.extend(character.escape_default()),
            _ if character == quote => quoted.extend(['\\', quote]),
            _ if is_printable(character) => quoted.push(character),
            (_, code @ ..=0xFF) => quoted += &format!("\\x{code:02x}"),
            (_, code @ ..=0xFFFF) => quoted += &format!("\\u{code:04x}"),
            (_, code) => quoted += &format!("\\U{code:08x}"),
        }
    }
    quoted.push(quote);
    quoted
}

/// Python's `isprintable`. Rust's `escape_debug` uses the same definition, except for a combining mark that has
/// nothing before it.
fn is_printable(character: char) -> bool {
    if character.is_ascii() {
        return !character.is_ascii_control();
    }
    String::from_iter(['a', character]).escape_debug().count() == 2
}
