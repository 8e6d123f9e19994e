//! The way from a decoded chat to its sequences, which every API with messages shares.

use std::sync::Arc;

use axum::body::Body;
use halfbyte_core::chat::{ChatRequest, Problem};
use halfbyte_core::engine::Prompt;
use tokio::sync::OwnedSemaphorePermit;

use super::delivery::Delivery;
use super::endpoint::{Endpoint, Prepared};
use super::fields::Fields;
use super::vocabulary::refuse_overlong;
use super::{body, images, options};
use crate::error::{ApiResult, FieldNames};
use crate::image_source::ImageSource;
use crate::presence::Presence;
use crate::state::AppState;

/// A chat as a client sent it.
pub struct Conversation {
    pub request: ChatRequest,
    /// One for each image that its messages mark, in order.
    pub images: Vec<ImageSource>,
}

/// A request to answer a chat, with every field taken.
pub struct Decoded<E> {
    pub endpoint: E,
    pub conversation: Conversation,
    pub delivery: Delivery,
    /// How many answers.
    pub n: usize,
}

/// Reads the body with `decode`, and does all that can be done before the engine is asked.
pub async fn prepare<E: Endpoint>(
    state: &Arc<AppState>,
    body: Body,
    presence: Presence,
    decode: impl FnOnce(&AppState, Fields) -> ApiResult<Decoded<E>> + Send + 'static,
) -> ApiResult<Prepared<E>> {
    let names = E::FIELD_NAMES;
    let (bytes, _body_permit) = body::receive(state, body).await?;
    let read = move |state: &AppState, fields| {
        let Decoded { endpoint, conversation: Conversation { request, images }, delivery, n } = decode(state, fields)?;
        let text = render(state, &request, names)?;
        // An image's placeholder may have more tokens than the image.
        if images.is_empty() {
            refuse_overlong(state, &text).map_err(|problem| names.refuse(problem))?;
        }
        let (plan, grammar) = state.plan_reply(&request, Some(&text), names)?;
        let finish = move |state: &AppState, prompt, permits| {
            let mut jobs = options::jobs(state, &prompt, &request.options, n).map_err(|cause| names.refuse(cause))?;
            jobs.iter_mut().for_each(|job| job.answer.follow(&plan));
            Ok(Prepared { endpoint, jobs, grammar, delivery, permits })
        };
        Ok((text, images, finish))
    };
    let (text, images, finish) = body::parse(state, bytes, read).await?;
    encode(state, text, images, names, &presence, finish).await
}

/// Reads the body with `decode`, and gives `finish` the prompt that an answer would have, even if it is too long.
pub async fn tokenize<T: Send + 'static>(
    state: &Arc<AppState>,
    body: Body,
    presence: Presence,
    names: FieldNames,
    decode: impl FnOnce(&AppState, Fields) -> ApiResult<Conversation> + Send + 'static,
    finish: impl FnOnce(Prompt) -> T + Send + 'static,
) -> ApiResult<T> {
    let _ticket = state.admission.enter().await?;
    let (bytes, _body_permit) = body::receive(state, body).await?;
    let read = move |state: &AppState, fields| {
        let Conversation { request, images } = decode(state, fields)?;
        Ok((state.render(&request).map_err(|problem| names.refuse(problem))?, images))
    };
    let (text, images) = body::parse(state, bytes, read).await?;
    encode(state, text, images, names, &presence, |_, prompt, _| Ok(finish(prompt))).await
}

/// The chat in the model's format, unless no tokenization of it could fit the context.
pub fn render(state: &AppState, request: &ChatRequest, names: FieldNames) -> ApiResult<String> {
    let text = state.render(request).and_then(|text| state.check_length(&text).map(|()| text));
    text.map_err(|problem| names.refuse(problem))
}

/// Loads the images that `text` marks, and gives `finish` its tokens, with the permits for their tiles.
pub async fn encode<T: Send + 'static>(
    state: &Arc<AppState>,
    text: String,
    images: Vec<ImageSource>,
    names: FieldNames,
    presence: &Presence,
    finish: impl FnOnce(&AppState, Prompt, Vec<OwnedSemaphorePermit>) -> ApiResult<T> + Send + 'static,
) -> ApiResult<T> {
    let (tiles, permits) = images::load(state, images, names, presence).await?;
    let bytes = text.len();
    let tokenize = move |state: &AppState| {
        let prompt = state.model.prompter().encode(&text, tiles).map_err(|error| names.refuse(Problem::from(error)))?;
        finish(state, prompt, permits)
    };
    state.compute(bytes, tokenize).await
}
