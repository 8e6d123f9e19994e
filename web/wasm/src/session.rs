//! One loaded model and the answers in progress. The worker calls `step` while there are any.

use std::collections::BTreeMap;

use halfbyte_core::chat::{self, Answer, ChatRequest, Content, GenerateOptions, Hint, Problem, Prompter};
use halfbyte_core::checkpoint::read_documents;
use halfbyte_core::engine::{Engine, Prompt, RequestId};
use halfbyte_core::image::check_count;
use halfbyte_core::load::{Host, LoadPlan, Summary, Weights, Workload, no_weights};
use halfbyte_core::models::Checkpoint;
use halfbyte_core::text;
use halfbyte_core::weights::Bits;
use halfbyte_core::{Error, Result};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use wasm_bindgen::prelude::*;

use crate::boundary::{describe, parse, reword, thrown};
use crate::devices::{DeviceOptions, public_name};
use crate::files::{Files, Folder};
use crate::pictures::{Picture, TileCache};

/// What is left of wasm's 4 GiB beside the tokenizer.
const CPU_FREE_BYTES: u64 = 4_000_000_000;
/// A wasm instance reserves its whole KV cache at once, and a phone refuses a large one.
const CPU_CONTEXT: usize = 4096;
/// A step cannot be interrupted, so even on one slow thread it is kept to a fraction of a second.
const CPU_ROWS: usize = 32;
const CPU_OUTPUT_ROWS: usize = 16;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct LoadOptions {
    context_length: Option<usize>,
    quantize: Option<String>,
    quantize_vision: Option<String>,
    max_pixels: Option<usize>,
    embedding: Option<String>,
}

#[derive(Deserialize)]
struct Message {
    role: String,
    /// `null` stands for the next image.
    parts: Vec<Option<String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Question {
    /// Text to continue, if there are no messages.
    text: Option<String>,
    #[serde(default)]
    messages: Vec<Message>,
    template_variables: Option<Map<String, Value>>,
    /// Local time, as if it were UTC.
    now_ms: i64,
    max_tokens: Option<usize>,
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    seed: i64,
    stop: Vec<String>,
    ignore_eos: Option<bool>,
}

impl Question {
    async fn prompt(&self, prompter: &Prompter, tile_cache: &mut TileCache, pictures: &[Picture]) -> Result<Prompt> {
        if let Some(text) = &self.text {
            return prompter.tokenizer().encode_raw_prompt(text).map(Prompt::from);
        }
        check_count(pictures.len())?;
        let tiles = if pictures.is_empty() {
            Vec::new()
        } else {
            tile_cache.cut(prompter.pictures()?.tiling, pictures).await?
        };
        let messages = self.messages.iter().map(|Message { role, parts }| {
            let parts = parts.iter().map(|text| text.as_deref().map_or(Content::Image, Content::Text));
            chat::Message::new(role, prompter.content(&Vec::from_iter(parts)))
        });
        let mut request = ChatRequest::new(messages.collect());
        request.template_variables = self.template_variables.clone().unwrap_or_default();
        let now = chrono::DateTime::from_timestamp_millis(self.now_ms).unwrap_or_default().naive_utc();
        prompter.encode(&prompter.render(&request, now).map_err(explain)?, tiles)
    }

    fn options(self) -> GenerateOptions {
        let mut options = GenerateOptions::default();
        options.max_tokens = self.max_tokens;
        options.temperature = self.temperature;
        options.top_k = self.top_k;
        options.top_p = self.top_p;
        options.min_p = self.min_p;
        options.repetition_penalty = self.repetition_penalty;
        options.presence_penalty = self.presence_penalty;
        options.frequency_penalty = self.frequency_penalty;
        options.seed = Some(self.seed.cast_unsigned());
        options.stop = self.stop;
        options.ignore_eos = self.ignore_eos == Some(true);
        options
    }
}

/// A problem in the words of the package.
fn explain(problem: Problem) -> Error {
    problem.into_error(|hint| (hint == Hint::RaiseContext).then_some("raise `contextLength`"))
}

/// A loaded model.
#[wasm_bindgen]
pub struct Session {
    engine: Engine,
    summary: Summary,
    prompter: Prompter,
    tile_cache: TileCache,
    answers: BTreeMap<u64, Answer>,
}

#[wasm_bindgen]
impl Session {
    /// Loads a folder.
    pub async fn load(folder: Folder, options: String) -> Result<Session, JsValue> {
        let files = Files::new(folder);
        Self::open(&files, &options).await.map_err(|error| files.failure.take().unwrap_or_else(|| thrown(error)))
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
            "weightBytes": resident_bytes,
            "wasmBytes": std::arch::wasm32::memory_size::<0>() as u64 * 65536,
            "notices": Vec::from_iter(notices.iter().map(|notice| reword(notice))),
        });
        info.to_string()
    }

    /// Starts an answer, and returns its prompt's tokens.
    pub async fn ask(&mut self, id: u32, question: String, pictures: Vec<Picture>) -> Result<Vec<u32>, JsValue> {
        let start = async {
            let question: Question = parse(&question)?;
            let prompt = question.prompt(&self.prompter, &mut self.tile_cache, &pictures).await?;
            let is_raw = question.text.is_some();
            let (request, mut answer) =
                self.prompter.start(prompt, &question.options(), &self.summary).map_err(explain)?;
            if is_raw {
                answer.continue_from(&request.prompt);
            }
            let prompt_ids = request.prompt.iter().map(|token| token.0).collect();
            self.engine.add(RequestId(id.into()), request)?;
            self.answers.insert(id.into(), answer);
            Ok(prompt_ids)
        };
        start.await.map_err(thrown)
    }

    /// Drops an answer, if it is still in progress.
    pub fn cancel(&mut self, id: u32) {
        self.engine.cancel(RequestId(id.into()));
        self.answers.remove(&id.into());
    }

    /// Whether any answer is in progress.
    pub fn busy(&self) -> bool {
        !self.answers.is_empty()
    }

    /// Runs one step, and returns each answer's update. A failure here ends the session.
    pub async fn step(&mut self) -> Result<String, JsValue> {
        let mut updates = Vec::new();
        for (RequestId(id), event) in self.engine.step().await.map_err(thrown)? {
            let Some(answer) = self.answers.get_mut(&id) else { continue };
            let known = answer.token_ids.len();
            let piece = answer.take(event).map(|deltas| chat::Message::from_iter(deltas).content).map_err(explain);
            updates.push(match &piece {
                Ok(text) => json!({
                    "id": id,
                    "text": text,
                    "tokens": answer.token_ids[known..],
                    "cachedTokens": answer.cached_tokens,
                    "finishReason": answer.finish_reason,
                }),
                Err(error) => json!({ "id": id, "error": describe(error) }),
            });
            if piece.is_err() || answer.finish_reason.is_some() {
                self.cancel(id as u32);
            }
        }
        Ok(Value::from(updates).to_string())
    }
}

impl Session {
    async fn open(files: &Files, options: &str) -> Result<Self> {
        let device: DeviceOptions = parse(options)?;
        let options: LoadOptions = parse(options)?;
        // The backend comes first, so that a load that moves on to the CPU has read nothing twice.
        let (backend, reasons) = device.open().await?;
        let checkpoint = Checkpoint::open(files).await?;
        let mut load_plan =
            LoadPlan::new(files, &checkpoint, Weights::Stored).await?.ok_or_else(|| no_weights(files))?;
        if let Some(format) = options.quantize {
            load_plan.round_to(if format == "int4" { Bits::Four } else { Bits::Eight })?;
        }
        if options.quantize_vision.is_some() {
            load_plan.round_tower();
        }
        if options.embedding.is_some() {
            load_plan.round_embedding(&*backend);
        }
        // The tokenizer is read first, so that one which cannot be used is refused before the weights are downloaded.
        let mut prompter = Prompter::new(read_documents(files, text::FILES).await?, &checkpoint, None)?;

        let mut host =
            Host { context: options.context_length, max_pixels: options.max_pixels, reasons, ..Host::default() };
        let mut workload = Workload::default();
        if backend.device().backend == "cpu" {
            host.free_bytes = Some(CPU_FREE_BYTES);
            host.usual_context = Some(CPU_CONTEXT);
            workload.rows = Some(CPU_ROWS);
            workload.output_rows = Some(CPU_OUTPUT_ROWS);
        }
        files.expect(&load_plan);
        let (engine, summary) = load_plan.compile(backend, workload, host).await?.into_engine();
        prompter.follow(&summary);
        Ok(Self { engine, summary, prompter, tile_cache: TileCache::default(), answers: BTreeMap::new() })
    }
}
