//! What all requests share.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use axum::http::StatusCode;
use halfbyte::{Error, Model};
use halfbyte_core::TokenId;
use halfbyte_core::image::{MAX_IMAGES, MAX_TILES};
use halfbyte_core::text::Tokenizer;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::{ApiError, ApiResult};
use crate::format::Format;
use crate::grammar::Grammars;
use crate::metrics::Metrics;
use crate::{MAX_BLOCKING_THREADS, Settings};

/// At 448 pixels a side, 1.3 GB. One request cannot have more.
const MAX_QUEUED_TILES: usize = MAX_IMAGES * (MAX_TILES + 1);

pub struct Served {
    pub model: Model,
    pub settings: Settings,
    pub format: Format,
    pub metrics: Metrics,
    /// In seconds since 1970.
    pub started: i64,
    pub draining: AtomicBool,
    /// Turns at preparing a large request, which can take seconds and a hundred times its size in memory.
    pub heavy_work: Arc<Semaphore>,
    /// Turns at preparing a small request with images, whose thread may wait long for a host or for `decoding`.
    pub image_work: Arc<Semaphore>,
    /// Turns at receiving a body that is larger than any text.
    pub huge_bodies: Arc<Semaphore>,
    /// The turn at decoding an image.
    pub decoding: Mutex<()>,
    /// Room for the tiles of requests that have not ended.
    pub tile_room: Arc<Semaphore>,
    seats: Arc<Semaphore>,
    grammars: OnceLock<Result<Grammars, String>>,
    longest_token: OnceLock<usize>,
}

impl Served {
    pub fn new(model: Model, settings: Settings) -> Self {
        Self {
            format: Format::detect(model.prompter()),
            metrics: Metrics::new(),
            started: chrono::Utc::now().timestamp(),
            draining: AtomicBool::new(false),
            heavy_work: Arc::new(Semaphore::new(2)),
            image_work: Arc::new(Semaphore::new(MAX_BLOCKING_THREADS / 2)),
            huge_bodies: Arc::new(Semaphore::new(4)),
            decoding: Mutex::new(()),
            tile_room: Arc::new(Semaphore::new(MAX_QUEUED_TILES)),
            seats: Arc::new(Semaphore::new(settings.most_sequences)),
            grammars: OnceLock::new(),
            longest_token: OnceLock::new(),
            model,
            settings,
        }
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        self.model.prompter().tokenizer()
    }

    /// Built on first use, which for a large vocabulary takes a fraction of a second.
    pub fn grammars(&self) -> ApiResult<&Grammars> {
        let built = self.grammars.get_or_init(|| Grammars::new(self.model.prompter(), &self.format));
        built.as_ref().map_err(|cause| ApiError::invalid("response_format", format!("cannot be enforced: {cause}")))
    }

    /// Refuses a text that no tokenization could fit in the context, before the work of tokenizing it.
    pub fn check_length(&self, field: &str, text: &str) -> ApiResult<()> {
        let longest = self.longest_token.get_or_init(|| {
            let tokens =
                (0..self.tokenizer().vocabulary() as u32).filter_map(|id| self.tokenizer().token_bytes(TokenId(id)));
            tokens.map(|(bytes, _)| bytes.len()).max().unwrap_or(1)
        });
        let (least, context) = (text.len() / longest.max(&1), self.model.session_len());
        if least > context {
            let problem =
                format!("the prompt has at least {least} tokens, but the context holds {context}; shorten it");
            return Err(ApiError::too_long(field, problem));
        }
        Ok(())
    }

    /// Room in the queue. A request with more sequences than the queue holds gets it all.
    pub fn seats(&self, count: usize) -> ApiResult<OwnedSemaphorePermit> {
        let most = self.settings.most_sequences;
        Arc::clone(&self.seats).try_acquire_many_owned(count.min(most) as u32).map_err(|_| {
            let problem = format!("the server is at its limit of {most} sequences; try again shortly");
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, problem).code("rate_limit_exceeded")
        })
    }

    /// Why the engine can do no more, if so.
    pub fn failure(&self) -> Option<Error> {
        let (status, limit) = (self.model.engine().status(), self.settings.step_timeout);
        let hung = status.stepping_since.filter(|since| since.elapsed() > limit);
        let problem =
            || format!("a step has taken over {limit:?}; if the device is just that slow, raise --step-timeout");
        status.failure.or_else(|| hung.map(|_| Error::Backend(problem())))
    }

    pub fn check_health(&self) -> ApiResult<()> {
        let draining = || self.draining.load(Ordering::Relaxed).then(|| "the server is shutting down".to_owned());
        let problem = self.failure().map(|failure| failure.to_string()).or_else(draining);
        problem.map_or(Ok(()), |problem| Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, problem)))
    }
}
