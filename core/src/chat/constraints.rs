//! What an answer is held to, and the tokens that it is written in. Both are plain data, because in a browser they cross
//! to a wasm module of its own, which loads only when a grammar is needed.

use serde::{Deserialize, Serialize};

use super::calls::{PLAIN_JSON, SYNTAXES, Syntax};
use super::schema::Schema;
use super::thinking::Thinking;
use crate::TokenId;

/// All that a grammar is written from.
#[derive(Default, Serialize, Deserialize)]
pub struct Constraints {
    pub(super) thinking: Thinking,
    pub(super) think_tags: [String; 2],
    /// The schema of an answer that has no call. Without one, such an answer is any text.
    pub(super) content: Option<Schema>,
    /// In the request's order. There are none if no call may be made.
    pub(super) tools: Vec<ToolConstraint>,
    /// An index into [`SYNTAXES`], unless the model has no syntax of its own.
    pub(super) syntax: Option<usize>,
    pub(super) must_call: bool,
    pub(super) one_call: bool,
    /// The spellings of [`Vocabulary::tags`].
    pub(super) tags: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct ToolConstraint {
    pub name: String,
    pub parameters: Schema,
    pub is_callable: bool,
}

impl Constraints {
    pub(super) fn syntax(&self) -> &'static Syntax {
        self.syntax.and_then(|index| SYNTAXES.get(index)).unwrap_or(&PLAIN_JSON)
    }
}

/// A model's tokens, as a grammar sees them.
#[derive(Serialize, Deserialize)]
pub struct Vocabulary {
    /// Each token's bytes. `None` for one that matches no text, so that a tag can stand only where a grammar names it.
    pub(super) words: Vec<Option<Vec<u8>>>,
    pub(super) end_tokens: Vec<TokenId>,
    /// The tags of thinking and calls that are single tokens.
    pub(super) tags: Vec<TokenId>,
}
