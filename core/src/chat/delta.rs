//! What an answer is made of, as it arrives.

use super::tools::ToolCall;
use crate::TokenId;
use crate::engine::Logprobs;

/// The next part of an answer.
///
/// A tool call is told twice: piece by piece as it is written, and then whole. A caller takes the form that suits it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Delta {
    /// More of the model's thinking.
    Reasoning(String),
    /// More of what it says.
    Text(String),
    /// It has begun a call, which ends with [`Self::Call`] or [`Self::CallBroken`] before any other text.
    CallStart {
        /// The call's [`ToolCall::id`].
        id: String,
        /// The tool's name.
        name: String,
    },
    /// More of that call's [`ToolCall::arguments`].
    CallArguments(String),
    /// That call, whole.
    Call(ToolCall),
    /// That call was cut off or is malformed, and must not be run. What the model wrote follows as text.
    CallBroken,
    /// Tokens with their log-probabilities, a prompt's too, if those were asked for.
    #[doc(hidden)]
    Logprobs(Vec<(TokenId, Logprobs)>),
    /// The answer is over.
    Done(Finish),
}

/// How a chat's answer ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model ended its turn.
    Stop,
    /// It wrote this stop string.
    StopString(String),
    /// It waits for the results of its calls.
    ToolCalls,
    /// It was cut short: by the token limit, by the end of the context, or by a stop in the middle of required JSON.
    Length,
}

impl Delta {
    /// Adds this to `deltas`, as part of the last one if it only goes on with that.
    #[doc(hidden)]
    pub fn append_to(self, deltas: &mut Vec<Self>) {
        match (deltas.last_mut(), self) {
            (_, Self::Reasoning(more) | Self::Text(more) | Self::CallArguments(more)) if more.is_empty() => {}
            (Some(Self::Reasoning(text)), Self::Reasoning(more))
            | (Some(Self::Text(text)), Self::Text(more))
            | (Some(Self::CallArguments(text)), Self::CallArguments(more)) => text.push_str(&more),
            (_, delta) => deltas.push(delta),
        }
    }
}
