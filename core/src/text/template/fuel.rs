//! The price of a render's work, in minijinja's fuel.

use minijinja::{Error, State};

/// The steps that one render may take. A step is an instruction, a guard's included, or 64 bytes of text made or read.
pub(super) const FUEL: u64 = 40_000_000;
pub(super) const BYTES_IN_A_STEP: usize = 64;

pub(super) fn pay_for_bytes(state: &State, bytes: usize) -> Result<(), Error> {
    state.consume_fuel((bytes / BYTES_IN_A_STEP) as u64)
}

/// Pays for a list of `parts` before it is made.
pub(super) fn pay_for_parts<'a>(state: &State, parts: impl Iterator<Item = &'a str>) -> Result<(), Error> {
    pay_for_bytes(state, parts.count().saturating_mul(size_of::<minijinja::Value>()))
}
