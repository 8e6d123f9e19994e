//! Splits an answer's text into thinking, content and tool calls, as it arrives.
//!
//! How the text is cut into pieces changes nothing, so a streamed reply equals a whole one.

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::format::{CALL, THINK, Thinking};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    Reasoning(String),
    Content(String),
    /// A call comes whole, because one that turns out not to be JSON is content after all.
    Call {
        name: String,
        arguments: String,
    },
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    MayThink,
    Thinking,
    Content,
    Call,
}

#[derive(Clone)]
pub struct ReplyParser {
    state: State,
    finds_calls: bool,
    /// Text that has arrived but has not been released.
    held: String,
    /// Whether whitespace here is only the gap after a tag.
    after_tag: bool,
}

#[derive(Deserialize)]
struct Call<'a> {
    name: String,
    #[serde(borrow)]
    arguments: Option<&'a RawValue>,
}

impl ReplyParser {
    pub fn new(thinking: Thinking, finds_calls: bool) -> Self {
        let state = match thinking {
            Thinking::Off => State::Content,
            Thinking::Possible => State::MayThink,
            Thinking::Open => State::Thinking,
        };
        Self { state, finds_calls, held: String::new(), after_tag: state == State::Thinking }
    }

    /// Takes more text. `last` says that none follows.
    pub fn push(&mut self, text: &str, last: bool) -> Vec<Part> {
        self.held.push_str(text);
        let mut parts = Vec::new();
        while let Some(state) = self.advance(last, &mut parts) {
            self.state = state;
        }
        parts.retain(|part| !matches!(part, Part::Reasoning(text) | Part::Content(text) if text.is_empty()));
        parts
    }

    /// Releases what is certain, and returns the next state if this one is over.
    fn advance(&mut self, last: bool, parts: &mut Vec<Part>) -> Option<State> {
        if self.after_tag {
            self.held.drain(..self.held.len() - self.held.trim_start().len());
            self.after_tag = self.held.is_empty();
        }
        match self.state {
            State::MayThink if self.held.trim_start().starts_with(THINK[0]) => {
                self.text_before(THINK[0], last);
                self.after_tag = true;
                Some(State::Thinking)
            }
            State::MayThink => (last || !THINK[0].starts_with(self.held.trim_start())).then_some(State::Content),
            State::Thinking => {
                let (text, found) = self.text_before(THINK[1], last);
                parts.push(Part::Reasoning(text));
                self.after_tag |= found;
                found.then_some(State::Content)
            }
            State::Content if self.finds_calls => {
                let (text, found) = self.text_before(CALL[0], last);
                parts.push(Part::Content(text));
                found.then_some(State::Call)
            }
            State::Content => {
                parts.push(Part::Content(std::mem::take(&mut self.held)));
                None
            }
            State::Call => {
                parts.push(self.call(last)?);
                Some(State::Content)
            }
        }
    }

    /// Takes the text up to `tag`, the tag, and the gap between them. If the tag has not come, what may yet be those
    /// two is held back.
    fn text_before(&mut self, tag: &str, last: bool) -> (String, bool) {
        let found = self.held.find(tag);
        let begun = || (1..tag.len()).rev().find(|&length| self.held.ends_with(&tag[..length])).unwrap_or(0);
        let end = match found {
            None if last => self.held.len(),
            _ => self.held[..found.unwrap_or_else(|| self.held.len() - begun())].trim_end().len(),
        };
        let text = self.held[..end].to_owned();
        self.held.drain(..found.map_or(end, |start| start + tag.len()));
        (text, found.is_some())
    }

    /// Takes a call, or the text that was meant as one, once it has ended. A string in it may hold the closing tag.
    fn call(&mut self, last: bool) -> Option<Part> {
        let closings = self.held.match_indices(CALL[1]).map(|(start, tag)| (start, start + tag.len()));
        let mut ends = closings.chain(last.then_some((self.held.len(), self.held.len())));
        let (parsed, end) = ends.find_map(|(start, end)| match serde_json::from_str::<Call>(&self.held[..start]) {
            Err(fault) if fault.is_eof() && start < end => None,
            parsed => Some((parsed.ok(), end)),
        })?;
        let part = match parsed {
            Some(Call { name, arguments }) => {
                let json = arguments.map_or("{}", RawValue::get);
                // Models sometimes copy OpenAI, and write the object as a string.
                Part::Call { name, arguments: serde_json::from_str(json).unwrap_or_else(|_| json.to_owned()) }
            }
            None => Part::Content([CALL[0], &self.held[..end]].concat()),
        };
        self.held.drain(..end);
        self.after_tag = matches!(part, Part::Call { .. });
        Some(part)
    }
}

#[cfg(test)]
mod tests {
    use halfbyte_core::random::Random;

    use super::*;

    fn split(thinking: Thinking, pieces: &[&str]) -> Vec<Part> {
        let mut reply = ReplyParser::new(thinking, true);
        let mut joined = Vec::new();
        let parts = pieces.iter().map(|piece| (*piece, false)).chain([("", true)]);
        for part in parts.flat_map(|(piece, last)| reply.push(piece, last)) {
            match (joined.last_mut(), part) {
                (Some(Part::Content(text)), Part::Content(more))
                | (Some(Part::Reasoning(text)), Part::Reasoning(more)) => text.push_str(&more),
                (_, part) => joined.push(part),
            }
        }
        joined
    }

    #[test]
    fn replies_split_as_clients_expect() {
        let content = |text: &str| Part::Content(text.into());
        let reasoning = |text: &str| Part::Reasoning(text.into());
        let call = |arguments: &str| Part::Call { name: "f".into(), arguments: arguments.into() };
        let cases = [
            (" a < b <think> \n", vec![content(" a < b <think> \n")]),
            ("<think>\nhm\n</think>\n\nYes.", vec![reasoning("hm"), content("Yes.")]),
            ("<think>cut sho", vec![reasoning("cut sho")]),
            ("So:\n<tool_call>\n{\"name\": \"f\"}\n</tool_call>\n", vec![content("So:"), call("{}")]),
            (r#"<tool_call>{"name":"f","arguments":{"a":1e400}}"#, vec![call(r#"{"a":1e400}"#)]),
            (r#"<tool_call>{"name":"f","arguments":["</tool_call>"]}</tool_call>"#, vec![call(r#"["</tool_call>"]"#)]),
            (r#"<tool_call>{"name":"f","arguments":"{\"a\":1}"}</tool_call>"#, vec![call(r#"{"a":1}"#)]),
            ("<tool_call>oops</tool_call> more", vec![content("<tool_call>oops</tool_call> more")]),
            (r#"<tool_call>{"name":"f","argu"#, vec![content(r#"<tool_call>{"name":"f","argu"#)]),
        ];
        for (text, expected) in cases {
            assert_eq!(split(Thinking::Possible, &[text]), expected, "{text}");
        }
        assert_eq!(split(Thinking::Open, &["\nhm</think>Yes."]), [reasoning("hm"), content("Yes.")]);
    }

    #[test]
    fn how_the_text_is_cut_changes_nothing() {
        let words =
            [THINK[0], THINK[1], CALL[0], CALL[1], r#"{"name":"f"}"#, r#"{"name":""#, "\"}", "\n", " ", "é", "<"];
        for seed in 0..3000 {
            let mut random = Random::new(seed);
            let text = String::from_iter((0..random.below(12)).map(|_| words[random.below(words.len())]));
            let pieces = Vec::from_iter(text.split_inclusive(|_| true).map(str::to_owned));
            let pieces = Vec::from_iter(pieces.chunks(1 + random.below(9)).map(<[String]>::concat));
            let thinking = [Thinking::Off, Thinking::Possible, Thinking::Open][random.below(3)];
            let cut = split(thinking, &Vec::from_iter(pieces.iter().map(String::as_str)));
            assert_eq!(cut, split(thinking, &[&text]), "{text:?}");
        }
    }
}
