//! What a model's template can do with tools, roles and thinking. Its text proves nothing, so sample chats are rendered.

use serde_json::{Map, Value, json};

use super::calls::{Offer, SYNTAXES, Syntax};
use super::thinking::{EFFORT_VARIABLE, Effort};
use crate::text::{Chat, ChatTemplate, Tokenizer};

const QUESTION: &str = "Go, halfbyte.";
const OFFERED: &str = "halfbyte_offered";
const CALLED: &str = "halfbyte_called";
const RESULT: &str = "Done, halfbyte.";

/// The names of the tool-call syntaxes.
pub fn call_syntax_names() -> Vec<&'static str> {
    let mut names = Vec::from_iter(SYNTAXES.iter().map(|syntax| syntax.names[0]));
    names.dedup();
    names
}

/// What a template leaves undone, `history` does for it.
#[derive(Clone, Copy, Default)]
pub(super) struct Dialect {
    /// `None` if the model's own calls cannot be read.
    pub syntax: Option<&'static Syntax>,
    pub shows_tools: bool,
    /// How many calls of one message the template can write: none, one, or any number.
    pub max_calls: usize,
    pub writes_results: bool,
    /// Whether a system message may come after the first message.
    pub writes_late_system: bool,
}

impl Dialect {
    /// `wanted` is the name of a syntax, which narrows the choice to those that have it.
    pub fn probe(template: &ChatTemplate, tokenizer: &Tokenizer, wanted: Option<&str>) -> Self {
        let parameters = json!({ "type": "object", "properties": {} });
        let function = json!({ "name": OFFERED, "description": "A tool.", "parameters": parameters });
        let tools = [json!({ "type": "function", "function": function })];
        let render = |turns: &[Value]| render(template, turns, Some(&tools), None).unwrap_or_default();
        let call = json!({ "id": "012345678", "type": "function", "function": { "name": CALLED, "arguments": {} } });
        let calling = |count| json!({ "role": "assistant", "content": "", "tool_calls": vec![&call; count] });
        let result = json!({ "role": "tool", "content": RESULT, "tool_call_id": call["id"], "name": CALLED });

        let sample = Sample { asked: render(&[]), called: render(&[calling(1)]) };
        let max_calls = match sample.called.contains(CALLED) {
            false => 0,
            true if render(&[calling(2)]).matches(CALLED).count() < 2 => 1,
            true => usize::MAX,
        };
        // Some templates take every role but the user's for the assistant's.
        let said_by = |role: &str| render(&[json!({ "role": role, "content": RESULT })]);
        let late_system = said_by("system");
        let candidates = SYNTAXES.iter().filter(|syntax| wanted.is_none_or(|name| syntax.names.contains(&name)));
        let mut dialect = Self {
            syntax: None,
            shows_tools: sample.asked.contains(OFFERED),
            max_calls,
            writes_results: render(&[calling(1), result]).contains(RESULT),
            writes_late_system: late_system.contains(RESULT) && late_system != said_by("assistant"),
        };
        let ranked = candidates.filter_map(|syntax| {
            let has_tokens =
                !syntax.telltales.is_empty() && syntax.telltales.iter().all(|tag| tokenizer.token_id(tag).is_some());
            let evidence = dialect.evidence(syntax, &sample, has_tokens).or(wanted.map(|_| Evidence::Wanted))?;
            // Granite and Phi start their calls alike.
            Some(((evidence, !has_tokens), syntax))
        });
        dialect.syntax = ranked.min_by_key(|(rank, _)| *rank).map(|(_, syntax)| syntax);
        dialect
    }

    fn evidence(&self, syntax: &Syntax, sample: &Sample, has_tokens: bool) -> Option<Evidence> {
        let start = syntax.start_of_call(CALLED);
        let squeezed = |text: &str| text.replace(char::is_whitespace, "");
        let after_question = |text: &str| squeezed(text.rsplit(QUESTION).next().unwrap_or_default());
        if syntax.is_bare() {
            let whole_turn = after_question(&sample.asked) + &squeezed(&start);
            (self.shows_tools && after_question(&sample.called).starts_with(&whole_turn))
                .then_some(Evidence::WrittenBare)
        } else if sample.called.contains(&start) {
            Some(Evidence::Written)
        } else if squeezed(&sample.called).contains(&squeezed(&start)) {
            Some(Evidence::WrittenWithOtherSpaces)
        } else if has_tokens && (self.shows_tools || syntax.offer != Offer::Note) {
            Some(Evidence::Tokens)
        } else {
            let is_described = self.shows_tools && self.max_calls == 0 && sample.asked.contains(syntax.openers[0]);
            is_described.then_some(Evidence::Described)
        }
    }
}

/// A chat with tools on offer, before and after the assistant's call.
struct Sample {
    asked: String,
    called: String,
}

/// Why a syntax is thought to be the model's, from the strongest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Evidence {
    Written,
    WrittenWithOtherSpaces,
    Tokens,
    /// The template writes no calls, but tells the model of the opener.
    Described,
    WrittenBare,
    Wanted,
}

/// The levels of effort that a template does not refuse.
pub(super) fn probe_efforts(template: &ChatTemplate) -> Vec<Effort> {
    let is_taken = |effort: &Effort| {
        let variables = Map::from_iter([(EFFORT_VARIABLE.into(), json!(effort))]);
        render(template, &[], None, Some(&variables)).is_some()
    };
    Effort::ALL.into_iter().filter(is_taken).collect()
}

/// The sample question, and then `turns`.
fn render(
    template: &ChatTemplate,
    turns: &[Value],
    tools: Option<&[Value]>,
    variables: Option<&Map<String, Value>>,
) -> Option<String> {
    let messages = [&[json!({ "role": "user", "content": QUESTION })], turns].concat();
    template.render(&Chat { messages: &messages, tools, variables, now: Default::default() }).ok()
}
