//! Writes a regular expression for llguidance, whose lexer has no look-around, and anchors only at the two ends.

use std::fmt::Write;

use regex_syntax::hir::ClassUnicode;

use super::syntax::Regex;

/// Patterns that every text with a match of `regex` matches. The first is `regex` without what the lexer lacks.
/// Look-aheads at the start of the text add one each, as `^(?=.*\d).{8,}$` adds `^.*\d`.
pub fn relax(regex: &Regex) -> Vec<String> {
    let mut patterns = vec![text(regex, Edges { start: true, end: true })];
    if let Regex::Concat(parts) = regex
        && let [Regex::Start, parts @ ..] = &parts[..]
    {
        let look_aheads = parts.iter().map_while(|part| match part {
            Regex::Look { body, behind: false, negated: false } => {
                Some(Some(format!("^{}", text(body, Edges { start: false, end: true }))))
            }
            Regex::Look { body, behind: false, negated: true } => Some(not_starting_with(body)),
            _ => None,
        });
        patterns.extend(look_aheads.flatten());
    }
    patterns
}

/// The opposite of `^c` and of `^.*c`, for a class `c`.
fn not_starting_with(regex: &Regex) -> Option<String> {
    let others = |class: &ClassUnicode| {
        let mut others = class.clone();
        others.negate();
        others
    };
    match regex {
        Regex::Class(first) => Some(format!("^(?:{}|$)", class_text(&others(first)))),
        Regex::Concat(parts) => {
            let [Regex::Repeat { body, min: 0, max: None }, Regex::Class(banned)] = &parts[..] else { return None };
            let Regex::Class(skipped) = &**body else { return None };
            let mut stoppers = others(skipped);
            stoppers.difference(banned);
            Some(format!("^{}*(?:{}|$)", class_text(&others(banned)), class_text(&stoppers)))
        }
        _ => None,
    }
}

/// Which ends of the whole pattern a part of it is at.
#[derive(Clone, Copy)]
struct Edges {
    start: bool,
    end: bool,
}

fn text(regex: &Regex, edges: Edges) -> String {
    match regex {
        Regex::Class(class) => class_text(class),
        Regex::Concat(parts) => String::from_iter(parts.iter().enumerate().map(|(at, part)| {
            text(part, Edges { start: edges.start && at == 0, end: edges.end && at + 1 == parts.len() })
        })),
        Regex::Alt(branches) => {
            format!("(?:{})", Vec::from_iter(branches.iter().map(|branch| text(branch, edges))).join("|"))
        }
        Regex::Repeat { body, min, max } => {
            let body = text(body, Edges { start: false, end: false });
            format!("(?:{body}){{{min},{}}}", max.map(|max| max.to_string()).unwrap_or_default())
        }
        Regex::Start if edges.start => "^".into(),
        Regex::End if edges.end => "$".into(),
        Regex::Start | Regex::End | Regex::WordBoundary { .. } | Regex::Look { .. } => String::new(),
    }
}

fn class_text(class: &ClassUnicode) -> String {
    let character = |only: char| {
        if only.is_ascii_alphanumeric() { only.to_string() } else { format!(r"\x{{{:x}}}", u32::from(only)) }
    };
    match class.ranges() {
        [] => r"[^\s\S]".into(),
        [only] if only.start() == only.end() => character(only.start()),
        ranges => {
            let mut text = String::from("[");
            for range in ranges {
                write!(text, "{}-{}", character(range.start()), character(range.end())).ok();
            }
            text + "]"
        }
    }
}
