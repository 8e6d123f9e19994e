//! Writes a request's schemas and tools as one grammar, in llguidance's dialect of Lark.

use std::fmt::Display;

use serde_json::{Map, Value, json};

use crate::TokenId;
use crate::chat::calls::{Body, Types, xml};
use crate::chat::constraints::{Constraints, ToolConstraint};
use crate::chat::problem::{Problem, Subject};
use crate::chat::schema::{Budget, Schema};
use crate::chat::thinking::Thinking;

/// More tags than any model has, for thinking and calls together.
pub(super) const MAX_TAGS: usize = 8;

/// A grammar that is not compiled yet.
pub struct Grammar {
    /// It lacks the rules that say which token each tag is, so that it can be tried on any vocabulary.
    pub lark: String,
    pub(super) subject: Subject,
}

impl Grammar {
    /// The refusal of a grammar that does not compile.
    pub fn refuse(&self, fault: impl Display) -> Problem {
        unenforceable(self.subject, fault)
    }
}

pub(super) fn unenforceable(subject: Subject, fault: impl Display) -> Problem {
    Problem::field(subject, format!("has a schema that cannot be enforced: {fault}"))
}

pub(super) fn tag_rules(tags: impl IntoIterator<Item = TokenId>) -> String {
    tags.into_iter().enumerate().map(|(index, TokenId(id))| format!("tag_{index}: <[{id}]>\n")).collect()
}

pub(super) fn write(constraints: &Constraints) -> Result<Grammar, Problem> {
    let Constraints { content, tags, .. } = constraints;
    let mut writer = Writer { lark: String::new(), tags, budget: Budget::default() };
    writer.start(constraints);
    if let Some(schema) = content {
        let content = schema.rule(&mut writer.budget).map_err(|fault| unenforceable(Subject::Format, fault))?;
        writer.rule("content", content);
    }
    writer.calls(constraints).map_err(|fault| unenforceable(Subject::Tools, fault))?;
    Ok(Grammar { lark: writer.lark, subject: if content.is_some() { Subject::Format } else { Subject::Tools } })
}

struct Writer<'a> {
    lark: String,
    /// The spellings of the tokens in [`tag_rules`].
    tags: &'a [String],
    budget: Budget,
}

impl Writer<'_> {
    fn rule(&mut self, name: impl Display, body: impl Display) {
        self.lark += &format!("{name}: {body}\n");
    }

    /// The symbols that spell `text`, with each tag as its token.
    fn spell(&self, text: &str) -> String {
        let found = self.tags.iter().enumerate().filter_map(|(index, tag)| Some((text.find(tag)?, index))).min();
        match found {
            Some((at, index)) => {
                format!("{} tag_{index} {}", quote(&text[..at]), self.spell(&text[at + self.tags[index].len()..]))
            }
            None => quote(text),
        }
    }

    fn start(&mut self, constraints: &Constraints) {
        let [open, close] = constraints.think_tags.each_ref().map(|tag| self.spell(tag));
        let thinking = match constraints.thinking {
            Thinking::Possible => format!(r#"({open} TEXT? {close} "\n\n"?)?"#),
            Thinking::Open => format!(r#"TEXT? {close} "\n\n"?"#),
            Thinking::Off => String::new(),
        };
        let body = match constraints {
            Constraints { tools, .. } if tools.is_empty() => "content",
            Constraints { must_call: true, .. } => "calls",
            Constraints { content: Some(_), .. } => "(calls | content)",
            _ if constraints.syntax().is_bare() => "(calls | PROSE)",
            _ => "TEXT? calls?",
        };
        self.rule("start", format_args!("{thinking} {body}"));
        self.rule("TEXT", "/(?s:.)+/");
        self.rule("PROSE", r"/\s*[^\s{](?s:.)*/");
    }

    fn calls(&mut self, constraints: &Constraints) -> Result<(), String> {
        let tools = Vec::from_iter(constraints.tools.iter().filter(|tool| tool.is_callable));
        if tools.is_empty() {
            return Ok(());
        }
        let syntax = constraints.syntax();
        let [before, between, after] = syntax.frame.map(|text| self.spell(text));
        let more =
            if syntax.is_parallel && !constraints.one_call { format!("({between} call)*") } else { String::new() };
        self.rule("calls", format_args!("{before} call {more} {after}"));
        self.rule("call", Vec::from_iter((0..tools.len()).map(|index| format!("call_{index}"))).join(" | "));
        for (index, tool) in tools.iter().enumerate() {
            let arguments = format!("arguments_{index}");
            let name = quote(&tool.name);
            let call = match syntax.body {
                // The lexer never backs up, so a call is cut where JSON is, in case `content` starts the same way.
                Body::Json(key) => {
                    let [name, key] = [name, quote(key)].map(|json| quote(&json));
                    format!(r#""{{" "\"name\"" ": " {name} ", " {key} ": " {arguments} "}}""#)
                }
                Body::Named(separator) => format!("{name} {} {arguments}", self.spell(separator)),
                Body::Xml => {
                    let head = quote(&format!("{}{}>\n", xml::FUNCTION, tool.name));
                    format!("{head} {arguments} {}", quote(xml::FUNCTION_END))
                }
            };
            self.rule(format_args!("call_{index}"), call);
            let body = match syntax.body {
                Body::Xml => self.xml_parameters(&arguments, tool)?,
                _ => tool.parameters.rule(&mut self.budget)?,
            };
            self.rule(arguments, body);
        }
        if syntax.body == Body::Xml {
            self.rule("bare_string[lazy]", format_args!("/(?s:.*)/ {}", quote(&end_of_value())));
        }
        Ok(())
    }

    /// The parameters in the schema's order. Of a string's keywords, only `enum` is enforced.
    fn xml_parameters(&mut self, prefix: &str, tool: &ToolConstraint) -> Result<String, String> {
        let root = &tool.parameters.keywords;
        let Some(properties) = root.get("properties").and_then(Value::as_object).filter(|all| !all.is_empty()) else {
            let is_closed = root.get("additionalProperties") == Some(&Value::Bool(false));
            let any = format!(r#"({} /[^>\n]+>\n/ bare_string)*"#, quote(xml::PARAMETER));
            return Ok(if is_closed { r#""""#.into() } else { any });
        };
        let required = root.get("required").and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
        let mut parameters = Vec::new();
        for (index, (key, schema)) in properties.iter().enumerate() {
            let choices =
                schema["enum"].as_array().and_then(|all| Option::<Vec<_>>::from_iter(all.iter().map(Value::as_str)));
            let value = match choices.filter(|choices| !choices.is_empty()) {
                Some(choices) => {
                    let each = choices.into_iter().map(|choice| quote(&[choice, &end_of_value()].concat()));
                    format!("({})", Vec::from_iter(each).join(" | "))
                }
                None if Types::of(root, key).may_be_string() => "bare_string".into(),
                None => {
                    let json = subschema(&tool.parameters, schema).rule(&mut self.budget)?;
                    self.rule(format_args!("{prefix}_{index}"), json);
                    format!("{prefix}_{index} {}", quote(&end_of_value()))
                }
            };
            let optional = if required.iter().any(|name| name == key) { "" } else { "?" };
            parameters.push(format!("({} {value}){optional}", quote(&format!("{}{key}>\n", xml::PARAMETER))));
        }
        Ok(parameters.join(" "))
    }
}

/// One property's schema. If it has references, the tool's whole schema becomes a definition in it, and they move there.
fn subschema(root: &Schema, property: &Value) -> Schema {
    let mut keywords = property.as_object().cloned().unwrap_or_default();
    if property.to_string().contains("\"$ref\"") {
        let mut whole = root.keywords.clone();
        whole.remove("$id");
        keywords.insert("$defs".into(), json!({ "tool": whole }));
        move_references(&mut keywords, "#/$defs/tool");
    }
    Schema { keywords, strict: root.strict }
}

/// Makes every pointer from the root start at `base`.
fn move_references(schema: &mut Map<String, Value>, base: &str) {
    for (keyword, value) in schema {
        match value {
            Value::String(to) if keyword == "$ref" && (to == "#" || to.starts_with("#/")) => {
                to.replace_range(..1, base)
            }
            Value::Object(inner) => move_references(inner, base),
            Value::Array(all) => {
                all.iter_mut().filter_map(Value::as_object_mut).for_each(|inner| move_references(inner, base))
            }
            _ => {}
        }
    }
}

fn end_of_value() -> String {
    format!("\n{}\n", xml::PARAMETER_END)
}

/// Lark's strings are JSON's. An empty one is no symbol at all.
fn quote(text: &str) -> String {
    if text.is_empty() { String::new() } else { Value::from(text).to_string() }
}
