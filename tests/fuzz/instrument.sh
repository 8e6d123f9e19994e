#!/bin/sh
# Cargo runs this in place of rustc for the workspace's own crates, so that only they report coverage to libFuzzer.
# Compiling a tokenizer's regular expressions would otherwise take most of each run.
exec "$@" -Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares
