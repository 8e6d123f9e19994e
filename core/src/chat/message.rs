//! One turn of a chat.

use serde::Serialize;

use super::delta::Delta;
use super::tools::ToolCall;
use crate::image::Image;

/// One turn of a chat.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: `system`, `user`, `assistant` or `tool`. `developer` is `system`.
    pub role: String,
    /// What they say.
    pub content: String,
    /// What they show, before that.
    #[serde(skip)]
    pub images: Vec<Image>,
    /// What the assistant thought, before it spoke.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning: Option<String>,
    /// The tools that the assistant called.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCall>,
    /// The call whose result this is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<String>,
    #[doc(hidden)]
    #[serde(skip)]
    pub name: Option<String>,
}

impl Message {
    #[doc(hidden)]
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self {
            role: role.into(),
            content: content.into(),
            images: Vec::new(),
            reasoning: None,
            tool_calls: Vec::new(),
            tool_call_id: None,
            name: None,
        }
    }

    /// Instructions that hold for the whole chat.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// Something that the user said.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// The same message, with one more image before its text.
    pub fn with_image(mut self, image: Image) -> Self {
        self.images.push(image);
        self
    }

    /// An earlier answer of the model.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }

    /// What came of the [`ToolCall`] with this id.
    pub fn tool_result(call_id: impl Into<String>, content: impl Into<String>) -> Self {
        Self { tool_call_id: Some(call_id.into()), ..Self::new("tool", content) }
    }

    /// The role that a template gets. Those that do not know `developer` skip such a message in silence.
    pub(super) fn template_role(&self) -> &str {
        if self.role == "developer" { "system" } else { &self.role }
    }

    /// Makes `next` part of this turn.
    pub(super) fn join(&mut self, next: Self) {
        append_paragraph(&mut self.content, &next.content);
        if let Some(reasoning) = next.reasoning {
            append_paragraph(self.reasoning.get_or_insert_default(), &reasoning);
        }
        self.images.extend(next.images);
        self.tool_calls.extend(next.tool_calls);
    }
}

pub(super) fn append_paragraph(text: &mut String, paragraph: &str) {
    if !text.is_empty() && !paragraph.is_empty() {
        text.push_str("\n\n");
    }
    text.push_str(paragraph);
}

/// The assistant's turn that an answer's deltas add up to, ready to go into the next request.
impl FromIterator<Delta> for Message {
    fn from_iter<Deltas: IntoIterator<Item = Delta>>(deltas: Deltas) -> Self {
        let mut message = Self::assistant("");
        for delta in deltas {
            match delta {
                Delta::Reasoning(text) => message.reasoning.get_or_insert_default().push_str(&text),
                Delta::Text(text) => message.content.push_str(&text),
                Delta::Call(call) => message.tool_calls.push(call),
                _ => {}
            }
        }
        message
    }
}
