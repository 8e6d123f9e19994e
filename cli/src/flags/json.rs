//! Flags whose value is a JSON object.

use halfbyte_core::checkpoint::merge_json;
use serde_json::{Map, Value};

pub type Object = Map<String, Value>;

pub fn object(text: &str) -> Result<Object, String> {
    serde_json::from_str(text).map_err(|cause| format!("it must be a JSON object: {cause}"))
}

/// The objects of a flag that was repeated, as one. Later values win.
pub fn merged(objects: &[Object]) -> Object {
    let mut all = Object::new();
    for object in objects {
        merge_json(&mut all, object);
    }
    all
}
