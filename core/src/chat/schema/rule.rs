//! A schema as a rule of llguidance's grammars.

use serde_json::{Value, json};

use super::Schema;

impl Schema {
    pub(crate) fn rule(&self) -> Result<String, String> {
        let mut keywords = self.keywords.clone();
        // With free whitespace, a model that wants to say something else pads for ever.
        let options = json!({
            "whitespace_flexible": false,
            "item_separator": ", ?",
            "key_separator": ": ?",
            "coerce_one_of": true,
            "lenient": !self.strict,
        });
        keywords.insert("x-guidance".into(), options);
        Ok(format!("%json {}", Value::Object(keywords)))
    }
}
