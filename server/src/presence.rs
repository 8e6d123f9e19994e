//! Lets work on another thread ask whether its client still waits. A future needs no such thing: it is dropped.

use std::sync::{Arc, Weak};

use axum::http::StatusCode;

use crate::error::{ApiError, ApiResult};

#[derive(Clone)]
pub struct Presence(Weak<()>);

impl Presence {
    /// The client counts as present until the first value is dropped.
    pub fn new() -> (Arc<()>, Self) {
        let waiting = Arc::new(());
        let presence = Self(Arc::downgrade(&waiting));
        (waiting, presence)
    }

    /// An error, which nobody will read, once the client has left.
    pub fn check(&self) -> ApiResult<()> {
        match self.0.strong_count() {
            0 => Err(ApiError::new(StatusCode::BAD_REQUEST, "the client has left")),
            _ => Ok(()),
        }
    }
}
