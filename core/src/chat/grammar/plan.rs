//! From what a request demands, to how its answers are read and the grammar that holds them to it.

use std::sync::Arc;

use serde_json::{Map, Value};

use super::lark::{self, Grammar, unenforceable};
use super::matcher::GrammarCompiler;
use crate::TokenId;
use crate::chat::calls::{CallRules, PLAIN_JSON};
use crate::chat::problem::{Problem, Subject};
use crate::chat::prompter::Prompter;
use crate::chat::reply::{Check, ReplyPlan};
use crate::chat::request::{ChatRequest, Ending};
use crate::chat::schema::{Budget, Schema};
use crate::chat::thinking::Thinking;
use crate::chat::tools::ToolChoice;

impl Prompter {
    /// How to read the answers to `request`, and their grammar unless the model is free to say anything. `prompt` is
    /// the rendered chat, or `None` for a raw prompt, whose completion has no thinking.
    pub fn plan_reply(
        &self,
        request: &ChatRequest,
        prompt: Option<&str>,
    ) -> Result<(Arc<ReplyPlan>, Option<Grammar>), Problem> {
        let ChatRequest { tools, options, .. } = request;
        let content = request.schema.as_ref().map(content_schema).transpose()?;
        let last_message = request.messages.last().filter(|_| request.ending == Ending::Open);
        let begun = last_message.map_or("", |message| &message.content);
        let think_tags = self.think_tags();
        let callable = Vec::from_iter(tools.callable().cloned());
        let is_restricted = callable.len() < tools.shown().len();
        let calls = (!callable.is_empty()).then(|| CallRules {
            syntax: self.dialect().syntax.unwrap_or(&PLAIN_JSON),
            tools: callable,
            is_restricted,
        });
        let call_tags = calls.iter().flat_map(|calls| calls.syntax.tags);
        let strict_tools = tools.shown().iter().enumerate().filter(|(_, tool)| tool.parameters.strict);
        let mut budget = Budget::default();
        let mut check = |schema, subject| check(schema, subject, &mut budget);
        let plan = ReplyPlan {
            is_verbatim: request.verbatim,
            thinking: think_tags.zip(prompt).map_or(Thinking::Off, |(tags, prompt)| tags.after(prompt, begun)),
            think_tags,
            is_begun: !begun.is_empty(),
            call_tokens: call_tags.filter_map(|tag| self.tokenizer().token_id(tag)).collect(),
            calls: calls.map(Arc::new),
            must_call: tools.choice == ToolChoice::Required,
            one_call: tools.one_call,
            text_check: content.as_ref().map(|schema| check(schema, Subject::Format)).transpose()?,
            call_checks: strict_tools
                .map(|(index, tool)| Ok((tool.name.clone(), index, check(&tool.parameters, Subject::Tools)?)))
                .collect::<Result<_, Problem>>()?,
        };

        let limits_calls = plan.must_call || plan.one_call || is_restricted || !plan.call_checks.is_empty();
        if content.is_none() && !(plan.calls.is_some() && limits_calls) {
            return Ok((Arc::new(plan), None));
        }
        if options.ignore_eos || options.min_tokens > 0 {
            let option = Subject::Option(if options.ignore_eos { "ignore_eos" } else { "min_new_tokens" });
            return Err(Problem::field(option, "cannot go with a schema or a forced call, which must be able to end"));
        }
        if plan.is_begun && plan.thinking == Thinking::Off && (content.is_some() || plan.must_call) {
            let fault = "cannot begin an answer that has a schema or a forced call, which are enforced from its start";
            return Err(Problem::field(Subject::Prompt, fault));
        }
        let (tags, _): (Vec<_>, Vec<_>) = self.tags().unzip();
        let grammar = lark::write(&plan, content.as_ref(), &tags)?;
        Ok((Arc::new(plan), Some(grammar)))
    }

    /// A compiler for the grammars of [`Self::plan_reply`]. It is worth keeping.
    pub fn grammar_compiler(&self) -> Result<GrammarCompiler, Problem> {
        let (_, tags): (Vec<_>, Vec<_>) = self.tags().unzip();
        let compiler = GrammarCompiler::new(self.tokenizer(), self.end_tokens(), &tags);
        compiler.map_err(|cause| Problem::field(Subject::Format, format!("cannot be enforced: {cause}")))
    }

    /// The tags of thinking and calls that are single tokens.
    fn tags(&self) -> impl Iterator<Item = (&'static str, TokenId)> {
        let think = self.think_tags().into_iter().flat_map(|tags| tags.texts);
        let call = self.dialect().syntax.into_iter().flat_map(|syntax| syntax.tags).copied();
        think.chain(call).filter_map(|tag| Some((tag, self.tokenizer().token_id(tag)?)))
    }
}

impl Grammar {
    /// The grammar of an answer that is only JSON. It needs no model, so it finds a schema's faults before one loads.
    pub fn of_schema(keywords: &Map<String, Value>) -> Result<Self, Problem> {
        let schema = content_schema(keywords)?;
        let text_check = Some(check(&schema, Subject::Format, &mut Budget::default())?);
        lark::write(&ReplyPlan { text_check, ..ReplyPlan::default() }, Some(&schema), &[])
    }
}

fn content_schema(keywords: &Map<String, Value>) -> Result<Schema, Problem> {
    let schema = Schema { keywords: keywords.clone(), strict: true };
    schema.check_size().map_err(|limits| Problem::field(Subject::Schema, limits))?;
    Ok(schema)
}

fn check(schema: &Schema, subject: Subject, budget: &mut Budget) -> Result<Check, Problem> {
    let validator = schema.validator(budget).map_err(|fault| unenforceable(subject, fault))?;
    Ok(Box::new(move |json| validator.check(json)))
}
