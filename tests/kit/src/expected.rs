//! Upstream's results for the tiny checkpoints, from `tests/checkpoints/expected`.

use std::fs;
use std::path::Path;

use halfbyte_core::TokenId;
use halfbyte_core::conformance::row_error;
use serde_json::Value;
use tempfile::TempDir;

use crate::checkpoints::checkpoint;
use crate::program::{Halfbyte, Outcome, halfbyte};
use crate::tensors::{Tensor, Tensors, read_tensors};

/// Upstream's results for one checkpoint.
#[derive(serde::Deserialize)]
pub struct Expected {
    /// More flags that `eval` needs to run `ids`.
    #[serde(default)]
    pub flags: Vec<String>,
    /// The tokens that upstream ran to get the tensor `logits`.
    #[serde(default)]
    pub ids: Vec<u32>,
    /// The position in `ids` of each row of `logits`.
    #[serde(default)]
    pub rows: Vec<usize>,
    /// Chats, with greedy answers.
    pub chats: Vec<ExpectedChat>,
    /// What each row of the tensor `embeddings` is the vector of.
    #[serde(default)]
    pub embeddings: Vec<ExpectedEmbedding>,
    /// Logits, and a vision model's pixels and features.
    #[serde(skip)]
    pub tensors: Tensors,
}

/// One text that upstream embedded.
#[derive(serde::Deserialize)]
pub struct ExpectedEmbedding {
    /// The text.
    pub text: String,
    /// The prompt that went before it.
    pub prompt_name: Option<String>,
}

/// One chat as upstream rendered and answered it.
#[derive(serde::Deserialize)]
pub struct ExpectedChat {
    /// The messages. An image part holds a path within `tests/checkpoints`.
    pub messages: Vec<Value>,
    /// The tools given to the chat template.
    pub tools: Option<Value>,
    /// Other variables given to the chat template.
    pub chat_template_kwargs: Option<Value>,
    /// The rendered prompt.
    pub prompt: String,
    /// The prompt's tokens.
    pub prompt_ids: Vec<TokenId>,
    /// The answer's tokens, without the end token.
    pub output_ids: Vec<TokenId>,
    /// The answer.
    pub text: String,
}

impl ExpectedChat {
    /// The same chat as arguments of `run`, which takes one message and no tools or template variables.
    pub fn arguments(&self) -> Option<Vec<String>> {
        let [message] = &self.messages[..] else { return None };
        if self.tools.is_some() || self.chat_template_kwargs.is_some() {
            return None;
        }
        let argument = |part: &Value| match part["image"].as_str() {
            Some(image) => format!("--image={}", checkpoint(image).display()),
            None => part["text"].as_str().unwrap().into(),
        };
        Some(match &message["content"] {
            Value::Array(parts) => parts.iter().map(argument).collect(),
            text => vec![text.as_str().unwrap().into()],
        })
    }

    /// How many images it has.
    pub fn images(&self) -> usize {
        let parts = self.messages.iter().flat_map(|message| message["content"].as_array()).flatten();
        parts.filter(|part| part["image"].is_string()).count()
    }

    /// Qwen-VL spells an image's path in the token slots that its features overwrite, so those tokens may differ.
    pub fn spells_image_path(&self) -> bool {
        self.prompt.contains("<img>images/")
    }
}

impl Expected {
    /// Reads the results for the checkpoint `name`.
    pub fn of(name: &str) -> Self {
        let file = checkpoint("expected").join(name);
        let tensors = read_tensors(&file.with_extension("safetensors"));
        let expected: Self = serde_json::from_slice(&fs::read(file.with_extension("json")).unwrap()).unwrap();
        Self { tensors, ..expected }
    }

    /// The logits that an `eval` command gives for `ids`, for a model that upstream has no results for.
    pub fn computed_by(eval: Halfbyte, ids: Vec<u32>) -> Self {
        let tensors = Tensors::from([("logits".into(), logits(eval, &ids).unwrap().0)]);
        Self {
            flags: Vec::new(),
            rows: (0..ids.len()).collect(),
            ids,
            chats: Vec::new(),
            embeddings: Vec::new(),
            tensors,
        }
    }

    /// The worst error in a row of logits when the binary runs `ids` through the model in `folder`.
    pub fn worst_error(&self, folder: &Path, flags: &[&str]) -> f64 {
        self.worst_error_of(halfbyte("eval", folder).args(flags))
    }

    /// [`Self::worst_error`] for an `eval` command that the caller has set up.
    pub fn worst_error_of(&self, eval: Halfbyte) -> f64 {
        self.try_worst_error_of(eval).unwrap_or_else(|error| panic!("{error}")).0
    }

    /// [`Self::worst_error_of`] with the command's log, or the error that it exits with.
    pub fn try_worst_error_of(&self, eval: Halfbyte) -> Result<(f64, String), String> {
        let (ours, log) = logits(eval.args(&self.flags), &self.ids)?;
        let theirs = &self.tensors["logits"];
        let vocabulary = theirs.shape[1];
        assert_eq!(ours.shape, [self.ids.len(), vocabulary]);
        let ours = ours.floats();
        let theirs = theirs.floats();
        let rows = self.rows.iter().zip(theirs.chunks(vocabulary));
        let errors = rows.map(|(row, theirs)| row_error(&ours[row * vocabulary..][..vocabulary], theirs));
        Ok((errors.reduce(f64::max).unwrap(), log))
    }
}

fn logits(eval: Halfbyte, ids: &[u32]) -> Result<(Tensor, String), String> {
    let scratch = TempDir::new().unwrap();
    let file = scratch.path().join("logits");
    let ids = Vec::from_iter(ids.iter().map(u32::to_string)).join(",");
    let Outcome { code, stderr, .. } = eval.args(["--ids", &ids, "--save-logits"]).args([&file]).outcome();
    match code {
        Some(0) => Ok((read_tensors(&file).remove("logits").unwrap(), stderr)),
        Some(1) => Err(stderr),
        _ => panic!("{code:?}: {stderr}"),
    }
}
