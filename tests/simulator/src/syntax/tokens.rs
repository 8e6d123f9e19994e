//! Splits PTX into words and punctuation.

use crate::error::{Error, Result};

pub struct Tokens<'a> {
    /// Each token with its line, last first.
    rest: Vec<(&'a str, u32)>,
    /// The line of the token taken last.
    pub line: u32,
}

impl<'a> Tokens<'a> {
    pub fn new(mut text: &'a str) -> Self {
        let mut rest = Vec::new();
        let mut line = 1;
        while let Some(first) = text.chars().next() {
            let through = |end: &str| text[1..].find(end).map_or(text.len(), |at| 1 + at + end.len());
            let (length, kept) = match first {
                '/' if text.starts_with("//") => (through("\n"), false),
                '/' if text.starts_with("/*") => (through("*/"), false),
                '"' => (through("\""), true),
                _ => (word_length(text.as_bytes()).max(first.len_utf8()), !first.is_whitespace()),
            };
            let (token, after) = text.split_at(length);
            if kept {
                rest.push((token, line));
            }
            line += token.bytes().filter(|&byte| byte == b'\n').count() as u32;
            text = after;
        }
        rest.reverse();
        Self { rest, line: 1 }
    }

    pub fn peek(&self) -> Option<&'a str> {
        self.rest.last().map(|token| token.0)
    }

    pub fn take(&mut self) -> Result<&'a str> {
        let (token, line) = self.rest.pop().ok_or_else(|| Error::ptx("the text ends too early"))?;
        self.line = line;
        Ok(token)
    }

    pub fn eat(&mut self, token: &str) -> bool {
        self.peek() == Some(token) && self.take().is_ok()
    }

    pub fn expect(&mut self, wanted: &str) -> Result<()> {
        match self.take()? {
            found if found == wanted => Ok(()),
            found => Err(Error::ptx(format!("expected `{wanted}`, found `{found}`"))),
        }
    }

    pub fn skip_line(&mut self) {
        while self.rest.pop_if(|token| token.1 == self.line).is_some() {}
    }

    pub fn skip_through(&mut self, end: &str) -> Result<()> {
        while self.take()? != end {}
        Ok(())
    }
}

/// A word keeps its dots and double colons, so that an opcode with its modifiers is one token.
fn word_length(text: &[u8]) -> usize {
    let mut length = 0;
    loop {
        match text[length..] {
            [b':', b':', ..] => length += 2,
            [byte, ..] if byte.is_ascii_alphanumeric() || b"_$%.".contains(&byte) => length += 1,
            _ => return length,
        }
    }
}
