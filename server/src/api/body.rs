//! Reads a request's JSON within the limits, and works on it away from the threads that move bytes.

use std::sync::Arc;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde_json::Value;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::fields::Fields;
use crate::error::{ApiError, ApiResult};
use crate::state::AppState;

const MAX_BYTES: usize = 8 << 20;
/// The limit for a vision model, if the request states its length.
const MAX_BYTES_WITH_IMAGES: usize = 64 << 20;
/// Larger requests need a permit, so that they cannot hold up small ones.
const LIGHT_BYTES: usize = 64 << 10;
const IMAGE_PART: &[u8] = br#""image_url""#;
const BYTE_ORDER_MARK: &[u8] = b"\xEF\xBB\xBF";

pub async fn prepare<T: Send + 'static>(
    state: &Arc<AppState>,
    body: Body,
    work: impl FnOnce(&AppState, Fields) -> ApiResult<T> + Send + 'static,
) -> ApiResult<T> {
    let is_huge = state.model.can_see() && body.size_hint().lower() > MAX_BYTES as u64;
    let max_bytes = if is_huge { MAX_BYTES_WITH_IMAGES } else { MAX_BYTES };
    let too_large = || ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over {max_bytes} bytes"));
    let bad = |problem: String| ApiError::new(StatusCode::BAD_REQUEST, problem);
    if body.size_hint().lower() > max_bytes as u64 {
        return Err(too_large());
    }
    let body_permit = if is_huge { Arc::clone(&state.huge_bodies).acquire_owned().await.ok() } else { None };
    let client_timeout = state.settings.client_timeout;
    let bytes = match timeout(client_timeout, Limited::new(body, max_bytes).collect()).await {
        Ok(Ok(whole)) => whole.to_bytes(),
        Ok(Err(cause)) if cause.is::<LengthLimitError>() => return Err(too_large()),
        Ok(Err(cause)) => return Err(bad(format!("the body cannot be read: {cause}"))),
        Err(_) => {
            return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, format!("the body took over {client_timeout:?}")));
        }
    };
    let work_permit = if bytes.len() > LIGHT_BYTES {
        Arc::clone(&state.heavy_work).acquire_owned().await.ok()
    } else if state.model.can_see() && bytes.windows(IMAGE_PART.len()).any(|word| word == IMAGE_PART) {
        Arc::clone(&state.image_work).acquire_owned().await.ok()
    } else {
        None
    };
    let is_light = work_permit.is_none();
    let task_state = Arc::clone(state);
    let task = move || {
        let _permits = (work_permit, body_permit);
        // serde_json refuses nesting beyond 128.
        match serde_json::from_slice(bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&bytes)) {
            Ok(Value::Object(fields)) => work(&task_state, Fields::top(fields)),
            Ok(_) => Err(bad("the body must be a JSON object".into())),
            Err(cause) => Err(bad(format!("the body is not JSON, or is nested over 128 deep: {cause}"))),
        }
    };
    if is_light { state.light_pool.run(task).await? } else { spawn_blocking(task).await? }
}
