//! Arguments from JavaScript, and errors for it.

use halfbyte_core::{Error, Result};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use wasm_bindgen::prelude::*;

/// The package's option for each flag, since loading gives advice in the command line's words.
const OPTION_OF_FLAG: [(&str, &str); 8] = [
    ("--session-len", "`contextLength`"),
    ("--quantize int4", "`quantize: \"int4\"`"),
    ("--quantize-vision", "`quantizeVision`"),
    ("--max-pixels", "`maxPixels`"),
    ("--quantize", "`quantize`"),
    ("--embedding int8", "`embedding: \"int8\"`"),
    ("--backend cpu", "`backend: \"cpu\"`"),
    ("/v1/embeddings or `Model::embed`", "`embeddings.create`"),
];

pub fn reword(message: &str) -> String {
    OPTION_OF_FLAG.iter().fold(message.to_owned(), |message, (flag, option)| message.replace(flag, option))
}

pub fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text).map_err(|cause| Error::Request(format!("an argument cannot be used: {cause}")))
}

pub fn describe(error: &Error) -> Value {
    let code = match error {
        Error::File { .. } => "file",
        Error::Request(_) => "request",
        Error::Memory(_) => "memory",
        _ => "backend",
    };
    json!({ "code": code, "message": reword(&error.to_string()) })
}

/// What a failed call throws.
pub fn thrown(error: Error) -> JsValue {
    js_sys::JSON::parse(&describe(&error).to_string()).unwrap_or_else(|cause| cause)
}

/// A panic is a bug, but wasm would report it only as "unreachable".
#[wasm_bindgen(start)]
fn explain_panics() {
    std::panic::set_hook(Box::new(|panic| wasm_bindgen::throw_str(&format!("halfbyte has a bug: {panic}"))));
}
