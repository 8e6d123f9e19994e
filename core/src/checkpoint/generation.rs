//! How a model's makers want it sampled, and which tokens end its answer.

use super::Documents;
use super::fields::Fields;
use crate::sampling::SamplingParams;
use crate::{Result, TokenId};

/// The defaults of `generation_config.json`. What it leaves out is as in transformers.
#[derive(Clone, Debug, PartialEq)]
pub struct GenerationDefaults {
    /// Greedy unless the file says `do_sample`.
    pub sampling: SamplingParams,
    /// Every `eos_token_id` of either settings file.
    pub end_tokens: Vec<TokenId>,
    /// Whether the file says that the model only continues text.
    pub is_raw: bool,
}

#[derive(serde::Deserialize)]
#[serde(untagged, expecting = "expected a token id or a list of them")]
enum OneOrMany {
    One(TokenId),
    Many(Vec<TokenId>),
}

impl GenerationDefaults {
    pub(crate) fn parse(config: &Fields, documents: &Documents) -> Result<Self> {
        let own_file = Fields::of(documents, "generation_config.json")?;
        let mut end_tokens = Vec::new();
        for fields in config.with_nested()?.iter().chain(&own_file) {
            match fields.optional("eos_token_id")? {
                Some(OneOrMany::One(token)) => end_tokens.push(token),
                Some(OneOrMany::Many(tokens)) => end_tokens.extend(tokens),
                None => {}
            }
        }
        end_tokens.sort_unstable();
        end_tokens.dedup();

        // Folders older than `generation_config.json` keep these in `config.json`.
        let fields = own_file.as_ref().unwrap_or(config);
        let temperature = if fields.flag("do_sample")? { fields.optional("temperature")?.unwrap_or(1.0) } else { 0.0 };
        // A negative `top_k` turns it off, as 0 does.
        let top_k = usize::try_from(fields.optional::<i64>("top_k")?.unwrap_or(50)).unwrap_or(0);
        let sampling = SamplingParams {
            temperature,
            top_k,
            top_p: fields.optional("top_p")?.unwrap_or(1.0),
            min_p: fields.optional("min_p")?.unwrap_or(0.0),
            repetition_penalty: fields.optional("repetition_penalty")?.unwrap_or(1.0),
            ..SamplingParams::default()
        };
        sampling.check().map_err(|problem| fields.error(problem))?;
        Ok(Self { sampling, end_tokens, is_raw: fields.word("chat_format")?.as_deref() == Some("raw") })
    }
}
