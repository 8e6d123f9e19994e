//! Writes a request's schemas and tools as one grammar, in llguidance's dialect of Lark.

use std::fmt::Write;

use halfbyte_core::TokenId;
use serde_json::{Map, Value, json};

use crate::format::{Format, Thinking};

/// A JSON schema.
pub struct Schema {
    pub keywords: Map<String, Value>,
    /// Whether a keyword that cannot be enforced is an error.
    pub strict: bool,
}

/// What may follow the thinking.
pub struct GrammarSpec<'a> {
    pub thinking: Thinking,
    /// What an answer with no call must match. By default any text.
    pub content: Option<&'a Schema>,
    /// The tools that it may call, by name.
    pub tools: &'a [(String, Schema)],
    pub must_call: bool,
    pub parallel_calls: bool,
}

/// The rules that say which tokens a model's tags are. They stand apart, because a trial has other tokens.
pub fn tag_rules(format: &Format) -> String {
    let rules = |name, tags: Option<[TokenId; 2]>| {
        tags.map(|[TokenId(open), TokenId(close)]| format!("open_{name}: <[{open}]>\nclose_{name}: <[{close}]>\n"))
    };
    [rules("think", format.think), rules("call", format.call)].into_iter().flatten().collect()
}

impl GrammarSpec<'_> {
    /// The grammar, but for its [`tag_rules`].
    pub(super) fn lark(&self) -> String {
        let thinking = match self.thinking {
            Thinking::Possible => r#"(open_think TEXT? close_think "\n\n")?"#,
            Thinking::Open => r#"TEXT? close_think "\n\n""#,
            Thinking::Off => "",
        };
        let body = match (self.tools.is_empty(), self.must_call, self.content.is_some()) {
            (true, ..) => "content",
            (false, true, _) => "calls",
            (false, false, true) => "(calls | content)",
            (false, false, false) => "TEXT? calls?",
        };
        let mut lark = format!("start: {thinking} {body}\nTEXT: /(?s:.)+/\n");
        if let Some(schema) = self.content {
            writeln!(lark, "content: {}", schema.rule()).ok();
        }
        if !self.tools.is_empty() {
            let more = if self.parallel_calls { r#"("\n" call)*"# } else { "" };
            let each = Vec::from_iter(self.tools.iter().enumerate().map(|(index, (name, _))| {
                format!("{} arguments_{index}", json!(format!("\n{{\"name\": {}, \"arguments\": ", json!(name))))
            }));
            writeln!(lark, "calls: call {more}\ncall: open_call ({}) \"}}\\n\" close_call", each.join(" | ")).ok();
            for (index, (_, schema)) in self.tools.iter().enumerate() {
                writeln!(lark, "arguments_{index}: {}", schema.rule()).ok();
            }
        }
        lark
    }
}

impl Schema {
    fn rule(&self) -> String {
        let mut keywords = self.keywords.clone();
        // With free whitespace, a model that wants to say something else pads for ever.
        let options = json!({
            "whitespace_flexible": false,
            "item_separator": ", ?",
            "key_separator": ": ?",
            "coerce_one_of": true,
            "lenient": !self.strict,
        });
        keywords.insert("x-guidance".into(), options);
        format!("%json {}", Value::Object(keywords))
    }
}
