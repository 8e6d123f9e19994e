//! sentence-transformers' settings, which make a decoder an embedding model.

use serde::Deserialize;
use serde_json::Value;

use super::fields::Fields;
use super::source::{Source, add_documents, read_documents};
use super::{Document, Documents};
use crate::Result;

const MODULES: &str = "modules.json";
const POOLING: &str = "1_Pooling/config.json";
const PROMPTS: &str = "config_sentence_transformers.json";
const TRANSFORMER: &str = "sentence_bert_config.json";

/// How an embedding model makes a text's vector: from the last token's row, after the final norm.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct EmbeddingConfig {
    /// The numbers in a vector.
    pub dimensions: usize,
    /// Whether vectors are scaled to unit length.
    pub normalizes: bool,
    /// Each name, with the text that it puts before an input.
    pub prompts: Vec<(String, String)>,
    /// Goes before an input that names no prompt.
    pub default_prompt: String,
}

/// An entry of `modules.json`.
#[derive(Deserialize)]
struct Module {
    #[serde(rename = "type")]
    class: String,
    path: String,
}

impl Module {
    /// The class alone, since sentence-transformers has moved its own between packages. Any other keeps its package.
    fn name(&self) -> &str {
        let own = self.class.strip_prefix("sentence_transformers.");
        own.and_then(|class| class.rsplit('.').next()).unwrap_or(&self.class)
    }
}

impl EmbeddingConfig {
    /// The files that [`Self::open`] may read, beside `config.json`.
    pub const FILES: &[&str] = &[MODULES, POOLING, PROMPTS, TRANSFORMER];

    /// `None` unless `modules.json` has a pooling. A reranker's has none, and it runs as the language model that it is.
    pub async fn open(source: &dyn Source, hidden: usize) -> Result<Option<Self>> {
        let mut documents = read_documents(source, &[MODULES]).await?;
        let Some(file) = documents.get(MODULES) else { return Ok(None) };
        let modules: Vec<Module> = file.json()?;
        if !modules.iter().any(|module| module.name().ends_with("Pooling")) {
            return Ok(None);
        }
        let normalizes = check_modules(file, &modules)?;
        add_documents(&mut documents, source, &["config.json", POOLING, PROMPTS, TRANSFORMER]).await?;
        check_pooling(&documents)?;
        check_transformer(&documents)?;
        let mut config = Self { dimensions: hidden, normalizes, ..Self::default() };
        if let Some(fields) = Fields::of(&documents, PROMPTS)? {
            config.read_prompts(&fields)?;
        }
        Ok(Some(config))
    }

    /// The text of the prompt called `name`, or why there is none.
    pub fn prompt(&self, name: &str) -> Result<&str, String> {
        let found = self.prompts.iter().find(|(own, _)| own == name);
        found.map(|(_, text)| text.as_str()).ok_or_else(|| {
            let names = Vec::from_iter(self.prompts.iter().map(|(own, _)| format!("`{own}`"))).join(", ");
            format!("the model has no prompt `{name}`; it has {}", if names.is_empty() { "none" } else { &names })
        })
    }

    fn read_prompts(&mut self, fields: &Fields) -> Result<()> {
        if let Some(prompts) = fields.child("prompts")? {
            for name in prompts.names() {
                self.prompts.push((name.into(), prompts.optional(name)?.unwrap_or_default()));
            }
        }
        if let Some(name) = fields.optional::<String>("default_prompt_name")? {
            let text = self.prompt(&name).map_err(|problem| fields.error(format!("`default_prompt_name`: {problem}")));
            self.default_prompt = text?.into();
        }
        Ok(())
    }
}

/// Says whether the modules end by normalising.
fn check_modules(file: &Document, modules: &[Module]) -> Result<bool> {
    match Vec::from_iter(modules.iter().map(|module| (module.name(), module.path.as_str())))[..] {
        [("Transformer", ""), ("Pooling", "1_Pooling")] => Ok(false),
        [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", _)] => Ok(true),
        ref found => {
            let found = Vec::from_iter(found.iter().map(|(name, path)| format!("{name} in `{path}`"))).join(", ");
            Err(file.error(format!(
                "the modules ({found}) are not supported; halfbyte runs a Transformer in the folder itself, \
                 a Pooling in `1_Pooling`, and optionally a Normalize"
            )))
        }
    }
}

/// Older folders have a flag for each mode, and newer ones `pooling_mode`. With neither, upstream takes the mean.
fn check_pooling(documents: &Documents) -> Result<()> {
    let missing = || documents.error(format!("has no {POOLING}, which {MODULES} names; download the model again"));
    let fields = Fields::of(documents, POOLING)?.ok_or_else(missing)?;
    let mut modes = Vec::new();
    match fields.optional::<Value>("pooling_mode")? {
        Some(Value::String(mode)) => modes.push(mode),
        Some(_) => modes.extend(fields.optional::<Vec<String>>("pooling_mode")?.unwrap_or_default()),
        None => {
            for name in fields.names() {
                if let Some(mode) = name.strip_prefix("pooling_mode_")
                    && fields.flag(name)?
                {
                    modes.push(mode.into());
                }
            }
        }
    }
    if modes != ["lasttoken"] {
        let modes = if modes.is_empty() { "mean".into() } else { modes.join("` and `") };
        return Err(fields.unsupported(format_args!("pooling by `{modes}`"), "`lasttoken` alone"));
    }
    Ok(())
}

/// Some embedding models keep a decoder's name, but attend both ways or rewrite their input.
fn check_transformer(documents: &Documents) -> Result<()> {
    if let Some(fields) = Fields::of(documents, "config.json")? {
        fields.expect("is_causal", true.into())?;
        fields.expect("use_bidirectional_attention", false.into())?;
    }
    if let Some(fields) = Fields::of(documents, TRANSFORMER)? {
        fields.expect("do_lower_case", false.into())?;
        fields.expect("transformer_task", "feature-extraction".into())?;
        if let Some(inputs) = fields.child("modality_config")?
            && inputs.mentions("message")
        {
            return Err(fields.unsupported("`modality_config` with `message`", "models that embed plain text"));
        }
    }
    Ok(())
}
