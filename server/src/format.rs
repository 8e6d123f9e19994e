//! How a model marks its thinking and its tool calls.

use halfbyte_core::TokenId;
use halfbyte_core::chat::Prompter;
use halfbyte_core::text::Chat;
use serde_json::json;

pub const THINK: [&str; 2] = ["<think>", "</think>"];
pub const CALL: [&str; 2] = ["<tool_call>", "</tool_call>"];

/// Each pair of tags that the model has, as tokens.
pub struct Format {
    pub think: Option<[TokenId; 2]>,
    pub call: Option<[TokenId; 2]>,
}

/// Where a prompt leaves the model's thinking.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Thinking {
    /// The model has none, or the prompt has closed it.
    Off,
    /// The answer may open it.
    Possible,
    /// The prompt has opened it.
    Open,
}

impl Format {
    pub fn detect(prompter: &Prompter) -> Self {
        // A special token would not reach the text.
        let visible = |id: &TokenId| prompter.tokenizer().token_bytes(*id).is_some_and(|(_, special)| !special);
        let tags = |tags: [&str; 2]| {
            let [open, close] = tags.map(|tag| prompter.tokenizer().token_id(tag).filter(visible));
            Some([open?, close?])
        };
        let call = match tags(CALL) {
            Some(call) if writes_json_calls(prompter) => Some(call),
            _ => None,
        };
        Self { think: tags(THINK), call }
    }

    pub fn thinking_after(&self, prompt: &str) -> Thinking {
        let ends_with = |tag| prompt.trim_end().ends_with(tag);
        match self.think {
            Some(_) if ends_with(THINK[0]) => Thinking::Open,
            Some(_) if !ends_with(THINK[1]) => Thinking::Possible,
            _ => Thinking::Off,
        }
    }
}

/// Renders a sample call to find out. The tags alone prove nothing: other families put XML between them, or have a
/// template that ignores tools.
fn writes_json_calls(prompter: &Prompter) -> bool {
    let call = json!({ "type": "function", "function": { "name": "probe", "arguments": {} } });
    let messages = [
        json!({ "role": "user", "content": "Go." }),
        json!({ "role": "assistant", "content": "", "tool_calls": [call] }),
        json!({ "role": "tool", "content": "Done." }),
    ];
    let parameters = json!({ "type": "object", "properties": {} });
    let tools =
        [json!({ "type": "function", "function": { "name": "offered", "description": "", "parameters": parameters } })];
    let chat = Chat { messages: &messages, tools: Some(&tools), variables: None, now: Default::default() };
    let expected = "<tool_call>\n{\"name\": \"probe\", \"arguments\": {}}";
    prompter.render(&chat).is_ok_and(|text| text.contains(expected) && text.contains("offered"))
}
