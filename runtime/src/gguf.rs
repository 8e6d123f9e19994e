//! Recognises GGUF files and Ollama's names for them, and says what to use in their place.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

const ANY_MODEL: &str = "the model's safetensors or AWQ copy, as a folder or a hub id (owner/name)";
const TO_4_BITS: &str = "A dense model runs in 4 bits with --quantize int4, or after `halfbyte quantize`";

/// Ollama's name, the hub id with `{}` for the size, and the sizes that the hub has. The first stands for no size.
const COUNTERPARTS: [(&str, &str, &[&str]); 9] = [
    ("llama3.1", "meta-llama/Llama-3.1-{}-Instruct", &["8B", "70B"]),
    ("llama3.2", "meta-llama/Llama-3.2-{}-Instruct", &["3B", "1B"]),
    ("llama3.3", "meta-llama/Llama-3.3-{}-Instruct", &["70B"]),
    ("mistral", "mistralai/Mistral-{}-Instruct-v0.3", &["7B"]),
    ("qwen2.5", "Qwen/Qwen2.5-{}-Instruct-AWQ", &["7B", "0.5B", "1.5B", "3B", "14B", "32B", "72B"]),
    ("qwen2.5-coder", "Qwen/Qwen2.5-Coder-{}-Instruct-AWQ", &["7B", "0.5B", "1.5B", "3B", "14B", "32B"]),
    ("qwen3", "Qwen/Qwen3-{}-AWQ", &["8B", "4B", "14B", "32B"]),
    ("qwen3", "Qwen/Qwen3-{}", &["0.6B", "1.7B"]),
    ("smollm2", "HuggingFaceTB/SmolLM2-{}-Instruct", &["1.7B", "135M", "360M"]),
];

/// Well-known names in Ollama's library, less their version numbers. Any other name with no tag is likelier a folder's.
const LIBRARY: &str = "codellama deepseek-coder deepseek-r gemma gpt-oss llama llama-vision llava mistral mistral-nemo \
    mistral-small mixtral nomic-embed-text phi phi-mini qwen qwen-coder qwen-vl qwenvl qwq smollm tinyllama";

/// What to say of a `name` that is not a folder, if it stands for GGUF.
pub(crate) fn advice_on_name(name: &Path) -> Option<String> {
    let text = name.to_string_lossy();
    let unpinned = text.split('@').next().unwrap_or_default();
    if has_extension(&text, ".gguf") || has_extension(unpinned, ".gguf") || has_magic(name) {
        return Some(advice(ANY_MODEL));
    }
    let address = unpinned.trim_start_matches("https://");
    if ["hf.co/", "huggingface.co/"].iter().any(|host| address.starts_with(host)) {
        return Some(format!("a hub id has no host or :tag, and {}", advice(ANY_MODEL)));
    }
    let (model, tag) = ollama_name(unpinned)?;
    let substitute = counterpart(model, tag).unwrap_or_else(|| ANY_MODEL.to_owned());
    Some(format!("it looks like an Ollama name, and {}", advice(&substitute)))
}

/// What to say of `files`, if they have no weights but GGUF.
pub(crate) fn advice_on_files(files: impl IntoIterator<Item: AsRef<Path>>) -> Option<String> {
    let mut has_gguf = false;
    for file in files {
        let name = file.as_ref().to_string_lossy();
        if has_extension(&name, ".safetensors") || has_extension(&name, ".bin") {
            return None;
        }
        has_gguf |= has_extension(&name, ".gguf");
    }
    has_gguf.then(|| format!("has only GGUF weights, and {}", advice(ANY_MODEL)))
}

/// [`advice_on_files`] for a folder. A large GGUF model has a subfolder for each precision.
pub(crate) fn advice_on_folder(folder: &Path) -> Option<String> {
    let paths_in = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    advice_on_files(paths_in(folder.into()).chain(paths_in(folder.into()).flat_map(paths_in)))
}

fn advice(substitute: &str) -> String {
    format!("halfbyte does not read GGUF; use {substitute}. {TO_4_BITS}")
}

fn has_extension(name: &str, extension: &str) -> bool {
    name.to_lowercase().ends_with(extension)
}

/// Ollama names its own files by their hashes.
fn has_magic(path: &Path) -> bool {
    let mut magic = [0; 4];
    path.is_file() && File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok() && magic == *b"GGUF"
}

/// The model and tag of `[[host/]user/]model:tag`, or of a well-known model alone.
fn ollama_name(text: &str) -> Option<(&str, &str)> {
    let Some((model, tag)) = text.split_once(':') else {
        let family = text.replace(|c: char| c.is_ascii_digit() || c == '.', "");
        let is_well_known = is_word(text) && LIBRARY.split(' ').any(|known| known == family);
        return is_well_known.then_some((text, "latest"));
    };
    let is_drive_letter = model.len() == 1;
    (!is_drive_letter && model.split('/').all(is_word) && is_word(tag)).then_some((model, tag))
}

fn is_word(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

/// A tag starts with the size, as in `0.5b-instruct-q4_K_M`.
fn counterpart(model: &str, tag: &str) -> Option<String> {
    let wanted = tag.split('-').next()?;
    COUNTERPARTS.iter().filter(|(name, ..)| name.eq_ignore_ascii_case(model)).find_map(|(_, id, sizes)| {
        let size = sizes.iter().find(|size| wanted == "latest" || size.eq_ignore_ascii_case(wanted))?;
        Some(id.replace("{}", size))
    })
}
