//! The file of `/save` and `/load`: OpenAI's messages, under a format version.

use std::fs;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use halfbyte::internal::expand_home;
use halfbyte::{Message, ToolCall};
use halfbyte_core::image::{check_count, file_in_data_url};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::conversation::{Conversation, Entry};
use crate::input::{self, MAX_TEXT_BYTES, Picture};

const FORMAT: &str = "halfbyte-chat";
const VERSION: u64 = 1;
const MAX_FILE_BYTES: u64 = 256 << 20;
const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

/// Other programs add fields of their own, which are let through, unused.
#[derive(Serialize, Deserialize)]
#[serde(expecting = "a message with `role` and `content`")]
struct SavedMessage {
    role: String,
    /// A string, a list of [`Part`]s, or null in a turn that only calls tools.
    #[serde(default)]
    content: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_calls: Option<Vec<Call>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_call_id: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "a part with a `type`")]
enum Part {
    Text { text: String },
    ImageUrl { image_url: ImageUrl },
}

#[derive(Serialize, Deserialize)]
#[serde(expecting = "an object with a `url`")]
struct ImageUrl {
    url: String,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename = "function", expecting = "a call with an `id` and a `function`")]
struct Call {
    id: String,
    function: Function,
}

#[derive(Serialize, Deserialize)]
#[serde(expecting = "an object with `name` and `arguments`")]
struct Function {
    name: String,
    arguments: String,
}

pub fn save(path: &Path, conversation: &Conversation) -> Result<()> {
    let name = path.display();
    let system = conversation.system.as_ref().map(|text| Entry::new(Message::system(text), Vec::new()));
    let messages = Vec::from_iter(system.iter().chain(conversation.entries()).map(SavedMessage::new));
    let text = format!("{:#}\n", json!({ "format": FORMAT, "version": VERSION, "messages": messages }));
    let fits = text.len() as u64 <= MAX_FILE_BYTES;
    ensure!(fits, "{name}: would be over the limit of {MAX_FILE_BYTES} bytes; use smaller images");
    // A link stays a link.
    let target = fs::canonicalize(expand_home(path)).unwrap_or_else(|_| expand_home(path));
    ensure!(is_replaceable(&target), "{name}: exists, and is not a chat that this halfbyte saves; give another name");
    replace(&target, &text).with_context(|| format!("{name}: cannot be written"))
}

/// Whether nothing is at `path` but an empty file, or a chat in this very format.
fn is_replaceable(path: &Path) -> bool {
    let Ok(found) = fs::metadata(path) else { return true };
    let is_ours = |json: Value| json["format"] == FORMAT && json["version"] == VERSION;
    found.is_file() && (found.len() == 0 || read_json(path).is_ok_and(is_ours))
}

/// Writes beside `path` and then renames, so that a failure leaves the old file whole.
fn replace(path: &Path, text: &str) -> Result<()> {
    let path = std::path::absolute(path)?;
    let folder =
        path.parent().filter(|folder| folder.is_dir()).context("its folder does not exist; make that first")?;
    let mut partial = tempfile::NamedTempFile::new_in(folder)?;
    partial.write_all(text.as_bytes())?;
    partial.as_file().sync_all()?;
    partial.persist(&path).map_err(|failure| failure.error)?;
    Ok(())
}

pub fn load(path: &Path) -> Result<Conversation> {
    conversation(read_json(path)?).with_context(|| path.display().to_string())
}

fn read_json(path: &Path) -> Result<Value> {
    let name = path.display().to_string();
    let text = input::read_text_within(MAX_FILE_BYTES, &name, input::open(path)?)?;
    serde_json::from_str(&text).map_err(|cause| anyhow!("{name}: is not JSON: {cause}; give a file that /save wrote"))
}

/// Takes a saved chat, the body of a request, or a bare list of messages.
fn conversation(json: Value) -> Result<Conversation> {
    if json["format"] == FORMAT && json["version"] != VERSION {
        bail!("has format version {}, and this halfbyte reads {VERSION}; use a newer one", json["version"]);
    }
    let Some(messages) = json.get("messages").unwrap_or(&json).as_array() else {
        bail!("has no list of `messages`; give a file that /save wrote, or a list of OpenAI's messages");
    };
    let mut conversation = Conversation::new(None);
    let mut images = 0;
    let mut text_bytes = 0;
    for (index, json) in messages.iter().enumerate() {
        let entry = parse(json).and_then(|saved: SavedMessage| saved.into_entry(&mut images));
        let entry = entry.with_context(|| format!("message {}", index + 1))?;
        let Message { role, content, reasoning, tool_calls, images, .. } = &entry.message;
        let arguments = tool_calls.iter().map(|call| &call.arguments);
        text_bytes += arguments.chain(reasoning).chain([content]).map(|text| text.len() as u64).sum::<u64>();
        ensure!(text_bytes <= MAX_TEXT_BYTES, "has over {MAX_TEXT_BYTES} bytes of text; take out the oldest messages");
        if index == 0 && matches!(role.as_str(), "system" | "developer") && images.is_empty() {
            conversation.system = Some(entry.message.content);
        } else {
            conversation.push(entry);
        }
    }
    Ok(conversation)
}

/// Its error names the field.
fn parse<'a, T: Deserialize<'a>>(json: &'a Value) -> Result<T> {
    serde_path_to_error::deserialize(json).map_err(|fault| anyhow!("{fault}"))
}

impl SavedMessage {
    fn new(Entry { message, image_files }: &Entry) -> Self {
        let images = image_files.iter().map(|file| Part::ImageUrl { image_url: ImageUrl { url: data_url(file) } });
        let parts = Vec::from_iter(images.chain([Part::Text { text: message.content.clone() }]));
        let calls = message.tool_calls.iter().cloned();
        let calls =
            calls.map(|ToolCall { id, name, arguments, .. }| Call { id, function: Function { name, arguments } });
        Self {
            role: message.role.clone(),
            content: if image_files.is_empty() { json!(message.content) } else { json!(parts) },
            reasoning_content: message.reasoning.clone(),
            name: message.name.clone(),
            tool_calls: (calls.len() > 0).then(|| calls.collect()),
            tool_call_id: message.tool_call_id.clone(),
        }
    }

    /// `images` counts those of the whole chat, so that one too many is refused before it is decoded.
    fn into_entry(self, images: &mut usize) -> Result<Entry> {
        let role = self.role.to_ascii_lowercase();
        ensure!(ROLES.contains(&role.as_str()), "`role` must be one of {}", ROLES.join(", "));
        let parts = match self.content {
            Value::String(text) => vec![Part::Text { text }],
            Value::Array(_) => parse(&self.content).context("`content`")?,
            Value::Null if role == "assistant" => Vec::new(),
            _ => bail!("`content` must be a string or a list of parts"),
        };
        let mut texts = Vec::new();
        let mut pictures = Vec::new();
        for part in parts {
            match part {
                Part::Text { text } => texts.push(text),
                Part::ImageUrl { image_url } => {
                    *images += 1;
                    check_count(*images)?;
                    pictures.push(Picture::decode(file_in_data_url(&image_url.url)?)?);
                }
            }
        }
        let calls = self.tool_calls.into_iter().flatten();
        let mut message = Message::new(role, texts.join("\n"));
        message.reasoning = self.reasoning_content;
        message.name = self.name;
        message.tool_calls =
            calls.map(|Call { id, function }| ToolCall::new(id, function.name, function.arguments)).collect();
        message.tool_call_id = self.tool_call_id;
        Ok(Entry::new(message, pictures))
    }
}

/// `file` has been decoded, so it is in one of four formats, which differ in their first byte.
fn data_url(file: &[u8]) -> String {
    let format = match file {
        [0x89, ..] => "png",
        [0xFF, ..] => "jpeg",
        [b'G', ..] => "gif",
        _ => "webp",
    };
    format!("data:image/{format};base64,{}", BASE64_STANDARD.encode(file))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_messages_are_saved_as_they_were_loaded(
            said in prop::collection::vec(("system|user|assistant|tool", "(?s)(.|[\r\n\0\u{FEFF}\"\\\\]){0,20}"), 0..6)
        ) {
            let messages = Value::from_iter(said.iter().map(|(role, text)| json!({ "role": role, "content": text })));
            let file = tempfile::NamedTempFile::new().unwrap();
            save(file.path(), &conversation(messages.clone()).unwrap()).unwrap();
            save(file.path(), &load(file.path()).unwrap()).unwrap();
            prop_assert_eq!(&read_json(file.path()).unwrap()["messages"], &messages);
        }
    }
}
