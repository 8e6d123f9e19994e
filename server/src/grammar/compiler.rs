//! Compiles grammars for the model's vocabulary, each within a budget that a trial has shown to be enough.

use std::collections::HashMap;
use std::fmt::Display;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use axum::http::StatusCode;
use halfbyte_core::TokenId;
use halfbyte_core::chat::Prompter;
use llguidance::ParserFactory;
use llguidance::earley::SlicedBiasComputer;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use super::guide::Guide;
use super::lark::{GrammarSpec, tag_rules};
use super::parser;
use super::trial::{BUDGETS, Verdict, verdict};
use crate::error::{ApiError, ApiResult};
use crate::format::Format;
use crate::threads::{STACK_BYTES, turn};

/// How many grammars are remembered to have passed their trial.
const MAX_PROVEN: usize = 4096;

/// A grammar that is not compiled yet.
pub struct Grammar {
    lark: String,
    /// The request's field that an error is about.
    field: &'static str,
}

impl Grammar {
    pub fn new(spec: &GrammarSpec) -> Self {
        Self { lark: spec.lark(), field: if spec.content.is_some() { "response_format" } else { "tools" } }
    }
}

pub struct Grammars {
    factory: Arc<ParserFactory>,
    tag_rules: String,
    /// The permits for each of [`BUDGETS`].
    places: [Arc<Semaphore>; BUDGETS.len()],
    /// Which budget was enough for a grammar, by a hash whose key no client knows. Most clients repeat their schemas.
    proven: Mutex<HashMap<u64, usize>>,
    hasher: RandomState,
}

impl Grammars {
    pub fn new(prompter: &Prompter, format: &Format) -> Result<Self, String> {
        let tokenizer = prompter.tokenizer();
        let tags = Vec::from_iter(format.think.into_iter().chain(format.call).flatten());
        let count = tokenizer.vocabulary() as u32;
        let ends = Vec::from_iter(prompter.end_tokens().iter().map(|token| token.0).filter(|&id| id < count));
        let first_end = *ends.first().ok_or("the model has no end token")?;
        // A marked token matches no text, so tags can stand only where the grammar names them.
        let words = Vec::from_iter((0..count).map(|id| match tokenizer.token_bytes(TokenId(id)) {
            Some((bytes, false)) if !tags.contains(&TokenId(id)) && !ends.contains(&id) => bytes,
            _ => [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<{id}>").as_bytes()].concat(),
        }));
        let trie = TokTrie::from(&TokRxInfo::new(count, first_end), &words).with_eos_tokens(&ends);
        let vocabulary: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        Ok(Self {
            factory: Arc::new(parser::factory(&vocabulary, &SlicedBiasComputer::general_slices())?),
            tag_rules: tag_rules(format),
            places: BUDGETS.map(|budget| Arc::new(Semaphore::new(budget.places))),
            proven: Mutex::default(),
            hasher: RandomState::new(),
        })
    }

    /// A guide for each of a request's sequences.
    pub async fn compile(&self, grammar: Grammar, sequences: usize) -> ApiResult<Vec<Guide>> {
        let (budget, permit) = self.find_budget(&grammar).await?;
        let Grammar { lark, field } = grammar;
        let lark = lark + &self.tag_rules;
        let factory = Arc::clone(&self.factory);
        let (report, outcome) = oneshot::channel();
        // Compiling recurses along references, so it gets a stack as large as all that its trial may have used.
        let compiler = thread::Builder::new().stack_size(BUDGETS[budget].bytes + STACK_BYTES);
        let compile = move || {
            let _permit = permit;
            report.send(parser::create(&factory, lark).and_then(|parser| Guide::many(parser, sequences))).ok();
        };
        compiler.spawn(compile).map_err(cannot_compile)?;
        outcome.await.map_err(cannot_compile)?.map_err(|fault| refuse(field, fault))
    }

    /// The least of [`BUDGETS`] that is enough, and a permit to use it.
    async fn find_budget(&self, Grammar { lark, field }: &Grammar) -> ApiResult<(usize, OwnedSemaphorePermit)> {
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
                Verdict::Faulty(fault) => return Err(refuse(field, fault)),
                Verdict::OverBudget => {}
            }
        }
        let [.., largest] = BUDGETS;
        let cost = format!("compiling it takes over {} MiB or {:?}", largest.bytes >> 20, largest.cpu_time);
        let advice = "simplify it, with fewer keywords beside `$ref`, fewer combined alternatives or fewer patterns";
        Err(refuse(field, format_args!("{cost}; {advice}")))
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

fn refuse(field: &str, fault: impl Display) -> ApiError {
    ApiError::invalid(field, format_args!("has a schema that cannot be enforced: {fault}"))
}

fn cannot_compile(cause: impl Display) -> ApiError {
    let problem = format!("the server cannot compile a schema, for which it starts a process and a thread: {cause}");
    ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, problem)
}
