//! What a line asks, as a request for one of the server's routes.

use anyhow::{Result, ensure};
use halfbyte::Model;
use serde::Deserialize;
use serde_json::{Value, json};

use super::input::{Input, Line, MAX_LINE_BYTES};
use crate::console;
use crate::flags::{Object, Usage, check_thinking_switch, read_schema};

const CHAT: &str = "/v1/chat/completions";
const TEXT: &str = "/v1/completions";
const EMBEDDINGS: &str = "/v1/embeddings";
const ROUTES: [&str; 5] = [CHAT, TEXT, EMBEDDINGS, "/v1/responses", "/v1/messages"];

#[derive(clap::Args)]
#[command(next_help_heading = "For a file of prompts")]
pub struct PromptFlags {
    /// Continue each line as it is, with no chat template
    #[arg(long)]
    raw: bool,
    /// A system message
    #[arg(long, value_name = "TEXT", conflicts_with = "raw", allow_hyphen_values = true)]
    system: Option<String>,
    /// Answer in JSON that meets this schema: a file, or the JSON itself
    #[arg(long, value_name = "SCHEMA")]
    json_schema: Option<String>,
    /// Answer without thinking first
    #[arg(long, conflicts_with = "raw")]
    no_thinking: bool,
}

/// A route, and a body for it.
#[derive(Clone)]
pub struct Request {
    pub route: &'static str,
    pub body: Object,
}

/// A line of OpenAI's batch input, but for its `custom_id`.
#[derive(Deserialize)]
struct Envelope {
    method: Option<String>,
    url: String,
    body: Object,
}

impl PromptFlags {
    /// The fields that these flags give each prompt's request. `None` if the lines are requests already.
    pub fn fields(&self, input: &Input) -> Result<Option<Object>> {
        let mut fields = Object::new();
        fields
            .extend(self.system.iter().map(|text| ("messages".into(), json!([{ "role": "system", "content": text }]))));
        fields.extend(self.no_thinking.then(|| ("enable_thinking".into(), false.into())));
        if let Some(schema) = self.json_schema.as_deref().map(read_schema).transpose()? {
            let format =
                json!({ "type": "json_schema", "json_schema": { "name": "answer", "schema": schema, "strict": true } });
            fields.insert("response_format".into(), format);
        }
        let problem = format!("{} has requests, which say for themselves what the flags for prompts would", input.name);
        ensure!(!input.has_requests || (fields.is_empty() && !self.raw), Usage(problem));
        Ok((!input.has_requests).then_some(fields))
    }

    /// The request that each prompt goes into.
    pub fn template(&self, fields: Option<Object>, model: &Model) -> Result<Option<Request>> {
        let Some(mut body) = fields else { return Ok(None) };
        body.extend(model.summary().adapters.first().map(|name| ("model".into(), name.as_str().into())));
        if !self.raw && model.can_chat() {
            if self.no_thinking {
                check_thinking_switch(model);
            }
            return Ok(Some(Request { route: CHAT, body }));
        }
        let needs_chat = self.system.is_some() || self.no_thinking;
        ensure!(!needs_chat, "the model does not chat, so --system and --no-thinking have no place to go");
        if !model.summary().has_head {
            console::notice("the model only embeds, so each prompt gets its embedding");
            return Ok(Some(Request { route: EMBEDDINGS, body }));
        }
        if !self.raw {
            console::notice("the model has no chat template, so it continues the raw text");
        }
        // That route's own default is 16 tokens.
        body.insert("max_tokens".into(), (-1).into());
        Ok(Some(Request { route: TEXT, body }))
    }
}

/// Reads the lines of one input.
pub struct Requests {
    /// `None` if the lines are requests.
    for_prompts: Option<Request>,
    first_seed: Option<u64>,
    /// The model's name, until a line has named another.
    unchallenged_name: Option<String>,
    adapters: Vec<String>,
}

impl Requests {
    pub fn new(model_name: &str, adapters: Vec<String>, for_prompts: Option<Request>, first_seed: Option<u64>) -> Self {
        Self { for_prompts, first_seed, unchallenged_name: Some(model_name.to_owned()), adapters }
    }

    /// The line's `custom_id`, and its request or what is wrong with it.
    pub fn read(&mut self, line: &Line) -> (Value, Result<Request, String>) {
        let mut custom_id = Value::from(format!("line-{}", line.number));
        let request = text(line).and_then(|text| match &self.for_prompts {
            Some(template) => Ok(template.clone().with_prompt(text)),
            None => {
                let mut json = json(text)?;
                if let Some(own) = json.get_mut("custom_id") {
                    custom_id = own.take();
                }
                Request::unwrap(json)
            }
        });
        (custom_id, request.map(|request| self.complete(request, line.number)))
    }

    fn complete(&mut self, mut request: Request, line_number: usize) -> Request {
        let names_adapter = request.body.get("model").is_some_and(|named| self.adapters.iter().any(|own| named == own));
        // A file that was written for another model is answered by this one.
        if !names_adapter
            && let Some(named) = request.body.remove("model")
            && let Some(own) = self.unchallenged_name.take_if(|own| named != *own)
        {
            let others = if self.adapters.is_empty() { "" } else { " that names no adapter" };
            console::notice(format_args!(
                "line {line_number} names the model {named}; {own} answers every line{others}"
            ));
        }
        if let Some(first) = self.first_seed.filter(|_| request.route != EMBEDDINGS) {
            request.body.entry("seed").or_insert(first.wrapping_add(line_number as u64 - 1).into());
        }
        request
    }
}

impl Request {
    fn unwrap(json: Value) -> Result<Self, String> {
        let Envelope { method, url, body } = serde_json::from_value(json).map_err(|cause| {
            format!("is not a request: {cause}; each needs `custom_id`, `url` and `body`, as in OpenAI's batch API")
        })?;
        if method.is_some_and(|method| !method.eq_ignore_ascii_case("POST")) {
            return Err("`method` must be POST".into());
        }
        if body.get("stream") == Some(&Value::Bool(true)) {
            return Err("`stream` must be false, since a record is a whole answer".into());
        }
        // Azure's files leave out the version.
        let route = ROUTES.into_iter().find(|&route| route == url || route.strip_prefix("/v1") == Some(&url));
        Ok(Self { route: route.ok_or_else(|| format!("`url` must be one of {}", ROUTES.join(", ")))?, body })
    }

    fn with_prompt(mut self, prompt: &str) -> Self {
        let (field, value) = match self.route {
            CHAT => {
                let system = self.body.get("messages").into_iter().map(|messages| messages[0].clone());
                ("messages", system.chain([json!({ "role": "user", "content": prompt })]).collect())
            }
            EMBEDDINGS => ("input", prompt.into()),
            _ => ("prompt", prompt.into()),
        };
        self.body.insert(field.into(), value);
        self
    }
}

fn text(line: &Line) -> Result<&str, String> {
    if line.bytes.len() > MAX_LINE_BYTES {
        return Err(format!("is over the limit of {MAX_LINE_BYTES} bytes"));
    }
    let text = str::from_utf8(&line.bytes).map_err(|_| "is not UTF-8; save the file as UTF-8")?;
    if text.trim_end().contains('\r') {
        return Err("has a bare CR; save the file with LF or CRLF line ends".into());
    }
    Ok(text)
}

fn json(text: &str) -> Result<Value, String> {
    if text.trim_start().starts_with('[') {
        return Err("is not a request: it begins a JSON list; give one to a line, as `jq -c '.[]'` prints them".into());
    }
    serde_json::from_str(text).map_err(|cause| {
        let column = cause.column();
        format!("is not JSON at column {column}, or is nested over 128 deep; each request must be one whole line")
    })
}
