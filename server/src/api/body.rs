//! Reads a request's JSON within the limits, and works on it away from the threads that move bytes.

use std::sync::Arc;

use axum::body::{Body, Bytes, HttpBody};
use axum::http::StatusCode;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use super::fields::Fields;
use super::options::MAX_SEQUENCES;
use crate::error::{ApiError, ApiResult};
use crate::state::AppState;

const MAX_BYTES: usize = 8 << 20;
/// The limit for a vision model, if the request states its length.
const MAX_BYTES_WITH_IMAGES: usize = 64 << 20;

/// The most that a body may hold.
pub fn max_bytes(state: &AppState) -> usize {
    if state.model.can_see() { MAX_BYTES_WITH_IMAGES } else { MAX_BYTES }
}

/// [`receive`] and then [`parse`].
pub async fn prepare<T: Send + 'static>(
    state: &Arc<AppState>,
    body: Body,
    work: impl FnOnce(&AppState, Fields) -> ApiResult<T> + Send + 'static,
) -> ApiResult<T> {
    let (bytes, _permit) = receive(state, body).await?;
    parse(state, bytes, work).await
}

/// The body, and for a huge one the permit to hold what it says.
pub async fn receive(state: &AppState, body: Body) -> ApiResult<(Bytes, Option<OwnedSemaphorePermit>)> {
    let is_huge = state.model.can_see() && body.size_hint().lower() > MAX_BYTES as u64;
    let max_bytes = if is_huge { MAX_BYTES_WITH_IMAGES } else { MAX_BYTES };
    let too_large = || ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over {max_bytes} bytes"));
    if body.size_hint().lower() > max_bytes as u64 {
        return Err(too_large());
    }
    let permit = if is_huge { Arc::clone(&state.huge_bodies).acquire_owned().await.ok() } else { None };
    let client_timeout = state.settings.client_timeout;
    match timeout(client_timeout, Limited::new(body, max_bytes).collect()).await {
        Ok(Ok(whole)) => Ok((whole.to_bytes(), permit)),
        Ok(Err(cause)) if cause.is::<LengthLimitError>() => Err(too_large()),
        Ok(Err(cause)) => Err(bad(format!("the body cannot be read: {cause}"))),
        Err(_) => Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, format!("the body took over {client_timeout:?}"))),
    }
}

/// Does `work` on the fields of a body.
pub async fn parse<T: Send + 'static>(
    state: &Arc<AppState>,
    bytes: Bytes,
    work: impl FnOnce(&AppState, Fields) -> ApiResult<T> + Send + 'static,
) -> ApiResult<T> {
    state.compute(bytes.len(), move |state| work(state, fields(state, bytes)?)).await
}

fn fields(state: &AppState, bytes: Bytes) -> ApiResult<Fields> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed {
        return Err(bad(format!("the body is not valid {}; send JSON in UTF-8", encoding.name())));
    }
    // A parsed value takes 72 bytes. So the room for images holds no more than a text body could, or than whole prompts.
    let max_values = MAX_BYTES / 2 + MAX_SEQUENCES * state.model.session_len();
    if text.len() > MAX_BYTES && count_values(&text) > max_values {
        return Err(ApiError::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("the body has over {max_values} JSON values"),
        ));
    }
    // serde_json refuses nesting beyond 128.
    match serde_json::from_str(&text) {
        Ok(Value::Object(fields)) => Ok(Fields::top(fields, &state.unknown_fields)),
        Ok(_) => Err(bad("the body must be a JSON object".into())),
        Err(cause) => Err(bad(format!("the body is not JSON, or is nested over 128 deep: {cause}"))),
    }
}

/// The commas and opening brackets outside strings, each of which starts a value.
fn count_values(json: &str) -> usize {
    let mut bytes = json.bytes();
    let mut is_in_string = false;
    let mut count = 0;
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => is_in_string = !is_in_string,
            b',' | b'[' | b'{' if !is_in_string => count += 1,
            _ => {}
        }
    }
    count
}

fn bad(problem: String) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, problem)
}

#[cfg(test)]
mod tests {
    use halfbyte::{Backend, LoadOptions, Model};

    use super::*;
    use crate::light_pool::LightPool;
    use crate::settings::Settings;
    use crate::threads::STACK_BYTES;

    fn state() -> Arc<AppState> {
        let mut options = LoadOptions::default();
        options.backend = Backend::Cpu;
        let model = Model::load(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/checkpoints/qwen2-awq"), &options);
        let settings = Settings::new("tiny".into());
        Arc::new(AppState::new(model.unwrap(), settings, LightPool::new(1, STACK_BYTES).unwrap()))
    }

    #[test]
    fn a_panic_in_preparing_fails_that_request_alone() {
        let state = state();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        // There are more panics of each size than threads or permits, so one that kept its place would show.
        for padding in [0, 1 << 17].repeat(3) {
            let body = || Body::from(format!(r#"{{"n": 7}}{}"#, " ".repeat(padding)));
            let failed = runtime.block_on(prepare::<()>(&state, body(), |_, _| panic!("a bug")));
            assert_eq!(failed.unwrap_err().status, 500);
            let next = runtime.block_on(prepare(&state, body(), |_, mut fields| fields.require::<u8>("n")));
            assert_eq!(next.unwrap(), 7);
        }
        assert!(state.check_health().is_ok());
    }
}
