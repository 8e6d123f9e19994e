//! Texts become an embedding model's requests, and its results become the vectors that a caller gets.

use super::problem::Problem;
use crate::checkpoint::EmbeddingConfig;
use crate::engine::Request;
use crate::load::Summary;
use crate::text::Tokenizer;
use crate::{Error, Result, TokenId};

/// The least length that a vector is divided by, as in PyTorch's `normalize`.
const MIN_LENGTH: f64 = 1e-12;

/// Makes the engine's requests for one call's inputs.
pub struct Embedder<'a> {
    tokenizer: &'a Tokenizer,
    model: &'a Summary,
    prompt: &'a str,
    /// What is done to the vectors that the engine gives.
    pub shape: VectorShape,
}

impl<'a> Embedder<'a> {
    /// By default it takes the model's default prompt, and all its dimensions.
    pub fn new(
        tokenizer: &'a Tokenizer,
        model: &'a Summary,
        prompt_name: Option<&str>,
        dimensions: Option<usize>,
    ) -> Result<Self> {
        let config = Self::config(model)?;
        let prompt = match prompt_name {
            Some(name) => config.prompt(name).map_err(Error::Request)?,
            None => &config.default_prompt,
        };
        let most = config.dimensions;
        let dimensions = dimensions.unwrap_or(most);
        if !(1..=most).contains(&dimensions) {
            return Err(Error::Request(format!("`dimensions` is {dimensions}; it must be from 1 to {most}")));
        }
        Ok(Self { tokenizer, model, prompt, shape: VectorShape { dimensions, normalizes: config.normalizes } })
    }

    /// The model's settings, or why it gives no embeddings.
    pub fn config(model: &Summary) -> Result<&EmbeddingConfig> {
        let reason = match &model.embedding {
            Ok(Some(config)) => return Ok(config),
            Ok(None) => "load one whose modules.json has a pooling, such as Qwen/Qwen3-Embedding-0.6B".into(),
            Err(error) => error.to_string(),
        };
        Err(Error::Request(format!("this model generates text, and gives no embeddings; {reason}")))
    }

    /// The tokens of the prompt and `text` as one string, with those that the tokenizer puts around it.
    pub fn encode(&self, text: &str) -> Result<Vec<TokenId>> {
        self.tokenizer.encode_raw_prompt(&[self.prompt, text].concat())
    }

    /// The request that embeds exactly `tokens`.
    pub fn request(&self, tokens: Vec<TokenId>) -> Result<Request, Problem> {
        let summary = self.model;
        let length = tokens.len();
        if length > summary.context {
            return Err(Problem::ContextFull { tokens: format!("{length} tokens"), context: summary.context });
        }
        if length == 0 {
            return Err(Error::Request("there is no token to embed; leave out empty inputs".into()).into());
        }
        let request = Request { prompt: tokens, embeds: true, ..Request::default() };
        request.check(summary.context, summary.vocabulary).map_err(Error::Request)?;
        Ok(request)
    }
}

/// The size and the length of the vectors that a caller gets.
#[derive(Clone, Copy)]
pub struct VectorShape {
    dimensions: usize,
    normalizes: bool,
}

impl VectorShape {
    /// Cuts a vector of the engine's, and scales it to unit length if the model says so.
    pub fn apply(self, vector: Vec<f32>) -> Vec<f32> {
        let kept = vector[..self.dimensions].iter().map(|&x| f64::from(x));
        let length = if self.normalizes { kept.clone().map(|x| x * x).sum::<f64>().sqrt() } else { 1.0 };
        kept.map(|x| (x / length.max(MIN_LENGTH)) as f32).collect()
    }
}
