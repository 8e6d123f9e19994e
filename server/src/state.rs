//! What all requests share.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use axum::http::StatusCode;
use halfbyte::{Error, Model};
use halfbyte_core::TokenId;
use halfbyte_core::chat::{ChatRequest, Grammar, Problem, ReplyPlan};
use halfbyte_core::engine::GroupId;
use halfbyte_core::image::{MAX_IMAGES, MAX_TILES};
use halfbyte_core::text::Tokenizer;
use tokio::sync::{Semaphore, SetOnce};

use crate::admission::Admission;
use crate::error::{ApiError, ApiResult, FieldNames};
use crate::grammar::Grammars;
use crate::light_pool::LightPool;
use crate::metrics::Metrics;
use crate::settings::Settings;
use crate::store::ResponseStore;
use crate::threads::{self, MAX_BLOCKING_THREADS};
use crate::unknown_fields::UnknownFields;

/// Work on more bytes needs a permit, so that it cannot hold up small requests.
const LIGHT_BYTES: usize = 64 << 10;
/// As many tiles as one request can have: 1.3 GB, at 448 pixels a side.
const MAX_QUEUED_TILES: usize = MAX_IMAGES * (MAX_TILES + 1);

pub struct AppState {
    pub model: Model,
    pub settings: Settings,
    pub unknown_fields: Arc<UnknownFields>,
    pub metrics: Metrics,
    /// When the server started, in seconds since 1970.
    pub started: i64,
    pub draining: AtomicBool,
    /// Once set, the error that ends every request in flight.
    pub cut_off: SetOnce<ApiError>,
    pub responses: ResponseStore,
    light_pool: LightPool,
    /// Permits to prepare a large request, which can take seconds and dozens of times its size in memory.
    heavy_work: Arc<Semaphore>,
    /// Permits to fetch an image, whose thread may wait long for its host.
    pub downloads: Arc<Semaphore>,
    /// Permits to receive a body that is larger than any text.
    pub huge_bodies: Arc<Semaphore>,
    /// The one permit to decode an image, since a few kilobytes can decode to half a gigabyte.
    pub decoding: Arc<Semaphore>,
    /// One permit for each tile of the requests that have not ended.
    pub tiles: Arc<Semaphore>,
    pub admission: Admission,
    groups: AtomicU64,
    grammars: OnceLock<Result<Grammars, Problem>>,
    longest_token: OnceLock<usize>,
}

impl AppState {
    pub fn new(model: Model, settings: Settings, light_pool: LightPool) -> Self {
        Self {
            unknown_fields: Arc::new(UnknownFields::new(settings.log)),
            metrics: Metrics::new(),
            started: chrono::Utc::now().timestamp(),
            draining: AtomicBool::new(false),
            cut_off: SetOnce::new(),
            responses: ResponseStore::new(settings.stored_bytes),
            light_pool,
            heavy_work: Arc::new(Semaphore::new(2)),
            downloads: Arc::new(Semaphore::new(MAX_BLOCKING_THREADS / 2)),
            huge_bodies: Arc::new(Semaphore::new(4)),
            decoding: Arc::new(Semaphore::new(1)),
            tiles: Arc::new(Semaphore::new(MAX_QUEUED_TILES)),
            admission: Admission::new(settings.max_sequences, model.summary().limits.output_rows),
            groups: AtomicU64::new(0),
            grammars: OnceLock::new(),
            longest_token: OnceLock::new(),
            model,
            settings,
        }
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        self.model.prompter().tokenizer()
    }

    /// Does `work` on a text of `bytes`, away from the threads that move bytes. A panic in it is this request's error.
    pub async fn compute<T: Send + 'static>(
        self: &Arc<Self>,
        bytes: usize,
        work: impl FnOnce(&Self) -> ApiResult<T> + Send + 'static,
    ) -> ApiResult<T> {
        let state = Arc::clone(self);
        let task = move || work(&state);
        if bytes > LIGHT_BYTES {
            threads::run_in_turn(&self.heavy_work, task).await?
        } else {
            self.light_pool.run(task).await?
        }
    }

    pub fn new_group(&self) -> GroupId {
        GroupId(self.groups.fetch_add(1, Ordering::Relaxed))
    }

    /// The grammar compiler. It is built on first use, which for a large vocabulary takes a fraction of a second.
    pub fn grammars(&self) -> ApiResult<&Grammars> {
        let built = self.grammars.get_or_init(|| self.model.prompter().grammar_compiler().map(Grammars::new));
        built.as_ref().map_err(|problem| FieldNames::CHAT.refuse(problem.clone()))
    }

    pub fn render(&self, request: &ChatRequest) -> Result<String, Problem> {
        self.model.prompter().render(request, chrono::Local::now().naive_local())
    }

    /// The prompter's plan. It must be called on a thread that may take its time, since it may build the compiler.
    pub fn plan_reply(
        &self,
        request: &ChatRequest,
        prompt: Option<&str>,
        names: FieldNames,
    ) -> ApiResult<(Arc<ReplyPlan>, Option<Grammar>)> {
        let (plan, grammar) = self.model.prompter().plan_reply(request, prompt).map_err(|cause| names.refuse(cause))?;
        if grammar.is_some() {
            self.grammars()?;
        }
        Ok((plan, grammar))
    }

    /// Refuses a text that no tokenization could fit in the context, before the work of tokenizing it.
    pub fn check_length(&self, text: &str) -> Result<(), Problem> {
        let longest = self.longest_token.get_or_init(|| {
            let tokens =
                (0..self.tokenizer().vocabulary() as u32).filter_map(|id| self.tokenizer().token_bytes(TokenId(id)));
            tokens.map(|(bytes, _)| bytes.len()).max().unwrap_or(1)
        });
        let min_tokens = text.len() / longest.max(&1);
        let context = self.model.session_len();
        if min_tokens > context {
            return Err(Problem::ContextFull { tokens: format!("at least {min_tokens} tokens"), context });
        }
        Ok(())
    }

    /// Why the engine can do no more, if so.
    pub fn failure(&self) -> Option<Error> {
        let status = self.model.engine().status();
        let limit = self.settings.step_timeout;
        let is_hung = status.stepping_since.is_some_and(|since| since.elapsed() > limit);
        status.failure.or_else(|| is_hung.then(|| self.hung()))
    }

    pub fn hung(&self) -> Error {
        let limit = self.settings.step_timeout;
        Error::Backend(format!(
            "a step has taken over {limit:?}; if the device is just that slow, raise --step-timeout"
        ))
    }

    pub fn check_health(&self) -> ApiResult<()> {
        let draining = || self.draining.load(Ordering::Relaxed).then(|| "the server is shutting down".to_owned());
        let problem = self.failure().map(|failure| failure.to_string()).or_else(draining);
        problem.map_or(Ok(()), |problem| Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, problem)))
    }
}
