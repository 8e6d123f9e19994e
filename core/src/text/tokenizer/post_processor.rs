//! The tokens that go around a raw prompt.

use serde::Deserialize;
use serde_json::Value;

use super::encoder::Encoder;
use crate::checkpoint::Documents;
use crate::text::settings::{Class, Settings};
use crate::{Result, TokenId};

/// The tokens that go before and after a single text.
#[derive(Default)]
pub(super) struct PostProcessor {
    before: Vec<TokenId>,
    after: Vec<TokenId>,
}

impl PostProcessor {
    /// Reads the steps of a `post_processor`, or describes the one that cannot be used.
    pub fn new(steps: &[&Value], encoder: &Encoder) -> Result<Self, String> {
        let mut post_processor = Self::default();
        for step in steps {
            let known = |id: &TokenId| encoder.id_to_token(id.0).is_some();
            let outer = Self::of_step(step)
                .filter(|outer| outer.before.iter().chain(&outer.after).all(known))
                .ok_or_else(|| format!("an unknown or inconsistent post_processor of type {}", step["type"]))?;
            post_processor = Self {
                before: [outer.before, post_processor.before].concat(),
                after: [post_processor.after, outer.after].concat(),
            };
        }
        Ok(post_processor)
    }

    fn of_step(step: &Value) -> Option<Self> {
        match step["type"].as_str()? {
            "ByteLevel" => Some(Self::default()),
            "TemplateProcessing" => {
                let pieces = step["single"].as_array()?;
                let text = pieces.iter().position(|piece| piece.get("Sequence").is_some())?;
                let ids = |pieces: &[Value]| {
                    let lists = pieces.iter().map(|piece| {
                        let name = piece["SpecialToken"]["id"].as_str()?;
                        Vec::<TokenId>::deserialize(&step["special_tokens"][name]["ids"]).ok()
                    });
                    Some(lists.collect::<Option<Vec<_>>>()?.concat())
                };
                Some(Self { before: ids(&pieces[..text])?, after: ids(&pieces[text + 1..])? })
            }
            _ => None,
        }
    }

    /// Picks between the `saved` post-processor and the settings' flags, which transformers heeds for a few classes
    /// only.
    pub fn choose(saved: Option<Self>, encoder: &Encoder, settings: &Settings, documents: &Documents) -> Result<Self> {
        let adds_bos;
        let adds_eos;
        match (&settings.class, saved) {
            (Class::InternLm2 | Class::Llama, _) => {
                adds_bos = settings.add_bos_token != Some(false);
                adds_eos = settings.add_eos_token == Some(true);
            }
            (Class::Gpt2, None) => {
                adds_bos = settings.add_bos_token == Some(true);
                adds_eos = false;
            }
            (_, saved) => return Ok(saved.unwrap_or_default()),
        }
        let ids = |wanted: bool, role: &str| match settings.role(role).and_then(|text| encoder.token_to_id(text)) {
            _ if !wanted => Ok(Vec::new()),
            Some(id) => Ok(vec![TokenId(id)]),
            None => Err(documents.error(format!(
                "has no `{role}` to add to prompts; name one in tokenizer_config.json or set `add_{role}` to false"
            ))),
        };
        Ok(Self { before: ids(adds_bos, "bos_token")?, after: ids(adds_eos, "eos_token")? })
    }

    pub fn is_around(&self, ids: &[TokenId]) -> bool {
        ids.starts_with(&self.before) && ids.ends_with(&self.after)
    }

    /// Wraps `ids`, leaving out the opening tokens that the text already spells.
    pub fn wrap(&self, mut ids: Vec<TokenId>) -> Vec<TokenId> {
        let spelled = self.before.iter().zip(&ids).take_while(|(opening, id)| opening == id).count();
        ids.splice(..spelled, self.before.iter().copied());
        ids.extend(&self.after);
        ids
    }
}
