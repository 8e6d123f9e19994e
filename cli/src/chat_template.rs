//! What `--chat-template` may be: Jinja or lmdeploy's JSON, each in a file or in place, or one of lmdeploy's names.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use halfbyte::internal::{Folder, expand_home};
use halfbyte_core::checkpoint::Document;
use serde::Deserialize;
use serde_json::Value;

use crate::{console, input};

const FORMS: &str = "--chat-template must be a Jinja file, or lmdeploy's JSON";

pub enum Choice {
    Jinja(Document),
    /// With the name that errors give it.
    Marks(String, Box<Marks>),
    Name(String),
}

/// lmdeploy's JSON: the text before and after each role's turn.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Marks {
    #[serde(rename = "model_name")]
    _name: Option<String>,
    #[serde(rename = "model_path")]
    _path: Option<String>,
    capability: Option<String>,
    system: Option<String>,
    meta_instruction: Option<String>,
    eosys: Option<String>,
    user: Option<String>,
    eoh: Option<String>,
    assistant: Option<String>,
    eoa: Option<String>,
    separator: Option<String>,
    tool: Option<String>,
    eotool: Option<String>,
    stop_words: Option<Vec<String>>,
}

impl Choice {
    pub fn read(given: &str) -> Result<Self> {
        let path = expand_home(Path::new(given));
        let is_name = given.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_".contains(letter));
        let (name, text) = match File::open(&path) {
            Ok(file) => (given, input::read_text(given, file)?),
            Err(_) if given.contains('{') => ("--chat-template", given.to_owned()),
            Err(_) if is_name => return Ok(Self::Name(given.to_owned())),
            Err(cause) => return Err(cause).with_context(|| format!("{given}: {FORMS}")),
        };
        match serde_json::from_str(&text) {
            Ok(object) => {
                let marks =
                    serde_json::from_value(Value::Object(object)).with_context(|| format!("{name}: {FORMS}"))?;
                Ok(Self::Marks(name.to_owned(), marks))
            }
            Err(_) if text.contains("messages") => Ok(Self::Jinja(Document::new(name, text.into_bytes())?)),
            Err(cause) => bail!("{name}: does not use `messages`, and is no JSON object: {cause}; {FORMS}"),
        }
    }

    pub fn apply(self, folder: &mut Folder) -> Result<()> {
        match self {
            Self::Jinja(template) => folder.chat_template = Some(template),
            Self::Marks(name, marks) => marks.apply(&name, folder).context(name)?,
            Self::Name(name) if name == "hf" || is_of_family(&name, folder.checkpoint.config.architecture) => {
                console::notice(format_args!(
                    "--chat-template {name} changes nothing: the model's own template is used"
                ));
            }
            Self::Name(name) => bail!(
                "--chat-template {name} is not supported: it is no file, and lmdeploy's named templates are not here; \
                 leave the flag out for the model's own, or give Jinja or lmdeploy's JSON"
            ),
        }
        Ok(())
    }
}

/// Whether a name such as `internvl2-internlm2` only repeats what an architecture such as `InternVLChatModel` says.
fn is_of_family(name: &str, architecture: &str) -> bool {
    let family = name.split(|letter: char| !letter.is_ascii_alphabetic()).next().unwrap_or_default();
    !family.is_empty() && architecture.to_ascii_lowercase().starts_with(&family.to_ascii_lowercase())
}

impl Marks {
    fn apply(&self, name: &str, folder: &mut Folder) -> Result<()> {
        ensure!(
            self.user.is_some() && self.assistant.is_some(),
            "needs `user` and `assistant`, since lmdeploy's named templates are not here to fill them in"
        );
        ensure!(self.capability.as_deref().is_none_or(|kind| kind == "chat"), "`capability` must be `chat`");
        let tokenizer = folder.tokenizer()?;
        for word in self.stop_words.iter().flatten() {
            let token = tokenizer.token_id(word);
            let token = token.with_context(|| format!("the stop word {word:?} must be one of the model's tokens"))?;
            folder.checkpoint.generation.end_tokens.push(token);
        }
        // lmdeploy leaves BOS to the tokenizer.
        let adds_bos = !tokenizer.encode_raw_prompt("")?.is_empty();
        folder.chat_template = Some(Document::new(name, self.jinja(adds_bos).into_bytes())?);
        Ok(())
    }

    fn jinja(&self, adds_bos: bool) -> String {
        // A JSON string is a Jinja string too.
        let literal =
            |marks: &[&Option<String>]| Value::from(String::from_iter(marks.iter().copied().flatten().cloned()));
        let turn = |before, after: &[&Option<String>]| Value::from([literal(&[before]), literal(after)]);
        let roles = serde_json::json!({
            "system": turn(&self.system, &[&self.eosys]),
            "user": turn(&self.user, &[&self.eoh]),
            "assistant": turn(&self.assistant, &[&self.eoa, &self.separator]),
            "tool": turn(&self.tool, &[&self.eotool]),
        });
        let instruction = literal(&[&self.system, &self.meta_instruction, &self.eosys]);
        [
            if adds_bos { "{{ bos_token }}" } else { "" },
            &format!("{{% set roles = {roles} %}}{{% set instruction = {instruction} %}}"),
            "{% if messages[0].role != 'system' %}{{ instruction }}{% endif %}",
            "{% for message in messages %}",
            "{{ roles[message.role][0] }}{{ message.content }}{{ roles[message.role][1] }}",
            "{% endfor %}",
            "{% if add_generation_prompt %}{{ roles.assistant[0] }}{% endif %}",
        ]
        .concat()
    }
}
