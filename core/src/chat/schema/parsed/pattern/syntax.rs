//! Reads a regular expression in ECMAScript's syntax, which JSON schemas use.

use std::iter::Peekable;
use std::str::Chars;

use fancy_regex::{Assertion, Expr, LookAround};
use regex_syntax::ParserBuilder;
use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, HirKind};

use crate::chat::schema::parsed::fuel::{Exhausted, Fuel};

/// Folding a class's case visits each of its characters.
const CASE_FOLDING_STEPS: usize = 2000;

pub enum Regex {
    Class(ClassUnicode),
    Concat(Vec<Regex>),
    Alt(Vec<Regex>),
    Repeat { body: Box<Regex>, min: usize, max: Option<usize> },
    Start,
    End,
    WordBoundary { negated: bool },
    Look { body: Box<Regex>, behind: bool, negated: bool },
}

impl Regex {
    pub fn parse(source: &str, fuel: &mut Fuel) -> Result<Self, String> {
        fuel.spend(source.len()).map_err(too_large)?;
        let tree = Expr::parse_tree(&translate(source)).map_err(malformed)?;
        convert(tree.expr, fuel)
    }

    pub fn class_of(characters: impl IntoIterator<Item = char>, negated: bool) -> Self {
        let mut class = ClassUnicode::new(characters.into_iter().map(|only| ClassUnicodeRange::new(only, only)));
        if negated {
            class.negate();
        }
        Self::Class(class)
    }
}

fn too_large(_: Exhausted) -> String {
    "takes the schema's patterns past their limit; use fewer or shorter ones".into()
}

fn malformed(cause: impl ToString) -> String {
    format!("is not a regular expression ({})", cause.to_string().lines().last().unwrap_or_default())
}

fn convert(expr: Expr, fuel: &mut Fuel) -> Result<Regex, String> {
    let mut all = |exprs: Vec<Expr>| exprs.into_iter().map(|expr| convert(expr, fuel)).collect::<Result<Vec<_>, _>>();
    let line_end = |behind| Regex::Look { body: Box::new(Regex::class_of(['\n'], true)), behind, negated: true };
    Ok(match expr {
        Expr::Empty => Regex::Concat(Vec::new()),
        Expr::Any { newline: true } => Regex::class_of([], true),
        Expr::Any { newline: false } => Regex::class_of(['\n', '\r'], true),
        Expr::Literal { val, casei } => class(&regex_syntax::escape(&val), casei, fuel)?,
        Expr::Delegate { inner, casei, .. } => {
            let folded_classes = if casei { inner.matches('[').count() } else { 0 };
            fuel.spend(folded_classes * CASE_FOLDING_STEPS).map_err(too_large)?;
            class(&inner, casei, fuel)?
        }
        Expr::Concat(parts) => Regex::Concat(all(parts)?),
        Expr::Alt(branches) => Regex::Alt(all(branches)?),
        Expr::Group(body) => convert(*body, fuel)?,
        Expr::Repeat { child, lo, hi, .. } if lo <= hi => {
            Regex::Repeat { body: Box::new(convert(*child, fuel)?), min: lo, max: (hi < usize::MAX).then_some(hi) }
        }
        Expr::Repeat { .. } => return Err(malformed("a count's least is above its most")),
        Expr::Assertion(Assertion::StartText) => Regex::Start,
        Expr::Assertion(Assertion::EndText) => Regex::End,
        Expr::Assertion(Assertion::StartLine { .. }) => line_end(true),
        Expr::Assertion(Assertion::EndLine { .. }) => line_end(false),
        Expr::Assertion(Assertion::WordBoundary) => Regex::WordBoundary { negated: false },
        Expr::Assertion(Assertion::NotWordBoundary) => Regex::WordBoundary { negated: true },
        Expr::LookAround(body, kind) => Regex::Look {
            body: Box::new(convert(*body, fuel)?),
            behind: matches!(kind, LookAround::LookBehind | LookAround::LookBehindNeg),
            negated: matches!(kind, LookAround::LookAheadNeg | LookAround::LookBehindNeg),
        },
        _ => return Err("needs backtracking, as a back-reference or an atomic group does; write it without".into()),
    })
}

/// One character, from a set in the syntax of Rust's regular expressions.
fn class(source: &str, any_case: bool, fuel: &mut Fuel) -> Result<Regex, String> {
    let hir = ParserBuilder::new().case_insensitive(any_case).build().parse(source).map_err(malformed)?;
    Ok(match hir.into_kind() {
        HirKind::Class(Class::Unicode(class)) => {
            fuel.spend(class.ranges().len()).map_err(too_large)?;
            Regex::Class(class)
        }
        HirKind::Literal(text) => Regex::class_of(String::from_utf8_lossy(&text.0).chars(), false),
        // This is how the empty set comes.
        _ => Regex::Class(ClassUnicode::empty()),
    })
}

/// Respells what ECMAScript and fancy-regex read differently.
fn translate(source: &str) -> String {
    let mut rest = source.chars().peekable();
    let mut translated = String::new();
    while let Some(next) = rest.next() {
        match next {
            '\\' => translated += &escape(&mut rest),
            '[' => translated += &bracket(&mut rest),
            other => translated.push(other),
        }
    }
    translated
}

/// What follows a backslash. A set of characters comes in brackets.
fn escape(rest: &mut Peekable<Chars>) -> String {
    match rest.next() {
        Some('d') => "[0-9]".into(),
        Some('D') => "[^0-9]".into(),
        Some('w') => "[0-9A-Za-z_]".into(),
        Some('W') => "[^0-9A-Za-z_]".into(),
        Some('s') => r"[\s]".into(),
        Some('S') => r"[^\s]".into(),
        Some(sign @ ('p' | 'P')) if rest.peek() == Some(&'{') => {
            format!(r"[\{sign}{}}}]", String::from_iter(rest.take_while(|&next| next != '}')))
        }
        Some('0') if !rest.peek().is_some_and(char::is_ascii_digit) => r"\x00".into(),
        Some('c') if rest.peek().is_some_and(char::is_ascii_alphabetic) => {
            format!(r"\x{:02x}", rest.next().map_or(0, u32::from) % 32)
        }
        // Python's end of the text.
        Some('Z') => r"\z".into(),
        Some(plain @ ('<' | '>')) => plain.into(),
        other => String::from_iter(['\\'].into_iter().chain(other)),
    }
}

/// What follows a `[`. ECMAScript's brackets do not nest, and have no operator but the range.
fn bracket(rest: &mut Peekable<Chars>) -> String {
    let negated = rest.next_if_eq(&'^').is_some();
    let mut members = Vec::new();
    loop {
        members.push(match rest.next() {
            None => return "[".into(),
            Some(']') => break,
            Some('\\') => escape(rest),
            Some('[') if names_posix_class(rest.clone()) => {
                format!("[{}]", String::from_iter(rest.take_while(|&next| next != ']')))
            }
            Some(operator @ ('[' | '&' | '~' | '^')) => format!(r"\{operator}"),
            Some(other) => other.into(),
        });
    }
    if members.is_empty() {
        return if negated { r"[\s\S]" } else { r"[^\s\S]" }.into();
    }
    let literal = |member: &String| if member == "-" { r"\-".into() } else { member.clone() };
    let mut translated = String::from(if negated { "[^" } else { "[" });
    let mut members = &members[..];
    while let [first, others @ ..] = members {
        translated += &literal(first);
        members = match others {
            [dash, last, others @ ..] if dash == "-" && !first.starts_with('[') && !last.starts_with('[') => {
                translated += &format!("-{}", literal(last));
                others
            }
            _ => others,
        };
    }
    translated + "]"
}

/// As in `[[:alpha:]]`, which pydantic's patterns may use.
fn names_posix_class(rest: Peekable<Chars>) -> bool {
    let ahead = String::from_iter(rest.take(":xdigit:]".len()));
    let name = ahead.strip_prefix(':').and_then(|ahead| ahead.split_once(":]"));
    name.is_some_and(|(name, _)| regex_syntax::ast::ClassAsciiKind::from_name(name).is_some())
}
