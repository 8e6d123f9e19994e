//! `tokenizer_config.json` and the older files beside it, merged by the rules of transformers' `from_pretrained`.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value};
use tokenizers::AddedToken;

use crate::Result;
use crate::checkpoint::{Document, Documents};

const ROLES: [&str; 7] = ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
const ADDITIONAL: &str = "additional_special_tokens";

/// The transformers class that would load the folder. Some have defaults and habits that no file states.
#[derive(Debug, PartialEq)]
pub(super) enum Class {
    Gpt2,
    InternLm2,
    Llama,
    Qwen1,
    Qwen2,
    Other(String),
    Unstated,
}

/// What a folder says about its tokenizer, apart from the vocabulary.
pub(super) struct Settings {
    pub class: Class,
    /// Special tokens under the names that templates use, such as `bos_token`.
    pub roles: Vec<(String, AddedToken)>,
    /// Special tokens without a name.
    pub additional: Vec<AddedToken>,
    /// Added tokens, in order of id.
    pub added: Vec<AddedToken>,
    /// The texts that `added_tokens_decoder` gives to ids.
    pub text_by_id: BTreeMap<u32, String>,
    pub end_token: Option<String>,
    pub add_bos_token: Option<bool>,
    pub add_eos_token: Option<bool>,
    pub add_prefix_space: bool,
}

#[derive(Default, Deserialize)]
struct Config {
    tokenizer_class: Option<String>,
    added_tokens_decoder: Option<BTreeMap<u32, Value>>,
    add_bos_token: Option<bool>,
    add_eos_token: Option<bool>,
    add_prefix_space: Option<bool>,
}

impl Settings {
    pub fn new(documents: &Documents) -> Result<Self> {
        let config_file = documents.get("tokenizer_config.json");
        let config: Config = config_file.map(Document::json).transpose()?.unwrap_or_default();
        let class = Class::new(config.tokenizer_class, documents)?;
        let in_config = Specials::new(config_file)?;
        let in_map = Specials::new(documents.get("special_tokens_map.json"))?;
        let end_in_map_only =
            if in_config.role("eos_token").is_none() { in_map.role("eos_token").cloned() } else { None };

        let mut specials = class.default_specials();
        specials.overlay(in_config);
        let ids = Vec::from_iter(config.added_tokens_decoder.iter().flat_map(BTreeMap::keys).copied());
        let added: Vec<_> = match config_file.zip(config.added_tokens_decoder) {
            Some((file, listed)) => listed.values().map(|entry| token(file, entry, false)).collect::<Result<_>>()?,
            // The older files count only when the config predates `added_tokens_decoder`.
            None => {
                specials.overlay(in_map);
                older_added_tokens(documents, &specials)?
            }
        };
        Ok(Self {
            class,
            text_by_id: ids.into_iter().zip(added.iter().map(|token| token.content.clone())).collect(),
            added,
            end_token: end_in_map_only.or_else(|| specials.role("eos_token").cloned()).map(|token| token.content),
            roles: specials.roles.into_iter().filter_map(|(name, token)| Some((name, token?))).collect(),
            additional: specials.additional,
            add_bos_token: config.add_bos_token,
            add_eos_token: config.add_eos_token,
            add_prefix_space: config.add_prefix_space.unwrap_or(false),
        })
    }

    /// The text of the special token called `name`.
    pub fn role(&self, name: &str) -> Option<&str> {
        self.roles.iter().find(|(role, _)| role == name).map(|(_, token)| token.content.as_str())
    }
}

impl Class {
    fn new(stated: Option<String>, documents: &Documents) -> Result<Self> {
        if let Some(name) = stated {
            return Ok(Self::named(name));
        }
        let model: Value = documents.get("config.json").map(Document::json).transpose()?.unwrap_or_default();
        Ok(match (model["tokenizer_class"].as_str(), model["model_type"].as_str()) {
            (Some(name), _) => Self::named(name.to_owned()),
            (_, Some("internlm2")) => Self::InternLm2,
            (_, Some("qwen")) => Self::Qwen1,
            (_, Some("gpt2")) => Self::Gpt2,
            (_, Some("llama" | "mistral" | "mixtral")) => Self::Llama,
            (_, Some("qwen2" | "qwen2_moe" | "qwen3" | "qwen3_moe")) => Self::Qwen2,
            _ => Self::Unstated,
        })
    }

    fn named(name: String) -> Self {
        match name.trim_end_matches("Fast") {
            "GPT2Tokenizer" => Self::Gpt2,
            "InternLM2Tokenizer" => Self::InternLm2,
            "QWenTokenizer" => Self::Qwen1,
            "LlamaTokenizer" => Self::Llama,
            "Qwen2Tokenizer" => Self::Qwen2,
            _ => Self::Other(name),
        }
    }

    fn default_specials(&self) -> Specials {
        const END: &str = "<|endoftext|>";
        let defaults: &[_] = match self {
            Self::Gpt2 => &[("bos_token", END), ("eos_token", END), ("unk_token", END)],
            Self::InternLm2 | Self::Llama => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
            Self::Qwen2 => &[("eos_token", END), ("unk_token", END), ("pad_token", END)],
            Self::Qwen1 | Self::Other(_) | Self::Unstated => &[],
        };
        let roles = defaults.iter().map(|&(role, text)| (role.to_owned(), Some(AddedToken::from(text, true))));
        Specials { roles: roles.collect(), additional: Vec::new() }
    }
}

/// The special tokens that one source names. A role set to `null` cancels a default.
#[derive(Default)]
struct Specials {
    roles: Vec<(String, Option<AddedToken>)>,
    additional: Vec<AddedToken>,
}

impl Specials {
    fn new(file: Option<&Document>) -> Result<Self> {
        let mut specials = Self::default();
        let Some(file) = file else { return Ok(specials) };
        let fields: Map<String, Value> = file.json()?;
        let extra = fields.get("extra_special_tokens");
        let standard = ROLES.iter().filter_map(|&role| fields.get_key_value(role));
        for (role, entry) in standard.chain(extra.and_then(Value::as_object).into_iter().flatten()) {
            let token = (!entry.is_null()).then(|| token(file, entry, true)).transpose()?;
            specials.roles.push((role.clone(), token));
        }
        // transformers 5 saves the unnamed ones as a list under `extra_special_tokens`.
        for entry in [fields.get(ADDITIONAL), extra].into_iter().flatten().filter_map(Value::as_array).flatten() {
            specials.additional.push(token(file, entry, true)?);
        }
        Ok(specials)
    }

    fn role(&self, name: &str) -> Option<&AddedToken> {
        self.roles.iter().find(|(role, _)| role == name)?.1.as_ref()
    }

    fn overlay(&mut self, newer: Self) {
        for (role, token) in newer.roles {
            match self.roles.iter_mut().find(|(known, _)| *known == role) {
                Some((_, slot)) => *slot = token,
                None => self.roles.push((role, token)),
            }
        }
        // Tokens that are new to the vocabulary get their ids in this order.
        self.roles.sort_by_key(|(role, _)| ROLES.iter().position(|known| known == role).unwrap_or(ROLES.len()));
        for token in newer.additional {
            if !self.additional.iter().any(|known| known.content == token.content) {
                self.additional.push(token);
            }
        }
    }

    fn contains(&self, text: &str) -> bool {
        let named = self.roles.iter().filter_map(|(_, token)| token.as_ref());
        named.chain(&self.additional).any(|token| token.content == text)
    }
}

fn older_added_tokens(documents: &Documents, specials: &Specials) -> Result<Vec<AddedToken>> {
    let Some(file) = documents.get("added_tokens.json") else { return Ok(Vec::new()) };
    let by_id: BTreeMap<u32, String> =
        file.json::<BTreeMap<String, u32>>()?.into_iter().map(|(text, id)| (id, text)).collect();
    Ok(by_id.values().map(|text| AddedToken::from(text, specials.contains(text))).collect())
}

/// Reads a token given as its text, or as an object with `content` and flags.
pub(super) fn token(file: &Document, entry: &Value, always_special: bool) -> Result<AddedToken> {
    let Some(text) = entry.as_str().or(entry["content"].as_str()) else {
        return Err(file.error(format!("has {entry} where a token belongs; give a string or an object with `content`")));
    };
    let flag = |name: &str| entry[name].as_bool();
    let special = always_special || flag("special") == Some(true);
    Ok(AddedToken::from(text, special)
        .single_word(flag("single_word") == Some(true))
        .lstrip(flag("lstrip") == Some(true))
        .rstrip(flag("rstrip") == Some(true))
        .normalized(flag("normalized").unwrap_or(!special)))
}
