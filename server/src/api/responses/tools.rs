//! `tools` and `tool_choice`. A template knows no namespaces, so a function in one is shown as `namespace.function`.

use std::collections::HashSet;

use halfbyte_core::chat::{Tool, ToolChoice, Tools};
use serde_json::{Map, Value};

use crate::api::fields::Fields;
use crate::error::ApiResult;

/// Each of its functions repeats a namespace's name.
const MAX_NAMESPACE_BYTES: usize = 128;

/// The names of a request's namespaces.
#[derive(Default)]
pub struct Namespaces(HashSet<String>);

impl Namespaces {
    /// Undoes [`qualified_name`].
    pub fn split<'a>(&self, name: &'a str) -> (Option<&'a str>, &'a str) {
        let mut cuts = name.match_indices('.').map(|(at, _)| (&name[..at], &name[at + 1..]));
        let cut = cuts.find(|(namespace, _)| self.0.contains(*namespace));
        cut.map_or((None, name), |(namespace, function)| (Some(namespace), function))
    }
}

pub fn qualified_name(namespace: Option<&str>, function: &str) -> String {
    namespace.map_or_else(|| function.to_owned(), |namespace| format!("{namespace}.{function}"))
}

pub fn take(fields: &mut Fields) -> ApiResult<(Tools, Namespaces)> {
    let mut tools = Tools::default();
    let mut namespaces = Namespaces::default();
    for mut tool in fields.children("tools")? {
        if tool.peek("type").is_some_and(|kind| kind == "namespace") {
            let name: String = tool.require("name")?;
            tools.offered.extend(namespace(tool, &name)?);
            namespaces.0.insert(name);
        } else {
            tools.offered.push(function(tool, None, None)?);
        }
    }
    tools.one_call = fields.take("parallel_tool_calls")? == Some(false);
    take_choice(fields, &mut tools)?;
    Ok((tools, namespaces))
}

/// The namespace's description is shown once, before that of its first function.
fn namespace(mut fields: Fields, name: &str) -> ApiResult<Vec<Tool>> {
    if name.len() > MAX_NAMESPACE_BYTES {
        return Err(fields.invalid("name", format_args!("may have at most {MAX_NAMESPACE_BYTES} bytes")));
    }
    let mut preface = fields.take("description")?;
    fields.children("tools")?.into_iter().map(|tool| function(tool, Some(name), preface.take())).collect()
}

fn function(mut fields: Fields, namespace: Option<&str>, preface: Option<String>) -> ApiResult<Tool> {
    let kind: String = fields.require("type")?;
    if kind != "function" {
        let advice = if kind == "web_search" { " (in Codex, set `web_search = \"disabled\"`)" } else { "" };
        return Err(fields.invalid("type", format_args!("is `{kind}`, but only functions work; leave it out{advice}")));
    }
    let name = qualified_name(namespace, &fields.require::<String>("name")?);
    let paragraphs = Vec::from_iter(preface.into_iter().chain(fields.take("description")?));
    let no_parameters = || Map::from_iter([("type".into(), "object".into()), ("properties".into(), Map::new().into())]);
    let parameters = fields.take("parameters")?.unwrap_or_else(no_parameters);
    Ok(Tool::new(name, paragraphs.join("\n\n").trim(), parameters).strict(fields.flag("strict")?))
}

fn take_choice(fields: &mut Fields, tools: &mut Tools) -> ApiResult<()> {
    const NAME: &str = "tool_choice";
    let mode: Option<String> = match fields.value(NAME) {
        None => return Ok(()),
        Some(Value::String(mode)) => Some(mode),
        Some(object) => {
            let mut choice = Fields::at(NAME, object)?;
            match choice.require::<String>("type")?.as_str() {
                "function" => {
                    tools.allowed = Some(vec![chosen_name(choice)?]);
                    tools.one_call = true;
                    Some("required".into())
                }
                "allowed_tools" => {
                    tools.allowed =
                        Some(choice.children("tools")?.into_iter().map(chosen_name).collect::<Result<_, _>>()?);
                    choice.take("mode")?
                }
                _ => None,
            }
        }
    };
    tools.choice = match mode.as_deref() {
        Some("auto") => ToolChoice::Auto,
        Some("none") => ToolChoice::None,
        Some("required") => ToolChoice::Required,
        _ => return Err(fields.invalid(NAME, "must be none, auto, required, a function, or allowed_tools with a mode")),
    };
    Ok(())
}

fn chosen_name(mut fields: Fields) -> ApiResult<String> {
    let namespace: Option<String> = fields.take("namespace")?;
    Ok(qualified_name(namespace.as_deref(), &fields.require::<String>("name")?))
}
