//! Tries each new schema in a child process first, as the server does. Here, a costly one could be neither stopped nor
//! kept from taking all the memory.

use std::collections::HashSet;
use std::hash::BuildHasher;
use std::sync::{Mutex, PoisonError};

use halfbyte::{Error, Result};
use halfbyte_core::chat::Grammar;

use crate::job::Worker;
use crate::manner::explain;

/// The hashes of the grammars that have passed.
#[derive(Default)]
pub struct Trials(Mutex<HashSet<u64>>);

impl Trials {
    /// One runs at a time, so that many callers with one new schema start one child.
    pub fn check(&self, grammar: &Grammar, worker: &Worker) -> Result<()> {
        let mut passed = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let hash = passed.hasher().hash_one(&grammar.lark);
        if passed.contains(&hash) {
            return Ok(());
        }
        let fault = halfbyte_server::find_fault(&grammar.lark, || worker.stop_if_cancelled()).map_err(|cause| {
            Error::Backend(format!(
                "cannot try the schema in a child process: {cause}; load the model with `trust_schemas=True`"
            ))
        })?;
        if let Some(fault) = fault {
            return Err(explain(grammar.refuse(fault)));
        }
        passed.insert(hash);
        Ok(())
    }
}
