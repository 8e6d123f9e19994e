//! Why a chat cannot be answered, in a form that each front end can word for its own callers.

use crate::Error;

/// What a [`Problem`] is about. Each API has its own name for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    /// The messages, or a raw prompt.
    Prompt,
    /// The list of tools.
    Tools,
    /// The name of the tool at this index.
    ToolName(usize),
    /// The schema of the tool at this index.
    ToolParameters(usize),
    /// Which tools may or must be called.
    ToolChoice,
    /// The form of the answer.
    Format,
    /// The schema in that.
    Schema,
    /// The option of this name.
    Option(&'static str),
}

impl Subject {
    /// Its name in a [`super::ChatRequest`].
    fn name(self) -> String {
        match self {
            Self::Prompt => "messages".into(),
            Self::Tools => "tools".into(),
            Self::ToolName(index) => format!("tools.offered[{index}].name"),
            Self::ToolParameters(index) => format!("tools.offered[{index}].parameters"),
            Self::ToolChoice => "tools.choice".into(),
            Self::Format | Self::Schema => "schema".into(),
            Self::Option(name) => name.into(),
        }
    }
}

/// A remedy that is a setting, and so has another name in each front end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hint {
    /// Load the model with a longer context.
    RaiseContext,
    /// Name the syntax of the model's tool calls.
    NameCallSyntax,
}

/// A refused request, or a failed answer.
#[derive(Clone, Debug)]
pub enum Problem {
    /// Part of the request cannot be served. The text goes on from that part's name.
    Field(Subject, String, Option<Hint>),
    /// The prompt leaves no room in the context.
    ContextFull {
        /// What the prompt has, in words.
        tokens: String,
        /// What the context holds.
        context: usize,
    },
    /// The model finished JSON that fails a part of its schema which no grammar enforces. The text says where.
    SchemaViolated(Subject, String),
    /// A fault from a lower layer. One of the request's is about the prompt.
    Other(Error),
}

impl Problem {
    pub(super) fn field(subject: Subject, fault: impl Into<String>) -> Self {
        Self::Field(subject, fault.into(), None)
    }

    /// The part of the request to change.
    pub fn subject(&self) -> Subject {
        match self {
            Self::Field(subject, ..) | Self::SchemaViolated(subject, _) => *subject,
            Self::ContextFull { .. } | Self::Other(_) => Subject::Prompt,
        }
    }

    /// The message, from a front end's name for the subject and its words for a hint, if it has such a setting.
    pub fn message(&self, subject: &str, advise: impl Fn(Hint) -> Option<&'static str>) -> String {
        let or = |hint: Option<Hint>| hint.and_then(&advise).map(|advice| format!(" or {advice}")).unwrap_or_default();
        match self {
            Self::Field(_, fault, hint) => format!("`{subject}` {fault}{}", or(*hint)),
            // The demo page knows a full context by the first words, and LangChain and LiteLLM by "prompt is too long".
            Self::ContextFull { tokens, context } => format!(
                "the prompt has {tokens}, but the context holds {context}: the prompt is too long; shorten it{}",
                or(Some(Hint::RaiseContext))
            ),
            Self::SchemaViolated(_, fault) => format!(
                "the model's answer fails the schema in `{subject}`, in a way that a grammar cannot prevent: {fault}; \
                 ask again, or simplify the schema"
            ),
            Self::Other(error) => error.to_string(),
        }
    }

    /// The public error, which has only a message.
    pub fn into_error(self, advise: impl Fn(Hint) -> Option<&'static str>) -> Error {
        match self {
            Self::Other(error) => error,
            _ => Error::Request(self.message(&self.subject().name(), advise)),
        }
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}
