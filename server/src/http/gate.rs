//! Stands before the routes, which exist only once the model has loaded.

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::http::{Request, StatusCode};
use axum::response::{IntoResponse, Response};
use tokio::sync::SetOnce;
use tower_service::Service;

use super::routes::router;
use crate::error::ApiError;
use crate::state::AppState;

#[derive(Clone, Default)]
pub struct Gate(Arc<SetOnce<Router>>);

impl Gate {
    pub fn open(&self, state: &Arc<AppState>) {
        self.0.set(router(state)).ok();
    }

    /// A probe is told that the model is loading. Any other request waits for it, so a client need not poll.
    pub async fn answer(&self, request: Request<Body>) -> Response {
        if !self.0.initialized() && request.uri().path() == "/health" {
            return ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the model is loading").into_response();
        }
        let Ok(response) = self.0.wait().await.clone().call(request).await;
        response
    }
}
