//! What every request passes: its record, the watch on its end, the check of its origin, and the check of its key.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::error::{ApiError, ApiResult};
use crate::presence::Presence;
use crate::record::{REQUEST_ID, Record};
use crate::settings::Settings;
use crate::state::AppState;

pub async fn record(State(state): State<Arc<AppState>>, mut request: Request, next: Next) -> Response {
    let record = Arc::new(Record::new(&state, &request));
    request.extensions_mut().insert(Arc::clone(&record));
    let mut response = next.run(request).await;
    // A stream sets its own status when it ends.
    if response.headers().get(header::CONTENT_TYPE).is_none_or(|kind| kind != "text/event-stream") {
        record.end(response.status(), response.extensions().get());
    }
    response.headers_mut().extend(HeaderValue::from_str(&record.request_id).map(|id| (REQUEST_ID, id)));
    response
}

/// Tells a request's work when its client has left, and ends the request with an error if the server cannot wait for it.
pub async fn attend(State(state): State<Arc<AppState>>, mut request: Request, next: Next) -> Response {
    let (_while_waiting, presence) = Presence::new();
    request.extensions_mut().insert(presence);
    tokio::select! {
        biased;
        response = next.run(request) => response,
        error = state.cut_off.wait() => error.clone().into_response(),
    }
}

fn is_listed(origins: &[String], origin: &HeaderValue) -> bool {
    origins.iter().any(|listed| listed == "*" || listed.as_bytes().eq_ignore_ascii_case(origin.as_bytes()))
}

pub fn cors(settings: &Settings) -> CorsLayer {
    let origins = settings.origins.clone();
    CorsLayer::new()
        .allow_credentials(settings.allows_credentials)
        .allow_origin(AllowOrigin::predicate(move |origin, _| is_listed(&origins, origin)))
        .allow_methods([Method::GET, Method::POST, Method::DELETE])
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers([header::RETRY_AFTER, REQUEST_ID])
}

pub async fn authorize(Extension(record): Extension<Arc<Record>>, request: Request, next: Next) -> ApiResult<Response> {
    let headers = request.headers();
    let settings = &record.state.settings;
    // CORS only hides the answer. Without this check, any page that the user visits could keep the model busy.
    let is_foreign = |origin| !is_listed(&settings.origins, origin) && !is_same_origin(headers, origin);
    if headers.get(header::ORIGIN).is_some_and(is_foreign) {
        return Err(ApiError::new(
            StatusCode::FORBIDDEN,
            "this page's origin is not among the server's --allow-origins",
        ));
    }
    if !settings.api_keys.is_empty() {
        let index = find_key(&settings.api_keys, headers).ok_or_else(|| {
            let problem = "the API key is missing or wrong; send `Authorization: Bearer KEY` or `x-api-key: KEY`";
            ApiError::new(StatusCode::UNAUTHORIZED, problem).code("invalid_api_key")
        })?;
        record.key.set(index).ok();
    }
    Ok(next.run(request).await)
}

/// Anthropic's clients may send both headers, and only one that is meant for this server.
fn find_key(keys: &[String], headers: &HeaderMap) -> Option<usize> {
    let given = [bearer_token(headers).map(str::as_bytes), headers.get("x-api-key").map(HeaderValue::as_bytes)];
    given.into_iter().flatten().find_map(|given| keys.iter().position(|key| given.ct_eq(key.as_bytes()).into()))
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

/// A proxy may have changed `Host`, and over plain HTTP browsers leave out `Sec-Fetch-Site`, so either will do.
fn is_same_origin(headers: &HeaderMap, origin: &HeaderValue) -> bool {
    let host = origin.to_str().ok().and_then(|origin| origin.split_once("://")).map(|(_, host)| host);
    headers.get("sec-fetch-site").is_some_and(|site| site == "same-origin")
        || headers.get(header::HOST).is_some_and(|own| host.is_some_and(|host| own == host))
}
