//! The tools that a model is offered, and its calls of them.

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::problem::{Problem, Subject};
use super::schema::Schema;

const MAX_TOOLS: usize = 128;
pub(super) const MAX_NAME_BYTES: usize = 128;

/// A function that the model may call.
#[derive(Clone, Debug)]
pub struct Tool {
    pub(super) name: String,
    pub(super) parameters: Schema,
    /// What the template shows the model, in the form of OpenAI's chat completions.
    pub(super) definition: Value,
}

impl Tool {
    /// `parameters` is the JSON schema of its arguments. An empty description is left out.
    pub fn new(name: impl Into<String>, description: &str, mut parameters: Map<String, Value>) -> Self {
        let name = name.into();
        let mut function = json!({ "name": name });
        if !description.is_empty() {
            function["description"] = description.into();
        }
        function["parameters"] = parameters.clone().into();
        parameters.entry("type").or_insert_with(|| "object".into());
        // Left open, a forced call of a small model invents arguments until the context is full.
        if lists_every_parameter(&parameters) {
            parameters.insert("additionalProperties".into(), false.into());
        }
        let definition = json!({ "type": "function", "function": function });
        Self { name, parameters: Schema { keywords: parameters, strict: false }, definition }
    }

    /// Whether the arguments are held to the schema even where the model is free not to call.
    pub fn strict(mut self, strict: bool) -> Self {
        self.parameters.strict = strict;
        self
    }

    /// Shows the model a client's own definition, to the letter.
    #[doc(hidden)]
    pub fn defined_as(self, definition: Value) -> Self {
        Self { definition, ..self }
    }

    fn check(&self, index: usize) -> Result<(), Problem> {
        if self.name.is_empty() || self.name.len() > MAX_NAME_BYTES {
            return Err(Problem::field(
                Subject::ToolName(index),
                format!("must have from 1 to {MAX_NAME_BYTES} bytes"),
            ));
        }
        self.parameters.check_size().map_err(|limits| Problem::field(Subject::ToolParameters(index), limits))
    }
}

/// Whether a schema has `properties`, and nothing that could allow or require another.
fn lists_every_parameter(schema: &Map<String, Value>) -> bool {
    const PLAIN: [&str; 8] =
        ["type", "properties", "required", "title", "description", "$schema", "$defs", "definitions"];
    let Some(listed) = schema.get("properties").and_then(Value::as_object) else { return false };
    let mut required = schema.get("required").and_then(Value::as_array).into_iter().flatten();
    schema.keys().all(|keyword| PLAIN.contains(&keyword.as_str()))
        && required.all(|name| name.as_str().is_some_and(|name| listed.contains_key(name)))
}

/// Whether the model must call a tool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// It decides.
    #[default]
    Auto,
    /// It is shown no tools.
    None,
    /// It must. A grammar sees to that, so any model can.
    Required,
}

/// A request's tools, and how they may be called.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Tools {
    /// Those that the model is shown.
    pub offered: Vec<Tool>,
    /// Whether it must call one.
    pub choice: ToolChoice,
    /// The names of those that it may call, if not all.
    pub allowed: Option<Vec<String>>,
    /// Whether an answer ends with its first call.
    pub one_call: bool,
}

impl Tools {
    pub(super) fn check(&self) -> Result<(), Problem> {
        if self.offered.len() > MAX_TOOLS {
            return Err(Problem::field(Subject::Tools, format!("may have at most {MAX_TOOLS}")));
        }
        self.offered.iter().enumerate().try_for_each(|(index, tool)| tool.check(index))?;
        if self.choice == ToolChoice::Required && self.offered.is_empty() {
            return Err(Problem::field(Subject::ToolChoice, "needs `tools`"));
        }
        let is_offered = |name: &String| self.shown().iter().any(|tool| tool.name == *name);
        let is_sound = |names: &Vec<String>| (1..=MAX_TOOLS).contains(&names.len()) && names.iter().all(is_offered);
        if !self.allowed.iter().all(is_sound) {
            return Err(Problem::field(Subject::ToolChoice, "must name functions that are in `tools`"));
        }
        Ok(())
    }

    pub(super) fn shown(&self) -> &[Tool] {
        if self.choice == ToolChoice::None { &[] } else { &self.offered }
    }

    pub(super) fn may_call(&self, tool: &Tool) -> bool {
        self.allowed.as_ref().is_none_or(|names| names.contains(&tool.name))
    }
}

/// One call of a tool.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ToolCall {
    /// What its result refers to. In a chat's history it may be empty.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// From a model, always the text of a JSON object. In a chat's history, any text.
    pub arguments: String,
}

impl ToolCall {
    /// A call for a chat's history.
    pub fn new(id: impl Into<String>, name: impl Into<String>, arguments: impl Into<String>) -> Self {
        Self { id: id.into(), name: name.into(), arguments: arguments.into() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tool_takes_only_the_parameters_that_it_lists_unless_its_schema_has_others() {
        let cases = [
            (json!({ "properties": { "a": {} }, "required": ["a"], "title": "T" }), json!(false)),
            (json!({ "properties": {} }), json!(false)),
            (json!({ "properties": { "a": {} }, "additionalProperties": true }), json!(true)),
            (json!({ "properties": { "a": {} }, "required": ["b"] }), Value::Null),
            (json!({ "properties": { "a": {} }, "allOf": [{ "required": ["b"] }] }), Value::Null),
            (json!({ "type": "object" }), Value::Null),
        ];
        for (schema, others) in cases {
            let tool = Tool::new("f", "", schema.as_object().unwrap().clone());
            assert_eq!(Value::from(tool.parameters.keywords)["additionalProperties"], others, "{schema}");
            assert_eq!(tool.definition["function"]["parameters"], schema);
        }
    }
}
