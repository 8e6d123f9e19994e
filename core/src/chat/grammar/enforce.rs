//! Turns constraints into their grammar, and into the checks of what no grammar can enforce.

use std::sync::Arc;

use serde_json::{Map, Value};

use super::lark::{self, Grammar, unenforceable};
use super::matcher::GrammarCompiler;
use crate::chat::constraints::Constraints;
use crate::chat::plan::content_schema;
use crate::chat::problem::{Problem, Subject};
use crate::chat::prompter::Prompter;
use crate::chat::reply::{Check, ReplyPlan};
use crate::chat::request::ChatRequest;
use crate::chat::schema::{Budget, Schema};

impl Constraints {
    /// The grammar, and the check for [`ReplyPlan::check_with`].
    pub fn enforce(&self) -> Result<(Grammar, Check), Problem> {
        let mut budget = Budget::default();
        let mut validator = |schema: Option<&Schema>, subject| {
            let validator = schema.filter(|schema| schema.strict).map(|schema| schema.validator(&mut budget));
            validator.transpose().map_err(|fault| unenforceable(subject, fault))
        };
        let of_content = validator(self.content.as_ref(), Subject::Format)?;
        let of_tools = self.tools.iter().map(|tool| validator(Some(&tool.parameters), Subject::Tools));
        let of_tools = of_tools.collect::<Result<Vec<_>, _>>()?;
        let check = move |tool: Option<usize>, json: &str| {
            let validator = tool.map_or(&of_content, |index| &of_tools[index]);
            validator.as_ref().map_or(Ok(()), |validator| validator.check(json))
        };
        Ok((lark::write(self)?, Box::new(check)))
    }
}

impl Prompter {
    /// [`Self::outline_reply`], with its constraints enforced.
    pub fn plan_reply(
        &self,
        request: &ChatRequest,
        prompt: Option<&str>,
    ) -> Result<(Arc<ReplyPlan>, Option<Grammar>), Problem> {
        let (plan, constraints) = self.outline_reply(request, prompt)?;
        let Some(constraints) = constraints else { return Ok((Arc::new(plan), None)) };
        let (grammar, check) = constraints.enforce()?;
        Ok((Arc::new(plan.check_with(check)), Some(grammar)))
    }

    /// A compiler for the grammars of [`Self::plan_reply`]. It is worth keeping.
    pub fn grammar_compiler(&self) -> Result<GrammarCompiler, Problem> {
        GrammarCompiler::new(self.vocabulary())
    }
}

impl Grammar {
    /// The grammar of an answer that is only JSON. It needs no model, so it finds a schema's faults before one loads.
    pub fn of_schema(keywords: &Map<String, Value>) -> Result<Self, Problem> {
        let constraints = Constraints { content: Some(content_schema(keywords)?), ..Constraints::default() };
        constraints.enforce().map(|(grammar, _)| grammar)
    }
}
