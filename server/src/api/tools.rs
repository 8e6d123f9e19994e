//! `tools`, `tool_choice` and `response_format`, and the grammar that they call for.

use serde_json::{Map, Value, json};

use super::fields::Fields;
use crate::error::{ApiError, ApiResult};
use crate::format::Thinking;
use crate::grammar::{Grammar, GrammarSpec, Schema};
use crate::state::AppState;

const MAX_TOOLS: usize = 128;
const MAX_NAME_BYTES: usize = 128;
const MAX_SCHEMA_DEPTH: usize = 48;
const MAX_SCHEMA_VALUES: usize = 10_000;
/// The most properties in one object. Compiling takes time by their square.
const MAX_PROPERTIES: usize = 256;

/// What a request requires of the answer's form.
#[derive(Default)]
pub struct Constraints {
    /// The tools as the client wrote them, for the template.
    pub offered: Vec<Value>,
    callable: Vec<(String, Schema)>,
    must_call: bool,
    parallel_calls: bool,
    content: Option<Schema>,
}

impl Constraints {
    pub fn take_format(fields: &mut Fields) -> ApiResult<Self> {
        let Some(mut format) = fields.child("response_format")? else { return Ok(Self::default()) };
        let keywords = match format.require::<String>("type")?.as_str() {
            "text" => None,
            "json_object" => Some(any_object()),
            "json_schema" => Some(schema(&mut format.required_child("json_schema")?, "schema")?),
            _ => return Err(format.invalid("type", "must be text, json_object or json_schema")),
        };
        format.finish(&[])?;
        Ok(Self { content: keywords.map(|keywords| Schema { keywords, strict: true }), ..Self::default() })
    }

    pub fn take_with_tools(state: &AppState, fields: &mut Fields) -> ApiResult<Self> {
        let mut constraints = Self::take_format(fields)?;
        constraints.parallel_calls = fields.take("parallel_tool_calls")? != Some(false);
        constraints.offered = fields.take("tools")?.unwrap_or_default();
        if constraints.offered.len() > MAX_TOOLS {
            return Err(fields.invalid("tools", format_args!("may have at most {MAX_TOOLS}")));
        }
        for (index, offered) in constraints.offered.iter().enumerate() {
            constraints.callable.push(tool(Fields::at(&format!("tools[{index}]"), offered.clone())?)?);
        }
        constraints.choose(fields.value("tool_choice").unwrap_or_else(|| "auto".into()))?;
        if constraints.has_tools() && state.format.call.is_none() {
            let known = "it takes models that write JSON between <tool_call> tags, as Qwen2.5 and Qwen3 do";
            return Err(fields
                .invalid("tools", format_args!("cannot be used: halfbyte cannot read this model's calls; {known}")));
        }
        Ok(constraints)
    }

    fn choose(&mut self, choice: Value) -> ApiResult<()> {
        let invalid = |problem: &str| ApiError::invalid("tool_choice", problem);
        let (mode, named) = match (choice.as_str(), choice["type"].as_str(), &choice["allowed_tools"]) {
            (Some(mode), ..) => (Some(mode), None),
            (_, Some("function"), _) => (Some("required"), Some(std::slice::from_ref(&choice))),
            (_, Some("allowed_tools"), allowed) => {
                (allowed["mode"].as_str(), allowed["tools"].as_array().map(|all| &all[..]))
            }
            _ => (None, None),
        };
        match mode {
            Some("none") => {
                self.offered.clear();
                self.callable.clear();
            }
            Some("auto") => {}
            Some("required") if self.has_tools() => self.must_call = true,
            Some("required") => return Err(invalid("needs `tools`")),
            _ => return Err(invalid("must be none, auto, required, a function, or allowed_tools with a mode")),
        }
        if let Some(named) = named {
            let names = Vec::from_iter(named.iter().take(MAX_TOOLS).map(|tool| tool["function"]["name"].as_str()));
            self.callable.retain(|(name, _)| names.contains(&Some(name)));
            let is_callable = |name: &Option<&str>| self.callable.iter().any(|(known, _)| Some(&known[..]) == *name);
            if names.is_empty() || !names.iter().all(is_callable) {
                return Err(invalid("must name functions that are in `tools`"));
            }
            self.parallel_calls &= choice["type"] != "function";
        }
        Ok(())
    }

    pub fn has_tools(&self) -> bool {
        !self.offered.is_empty()
    }

    /// `None` if the model is free to say anything.
    pub fn grammar(&self, state: &AppState, thinking: Thinking) -> ApiResult<Option<Grammar>> {
        let Self { callable: tools, must_call, parallel_calls, content, .. } = self;
        let restricted = *must_call || !parallel_calls || tools.len() < self.offered.len();
        let constrains_calls = self.has_tools() && (restricted || tools.iter().any(|(_, schema)| schema.strict));
        if content.is_none() && !constrains_calls {
            return Ok(None);
        }
        let spec = GrammarSpec {
            thinking,
            content: content.as_ref(),
            tools,
            must_call: *must_call,
            parallel_calls: *parallel_calls,
        };
        // The compiler is built here, on a thread that may take its time.
        state.grammars()?;
        Ok(Some(Grammar::new(&spec)))
    }
}

fn tool(mut fields: Fields) -> ApiResult<(String, Schema)> {
    fields.only("type", &json!("function"))?;
    let mut function = fields.required_child("function")?;
    let name: String = function.require("name")?;
    if name.is_empty() || name.len() > MAX_NAME_BYTES {
        return Err(function.invalid("name", format_args!("must have from 1 to {MAX_NAME_BYTES} bytes")));
    }
    let mut keywords = schema(&mut function, "parameters")?;
    keywords.entry("type").or_insert_with(|| "object".into());
    Ok((name, Schema { keywords, strict: function.flag("strict")? }))
}

fn any_object() -> Map<String, Value> {
    Map::from_iter([("type".into(), "object".into())])
}

fn schema(fields: &mut Fields, name: &str) -> ApiResult<Map<String, Value>> {
    let schema = fields.take(name)?.unwrap_or_else(any_object);
    let properties =
        |object: &Map<String, Value>| object.get("properties").and_then(Value::as_object).map_or(0, Map::len);
    let mut level = Vec::from_iter(schema.values());
    let mut values = 0;
    let mut widest = properties(&schema);
    for _ in 0..MAX_SCHEMA_DEPTH {
        values += level.len();
        widest = level.iter().filter_map(|value| value.as_object()).map(properties).fold(widest, usize::max);
        let inner = level.iter().flat_map(|value| {
            value.as_object().into_iter().flat_map(Map::values).chain(value.as_array().into_iter().flatten())
        });
        level = inner.collect();
    }
    if !level.is_empty() || values > MAX_SCHEMA_VALUES || widest > MAX_PROPERTIES {
        let limits = format!(
            "{MAX_SCHEMA_DEPTH} levels, {MAX_SCHEMA_VALUES} values, and {MAX_PROPERTIES} properties in an object"
        );
        return Err(fields.invalid(name, format_args!("may have {limits}")));
    }
    Ok(schema)
}
