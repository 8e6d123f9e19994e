//! How thinking is marked, and how it is asked for, in every spelling that templates have.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::TokenId;
use crate::text::Tokenizer;

/// The tags around thinking. A model has a pair if both are tokens.
const TAGS: [[&str; 2]; 5] = [
    ["<think>", "</think>"],
    ["[THINK]", "[/THINK]"],
    ["<thinking>", "</thinking>"],
    ["<seed:think>", "</seed:think>"],
    ["<|START_THINKING|>", "<|END_THINKING|>"],
];
/// The variables by which templates turn thinking on and off.
const SWITCHES: [&str; 2] = ["enable_thinking", "thinking"];
pub(super) const EFFORT_VARIABLE: &str = "reasoning_effort";
/// The keys under which templates look for a message's thinking.
pub(super) const MESSAGE_KEYS: [&str; 3] = ["reasoning_content", "reasoning", "thinking"];

/// How hard a model should think, in OpenAI's words. A template that lacks a level gets the nearest that it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[expect(missing_docs, reason = "the names are the scale")]
pub enum Effort {
    None,
    Minimal,
    Low,
    Medium,
    High,
    XHigh,
    Max,
}

impl Effort {
    pub(super) const ALL: [Self; 7] =
        [Self::None, Self::Minimal, Self::Low, Self::Medium, Self::High, Self::XHigh, Self::Max];

    /// The nearest of `levels` that agrees on whether to think at all.
    pub(super) fn nearest(self, levels: &[Self]) -> Option<Self> {
        let alike = levels.iter().copied().filter(|&level| (level == Self::None) == (self == Self::None));
        alike.min_by_key(|&level| (level as u8).abs_diff(self as u8))
    }
}

/// Gives every switch the caller's wish, unless it has a value of its own.
pub(super) fn set_switches(variables: &mut Map<String, Value>, thinks: Option<bool>) {
    let given = SWITCHES.iter().find_map(|name| variables.get(*name)?.as_bool());
    if let Some(thinks) = given.or(thinks) {
        for name in SWITCHES {
            variables.entry(name).or_insert(thinks.into());
        }
    }
}

/// The thought and the rest of a text that starts with thinking between tags.
pub(super) fn split_thinking(text: &str) -> Option<(&str, &str)> {
    let split = TAGS.iter().find_map(|[open, close]| text.trim_start().strip_prefix(open)?.split_once(close));
    split.map(|(thought, said)| (thought.trim(), said.trim_start()))
}

/// Where a prompt leaves the model's thinking.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Thinking {
    /// The model has none, or the prompt has closed it.
    #[default]
    Off,
    /// The answer may open it.
    Possible,
    /// The prompt has opened it.
    Open,
}

/// One model's opening and closing tag.
#[derive(Clone, Copy, Debug)]
pub(super) struct ThinkTags {
    pub texts: [&'static str; 2],
    pub tokens: [TokenId; 2],
}

impl ThinkTags {
    pub fn find(tokenizer: &Tokenizer) -> Option<Self> {
        TAGS.into_iter().find_map(|texts| {
            let [open, close] = texts.map(|text| tokenizer.token_id(text));
            Some(Self { texts, tokens: [open?, close?] })
        })
    }

    /// Moves `thinking` past a token and its text. Returns whether that is part of the thinking, as the tags are.
    pub fn advance(&self, thinking: &mut Thinking, token: TokenId, text: &str) -> bool {
        let [open, close] = self.tokens;
        let was_open = *thinking == Thinking::Open;
        match thinking {
            Thinking::Possible if token == open => *thinking = Thinking::Open,
            Thinking::Possible if !text.trim().is_empty() => *thinking = Thinking::Off,
            Thinking::Open if token == close => *thinking = Thinking::Off,
            _ => {}
        }
        was_open || *thinking == Thinking::Open
    }

    /// `begun` is what the prompt already has of the answer.
    pub fn after(&self, prompt: &str, begun: &str) -> Thinking {
        let [open, close] = self.texts;
        let prompt = prompt.trim_end();
        if prompt.ends_with(open) || begun.rfind(open) > begun.rfind(close) {
            Thinking::Open
        } else if prompt.ends_with(close) || !begun.trim().is_empty() {
            Thinking::Off
        } else {
            Thinking::Possible
        }
    }
}
