//! The root of the module that unpacks the others. LZMA takes a quarter off what gzip leaves, and no browser has it.

#![cfg(target_arch = "wasm32")]

use std::io::Read;

use lzma_rust2::LzmaReader;
use wasm_bindgen::prelude::*;

/// The `length` bytes that `packed` holds, unless it is damaged.
#[wasm_bindgen]
pub fn unpack(packed: &[u8], length: usize) -> Option<Vec<u8>> {
    let mut bytes = vec![0; length];
    LzmaReader::new_mem_limit(packed, u32::MAX, None).ok()?.read_exact(&mut bytes).ok()?;
    Some(bytes)
}
