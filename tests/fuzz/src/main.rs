//! Hands libFuzzer the target that `HALFBYTE_FUZZ_TARGET` names, with its seeds in `HALFBYTE_FUZZ_CORPUS`.

#![no_main]

use std::alloc::System;
use std::sync::LazyLock;
use std::{env, fs};

use halfbyte_fuzz::Target;

/// Going over it aborts the run. libFuzzer's own limit on allocations works only under a sanitizer.
const MAX_HEAP_BYTES: usize = 32 << 20;

#[global_allocator]
static HEAP: cap::Cap<System> = cap::Cap::new(System, MAX_HEAP_BYTES);

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = env::var("HALFBYTE_FUZZ_TARGET").unwrap();
    halfbyte_fuzz::TARGETS.iter().find(|target| target.name == name).unwrap()
});

fn write_seeds() {
    let corpus = env::var("HALFBYTE_FUZZ_CORPUS").unwrap();
    for (number, seed) in (TARGET.seeds)().iter().enumerate() {
        fs::write(format!("{corpus}/seed-{number}"), seed).unwrap();
    }
}

libfuzzer_sys::fuzz_target!(init: write_seeds(), |input: &[u8]| drop((TARGET.run)(input)));
