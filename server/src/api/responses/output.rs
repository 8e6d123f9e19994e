//! A response's output items, and the events that build them up.

use std::collections::HashMap;
use std::sync::Arc;

use halfbyte_core::TokenId;
use halfbyte_core::chat::{Message, ToolCall};
use halfbyte_core::engine::Logprobs;
use serde_json::{Value, json};

use super::tools::Namespaces;
use crate::api::blocks::{Block, Blocks, Change, Kind};
use crate::api::lazy_json::LazyJson;
use crate::api::opaque;
use crate::api::vocabulary::logprobs_list;
use crate::record::Record;
use crate::store::Item;

type Scored = Vec<(TokenId, Logprobs)>;

/// What a request says about the form of its items.
pub struct Style {
    pub namespaces: Namespaces,
    pub with_encrypted_content: bool,
}

/// An event that has no sequence number yet.
pub struct Event {
    pub kind: &'static str,
    pub fields: Vec<(&'static str, LazyJson)>,
}

pub struct Output {
    pub blocks: Blocks,
    /// Tokens whose log-probabilities wait for the next text.
    pub unclaimed: Scored,
    /// Those of each text, by its index.
    scored: HashMap<usize, Scored>,
    record: Arc<Record>,
    style: Style,
}

pub fn response_id(request_id: &str) -> String {
    format!("resp_{request_id}")
}

/// An item's id holds that of its response and its index there, so the store needs no list of items.
pub fn parse_item_id(id: &str) -> Option<(String, usize)> {
    let (_prefix, place) = id.split_once('_')?;
    let (request_id, index) = place.split_once('_')?;
    Some((response_id(request_id), index.parse().ok()?))
}

impl Output {
    pub fn new(record: Arc<Record>, style: Style) -> Self {
        Self { blocks: Blocks::default(), unclaimed: Vec::new(), scored: HashMap::new(), record, style }
    }

    /// Gives the last text the log-probabilities that no text has followed.
    pub fn settle_logprobs(&mut self) {
        if let Some(index) = self.blocks.all.iter().rposition(|block| block.kind == Kind::Text) {
            self.scored.entry(index).or_default().append(&mut self.unclaimed);
        }
    }

    pub fn drop_logprobs(&mut self) {
        self.scored.clear();
    }

    pub fn items(&self) -> LazyJson {
        LazyJson::list(Vec::from_iter((0..self.blocks.all.len()).map(|index| self.item(index))))
    }

    /// The items as the history of a later request.
    pub fn take_history(&mut self) -> Vec<Item> {
        let item = |Block { kind, text, .. }| {
            let mut message = Message::assistant("");
            match kind {
                Kind::Reasoning => message.reasoning = Some(text),
                Kind::Text => message.content = text,
                Kind::Call { id, name } => message.tool_calls.push(ToolCall::new(id, name, text)),
            }
            Item::from(message)
        };
        self.blocks.all.drain(..).map(item).collect()
    }

    pub fn events(&mut self, change: Change) -> Vec<Event> {
        match change {
            Change::Opened(index) => self.opening_events(index),
            Change::Grew(index, more) => vec![self.delta_event(index, more)],
            Change::Closed(index) => self.closing_events(index),
        }
    }

    fn opening_events(&self, index: usize) -> Vec<Event> {
        let added = item_event("response.output_item.added", index, self.empty_item(index).into());
        let part = match self.blocks.all[index].kind {
            Kind::Reasoning => json!({ "type": "reasoning_text", "text": "" }),
            Kind::Text => json!({ "type": "output_text", "text": "", "annotations": [], "logprobs": [] }),
            Kind::Call { .. } => return vec![added],
        };
        vec![added, self.content_event("response.content_part.added", index, [("part", part.into())])]
    }

    fn delta_event(&mut self, index: usize, more: String) -> Event {
        let delta = ("delta", Value::from(more).into());
        match self.blocks.all[index].kind {
            Kind::Reasoning => self.content_event("response.reasoning_text.delta", index, [delta]),
            Kind::Text => {
                let scored = std::mem::take(&mut self.unclaimed);
                self.scored.entry(index).or_default().extend_from_slice(&scored);
                let logprobs = ("logprobs", logprobs_list(&self.record.state, scored));
                self.content_event("response.output_text.delta", index, [delta, logprobs])
            }
            Kind::Call { .. } => self.content_event("response.function_call_arguments.delta", index, [delta]),
        }
    }

    fn closing_events(&self, index: usize) -> Vec<Event> {
        let block = &self.blocks.all[index];
        let text = LazyJson::from(json!(block.text));
        let part_done = || self.content_event("response.content_part.done", index, [("part", self.part(index))]);
        let mut events = match &block.kind {
            Kind::Reasoning => {
                vec![self.content_event("response.reasoning_text.done", index, [("text", text)]), part_done()]
            }
            Kind::Text => {
                let fields = [("text", text), ("logprobs", self.logprobs(index))];
                vec![self.content_event("response.output_text.done", index, fields), part_done()]
            }
            Kind::Call { .. } if !block.is_whole => Vec::new(),
            Kind::Call { name, .. } => {
                let fields = [("name", json!(self.style.namespaces.split(name).1).into()), ("arguments", text)];
                vec![self.content_event("response.function_call_arguments.done", index, fields)]
            }
        };
        events.push(item_event("response.output_item.done", index, self.item(index)));
        events
    }

    /// An event about the one part of an item, or about a call's arguments.
    fn content_event<const N: usize>(
        &self,
        kind: &'static str,
        index: usize,
        own: [(&'static str, LazyJson); N],
    ) -> Event {
        let mut fields = vec![("item_id", json!(self.item_id(index)).into()), ("output_index", json!(index).into())];
        if !matches!(self.blocks.all[index].kind, Kind::Call { .. }) {
            fields.push(("content_index", json!(0).into()));
        }
        fields.extend(own);
        Event { kind, fields }
    }

    fn item_id(&self, index: usize) -> String {
        let prefix = match self.blocks.all[index].kind {
            Kind::Reasoning => "rs",
            Kind::Text => "msg",
            Kind::Call { .. } => "fc",
        };
        format!("{prefix}_{}_{index}", self.record.id)
    }

    fn empty_item(&self, index: usize) -> Value {
        let mut item = match &self.blocks.all[index].kind {
            Kind::Reasoning => json!({ "type": "reasoning", "summary": [], "content": [] }),
            Kind::Text => json!({ "type": "message", "role": "assistant", "content": [] }),
            Kind::Call { id, name } => {
                let (namespace, function) = self.style.namespaces.split(name);
                let mut call = json!({ "type": "function_call", "call_id": id, "name": function, "arguments": "" });
                if let Some(namespace) = namespace {
                    call["namespace"] = namespace.into();
                }
                call
            }
        };
        item["id"] = self.item_id(index).into();
        item["status"] = "in_progress".into();
        item
    }

    fn item(&self, index: usize) -> LazyJson {
        let Block { kind, text, is_whole } = &self.blocks.all[index];
        let mut item = self.empty_item(index);
        item["status"] = if *is_whole { "completed" } else { "incomplete" }.into();
        if *kind == Kind::Reasoning && self.style.with_encrypted_content {
            item["encrypted_content"] = opaque::wrap(text).into();
        }
        match kind {
            Kind::Call { .. } => LazyJson::extend(item, [("arguments", json!(text).into())]),
            _ => LazyJson::extend(item, [("content", LazyJson::list([self.part(index)]))]),
        }
    }

    fn part(&self, index: usize) -> LazyJson {
        let Block { kind, text, .. } = &self.blocks.all[index];
        if *kind == Kind::Reasoning {
            return json!({ "type": "reasoning_text", "text": text }).into();
        }
        let part = json!({ "type": "output_text", "text": text, "annotations": [] });
        LazyJson::extend(part, [("logprobs", self.logprobs(index))])
    }

    fn logprobs(&self, index: usize) -> LazyJson {
        logprobs_list(&self.record.state, self.scored.get(&index).cloned().unwrap_or_default())
    }
}

fn item_event(kind: &'static str, index: usize, item: LazyJson) -> Event {
    Event { kind, fields: vec![("output_index", json!(index).into()), ("item", item)] }
}
