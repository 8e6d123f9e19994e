//! Grammars that hold an answer to a JSON schema or to tool calls, enforced by llguidance.

use std::fmt::Write;
use std::sync::Arc;

use halfbyte_core::TokenId;
use halfbyte_core::chat::Prompter;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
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

pub struct Grammars {
    factory: ParserFactory,
    /// The opening and closing tags, in the grammar's notation for tokens.
    think: Option<[String; 2]>,
    call: Option<[String; 2]>,
}

impl Grammars {
    pub fn new(prompter: &Prompter, format: &Format) -> Result<Self, String> {
        let tokenizer = prompter.tokenizer();
        let tags = Vec::from_iter(format.think.into_iter().chain(format.call).flatten());
        let count = tokenizer.vocabulary() as u32;
        let ends = Vec::from_iter(prompter.end_tokens().iter().map(|token| token.0).filter(|&id| id < count));
        let first_end = *ends.first().ok_or("the model has no end token")?;
        // A marked token matches no text, so tags can stand only where the grammar names them.
        let words = Vec::from_iter((0..count).map(|id| match tokenizer.token_bytes(TokenId(id)) {
            Some((bytes, false)) if !tags.contains(&TokenId(id)) && !ends.contains(&id) => bytes,
            _ => [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<{id}>").as_bytes()].concat(),
        }));
        let trie = TokTrie::from(&TokRxInfo::new(count, first_end), &words).with_eos_tokens(&ends);
        let vocabulary: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&vocabulary).map_err(|cause| cause.to_string())?;
        factory.quiet().limits_mut().verbose_errors = false;
        let named = |tags: [TokenId; 2]| tags.map(|TokenId(id)| format!("<[{id}]>"));
        Ok(Self { factory, think: format.think.map(named), call: format.call.map(named) })
    }

    pub fn compile(&self, spec: &GrammarSpec) -> Result<Matcher, String> {
        let mut matcher = Matcher::new(self.factory.create_parser(TopLevelGrammar::from_lark(self.lark(spec))));
        // Some faults show only with the first mask.
        let fault = matcher.compute_mask().err().map(|cause| cause.to_string());
        // After its first line, a fault quotes the grammar, which the client did not write.
        fault.map_or(Ok(matcher), |fault| Err(fault.lines().next().unwrap_or_default().to_owned()))
    }

    fn lark(&self, spec: &GrammarSpec) -> String {
        let thinking = match (&self.think, spec.thinking) {
            (Some([open, close]), Thinking::Possible) => format!(r#"({open} TEXT? {close} "\n\n")?"#),
            (Some([_, close]), Thinking::Open) => format!(r#"TEXT? {close} "\n\n""#),
            _ => String::new(),
        };
        let body = match (spec.tools.is_empty(), spec.must_call, spec.content.is_some()) {
            (true, ..) => "content",
            (false, true, _) => "calls",
            (false, false, true) => "(calls | content)",
            (false, false, false) => "TEXT? calls?",
        };
        let mut lark = format!("start: {thinking} {body}\nTEXT: /(?s:.)+/\n");
        if let Some(schema) = spec.content {
            writeln!(lark, "content: {}", schema.rule()).ok();
        }
        if let Some([open, close]) = &self.call
            && !spec.tools.is_empty()
        {
            let more = if spec.parallel_calls { r#"("\n" call)*"# } else { "" };
            let each = Vec::from_iter(spec.tools.iter().enumerate().map(|(index, (name, _))| {
                format!("{} arguments_{index}", json!(format!("\n{{\"name\": {}, \"arguments\": ", json!(name))))
            }));
            writeln!(lark, "calls: call {more}\ncall: {open} ({}) \"}}\\n\" {close}", each.join(" | ")).ok();
            for (index, (_, schema)) in spec.tools.iter().enumerate() {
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
