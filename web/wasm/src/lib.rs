//! The engine as the npm package's worker sees it. Structured values cross as JSON; `src/protocol.ts` types them.

#![cfg(target_arch = "wasm32")]

mod boundary;
mod devices;
mod files;
mod grammars;
mod loading;
mod pictures;
mod question;
mod sequence;
mod session;
