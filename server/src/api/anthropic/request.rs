//! The fields of a request for a message.

use halfbyte_core::chat::{ChatRequest, Tool, ToolChoice, Tools};

use super::errors::NO_THREADS;
use super::history;
use crate::api::conversation::Conversation;
use crate::api::delivery::Delivery;
use crate::api::fields::Fields;
use crate::api::options::{self, UNSUPPORTED_FIELDS};
use crate::error::ApiResult;
use crate::state::AppState;

/// Fields that change nothing for a local model.
const HARMLESS: &[&str] = &["cache_control", "diagnostics", "inference_geo", "metadata", "service_tier", "speed"];
/// Fields that ask for work on Anthropic's side.
const HOSTED: &[&str] = &["compaction", "container", "mcp_servers", "resumption"];

pub struct Request {
    pub conversation: Conversation,
    pub delivery: Delivery,
    /// Whether thinking goes out only in its signature.
    pub omits_thinking: bool,
}

pub fn decode(state: &AppState, mut fields: Fields) -> ApiResult<Request> {
    let options = options::take(state, &mut fields)?;
    let mut conversation = history::take(state, &mut fields)?;
    let request = &mut conversation.request;
    request.options = options;
    request.options.stop.extend(options::stop_strings(&mut fields, "stop_sequences")?);
    request.tools = tools(&mut fields)?;
    request.template_variables = fields.take("chat_template_kwargs")?.unwrap_or_default();
    take_output_config(&mut fields, request)?;
    let omits_thinking = take_thinking(&mut fields, request)?;
    let delivery = if fields.flag("stream")? { Delivery::Stream } else { Delivery::Whole };
    refuse_hosted(&mut fields)?;
    fields.refuse(UNSUPPORTED_FIELDS)?;
    fields.finish(HARMLESS);
    Ok(Request { conversation, delivery, omits_thinking })
}

fn tools(fields: &mut Fields) -> ApiResult<Tools> {
    let mut tools = Tools::default();
    tools.offered = fields.children("tools")?.into_iter().map(tool).collect::<ApiResult<_>>()?;
    let Some(mut choice) = fields.child("tool_choice")? else { return Ok(tools) };
    tools.one_call = choice.flag("disable_parallel_tool_use")?;
    tools.choice = match choice.require::<String>("type")?.as_str() {
        "auto" => ToolChoice::Auto,
        "none" => ToolChoice::None,
        "any" => ToolChoice::Required,
        "tool" => {
            tools.allowed = Some(vec![choice.require("name")?]);
            tools.one_call = true;
            ToolChoice::Required
        }
        _ => return Err(choice.invalid("type", "must be auto, any, tool or none")),
    };
    Ok(tools)
}

fn tool(mut fields: Fields) -> ApiResult<Tool> {
    if let Some(kind) = fields.take::<String>("type")?.filter(|kind| kind != "custom") {
        let problem = format!("is `{kind}`, a tool of Anthropic's own; offer only tools that have an `input_schema`");
        return Err(fields.invalid("type", problem));
    }
    let name: String = fields.require("name")?;
    let mut description: String = fields.take("description")?.unwrap_or_default();
    // A template has no other place for examples.
    if let Some(examples) = fields.value("input_examples") {
        description += &format!("\n\nExamples of input: {examples}");
    }
    Ok(Tool::new(name, &description, fields.require("input_schema")?).strict(fields.flag("strict")?))
}

fn take_output_config(fields: &mut Fields, request: &mut ChatRequest) -> ApiResult<()> {
    // This is where the format was while it was in beta.
    let mut format = fields.child("output_format")?;
    if let Some(mut config) = fields.child("output_config")? {
        request.effort = config.take("effort")?;
        format = config.child("format")?.or(format);
        config.refuse(&["task_budget"])?;
        config.finish(&[]);
    }
    if let Some(mut format) = format {
        format.only("type", &"json_schema".into())?;
        request.schema = Some(format.require("schema")?);
    }
    Ok(())
}

/// Returns whether the thinking is to be omitted.
fn take_thinking(fields: &mut Fields, request: &mut ChatRequest) -> ApiResult<bool> {
    let Some(mut thinking) = fields.child("thinking")? else {
        // A caller who asks for no thinking expects the text in the first block.
        request.thinking = request.effort.is_none().then_some(false);
        return Ok(false);
    };
    request.thinking = match thinking.require::<String>("type")?.as_str() {
        "enabled" | "adaptive" => Some(true),
        "disabled" => Some(false),
        _ => return Err(thinking.invalid("type", "must be enabled, adaptive or disabled")),
    };
    let is_omitted = thinking.take::<String>("display")?.is_some_and(|display| display == "omitted");
    thinking.finish(&["budget_tokens"]);
    Ok(is_omitted)
}

fn refuse_hosted(fields: &mut Fields) -> ApiResult<()> {
    fields.refuse(HOSTED)?;
    fields.refuse(&["thread"]).map_err(|refusal| refusal.code(NO_THREADS))?;
    let Some(mut management) = fields.child("context_management")? else { return Ok(()) };
    for mut edit in management.children("edits")? {
        // The template decides how much earlier thinking the model sees.
        if !edit.require::<String>("type")?.starts_with("clear_thinking") {
            return Err(edit.invalid("type", "is not supported; shorten the conversation in the client"));
        }
    }
    Ok(())
}
