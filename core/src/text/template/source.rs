//! Finds a folder's templates and rewrites what minijinja would read differently from Jinja.

use serde_json::Value;

use crate::Result;
use crate::checkpoint::{Document, Documents};
use crate::text::with_plain_newlines;

pub(super) const DEFAULT: &str = "default";
pub(super) const TOOL_USE: &str = "tool_use";

/// Templates by name. Only the two that a request can select are kept.
type Templates = Vec<(&'static str, String)>;

/// The first file that has templates, and those templates.
pub(super) fn find(documents: &Documents) -> Result<Option<(&Document, Templates)>> {
    if let Some(file) = documents.get("chat_template.jinja") {
        return Ok(Some((file, vec![(DEFAULT, file.text().to_owned())])));
    }
    for file in ["chat_template.json", "tokenizer_config.json"].iter().filter_map(|name| documents.get(name)) {
        let field = &file.json::<Value>()?["chat_template"];
        if !field.is_null() {
            let problem = "has a bad `chat_template`; give a string, or a list of objects with `name` and `template`";
            return Ok(Some((file, templates(field).ok_or_else(|| file.error(problem))?)));
        }
    }
    Ok(None)
}

fn templates(field: &Value) -> Option<Templates> {
    let named: Vec<(&str, &Value)> = match field {
        Value::Array(list) => {
            list.iter().map(|entry| Some((entry["name"].as_str()?, &entry["template"]))).collect::<Option<_>>()?
        }
        Value::Object(by_name) => by_name.iter().map(|(name, text)| (name.as_str(), text)).collect(),
        single => vec![(DEFAULT, single)],
    };
    let wanted = |(name, text)| Some(([DEFAULT, TOOL_USE].into_iter().find(|&known| known == name)?, text));
    named.into_iter().filter_map(wanted).map(|(name, text): (_, &Value)| Some((name, text.as_str()?.into()))).collect()
}

/// Makes every line end `\n`, as Jinja does, and turns `{% generation %}` into `{% with %}`. That tag only marks the
/// assistant's text for training; `with` has the same scope and takes the same whitespace controls.
pub(super) fn prepare(template: &str) -> String {
    let template = with_plain_newlines(template);
    let mut prepared = String::new();
    let mut rest = template.as_str();
    let mut in_raw_block = false;
    while let Some(start) = rest.find('{') {
        prepared.push_str(&rest[..start]);
        rest = &rest[start..];
        let length = match rest.as_bytes().get(1) {
            Some(b'%') if !in_raw_block || keyword(rest) == "endraw" => tag_length(rest, b"%}"),
            Some(b'{') if !in_raw_block => tag_length(rest, b"}}"),
            Some(b'#') if !in_raw_block => rest.find("#}").map_or(rest.len(), |end| end + 2),
            _ => 1,
        };
        let tag = &rest[..length];
        rest = &rest[length..];
        match keyword(tag) {
            "generation" | "endgeneration" => prepared.push_str(&tag.replacen("generation", "with", 1)),
            word => {
                in_raw_block = word == "raw" || (in_raw_block && word != "endraw");
                prepared.push_str(tag);
            }
        }
    }
    prepared + rest
}

/// The first word of the statement that `text` starts with, if it starts with one.
fn keyword(text: &str) -> &str {
    let inside = text.strip_prefix("{%").unwrap_or("").trim_start_matches(['-', '+']).trim_start();
    inside.split(|character: char| !character.is_alphanumeric() && character != '_').next().unwrap_or("")
}

/// The length of the tag that `text` starts with. An `end` inside a string or a dictionary does not count.
fn tag_length(text: &str, end: &[u8]) -> usize {
    let bytes = text.as_bytes();
    let mut at = 2;
    let mut quote = None;
    let mut braces = 0usize;
    while let Some(&byte) = bytes.get(at) {
        match (quote, byte) {
            (Some(_), b'\\') => at += 1,
            (Some(opening), _) if byte == opening => quote = None,
            (None, _) if braces == 0 && bytes[at..].starts_with(end) => return at + end.len(),
            (None, b'"' | b'\'') => quote = Some(byte),
            (None, b'{') => braces += 1,
            (None, b'}') => braces = braces.saturating_sub(1),
            _ => {}
        }
        at += 1;
    }
    text.len()
}
