//! `tools`, `tool_choice` and `response_format`, and the grammar that they call for.

use llguidance::Matcher;
use serde_json::{Map, Value, json};

use super::fields::Fields;
use crate::error::{ApiError, ApiResult};
use crate::format::Thinking;
use crate::grammar::{Schema, Shape};
use crate::served::Served;

const MAX_TOOLS: usize = 128;
const MAX_NAME_BYTES: usize = 128;
const MAX_SCHEMA_DEPTH: usize = 48;
/// Compiling recurses along `$ref`s and along properties, so this bounds its stack.
const MAX_SCHEMA_VALUES: usize = 10_000;
/// In one object. Compiling takes time by their square.
const MAX_PROPERTIES: usize = 256;

/// What a request demands of the answer's form.
#[derive(Default)]
pub struct Demands {
    /// The tools as the client wrote them, for the template.
    pub offered: Vec<Value>,
    callable: Vec<(String, Schema)>,
    must_call: bool,
    many_calls: bool,
    content: Option<Schema>,
}

impl Demands {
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

    pub fn take_with_tools(served: &Served, fields: &mut Fields) -> ApiResult<Self> {
        let mut demands = Self::take_format(fields)?;
        demands.many_calls = fields.take("parallel_tool_calls")? != Some(false);
        demands.offered = fields.take("tools")?.unwrap_or_default();
        if demands.offered.len() > MAX_TOOLS {
            return Err(fields.invalid("tools", format_args!("may have at most {MAX_TOOLS}")));
        }
        for (index, offered) in demands.offered.iter().enumerate() {
            demands.callable.push(tool(Fields::at(&format!("tools[{index}]"), offered.clone())?)?);
        }
        demands.choose(fields.value("tool_choice").unwrap_or_else(|| "auto".into()))?;
        if demands.has_tools() && served.format.call.is_none() {
            let known = "it takes models that write JSON between <tool_call> tags, as Qwen2.5 and Qwen3 do";
            return Err(fields
                .invalid("tools", format_args!("cannot be used: halfbyte cannot read this model's calls; {known}")));
        }
        Ok(demands)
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
            Some("none") => (self.offered, self.callable) = Default::default(),
            Some("auto") => {}
            Some("required") if self.has_tools() => self.must_call = true,
            Some("required") => return Err(invalid("needs `tools`")),
            _ => return Err(invalid("must be none, auto, required, a function, or allowed_tools with a mode")),
        }
        if let Some(named) = named {
            let names = Vec::from_iter(named.iter().take(MAX_TOOLS).map(|tool| tool["function"]["name"].as_str()));
            self.callable.retain(|(name, _)| names.contains(&Some(name)));
            if names.is_empty()
                || !names.iter().all(|name| self.callable.iter().any(|(known, _)| Some(&known[..]) == *name))
            {
                return Err(invalid("must name functions that are in `tools`"));
            }
            self.many_calls &= choice["type"] != "function";
        }
        Ok(())
    }

    pub fn has_tools(&self) -> bool {
        !self.offered.is_empty()
    }

    /// `None` if the model is free to say anything.
    pub fn grammar(&self, served: &Served, thinking: Thinking) -> ApiResult<Option<Matcher>> {
        let Self { callable: tools, must_call, many_calls, content, .. } = self;
        let restricted = *must_call || !many_calls || tools.len() < self.offered.len();
        if content.is_none() && !(self.has_tools() && (restricted || tools.iter().any(|(_, schema)| schema.strict))) {
            return Ok(None);
        }
        let shape =
            Shape { thinking, content: content.as_ref(), tools, must_call: *must_call, many_calls: *many_calls };
        served.grammars()?.compile(&shape).map(Some).map_err(|cause| {
            let field = if content.is_some() { "response_format" } else { "tools" };
            ApiError::invalid(field, format_args!("has a schema that cannot be enforced: {cause}"))
        })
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
    let (mut level, mut values, mut widest) = (Vec::from_iter(schema.values()), 0, properties(&schema));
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
