//! Reads a text that is still growing. No question is answered until more text could not change the answer, so where
//! the text was cut into pieces never matters.

/// Why reading stopped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Halt {
    NeedsMore,
    /// What is here, or the end of the text, cannot be part of a call.
    Malformed,
}

pub type Read<T> = Result<T, Halt>;

/// The unread text. Copy it to look ahead.
#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    pub rest: &'a str,
    /// Whether no more text will come.
    pub is_last: bool,
}

impl<'a> Cursor<'a> {
    pub fn is_over(self) -> bool {
        self.is_last && self.rest.is_empty()
    }

    pub fn peek(mut self) -> Read<char> {
        self.next()
    }

    pub fn next(&mut self) -> Read<char> {
        let mut characters = self.rest.chars();
        let next = characters.next().ok_or(if self.is_last { Halt::Malformed } else { Halt::NeedsMore })?;
        self.rest = characters.as_str();
        Ok(next)
    }

    pub fn skip_whitespace(&mut self) {
        self.rest = self.rest.trim_start();
    }

    /// Whether one of `literals` comes next.
    pub fn is_at(mut self, literals: &[&str]) -> Read<bool> {
        self.eat(literals)
    }

    /// Passes the first of `literals` that comes next, if any does.
    pub fn eat(&mut self, literals: &[&str]) -> Read<bool> {
        for literal in literals {
            if let Some(rest) = self.rest.strip_prefix(literal) {
                self.rest = rest;
                return Ok(true);
            }
            if !self.is_last && literal.starts_with(self.rest) {
                return Err(Halt::NeedsMore);
            }
        }
        Ok(false)
    }

    /// The text before the next `end`, which must come within `max_bytes`. The cursor moves to `end`, or not at all.
    pub fn until(&mut self, end: char, max_bytes: usize) -> Read<&'a str> {
        let mut ahead = *self;
        while ahead.peek()? != end {
            ahead.next()?;
            if self.rest.len() - ahead.rest.len() > max_bytes {
                return Err(Halt::Malformed);
            }
        }
        let passed = &self.rest[..self.rest.len() - ahead.rest.len()];
        *self = ahead;
        Ok(passed)
    }
}
