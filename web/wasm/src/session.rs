//! One loaded model and the calls in progress. The worker calls `step` while there are any.

use std::collections::BTreeMap;
use std::sync::Arc;

use halfbyte_core::chat::{ChatRequest, Embedder, Problem, Prompter, ReplyPlan};
use halfbyte_core::engine::{Engine, Event, GroupId, Prompt, Request, RequestId};
use halfbyte_core::image::check_count;
use halfbyte_core::load::Summary;
use halfbyte_core::{Error, Result};
use serde_json::{Value, json};
use wasm_bindgen::prelude::*;

use crate::boundary::{describe, parse, reword, thrown};
use crate::devices::public_name;
use crate::files::{Files, Folder};
use crate::grammars::{Grammars, Guide};
use crate::loading::load;
use crate::pictures::{Picture, TileCache};
use crate::question::{Question, Texts, explain};
use crate::sequence::Sequence;

/// A call's id is the high half of its sequences' ids, and a sequence's index is the low half.
fn request_id(call: u32, index: u32) -> u64 {
    u64::from(call) << 32 | u64::from(index)
}

/// A loaded model.
#[wasm_bindgen]
pub struct Session {
    engine: Engine,
    summary: Summary,
    prompter: Prompter,
    tile_cache: TileCache,
    grammars: Grammars,
    sequences: BTreeMap<u64, Sequence>,
}

#[wasm_bindgen]
impl Session {
    /// Loads a folder.
    pub async fn load(folder: Folder, options: String, grammars: Grammars) -> Result<Session, JsValue> {
        let files = Files::new(folder);
        let (compiled, prompter) = load(&files, &options).await.map_err(|error| files.thrown(error))?;
        let (engine, summary) = compiled.into_engine();
        Ok(Self { engine, summary, prompter, tile_cache: TileCache::default(), grammars, sequences: BTreeMap::new() })
    }

    /// What was loaded, and how it runs.
    pub fn info(&self) -> String {
        let Summary { backend, device, kernels, context, resident_bytes, notices, .. } = &self.summary;
        let info = json!({
            "backend": public_name(backend),
            "device": device,
            "kernels": kernels,
            "contextLength": context,
            "canChat": self.prompter.can_chat(),
            "canSee": self.prompter.pictures().is_ok(),
            "canEmbed": matches!(self.summary.embedding, Ok(Some(_))),
            "weightBytes": resident_bytes,
            "wasmBytes": std::arch::wasm32::memory_size::<0>() as u64 * 65536,
            "notices": Vec::from_iter(notices.iter().map(|notice| reword(notice))),
        });
        info.to_string()
    }

    /// Starts the answers to a question, and returns its prompt's tokens.
    pub async fn ask(&mut self, id: u32, question: String, pictures: Vec<Picture>) -> Result<Vec<u32>, JsValue> {
        let started = self.start_answers(id, &question, &pictures).await;
        started.inspect_err(|_| self.cancel(id)).map_err(thrown)
    }

    /// Starts the embeddings of some texts, and returns all their tokens.
    pub fn embed(&mut self, id: u32, texts: &str) -> Result<Vec<u32>, JsValue> {
        self.start_embeddings(id, texts).inspect_err(|_| self.cancel(id)).map_err(thrown)
    }

    /// Drops what is left of a call.
    pub fn cancel(&mut self, id: u32) {
        while let Some(sequence) = self.first_of(id) {
            self.end(sequence);
        }
    }

    /// Whether any call is in progress.
    pub fn busy(&self) -> bool {
        !self.sequences.is_empty()
    }

    /// Runs one step, and returns the updates. A failure here ends the session.
    pub async fn step(&mut self) -> Result<String, JsValue> {
        let mut updates = Vec::new();
        for (RequestId(sequence), event) in self.engine.step().await.map_err(thrown)? {
            let id = (sequence >> 32) as u32;
            let mut update = match self.take(sequence, event) {
                Ok(Some(update)) => update,
                Ok(None) => continue,
                Err(error) => {
                    self.cancel(id);
                    json!({ "error": describe(&error) })
                }
            };
            update["id"] = id.into();
            update["index"] = (sequence as u32).into();
            update["isLast"] = self.first_of(id).is_none().into();
            updates.push(update);
        }
        Ok(Value::from(updates).to_string())
    }
}

impl Session {
    async fn start_answers(&mut self, id: u32, question: &str, pictures: &[Picture]) -> Result<Vec<u32>> {
        let mut question: Question = parse(question)?;
        let Question { n, is_parsed, now_ms, .. } = question;
        let raw_text = question.text.take();
        let chat = question.into_request(&self.prompter);
        let mut reading = None;
        let prompt = match &raw_text {
            Some(text) => Prompt::from(self.prompter.tokenizer().encode_raw_prompt(text)?),
            None => {
                let now = chrono::DateTime::from_timestamp_millis(now_ms).unwrap_or_default().naive_utc();
                let text = self.prompter.render(&chat, now).map_err(explain)?;
                if is_parsed == Some(true) {
                    reading = Some(self.plan(&chat, &text).await?);
                }
                self.encode(&text, pictures).await?
            }
        };
        for choice in 0..n.unwrap_or(1) {
            let options = chat.options.of_choice(choice);
            let (request, mut answer) =
                self.prompter.start(prompt.clone(), &options, &self.summary).map_err(explain)?;
            if raw_text.is_some() {
                answer.continue_from(&request.prompt);
            }
            let mut guide = None;
            if let Some((plan, first_guide)) = &reading {
                answer.follow(plan);
                guide = first_guide.as_ref().map(Guide::fork).transpose()?;
            }
            let request = Request { guided: guide.is_some(), ..request };
            self.add(id, choice, request, Sequence::Answer(Box::new(answer), guide))?;
        }
        Ok(prompt.tokens.iter().map(|token| token.0).collect())
    }

    async fn plan(&self, chat: &ChatRequest, text: &str) -> Result<(Arc<ReplyPlan>, Option<Guide>)> {
        let (plan, constraints) = self.prompter.outline_reply(chat, Some(text)).map_err(explain)?;
        let Some(constraints) = constraints else { return Ok((Arc::new(plan), None)) };
        let guide = self.grammars.compile(&constraints, &self.prompter).await?;
        Ok((Arc::new(plan.check_with(guide.fork()?.into_check())), Some(guide)))
    }

    async fn encode(&mut self, text: &str, pictures: &[Picture]) -> Result<Prompt> {
        check_count(pictures.len())?;
        let tiles = match pictures {
            [] => Vec::new(),
            _ => self.tile_cache.cut(self.prompter.pictures()?.tiling, pictures).await?,
        };
        self.prompter.encode(text, tiles)
    }

    fn start_embeddings(&mut self, id: u32, texts: &str) -> Result<Vec<u32>> {
        let Texts { input, prompt_name, dimensions } = parse(texts)?;
        let embedder = Embedder::new(self.prompter.tokenizer(), &self.summary, prompt_name.as_deref(), dimensions)?;
        let request = |(index, text): (usize, &String)| {
            let request = embedder.encode(text).map_err(Problem::from).and_then(|tokens| embedder.request(tokens));
            request.map_err(|problem| Error::Request(format!("`input[{index}]`: {}", explain(problem))))
        };
        let requests: Vec<Request> = input.iter().enumerate().map(request).collect::<Result<_>>()?;
        let tokens = requests.iter().flat_map(|request| &request.prompt).map(|token| token.0).collect();
        let shape = embedder.shape;
        for (index, request) in requests.into_iter().enumerate() {
            self.add(id, index, request, Sequence::Embedding(shape))?;
        }
        Ok(tokens)
    }

    fn add(&mut self, call: u32, index: usize, request: Request, sequence: Sequence) -> Result<()> {
        let id = request_id(call, index as u32);
        self.engine.add(RequestId(id), Request { group: Some(GroupId(call.into())), ..request })?;
        self.sequences.entry(id).or_insert(sequence).guide(&mut self.engine, RequestId(id), None)
    }

    fn take(&mut self, id: u64, event: Event) -> Result<Option<Value>> {
        let Some(sequence) = self.sequences.get_mut(&id) else { return Ok(None) };
        if let Event::Token(token) = event {
            sequence.guide(&mut self.engine, RequestId(id), Some(token))?;
        }
        let (update, has_ended) = sequence.take(event, self.prompter.tokenizer())?;
        if has_ended {
            self.end(id);
        }
        Ok(update)
    }

    fn first_of(&self, call: u32) -> Option<u64> {
        self.sequences.range(request_id(call, 0)..=request_id(call, u32::MAX)).next().map(|(&id, _)| id)
    }

    fn end(&mut self, id: u64) {
        self.engine.cancel(RequestId(id));
        self.sequences.remove(&id);
    }
}
