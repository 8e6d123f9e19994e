//! The engine as the npm package's worker sees it. Structured values cross as JSON; `src/worker/wasm.ts` types them.

#![cfg(target_arch = "wasm32")]

mod boundary;
mod devices;
mod files;
mod pictures;
mod session;

use wasm_bindgen::prelude::*;

/// A panic is a bug, but wasm would report it only as "unreachable".
#[wasm_bindgen(start)]
fn explain_panics() {
    std::panic::set_hook(Box::new(|panic| wasm_bindgen::throw_str(&format!("halfbyte has a bug: {panic}"))));
}
