//! Renders a chat with the model's own Jinja template, to the same text as transformers.

mod appending;
mod arguments;
mod environment;
mod fuel;
mod guards;
mod ledger;
mod library;
mod methods;
mod print;
mod source;
mod syntax;
mod values;

use std::collections::BTreeMap;

use chrono::NaiveDateTime;
use minijinja::machinery;
use minijinja::{AutoEscape, Environment, ErrorKind, Value};

use self::environment::Refusal;
use self::fuel::FUEL;
use self::ledger::OutOfRoom;
use self::source::{DEFAULT, TOOL_USE};
use self::values::{Extent, Measured};
use super::settings::Settings;
use crate::checkpoint::Documents;
use crate::{Error, Result};

/// What a template is given.
#[derive(Clone, Copy, Debug)]
pub struct Chat<'a> {
    /// The turns so far. The arguments of a tool call are an object, not a string of JSON.
    pub messages: &'a [serde_json::Value],
    /// Descriptions of the tools that the model may call.
    pub tools: Option<&'a [serde_json::Value]>,
    /// More variables, such as `enable_thinking`. They can replace any but `messages` and `tools`.
    pub variables: Option<&'a serde_json::Map<String, serde_json::Value>>,
    /// The local time, for `strftime_now`.
    pub now: NaiveDateTime,
}

/// A model's chat template.
pub struct ChatTemplate {
    environment: Environment<'static>,
}

impl ChatTemplate {
    /// Compiles the folder's template. A base model has none.
    pub fn new(documents: &Documents) -> Result<Option<Self>> {
        let Some((file, templates)) = source::find(documents)? else { return Ok(None) };
        let prepared = templates.into_iter().map(|(name, text)| (name, source::prepare(&text)));
        let mut environment = environment::new(prepared).map_err(|cause| {
            file.error(format!(
                "has a chat template that cannot be read: {cause}; put a corrected one in chat_template.jinja"
            ))
        })?;
        let settings = Settings::new(documents)?;
        for (role, token) in settings.roles {
            environment.add_global(role, token.content);
        }
        if !settings.additional.is_empty() {
            let texts: Value = settings.additional.into_iter().map(|token| token.content).collect();
            environment.add_global("additional_special_tokens", texts);
        }
        Ok(Some(Self { environment }))
    }

    /// The prompt for the assistant's next turn. It spells its own special tokens, so nothing is added in encoding it.
    pub fn render(&self, chat: &Chat) -> Result<String> {
        let for_tools = chat.tools.and_then(|_| self.environment.get_template(TOOL_USE).ok());
        let template = for_tools.or_else(|| self.environment.get_template(DEFAULT).ok()).ok_or_else(|| {
            Error::Request(
                "none of the model's chat templates is named `default`; put one in chat_template.jinja".into(),
            )
        })?;
        let defaults = [
            ("add_generation_prompt", Value::from(true)),
            ("documents", Value::from(())),
            ("strftime_now", environment::strftime_now(chat.now)),
        ];
        let variables = chat.variables.into_iter().flatten();
        let variables = variables.map(|(name, value)| (name.as_str(), Measured::from_json(value)));
        let fixed = [
            ("messages", Measured::from_json_items(chat.messages)),
            ("tools", chat.tools.map_or(Value::from(()), Measured::from_json_items)),
        ];
        let context = Vec::from_iter(defaults.into_iter().chain(variables).chain(fixed));
        let chat_bytes = context.iter().map(|(_, value)| Extent::of(value).bytes).sum();
        let program = guards::insert(&machinery::get_compiled_template(&template).instructions, chat_bytes);
        let mut text = String::new();
        let mut output = machinery::make_string_output(&mut text);
        let context = Value::from_pairs(context);
        machinery::eval(&self.environment, &program, context, &BTreeMap::new(), &mut output, AutoEscape::None)
            .map_err(explain)?;
        Ok(text)
    }
}

fn explain(error: minijinja::Error) -> Error {
    // A failure inside a macro or a filter may come wrapped in others.
    let causes = || std::iter::successors(Some(&error as &dyn std::error::Error), |cause| cause.source());
    let out_of_fuel = |cause: &minijinja::Error| cause.kind() == ErrorKind::OutOfFuel;
    Error::Request(if let Some(Refusal(message)) = causes().find_map(|cause| cause.downcast_ref()) {
        message.clone()
    } else if let Some(problem) = causes().find_map(|cause| cause.downcast_ref::<OutOfRoom>()) {
        format!("the chat template {problem}; shorten the chat or fix the template")
    } else if causes().filter_map(|cause| cause.downcast_ref()).any(out_of_fuel) {
        format!("the chat template did not finish in {FUEL} steps; shorten the chat or fix the template")
    } else {
        format!("the chat template failed: {error}; check that the messages and tools have the fields that it expects")
    })
}
