//! Grammars, which run in a wasm module of their own.

use halfbyte_core::chat::{Check, Constraints, Prompter};
use halfbyte_core::sampling::TokenMask;
use halfbyte_core::{Error, Result, TokenId};
use wasm_bindgen::prelude::*;

// Each of these throws a string that says why it failed.
#[wasm_bindgen]
extern "C" {
    /// `Grammars` in `src/worker/grammars.ts`.
    pub type Grammars;

    #[wasm_bindgen(method, getter, js_name = needsVocabulary)]
    fn needs_vocabulary(this: &Grammars) -> bool;

    /// Gives a `Handle`.
    #[wasm_bindgen(method, catch, js_name = compile)]
    async fn compile_json(this: &Grammars, constraints: String, vocabulary: Option<String>)
    -> Result<JsValue, JsValue>;

    /// `Guide` in the same file.
    type Handle;

    #[wasm_bindgen(method, catch)]
    fn fork(this: &Handle) -> Result<Handle, JsValue>;

    #[wasm_bindgen(method, catch, js_name = nextMask)]
    fn next_mask(this: &Handle, token: Option<u32>) -> Result<Vec<u32>, JsValue>;

    #[wasm_bindgen(method, catch)]
    fn check(this: &Handle, tool: Option<usize>, json: &str) -> Result<(), JsValue>;

    #[wasm_bindgen(method)]
    fn free(this: &Handle);
}

impl Grammars {
    pub async fn compile(&self, constraints: &Constraints, prompter: &Prompter) -> Result<Guide> {
        let vocabulary = self.needs_vocabulary().then(|| serde_json::to_string(&prompter.vocabulary()).ok()).flatten();
        let compiled = self.compile_json(serde_json::to_string(constraints).unwrap_or_default(), vocabulary).await;
        compiled.map(|handle| Guide(handle.unchecked_into())).map_err(refusal)
    }
}

/// One answer's place in its grammar.
pub struct Guide(Handle);

impl Guide {
    pub fn fork(&self) -> Result<Self> {
        self.0.fork().map(Self).map_err(refusal)
    }

    /// Moves past `token`, and returns the tokens that may follow.
    pub fn next_mask(&self, token: Option<TokenId>) -> Result<TokenMask> {
        self.0.next_mask(token.map(|token| token.0)).map(|words| TokenMask::from_words(&words)).map_err(refusal)
    }

    pub fn into_check(self) -> Check {
        Box::new(move |tool, json| self.check(tool, json))
    }

    fn check(&self, tool: Option<usize>, json: &str) -> Result<(), String> {
        self.0.check(tool, json).map_err(|thrown| thrown.as_string().unwrap_or_default())
    }
}

impl Drop for Guide {
    fn drop(&mut self) {
        self.0.free();
    }
}

fn refusal(thrown: JsValue) -> Error {
    Error::Request(thrown.as_string().unwrap_or_default())
}
