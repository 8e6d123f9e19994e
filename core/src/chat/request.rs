//! All that a caller can ask of a chat, whichever way it came in.

use serde_json::{Map, Value};

use super::message::Message;
use super::options::GenerateOptions;
use super::thinking::{Effort, split_thinking};
use super::tools::Tools;

/// A conversation, and how to answer it. Start from [`Self::new`] and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ChatRequest {
    /// The turns so far.
    pub messages: Vec<Message>,
    /// The functions that the model may call.
    pub tools: Tools,
    /// A JSON schema that the answer's text must meet, after any thinking.
    pub schema: Option<Map<String, Value>>,
    /// Turns thinking on or off, where the template allows. By default [`Self::effort`] decides, or else the template.
    pub thinking: Option<bool>,
    /// How hard to think, where the template allows.
    pub effort: Option<Effort>,
    /// More variables for the chat template. They overrule the two above.
    pub template_variables: Map<String, Value>,
    #[doc(hidden)]
    pub ending: Ending,
    /// Leaves the answer as the model wrote it: thinking keeps its tags and gaps, and stop strings are sought in it. No
    /// call is parsed, and no finished JSON checked.
    #[doc(hidden)]
    pub verbatim: bool,
    /// Sampling and limits. Stop strings are not sought in the thinking.
    pub options: GenerateOptions,
}

/// What follows the last message in the prompt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ending {
    /// The start of the assistant's turn.
    #[default]
    NewTurn,
    /// Only the end of its own turn.
    Closed,
    /// Nothing, so that the model goes on with it.
    Open,
}

impl ChatRequest {
    /// A request with no tools, and the model's own defaults.
    pub fn new(messages: Vec<Message>) -> Self {
        Self { messages, ..Self::default() }
    }

    /// Adds a message from an API in which one turn may come as several. Thinking that a client sends back between
    /// tags becomes the turn's reasoning again.
    #[doc(hidden)]
    pub fn push_joined(&mut self, mut message: Message) {
        if message.role == "assistant"
            && let Some((thought, said)) = split_thinking(&message.content)
        {
            message.reasoning.get_or_insert_default().push_str(thought);
            message.content = said.to_owned();
        }
        match self.messages.last_mut() {
            Some(last) if last.template_role() == message.template_role() && last.role != "tool" => last.join(message),
            _ => self.messages.push(message),
        }
    }
}
