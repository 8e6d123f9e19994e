//! Compiles grammars for the model's vocabulary, each within a budget that a trial has shown to be enough.

use std::collections::HashMap;
use std::fmt::Display;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use axum::http::StatusCode;
use halfbyte_core::chat::{Grammar, GrammarCompiler};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use super::guide::Guide;
use super::trial::{BUDGETS, Verdict, too_costly, verdict};
use crate::error::{ApiError, ApiResult, FieldNames};
use crate::threads::{STACK_BYTES, turn};

/// How many grammars are remembered to have passed their trial.
const MAX_PROVEN: usize = 4096;

pub struct Grammars {
    compiler: Arc<GrammarCompiler>,
    /// The permits for each of [`BUDGETS`].
    places: [Arc<Semaphore>; BUDGETS.len()],
    /// Which budget was enough for a grammar, by a hash whose key no client knows. Most clients repeat their schemas.
    proven: Mutex<HashMap<u64, usize>>,
    hasher: RandomState,
}

impl Grammars {
    pub fn new(compiler: GrammarCompiler) -> Self {
        Self {
            compiler: Arc::new(compiler),
            places: BUDGETS.map(|budget| Arc::new(Semaphore::new(budget.places))),
            proven: Mutex::default(),
            hasher: RandomState::new(),
        }
    }

    /// A guide for each of a request's sequences.
    pub async fn compile(&self, grammar: Grammar, sequences: usize, names: FieldNames) -> ApiResult<Vec<Guide>> {
        let (budget, permit) = self.find_budget(&grammar, names).await?;
        let compiler = Arc::clone(&self.compiler);
        let (report, outcome) = oneshot::channel();
        // Compiling recurses along references, so it gets a stack as large as all that its trial may have used.
        let builder = thread::Builder::new().stack_size(BUDGETS[budget].bytes + STACK_BYTES);
        let compile = move || {
            let _permit = permit;
            let guides = compiler.compile(&grammar.lark).and_then(|matcher| Guide::many(matcher, sequences));
            report.send(guides.map_err(|fault| names.refuse(grammar.refuse(fault)))).ok();
        };
        builder.spawn(compile).map_err(cannot_compile)?;
        outcome.await.map_err(cannot_compile)?
    }

    /// The least of [`BUDGETS`] that is enough, and a permit to use it.
    async fn find_budget(&self, grammar: &Grammar, names: FieldNames) -> ApiResult<(usize, OwnedSemaphorePermit)> {
        let lark = &grammar.lark;
        let hash = self.hasher.hash_one(lark);
        let proven = self.proven().get(&hash).copied();
        if let Some(budget) = proven {
            return Ok((budget, turn(&self.places[budget]).await));
        }
        for (budget, places) in self.places.iter().enumerate() {
            let permit = turn(places).await;
            match verdict(lark, budget).await.map_err(cannot_compile)? {
                Verdict::Compiles => {
                    self.remember(hash, budget);
                    return Ok((budget, permit));
                }
                Verdict::Faulty(fault) => return Err(names.refuse(grammar.refuse(fault))),
                Verdict::OverBudget => {}
            }
        }
        Err(names.refuse(grammar.refuse(too_costly())))
    }

    fn remember(&self, hash: u64, budget: usize) {
        let mut proven = self.proven();
        if proven.len() >= MAX_PROVEN {
            proven.clear();
        }
        proven.insert(hash, budget);
    }

    fn proven(&self) -> MutexGuard<'_, HashMap<u64, usize>> {
        self.proven.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn cannot_compile(cause: impl Display) -> ApiError {
    let problem = format!("the server cannot compile a schema, for which it starts a process and a thread: {cause}");
    ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, problem)
}
