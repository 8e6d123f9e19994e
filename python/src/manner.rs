//! How a prompt is to be answered: all of a `ChatRequest` but its messages.

use anyhow::{Result, ensure};
use halfbyte::{ChatRequest, Effort, GenerateOptions, Tool, ToolChoice, Tools};
use halfbyte_core::TokenId;
use halfbyte_core::chat::{Hint, Problem, Subject};
use halfbyte_core::text::Tokenizer;
use serde::Deserialize;
use serde_json::{Map, Value};

/// As in lmdeploy.
const MAX_LOGPROBS: usize = 1024;
/// Added to the logit of a token that must never be chosen.
const BAN: f32 = -1e4;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Manner {
    max_tokens: Option<usize>,
    min_tokens: usize,
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    seed: Option<u64>,
    stop: Vec<String>,
    stop_token_ids: Vec<u32>,
    ignore_eos: bool,
    adapter: Option<String>,
    logprobs: Option<usize>,
    tools: Vec<Definition>,
    tool_choice: Option<String>,
    parallel_tool_calls: Option<bool>,
    schema: Option<Map<String, Value>>,
    thinking: Option<bool>,
    reasoning_effort: Option<Effort>,
    chat_template_kwargs: Map<String, Value>,
    // Only lmdeploy's API has the rest.
    bad_words: Vec<String>,
    bad_token_ids: Vec<u32>,
    show_special_tokens: bool,
    show_stop_string: bool,
    prompt_logprobs: bool,
    verbatim: bool,
}

/// A tool in the form of OpenAI's chat completions.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct Definition(Tool);

impl TryFrom<Value> for Definition {
    type Error = &'static str;

    fn try_from(definition: Value) -> Result<Self, Self::Error> {
        let function = &definition["function"];
        let name = function["name"].as_str().ok_or("it needs a `function` with a `name`")?;
        let parameters = match &function["parameters"] {
            Value::Null => Map::new(),
            Value::Object(schema) => schema.clone(),
            _ => return Err("its `parameters` must be a JSON schema"),
        };
        Ok(Self(Tool::new(name, "", parameters).strict(function["strict"] == true).defined_as(definition)))
    }
}

impl Manner {
    pub fn into_request(mut self, tokenizer: &Tokenizer) -> Result<ChatRequest> {
        let mut request = ChatRequest::default();
        request.options = self.options(tokenizer)?;
        request.tools = self.take_tools();
        request.schema = self.schema;
        request.thinking = self.thinking;
        request.effort = self.reasoning_effort;
        request.template_variables = self.chat_template_kwargs;
        request.verbatim = self.verbatim;
        Ok(request)
    }

    fn options(&self, tokenizer: &Tokenizer) -> Result<GenerateOptions> {
        ensure!(self.logprobs <= Some(MAX_LOGPROBS), "`logprobs` may be at most {MAX_LOGPROBS}");
        // A special token adds no text, so it would never match as a string.
        let is_special = |token: &TokenId| tokenizer.piece(*token).is_some_and(|(_, is_special)| is_special);
        let special_stops = self.stop.iter().filter_map(|stop| tokenizer.token_id(stop)).filter(is_special);

        let mut options = GenerateOptions::default();
        options.max_tokens = self.max_tokens;
        options.min_tokens = self.min_tokens;
        options.temperature = self.temperature;
        options.top_k = self.top_k;
        options.top_p = self.top_p;
        options.min_p = self.min_p;
        options.repetition_penalty = self.repetition_penalty;
        options.presence_penalty = self.presence_penalty;
        options.frequency_penalty = self.frequency_penalty;
        options.seed = self.seed;
        options.stop = self.stop.clone();
        options.stop_token_ids = special_stops.map(|token| token.0).chain(self.stop_token_ids.clone()).collect();
        options.ignore_eos = self.ignore_eos;
        options.adapter = self.adapter.clone();
        options.top_logprobs = self.logprobs;
        options.prompt_logprobs = self.prompt_logprobs;
        options.bias = self.bad_tokens(tokenizer)?.into_iter().map(|token| (token, BAN)).collect();
        options.show_special_tokens = self.show_special_tokens;
        options.show_stop_string = self.show_stop_string;
        Ok(options)
    }

    /// A word is banned both with and without a space before it.
    fn bad_tokens(&self, tokenizer: &Tokenizer) -> Result<Vec<TokenId>> {
        let mut tokens = Vec::from_iter(self.bad_token_ids.iter().copied().map(TokenId));
        for word in &self.bad_words {
            let spellings = [tokenizer.encode(word)?, tokenizer.encode(&format!(" {word}"))?];
            let singles = Vec::from_iter(spellings.into_iter().filter(|spelling| spelling.len() == 1).flatten());
            ensure!(!singles.is_empty(), "`bad_words` has {word:?}, which is not one token; use `bad_token_ids`");
            tokens.extend(singles);
        }
        tokens.sort_unstable();
        tokens.dedup();
        Ok(tokens)
    }

    fn take_tools(&mut self) -> Tools {
        let mut tools = Tools::default();
        tools.offered = self.tools.drain(..).map(|Definition(tool)| tool).collect();
        (tools.choice, tools.allowed) = match self.tool_choice.as_deref() {
            None | Some("auto") => (ToolChoice::Auto, None),
            Some("none") => (ToolChoice::None, None),
            Some("required") => (ToolChoice::Required, None),
            Some(name) => (ToolChoice::Required, Some(vec![name.to_owned()])),
        };
        tools.one_call = self.parallel_tool_calls == Some(false) || tools.allowed.is_some();
        tools
    }
}

/// A problem in the words of the Python API.
pub fn explain(problem: Problem) -> halfbyte::Error {
    let advise = |hint| match hint {
        Hint::RaiseContext => Some("raise `session_len`"),
        Hint::NameCallSyntax => Some("load the model with a `tool_call_parser`"),
    };
    let subject = match problem.subject() {
        Subject::ToolName(index) => format!("tools[{index}].function.name"),
        Subject::ToolParameters(index) => format!("tools[{index}].function.parameters"),
        Subject::ToolChoice => "tool_choice".into(),
        _ => return problem.into_error(advise),
    };
    halfbyte::Error::Request(problem.message(&subject, advise))
}
