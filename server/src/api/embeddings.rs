//! `/v1/embeddings`.

use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::response::Response;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::{StreamExt, TryStreamExt, stream};
use halfbyte::internal::{CancelOnDrop, stopped};
use halfbyte_core::TokenId;
use halfbyte_core::chat::{Embedder, VectorShape};
use halfbyte_core::engine::{Event, Request};
use halfbyte_core::graph::AdapterId;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc::unbounded_channel;

use super::body::prepare;
use super::delivery;
use super::fields::Fields;
use super::lazy_json::LazyJson;
use super::models::take_name;
use super::options::MAX_SEQUENCES;
use super::vocabulary::refuse_overlong;
use crate::error::{ApiError, ApiResult, FieldNames};
use crate::presence::Presence;
use crate::record::Record;
use crate::state::AppState;
use crate::threads;

/// OpenAI's limit, which clients fill. Only [`MAX_SEQUENCES`] of them run or wait in the engine at a time.
const MAX_INPUTS: usize = 2048;

#[derive(Deserialize)]
#[serde(untagged)]
enum Input {
    Text(String),
    Tokens(Vec<TokenId>),
}

/// `Many` comes first, so that an empty list has no inputs.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, a list of token ids, or a list of either")]
enum Inputs {
    Many(Vec<Input>),
    One(Input),
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Encoding {
    #[default]
    Float,
    /// Of little-endian f32s.
    Base64,
}

impl Encoding {
    fn write(self, vector: &[f32]) -> Value {
        match self {
            Self::Float => vector.into(),
            Self::Base64 => BASE64_STANDARD.encode(Vec::from_iter(vector.iter().flat_map(|x| x.to_le_bytes()))).into(),
        }
    }
}

/// A request that is checked and tokenized.
struct Prepared {
    requests: Vec<Request>,
    shape: VectorShape,
    encoding: Encoding,
    adapter: Option<AdapterId>,
}

pub async fn embeddings(
    Extension(record): Extension<Arc<Record>>,
    Extension(presence): Extension<Presence>,
    body: Body,
) -> ApiResult<Response> {
    let state = &record.state;
    state.check_health()?;
    let mut ticket = state.admission.enter().await?;
    let Prepared { requests, shape, encoding, adapter } =
        prepare(state, body, move |state, fields| read(state, fields, &presence)).await?;
    record.adapter.get_or_init(|| adapter);
    let window = requests.len().min(MAX_SEQUENCES).min(state.settings.max_sequences);
    state.admission.extend(&mut ticket, window)?;

    let group = (requests.len() > 1).then(|| state.new_group());
    let runs = stream::iter(requests).map(|request| run(&record, Request { group, adapter, ..request }, shape));
    let vectors: Vec<_> = runs.buffered(window).try_collect().await?;

    let item = move |(index, vector): (usize, Vec<f32>)| {
        let embedding = encoding.write(&vector);
        json!({ "object": "embedding", "index": index, "embedding": embedding })
    };
    let tokens = record.stats().prompt_tokens;
    let answer = LazyJson::object([
        ("object", json!("list").into()),
        ("data", LazyJson::list(vectors.into_iter().enumerate().map(item))),
        ("model", json!(record.model_name()).into()),
        ("usage", json!({ "prompt_tokens": tokens, "total_tokens": tokens }).into()),
    ]);
    Ok(threads::run(move || delivery::whole(answer, ticket)).await?)
}

fn read(state: &AppState, mut fields: Fields, presence: &Presence) -> ApiResult<Prepared> {
    let adapter = take_name(state, &mut fields)?.and_then(|name| state.model.summary().adapter(&name));
    let config = Embedder::config(state.model.summary()).map_err(|error| ApiError::from(error).about("model"))?;
    let dimensions = fields.within("dimensions", 1..=config.dimensions)?;
    let prompt_name: Option<String> = fields.take("prompt_name")?;
    let embedder = Embedder::new(state.tokenizer(), state.model.summary(), prompt_name.as_deref(), dimensions)
        .map_err(|error| ApiError::from(error).about("prompt_name"))?;
    let encoding = fields.take("encoding_format")?.unwrap_or_default();
    let inputs = match fields.require("input")? {
        Inputs::Many(inputs) => inputs,
        Inputs::One(input) => vec![input],
    };
    if !(1..=MAX_INPUTS).contains(&inputs.len()) {
        return Err(fields.invalid("input", format_args!("must have from 1 to {MAX_INPUTS} inputs")));
    }
    if prompt_name.is_some() && inputs.iter().any(|input| matches!(input, Input::Tokens(_))) {
        return Err(fields.invalid("prompt_name", "cannot go with token ids, which are embedded as they are"));
    }
    // vLLM's fields, which would change the vectors.
    fields.only("add_special_tokens", &true.into())?;
    fields.only("truncate_prompt_tokens", &Value::Null)?;
    fields.only("normalize", &config.normalizes.into())?;
    fields.only("embed_dtype", &"float32".into())?;
    fields.finish(&["user"]);

    let is_list = inputs.len() > 1;
    let request = |(index, input)| {
        presence.check()?;
        let field = if is_list { format!("input[{index}]") } else { "input".into() };
        request(state, &embedder, &field, input)
    };
    let requests = inputs.into_iter().enumerate().map(request).collect::<ApiResult<_>>()?;
    Ok(Prepared { requests, shape: embedder.shape, encoding, adapter })
}

fn request(state: &AppState, embedder: &Embedder, field: &str, input: Input) -> ApiResult<Request> {
    let refuse = |problem| FieldNames::CHAT.refuse(problem).about(field);
    let tokens = match input {
        Input::Text(text) => {
            refuse_overlong(state, &text).map_err(refuse)?;
            embedder.encode(&text)?
        }
        // Another tokenizer's ids mostly fall within the vocabulary, and would give a vector of nonsense.
        Input::Tokens(tokens) if !state.tokenizer().is_whole_prompt(&tokens) => {
            let problem = "lacks the special tokens that this model's tokenizer puts around a text, so these may be \
                           another tokenizer's ids; send text (in LangChain, set `check_embedding_ctx_length=False`)";
            return Err(ApiError::invalid(field, problem));
        }
        Input::Tokens(tokens) => tokens,
    };
    embedder.request(tokens).map_err(refuse)
}

/// One input's vector. Dropping this stops the work.
async fn run(record: &Record, request: Request, shape: VectorShape) -> ApiResult<Vec<f32>> {
    let tokens = request.prompt.len();
    let (listener, mut events) = unbounded_channel();
    let running = CancelOnDrop(record.state.model.engine().submit(request, move |event| drop(listener.send(event)))?);
    let mut cached = 0;
    loop {
        match events.recv().await.flatten().ok_or_else(stopped)? {
            Event::Reused(count) => cached = count,
            Event::Embedding(vector) => {
                record.count_first_result(&running.0);
                record.count_prompt(tokens, cached);
                return Ok(shape.apply(vector));
            }
            Event::Failed(error) => return Err(error.into()),
            _ => {}
        }
    }
}
