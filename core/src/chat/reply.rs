//! Splits a chat's answer into thinking, text and calls, and holds it to what the request demands.
//!
//! Thinking is told apart by tokens, so a tag that the model spells out is only text.

use std::mem::take;
use std::sync::Arc;

use super::calls::{CallParser, CallRules};
use super::delta::{Delta, Finish};
use super::problem::{Problem, Subject};
use super::thinking::{ThinkTags, Thinking};
use crate::TokenId;
use crate::text::TextStream;

/// Says where finished JSON fails its schema, if it does: that of the tool with this index, or else the answer's own.
pub type Check = Box<dyn Fn(Option<usize>, &str) -> Result<(), String> + Send + Sync>;

/// What is expected of the answers to one request.
pub struct ReplyPlan {
    /// See [`super::ChatRequest::verbatim`].
    pub(super) is_verbatim: bool,
    pub(super) thinking: Thinking,
    pub(super) think_tags: Option<ThinkTags>,
    /// Whether the prompt has the start of the answer, so that its first whitespace is no mere gap.
    pub(super) is_begun: bool,
    /// `None` if no tool is offered.
    pub(super) calls: Option<Arc<CallRules>>,
    /// The syntax's tags. The parser must see them, even if they are special tokens.
    pub(super) call_tokens: Vec<TokenId>,
    pub(super) must_call: bool,
    pub(super) one_call: bool,
    /// Whether an answer with no call must be JSON.
    pub(super) has_schema: bool,
    /// For each strict tool: its name and its index in the request.
    pub(super) strict_tools: Vec<(String, usize)>,
    pub(super) check: Option<Check>,
}

impl ReplyPlan {
    /// The same plan, with the check of its constraints.
    pub fn check_with(self, check: Check) -> Self {
        Self { check: Some(check), ..self }
    }

    fn check(&self, tool: Option<usize>, json: &str) -> Result<(), Problem> {
        let violated = |fault| Problem::SchemaViolated(tool.map_or(Subject::Format, Subject::ToolParameters), fault);
        self.check.iter().try_for_each(|check| check(tool, json)).map_err(violated)
    }
}

enum Phase {
    /// The answer has only this whitespace, so it may yet open its thinking.
    MayThink(String),
    Thinking(Thought),
    Answering,
}

#[derive(Default)]
struct Thought {
    /// Whitespace that may turn out to end the thinking.
    gap: String,
    /// All from a call's tag on. If the model never closes its thinking, that was a call.
    possible_call: Option<String>,
}

pub(super) struct Reply {
    plan: Arc<ReplyPlan>,
    phase: Phase,
    /// Whether whitespace here is only the gap after a tag.
    follows_tag: bool,
    parser: Option<CallParser>,
    calls: usize,
    /// The text so far, if it is to be checked.
    text: String,
    /// Whether it has said all that is wanted, though the model would go on.
    is_complete: bool,
    /// The tags count too.
    pub reasoning_tokens: usize,
}

impl Reply {
    pub fn new(plan: &Arc<ReplyPlan>) -> Self {
        Self {
            phase: match plan.thinking {
                Thinking::Off => Phase::Answering,
                Thinking::Possible => Phase::MayThink(String::new()),
                Thinking::Open => Phase::Thinking(Thought::default()),
            },
            follows_tag: plan.thinking == Thinking::Open && !plan.is_begun,
            parser: plan.calls.clone().map(CallParser::new),
            calls: 0,
            text: String::new(),
            is_complete: false,
            reasoning_tokens: 0,
            plan: Arc::clone(plan),
        }
    }

    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    pub fn push(&mut self, token: TokenId, stream: &mut TextStream, deltas: &mut Vec<Delta>) -> Result<(), Problem> {
        let is_tag = |index: usize| self.plan.think_tags.filter(|tags| tags.tokens[index] == token);
        match (&self.phase, is_tag(0), is_tag(1)) {
            (Phase::MayThink(_), Some(_), _) => self.phase = Phase::Thinking(Thought::default()),
            (Phase::Thinking(_), _, Some(ThinkTags { texts: [_, close], .. })) => {
                self.take_text(stream.flush(), false, stream, deltas)?;
                let unsent = self.end_thinking().possible_call.unwrap_or_default();
                Delta::Reasoning(unsent.trim_end().to_owned()).append_to(deltas);
                // A caller who stops at the tag wants the thinking alone.
                self.is_complete = stream.stops_at(close);
            }
            _ => {
                let is_call_tag = self.plan.call_tokens.contains(&token);
                self.reasoning_tokens += usize::from(matches!(self.phase, Phase::Thinking(_)));
                return self.take_text(stream.decode(token, is_call_tag), is_call_tag, stream, deltas);
            }
        }
        self.reasoning_tokens += 1;
        self.follows_tag = true;
        Ok(())
    }

    fn take_text(
        &mut self,
        text: String,
        is_call_tag: bool,
        stream: &mut TextStream,
        deltas: &mut Vec<Delta>,
    ) -> Result<(), Problem> {
        let text = if self.follows_tag { text.trim_start() } else { &text };
        self.follows_tag &= text.is_empty();
        match &mut self.phase {
            Phase::MayThink(gap) if text.trim().is_empty() => gap.push_str(text),
            Phase::MayThink(gap) => {
                let text = take(gap) + text;
                self.phase = Phase::Answering;
                self.answer(&text, false, stream, deltas)?;
            }
            Phase::Thinking(Thought { gap, possible_call }) if is_call_tag || possible_call.is_some() => {
                possible_call.get_or_insert_with(|| take(gap)).push_str(text);
            }
            Phase::Thinking(Thought { gap, .. }) => {
                let words = text.trim_end();
                if !words.is_empty() {
                    Delta::Reasoning(take(gap) + words).append_to(deltas);
                }
                gap.push_str(&text[words.len()..]);
            }
            Phase::Answering => self.answer(text, false, stream, deltas)?,
        }
        Ok(())
    }

    fn end_thinking(&mut self) -> Thought {
        match std::mem::replace(&mut self.phase, Phase::Answering) {
            Phase::Thinking(thought) => thought,
            _ => Thought::default(),
        }
    }

    /// Takes text that follows the thinking.
    fn answer(
        &mut self,
        text: &str,
        is_last: bool,
        stream: &mut TextStream,
        deltas: &mut Vec<Delta>,
    ) -> Result<(), Problem> {
        let text = stream.cut(text, is_last);
        let mut parsed = Vec::new();
        match &mut self.parser {
            Some(parser) => parser.push(&text, is_last || stream.stopped(), &mut parsed),
            None => Delta::Text(text).append_to(&mut parsed),
        }
        for delta in parsed {
            match &delta {
                Delta::CallStart { .. } if self.plan.one_call && self.calls > 0 => {
                    self.is_complete = true;
                    break;
                }
                Delta::Call(call) => {
                    self.calls += 1;
                    if let Some((_, index)) = self.plan.strict_tools.iter().find(|(name, _)| *name == call.name) {
                        self.plan.check(Some(*index), &call.arguments)?;
                    }
                }
                Delta::Text(text) if self.plan.has_schema => self.text.push_str(text),
                _ => {}
            }
            delta.append_to(deltas);
        }
        Ok(())
    }

    /// Releases what was held back. `is_cut` says that the model did not end its turn.
    pub fn flush(&mut self, is_cut: bool, stream: &mut TextStream, deltas: &mut Vec<Delta>) -> Result<(), Problem> {
        self.take_text(stream.flush(), false, stream, deltas)?;
        let mut rest = if let Phase::MayThink(gap) = &mut self.phase { take(gap) } else { String::new() };
        match self.end_thinking() {
            Thought { possible_call: Some(text), .. } if !is_cut && self.has_call(&text) => rest = text,
            Thought { gap, possible_call } => Delta::Reasoning(possible_call.unwrap_or(gap)).append_to(deltas),
        }
        self.answer(&rest, true, stream, deltas)
    }

    fn has_call(&self, text: &str) -> bool {
        let mut deltas = Vec::new();
        if let Some(mut parser) = self.parser.clone() {
            parser.push(text, true, &mut deltas);
        }
        deltas.iter().any(|delta| matches!(delta, Delta::Call(_)))
    }

    /// How the answer ended, given how its text did.
    pub fn finish(&self, finish: Finish) -> Result<Finish, Problem> {
        let is_whole_json = || serde_json::from_str::<serde::de::IgnoredAny>(&self.text).is_ok();
        match finish {
            Finish::Length => Ok(finish),
            _ if self.calls > 0 => Ok(Finish::ToolCalls),
            // Under a grammar, only a stop string or token ends an answer early.
            _ if self.plan.must_call => Ok(Finish::Length),
            _ if !self.plan.has_schema => Ok(finish),
            _ if !is_whole_json() => Ok(Finish::Length),
            _ => self.plan.check(None, &self.text).map(|()| finish),
        }
    }
}
