//! The package's `grammar` module, which only a question with a schema or a forced call needs. A refusal is thrown as a
//! string.

#![cfg(target_arch = "wasm32")]

mod deadline;

use std::rc::Rc;

use halfbyte_core::TokenId;
use halfbyte_core::chat::{Check, Constraints, GrammarCompiler, Matcher, Problem, Subject, too_complex};
use wasm_bindgen::prelude::*;

use deadline::in_time;

/// Compiles grammars for one model.
#[wasm_bindgen]
pub struct Compiler(GrammarCompiler);

#[wasm_bindgen]
impl Compiler {
    /// Takes the JSON of a `Vocabulary`.
    #[wasm_bindgen(constructor)]
    pub fn new(vocabulary: &str) -> Result<Compiler, String> {
        let vocabulary = serde_json::from_str(vocabulary).map_err(|cause| cause.to_string())?;
        GrammarCompiler::new(vocabulary).map(Self).map_err(explain)
    }

    /// Takes the JSON of `Constraints`.
    pub fn compile(&self, constraints: &str) -> Result<Guide, String> {
        let constraints: Constraints = serde_json::from_str(constraints).map_err(|cause| cause.to_string())?;
        let (grammar, check) = in_time(|| constraints.enforce()).map_err(explain)?;
        let matcher = in_time(|| self.0.compile(&grammar.lark)).map_err(|fault| explain(grammar.refuse(fault)))?;
        Ok(Guide { matcher, check: check.into() })
    }
}

/// One answer's place in its grammar.
#[wasm_bindgen]
#[derive(Clone)]
pub struct Guide {
    matcher: Matcher,
    check: Rc<Check>,
}

#[wasm_bindgen]
impl Guide {
    /// For another answer to the same question.
    pub fn fork(&self) -> Guide {
        self.clone()
    }

    /// Moves past `token`, and gives the words of the next `TokenMask`.
    #[wasm_bindgen(js_name = nextMask)]
    pub fn next_mask(&mut self, token: Option<u32>) -> Result<Vec<u32>, String> {
        let (mask, _) =
            in_time(|| self.matcher.next_mask(token.map(TokenId))).map_err(|cause| too_complex(cause).to_string())?;
        Ok(mask.words().to_vec())
    }

    /// Throws where finished JSON fails its schema: that of the tool with this index, or else the answer's own.
    pub fn check(&self, tool: Option<usize>, json: &str) -> Result<(), String> {
        (self.check)(tool, json)
    }
}

fn explain(problem: Problem) -> String {
    let field = if problem.subject() == Subject::Tools { "tools" } else { "response_format" };
    problem.message(field, |_| None)
}
