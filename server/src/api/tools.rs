//! `tools`, `tool_choice` and `response_format`, as chat completions spell them.

use halfbyte_core::chat::{Schema, Tool, ToolChoice, Tools};
use serde_json::{Map, Value, json};

use super::fields::Fields;
use crate::error::{ApiError, ApiResult};

/// The schema that `response_format` asks for.
pub fn take_format(fields: &mut Fields) -> ApiResult<Option<Map<String, Value>>> {
    let Some(mut format) = fields.child("response_format")? else { return Ok(None) };
    let schema = match format.require::<String>("type")?.as_str() {
        "text" => None,
        "json_object" => Some(format.take("schema")?.unwrap_or_else(Schema::any_object)),
        "json_schema" => Some(format.required_child("json_schema")?.take("schema")?.unwrap_or_else(Schema::any_object)),
        _ => return Err(format.invalid("type", "must be text, json_object or json_schema")),
    };
    format.refuse(&["schema", "json_schema", "regex_schema"])?;
    format.finish(&[]);
    Ok(schema)
}

pub fn take_tools(fields: &mut Fields) -> ApiResult<Tools> {
    let mut tools = Tools::default();
    tools.one_call = fields.take("parallel_tool_calls")? == Some(false);
    let definitions: Vec<Value> = fields.take("tools")?.unwrap_or_default();
    tools.offered = definitions.into_iter().enumerate().map(tool).collect::<ApiResult<_>>()?;
    if let Some(choice) = fields.value("tool_choice") {
        choose(&mut tools, &choice)?;
    }
    Ok(tools)
}

fn tool((index, definition): (usize, Value)) -> ApiResult<Tool> {
    let mut fields = Fields::at(&format!("tools[{index}]"), definition.clone())?;
    fields.only("type", &json!("function"))?;
    let mut function = fields.required_child("function")?;
    let tool = Tool::new(function.require::<String>("name")?, "", function.take("parameters")?.unwrap_or_default());
    Ok(tool.strict(function.flag("strict")?).defined_as(definition))
}

fn choose(tools: &mut Tools, choice: &Value) -> ApiResult<()> {
    let (mode, named) = match (choice.as_str(), choice["type"].as_str(), &choice["allowed_tools"]) {
        (Some(mode), ..) => (Some(mode), None),
        (_, Some("function"), _) => (Some("required"), Some(std::slice::from_ref(choice))),
        (_, Some("allowed_tools"), allowed) => {
            (allowed["mode"].as_str(), allowed["tools"].as_array().map(Vec::as_slice))
        }
        _ => (None, None),
    };
    tools.choice = match mode {
        Some("none") => ToolChoice::None,
        Some("auto") => ToolChoice::Auto,
        Some("required") => ToolChoice::Required,
        _ => {
            let choices = "must be none, auto, required, a function, or allowed_tools with a mode";
            return Err(ApiError::invalid("tool_choice", choices));
        }
    };
    let name = |tool: &Value| tool["function"]["name"].as_str().unwrap_or_default().to_owned();
    tools.allowed = named.map(|named| named.iter().map(name).collect());
    tools.one_call |= choice["type"] == "function";
    Ok(())
}
