//! What OpenAI's two kinds of completion put around their choices.

use std::sync::Arc;

use halfbyte_core::chat::Finish;
use serde_json::{Value, json};

use super::delivery::{Events, event};
use super::lazy_json::LazyJson;
use crate::choices::finish_name;
use crate::error::ApiError;
use crate::record::Record;
use crate::state::AppState;

pub struct Envelope {
    record: Arc<Record>,
    id: String,
    chunk_object: &'static str,
    created: i64,
    /// Whether a stream ends with a chunk of usage.
    with_usage: bool,
}

impl Envelope {
    pub fn new(record: Arc<Record>, id_prefix: &str, chunk_object: &'static str, with_usage: bool) -> Self {
        let id = format!("{id_prefix}-{}", record.id);
        Self { record, id, chunk_object, created: chrono::Utc::now().timestamp(), with_usage }
    }

    pub fn state(&self) -> &Arc<AppState> {
        &self.record.state
    }

    pub fn whole(&self, object: &str, choices: Vec<LazyJson>) -> LazyJson {
        self.around(object, choices, Some(self.record.usage()))
    }

    /// An event for each choice.
    pub fn chunks(&self, choices: impl IntoIterator<Item = LazyJson>) -> Events {
        let chunk = |choice| self.around(self.chunk_object, vec![choice], self.with_usage.then_some(Value::Null));
        Box::new(Vec::from_iter(choices.into_iter().map(chunk)).into_iter().flat_map(event))
    }

    pub fn close(&self) -> Events {
        let usage = self.with_usage.then(|| self.whole(self.chunk_object, Vec::new()));
        Box::new(usage.into_iter().flat_map(event).chain(event(["[DONE]".to_owned()])))
    }

    pub fn fail(error: &ApiError) -> Events {
        Box::new(event([error.body().to_string()]))
    }

    fn around(&self, object: &str, choices: Vec<LazyJson>, usage: Option<Value>) -> LazyJson {
        let fields = [
            ("id", json!(self.id).into()),
            ("object", json!(object).into()),
            ("created", json!(self.created).into()),
            ("model", json!(self.record.model_name()).into()),
            ("choices", LazyJson::list(choices)),
        ];
        LazyJson::object(fields.into_iter().chain(usage.map(|usage| ("usage", usage.into()))))
    }
}

pub fn finish_reason(finish: Option<&Finish>) -> Value {
    json!(finish.map(finish_name))
}
