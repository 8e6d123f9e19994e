//! Copies one JSON value as it arrives, and checks it on the way, so that what has been passed on is never wrong.
//!
//! Valid JSON is copied to the letter. What models often write in its place is mended: Python's quotes and literals,
//! raw line ends in a string, unknown escapes, and a comma before a closing bracket.

use std::fmt::Write;

use serde::de::IgnoredAny;

use super::cursor::{Cursor, Halt, Read};

/// Well within what a request's body may nest, so that every call can be sent back.
const MAX_DEPTH: usize = 64;

#[derive(Clone, Copy, Default, PartialEq)]
enum Expect {
    #[default]
    Value,
    /// A list's next value or an object's next key, or the closing bracket.
    Member,
    Colon,
    Comma,
    /// More of a number or a literal.
    Word,
    String {
        quote: char,
        is_key: bool,
    },
}

#[derive(Clone, Default)]
pub struct JsonScanner {
    expect: Expect,
    /// The closing bracket of each list and object that is open.
    brackets: Vec<char>,
    /// A word, or a comma and whitespace, that is not passed on until the next character is known.
    held: String,
}

impl JsonScanner {
    /// `text` as JSON, if it is one value.
    pub fn mend(text: &str) -> Option<String> {
        let mut cursor = Cursor { rest: text.trim(), is_last: true };
        let mut json = String::new();
        Self::default().read(&mut cursor, &mut json).ok()?;
        cursor.is_over().then_some(json)
    }

    /// Appends to `json` until the value is whole.
    pub fn read(&mut self, cursor: &mut Cursor, json: &mut String) -> Read<()> {
        loop {
            let mut ahead = *cursor;
            let ends_value = match self.expect {
                Expect::Word => self.word(&mut ahead, json)?,
                Expect::String { quote, is_key } => self.string(&mut ahead, quote, is_key, json)?,
                _ => self.structure(&mut ahead, json)?,
            };
            *cursor = ahead;
            if ends_value {
                self.expect = Expect::Comma;
                if self.brackets.is_empty() {
                    return Ok(());
                }
            }
        }
    }

    /// This and the next two take one step, and say whether it ended a value.
    fn structure(&mut self, cursor: &mut Cursor, json: &mut String) -> Read<bool> {
        let next = cursor.next()?;
        let closing = self.brackets.last().copied();
        let is_key = self.expect == Expect::Member && closing == Some('}');
        let takes_value = matches!(self.expect, Expect::Value | Expect::Member) && !is_key;
        let mut written = Some(next);
        match (self.expect, next) {
            (_, ' ' | '\t' | '\n' | '\r') | (Expect::Comma, ',') => {
                self.held.push(next);
                self.expect = if next == ',' { Expect::Member } else { self.expect };
                return Ok(false);
            }
            (Expect::Member | Expect::Comma, _) if Some(next) == closing => {
                self.held.retain(|held| held != ',');
                self.brackets.pop();
            }
            (Expect::Colon, ':') => self.expect = Expect::Value,
            (_, '"' | '\'') if takes_value || is_key => {
                self.expect = Expect::String { quote: next, is_key };
                written = Some('"');
            }
            (_, '{' | '[') if takes_value && self.brackets.len() < MAX_DEPTH => {
                self.brackets.push(if next == '{' { '}' } else { ']' });
                self.expect = Expect::Member;
            }
            _ if takes_value && is_in_word(next) => {
                self.expect = Expect::Word;
                written = None;
            }
            _ => return Err(Halt::Malformed),
        }
        json.extend(self.held.drain(..).chain(written));
        self.held.extend(written.is_none().then_some(next));
        Ok(Some(next) == closing)
    }

    fn word(&mut self, cursor: &mut Cursor, json: &mut String) -> Read<bool> {
        if !cursor.is_over() && is_in_word(cursor.peek()?) {
            self.held.push(cursor.next()?);
            return Ok(false);
        }
        json.push_str(match self.held.as_str() {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            word if serde_json::from_str::<IgnoredAny>(word).is_ok() => word,
            _ => return Err(Halt::Malformed),
        });
        self.held.clear();
        Ok(true)
    }

    fn string(&mut self, cursor: &mut Cursor, quote: char, is_key: bool, json: &mut String) -> Read<bool> {
        match cursor.next()? {
            next if next == quote => {
                json.push('"');
                self.expect = Expect::Colon;
                return Ok(!is_key);
            }
            '\\' => match cursor.peek()? {
                '\'' => json.push(cursor.next()?),
                '"' | '\\' | '/' | 'b' | 'f' | 'n' | 'r' | 't' => json.extend(['\\', cursor.next()?]),
                'u' if starts_code_unit(*cursor)? => json.push('\\'),
                _ => json.push_str("\\\\"),
            },
            next => push_escaped(json, next),
        }
        Ok(false)
    }
}

fn is_in_word(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '+' | '-' | '.')
}

/// Whether four hex digits follow the `u` at the cursor.
fn starts_code_unit(mut cursor: Cursor) -> Read<bool> {
    cursor.next()?;
    for _ in 0..4 {
        if !cursor.next()?.is_ascii_hexdigit() {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Appends one character of a JSON string.
pub fn push_escaped(json: &mut String, character: char) {
    match character {
        '"' | '\\' => json.extend(['\\', character]),
        '\n' => json.push_str("\\n"),
        '\t' => json.push_str("\\t"),
        '\0'..' ' => _ = write!(json, "\\u{:04x}", u32::from(character)),
        _ => json.push(character),
    }
}
