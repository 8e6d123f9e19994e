//! The values of `--adapters`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use serde::Deserialize;

use super::Usage;

/// What lmdeploy calls a single adapter that is given no name.
const UNNAMED: &str = "default";

/// vLLM's other way to write `name=path`.
#[derive(Deserialize)]
struct LoraModule {
    name: String,
    path: PathBuf,
}

/// Each adapter's name and folder.
pub fn parse(values: &[String]) -> Result<Vec<(String, PathBuf)>> {
    let adapter = |value: &String| match (serde_json::from_str(value), value.split_once('=')) {
        (Ok(LoraModule { name, path }), _) => Ok((name, path)),
        (_, Some((name, path))) if !name.is_empty() && !path.is_empty() => Ok((name.into(), path.into())),
        (_, None) if values.len() == 1 && !value.starts_with('{') => Ok((UNNAMED.into(), value.into())),
        _ => bail!(Usage(format!("--adapters {value}: write each adapter as NAME=FOLDER"))),
    };
    values.iter().map(adapter).collect()
}
