//! What `src/question.ts` sends, as the chat layer's requests.

use halfbyte_core::Error;
use halfbyte_core::chat::{
    self, ChatRequest, Content, Effort, GenerateOptions, Hint, Problem, Prompter, Subject, Tool, ToolCall, ToolChoice,
};
use serde::Deserialize;
use serde_json::{Map, Value};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Question {
    /// Text to continue, if there are no messages.
    pub text: Option<String>,
    #[serde(default)]
    messages: Vec<Message>,
    template_variables: Option<Map<String, Value>>,
    /// As OpenAI's chat completions define them.
    #[serde(default)]
    tools: Vec<Value>,
    tool_choice: Option<String>,
    allowed_tools: Option<Vec<String>>,
    one_call: Option<bool>,
    schema: Option<Map<String, Value>>,
    thinking: Option<bool>,
    effort: Option<Effort>,
    /// Whether thinking and calls are told apart from the text.
    pub is_parsed: Option<bool>,
    /// How many answers.
    pub n: Option<usize>,
    /// Local time, as if it were UTC.
    pub now_ms: i64,
    max_tokens: Option<usize>,
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    seed: i64,
    stop: Vec<String>,
    ignore_eos: Option<bool>,
    top_logprobs: Option<usize>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Message {
    role: String,
    /// `null` stands for the next image.
    parts: Vec<Option<String>>,
    name: Option<String>,
    reasoning: Option<String>,
    /// Each one's id, name and arguments.
    calls: Vec<[String; 3]>,
    call_id: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Texts {
    pub input: Vec<String>,
    pub prompt_name: Option<String>,
    pub dimensions: Option<usize>,
}

impl Question {
    pub fn into_request(self, prompter: &Prompter) -> ChatRequest {
        let mut options = GenerateOptions::default();
        options.max_tokens = self.max_tokens;
        options.temperature = self.temperature;
        options.top_k = self.top_k;
        options.top_p = self.top_p;
        options.min_p = self.min_p;
        options.repetition_penalty = self.repetition_penalty;
        options.presence_penalty = self.presence_penalty;
        options.frequency_penalty = self.frequency_penalty;
        options.seed = Some(self.seed.cast_unsigned());
        options.stop = self.stop;
        options.ignore_eos = self.ignore_eos == Some(true);
        options.top_logprobs = self.top_logprobs;

        let mut request = ChatRequest::new(self.messages.into_iter().map(|each| each.decode(prompter)).collect());
        request.options = options;
        request.template_variables = self.template_variables.unwrap_or_default();
        request.schema = self.schema;
        request.thinking = self.thinking;
        request.effort = self.effort;
        request.tools.offered = self.tools.into_iter().map(tool).collect();
        request.tools.allowed = self.allowed_tools;
        request.tools.one_call = self.one_call == Some(true);
        request.tools.choice = match self.tool_choice.as_deref() {
            Some("none") => ToolChoice::None,
            Some("required") => ToolChoice::Required,
            _ => ToolChoice::Auto,
        };
        request
    }
}

impl Message {
    fn decode(self, prompter: &Prompter) -> chat::Message {
        let parts = self.parts.iter().map(|text| text.as_deref().map_or(Content::Image, Content::Text));
        let mut message = chat::Message::new(self.role, prompter.content(&Vec::from_iter(parts)));
        let calls = self.calls.into_iter();
        message.tool_calls = calls.map(|[id, name, arguments]| ToolCall::new(id, name, arguments)).collect();
        message.name = self.name;
        message.reasoning = self.reasoning;
        message.tool_call_id = self.call_id;
        message
    }
}

fn tool(definition: Value) -> Tool {
    let function = &definition["function"];
    let parameters = function["parameters"].as_object().cloned().unwrap_or_default();
    let tool = Tool::new(function["name"].as_str().unwrap_or_default(), "", parameters);
    tool.strict(function["strict"] == true).defined_as(definition)
}

/// A problem in the words of the package.
pub fn explain(problem: Problem) -> Error {
    if let Problem::Other(error) = problem {
        return error;
    }
    let field = match problem.subject() {
        Subject::Prompt => "messages".into(),
        Subject::Tools => "tools".into(),
        Subject::ToolName(index) => format!("tools[{index}].function.name"),
        Subject::ToolParameters(index) => format!("tools[{index}].function.parameters"),
        Subject::ToolChoice => "tool_choice".into(),
        Subject::Format | Subject::Schema => "response_format".into(),
        Subject::Option(name) => name.into(),
    };
    Error::Request(problem.message(&field, |hint| (hint == Hint::RaiseContext).then_some("raise `contextLength`")))
}
