//! From what a request demands, to how its answers are read and what they are held to.

use std::sync::Arc;

use serde_json::{Map, Value};

use super::calls::{CallRules, PLAIN_JSON, SYNTAXES};
use super::constraints::{Constraints, ToolConstraint, Vocabulary};
use super::problem::{Problem, Subject};
use super::prompter::Prompter;
use super::reply::ReplyPlan;
use super::request::{ChatRequest, Ending};
use super::schema::Schema;
use super::thinking::Thinking;
use super::tools::{Tool, ToolChoice};
use crate::TokenId;

impl Prompter {
    /// How to read the answers to `request`, and their constraints unless the model is free to say anything. A plan with
    /// constraints still needs [`ReplyPlan::check_with`]. `prompt` is the rendered chat, or `None` for a raw prompt,
    /// whose completion has no thinking.
    pub fn outline_reply(
        &self,
        request: &ChatRequest,
        prompt: Option<&str>,
    ) -> Result<(ReplyPlan, Option<Constraints>), Problem> {
        let ChatRequest { tools, options, .. } = request;
        let content = request.schema.as_ref().map(content_schema).transpose()?;
        let last_message = request.messages.last().filter(|_| request.ending == Ending::Open);
        let begun = last_message.map_or("", |message| &message.content);
        let think_tags = self.think_tags();
        let callable = Vec::from_iter(tools.shown().iter().filter(|tool| tools.may_call(tool)).cloned());
        let is_restricted = callable.len() < tools.shown().len();
        let calls = (!callable.is_empty()).then(|| CallRules {
            syntax: self.dialect().syntax.unwrap_or(&PLAIN_JSON),
            tools: callable,
            is_restricted,
        });
        let call_tags = calls.iter().flat_map(|calls| calls.syntax.tags);
        let strict_tools = tools.shown().iter().enumerate().filter(|(_, tool)| tool.parameters.strict);
        let plan = ReplyPlan {
            is_verbatim: request.verbatim,
            thinking: think_tags.zip(prompt).map_or(Thinking::Off, |(tags, prompt)| tags.after(prompt, begun)),
            think_tags,
            is_begun: !begun.is_empty(),
            call_tokens: call_tags.filter_map(|tag| self.tokenizer().token_id(tag)).collect(),
            calls: calls.map(Arc::new),
            must_call: tools.choice == ToolChoice::Required,
            one_call: tools.one_call,
            has_schema: content.is_some(),
            strict_tools: strict_tools.map(|(index, tool)| (tool.name.clone(), index)).collect(),
            check: None,
        };

        let limits_calls = plan.must_call || plan.one_call || is_restricted || !plan.strict_tools.is_empty();
        if content.is_none() && !(plan.calls.is_some() && limits_calls) {
            return Ok((plan, None));
        }
        if options.ignore_eos || options.min_tokens > 0 {
            let option = Subject::Option(if options.ignore_eos { "ignore_eos" } else { "min_new_tokens" });
            return Err(Problem::field(option, "cannot go with a schema or a forced call, which must be able to end"));
        }
        if plan.is_begun && plan.thinking == Thinking::Off && (content.is_some() || plan.must_call) {
            let fault = "cannot begin an answer that has a schema or a forced call, which are enforced from its start";
            return Err(Problem::field(Subject::Prompt, fault));
        }
        let constrain = |tool: &Tool| ToolConstraint {
            name: tool.name.clone(),
            parameters: tool.parameters.clone(),
            is_callable: tools.may_call(tool),
        };
        let constraints = Constraints {
            thinking: plan.thinking,
            think_tags: think_tags.map(|tags| tags.texts.map(str::to_owned)).unwrap_or_default(),
            content,
            tools: tools.shown().iter().map(constrain).collect(),
            syntax: SYNTAXES.iter().position(|syntax| self.dialect().syntax == Some(syntax)),
            must_call: plan.must_call,
            one_call: plan.one_call,
            tags: self.tags().map(|(text, _)| text.to_owned()).collect(),
        };
        Ok((plan, Some(constraints)))
    }

    /// The tokens that this model's grammars are compiled for.
    pub fn vocabulary(&self) -> Vocabulary {
        let ids = (0..self.tokenizer().vocabulary() as u32).map(TokenId);
        let end_tokens = Vec::from_iter(self.end_tokens().iter().copied().filter(|token| token.index() < ids.len()));
        let tags = Vec::from_iter(self.tags().map(|(_, token)| token));
        let word = |token| match self.tokenizer().token_bytes(token) {
            Some((bytes, false)) if !tags.contains(&token) && !end_tokens.contains(&token) => Some(bytes),
            _ => None,
        };
        Vocabulary { words: ids.map(word).collect(), end_tokens, tags }
    }

    /// The tags of thinking and calls that are single tokens.
    fn tags(&self) -> impl Iterator<Item = (&'static str, TokenId)> {
        let think = self.think_tags().into_iter().flat_map(|tags| tags.texts);
        let call = self.dialect().syntax.into_iter().flat_map(|syntax| syntax.tags).copied();
        think.chain(call).filter_map(|tag| Some((tag, self.tokenizer().token_id(tag)?)))
    }
}

pub(super) fn content_schema(keywords: &Map<String, Value>) -> Result<Schema, Problem> {
    let schema = Schema { keywords: keywords.clone(), strict: true };
    schema.check_size().map_err(|limits| Problem::field(Subject::Schema, limits))?;
    Ok(schema)
}
