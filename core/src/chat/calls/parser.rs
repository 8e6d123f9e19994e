//! Splits an answer into text and tool calls, as it arrives. What sets out as a call and fails to be one is text.

use std::hash::{BuildHasher, RandomState};
use std::mem::take;
use std::sync::Arc;

use serde_json::Value;

use super::cursor::{Cursor, Halt, Read};
use super::json::JsonScanner;
use super::parameter::{Parameter, Types};
use super::syntax::{Body, Syntax, xml};
use crate::chat::delta::Delta;
use crate::chat::tools::{MAX_NAME_BYTES, Tool, ToolCall};

const NAME_KEYS: [&str; 2] = ["name", "function"];
const ARGUMENTS_KEYS: [&str; 4] = ["arguments", "parameters", "args", "input"];
/// Keys of a call that say nothing which we need.
const IDLE_KEYS: [&str; 2] = ["id", "type"];
/// How far the parser looks for the end of a name or a key.
const MAX_HEAD_BYTES: usize = 2 * MAX_NAME_BYTES;

/// Which calls an answer may have.
pub struct CallRules {
    pub syntax: &'static Syntax,
    pub tools: Vec<Tool>,
    /// Whether a call of any other name is text. If not, the client gets to tell the model that there is no such tool.
    pub is_restricted: bool,
}

#[derive(Clone)]
enum State {
    /// Before the first word, where calls may be bare.
    Start,
    Text,
    /// After an opener.
    Opened,
    /// In a JSON call, before a key or the closing brace.
    Key,
    /// In a JSON call, after this key.
    Colon(String),
    /// In a JSON call, in the value of this key, of which so much is read.
    Value(String, JsonScanner, String),
    /// In the arguments of a call that has been announced, and whether a JSON call is around them.
    Arguments(JsonScanner, bool),
    /// In an XML call, before its name.
    Function,
    /// In an XML call, before a parameter or the closing tag.
    Parameters,
    Parameter(Parameter),
    /// After a call.
    Between,
}

/// What a JSON call has said so far.
#[derive(Clone, Default)]
struct Members {
    name: Option<String>,
    arguments: Option<String>,
    has_unknown_key: bool,
    is_delivered: bool,
}

#[derive(Clone)]
pub struct CallParser {
    rules: Arc<CallRules>,
    state: State,
    /// What has been read and is not accounted for: whitespace that may precede a call, or all of an unfinished call.
    held: String,
    unread: String,
    /// Whether an opener vouches for what is being read. If none does, only an offered tool's name makes it a call.
    is_vouched: bool,
    members: Members,
    /// The call that has been announced.
    call: Option<ToolCall>,
}

impl CallParser {
    pub fn new(rules: Arc<CallRules>) -> Self {
        Self {
            state: if rules.syntax.may_be_bare { State::Start } else { State::Text },
            rules,
            held: String::new(),
            unread: String::new(),
            is_vouched: false,
            members: Members::default(),
            call: None,
        }
    }

    /// Takes more text. `is_last` says that none follows.
    pub fn push(&mut self, text: &str, is_last: bool, deltas: &mut Vec<Delta>) {
        let unread = take(&mut self.unread) + text;
        let mut cursor = Cursor { rest: &unread, is_last };
        loop {
            let before = cursor.rest;
            let outcome = self.step(&mut cursor, deltas);
            self.held.push_str(&before[..before.len() - cursor.rest.len()]);
            match outcome {
                Ok(Outcome::Undecided) => {}
                Ok(Outcome::Text) => Delta::Text(take(&mut self.held)).append_to(deltas),
                Ok(Outcome::Spent) => self.held.clear(),
                Err(Halt::NeedsMore) => break,
                Err(Halt::Malformed) => {
                    deltas.extend(self.call.take().map(|_| Delta::CallBroken));
                    Delta::Text(take(&mut self.held)).append_to(deltas);
                    self.state = State::Text;
                    if cursor.is_over() {
                        break;
                    }
                }
            }
        }
        self.unread = cursor.rest.to_owned();
    }

    /// A step that halts has moved the cursor only over what need not be read again.
    fn step(&mut self, cursor: &mut Cursor, deltas: &mut Vec<Delta>) -> Read<Outcome> {
        let syntax = self.rules.syntax;
        if !matches!(self.state, State::Text | State::Value(..) | State::Arguments(..) | State::Parameter(_)) {
            cursor.skip_whitespace();
        }
        let mut json = String::new();
        match &mut self.state {
            State::Start => self.state = if cursor.is_at(&["{", "["])? { State::Opened } else { State::Text },
            State::Text | State::Between if cursor.is_at(syntax.openers)? => {
                let follows_call = matches!(self.state, State::Between);
                self.state = State::Opened;
                self.is_vouched = true;
                return Ok(if follows_call { Outcome::Spent } else { Outcome::Undecided });
            }
            State::Text if cursor.next()?.is_whitespace() => {}
            State::Text => return Ok(Outcome::Text),
            State::Opened => self.open(cursor, deltas)?,
            State::Key => return self.key(cursor, deltas),
            State::Colon(key) => {
                let key = key.clone();
                self.start_value(key, cursor.peek()?, deltas);
            }
            State::Value(key, scanner, value) => {
                scanner.read(cursor, value)?;
                let key = take(key);
                let value = take(value);
                self.note_member(&key, value)?;
                self.state = State::Key;
            }
            State::Arguments(scanner, is_enclosed) => {
                let next = if *is_enclosed { State::Key } else { State::Between };
                let outcome = scanner.read(cursor, &mut json);
                self.add_arguments(json, deltas);
                outcome?;
                return Ok(self.deliver(next, deltas));
            }
            State::Function => {
                let name = cursor.until('>', MAX_HEAD_BYTES)?.trim();
                cursor.next()?;
                self.check_name(name)?;
                self.announce(name, deltas);
                self.state = State::Parameters;
            }
            State::Parameters => return self.parameters(cursor, deltas),
            State::Parameter(parameter) => {
                let outcome = parameter.read(cursor, syntax.closers, &mut json);
                self.add_arguments(json, deltas);
                outcome?;
                self.state = State::Parameters;
            }
            State::Between => return self.between(cursor),
        }
        Ok(Outcome::Undecided)
    }

    fn open(&mut self, cursor: &mut Cursor, deltas: &mut Vec<Delta>) -> Read<()> {
        let syntax = self.rules.syntax;
        let mut ahead = *cursor;
        if ahead.eat(&[xml::FUNCTION])? {
            self.state = State::Function;
        } else if ahead.eat(syntax.openers)? {
            self.is_vouched = true;
        } else if ahead.eat(&["{"])? {
            self.members = Members::default();
            self.state = State::Key;
        } else if !ahead.eat(&["["])? {
            // Between the name and the arguments, Mistral has tags in brackets.
            let head = ahead.until('{', if self.is_vouched { MAX_HEAD_BYTES } else { 0 })?;
            let name = head.split('[').next().unwrap_or_default().trim();
            self.is_vouched &= matches!(syntax.body, Body::Named(_)) && !name.contains(char::is_whitespace);
            self.check_name(name)?;
            self.announce(name, deltas);
            self.state = State::Arguments(JsonScanner::default(), false);
        }
        *cursor = ahead;
        Ok(())
    }

    fn key(&mut self, cursor: &mut Cursor, deltas: &mut Vec<Delta>) -> Read<Outcome> {
        if cursor.eat(&[","])? {
            return Ok(Outcome::Undecided);
        }
        if cursor.is_at(&["\"", "'"])? {
            let key = cursor.until(':', MAX_HEAD_BYTES)?.trim_end().trim_matches(['"', '\'']);
            cursor.next()?;
            let is_known = [&NAME_KEYS[..], &ARGUMENTS_KEYS, &IDLE_KEYS].iter().any(|keys| keys.contains(&key));
            self.members.has_unknown_key |= !is_known;
            self.state = State::Colon(key.to_owned());
            // An answer in plain JSON is let go at once.
            return if is_known || self.is_vouched { Ok(Outcome::Undecided) } else { Err(Halt::Malformed) };
        }
        // A call whose arguments are whole can do without its last brace.
        let is_closed = cursor.eat(&["}"])?;
        if self.members.is_delivered {
            self.state = State::Between;
            return Ok(Outcome::Spent);
        }
        let Members { name, arguments, has_unknown_key, .. } = take(&mut self.members);
        let name = name.filter(|_| is_closed).ok_or(Halt::Malformed)?;
        let arguments = match arguments.as_deref() {
            // The unknown keys may be the arguments, which must not be lost in silence.
            None | Some("null") => (!has_unknown_key).then(|| "{}".to_owned()),
            // Models sometimes copy OpenAI, and write the object as a string.
            Some(json) => JsonScanner::mend(&serde_json::from_str(json).unwrap_or_else(|_| json.to_owned())),
        };
        let arguments = arguments.filter(|json| json.starts_with('{')).ok_or(Halt::Malformed)?;
        self.announce(&name, deltas);
        self.add_arguments(arguments, deltas);
        Ok(self.deliver(State::Between, deltas))
    }

    /// Arguments that follow their name are passed on as they are written.
    fn start_value(&mut self, key: String, first: char, deltas: &mut Vec<Delta>) {
        let are_arguments = first == '{' && ARGUMENTS_KEYS.contains(&key.as_str()) && !self.members.is_delivered;
        self.state = match self.members.name.take_if(|_| are_arguments) {
            Some(name) => {
                self.announce(&name, deltas);
                State::Arguments(JsonScanner::default(), true)
            }
            None => State::Value(key, JsonScanner::default(), String::new()),
        };
    }

    fn note_member(&mut self, key: &str, json: String) -> Read<()> {
        if NAME_KEYS.contains(&key) {
            let name: String = serde_json::from_str(&json).map_err(|_| Halt::Malformed)?;
            self.check_name(&name)?;
            self.members.name = Some(name);
        } else if ARGUMENTS_KEYS.contains(&key) {
            self.members.arguments = Some(json);
        }
        Ok(())
    }

    fn parameters(&mut self, cursor: &mut Cursor, deltas: &mut Vec<Delta>) -> Read<Outcome> {
        let call = self.call.as_ref().ok_or(Halt::Malformed)?;
        let is_first = call.arguments.is_empty();
        if cursor.eat(&[xml::FUNCTION_END])? || cursor.is_at(self.rules.syntax.closers)? {
            self.add_arguments(if is_first { "{}" } else { "}" }.into(), deltas);
            return Ok(self.deliver(State::Between, deltas));
        }
        let mut ahead = *cursor;
        if !ahead.eat(&[xml::PARAMETER])? {
            return Err(Halt::Malformed);
        }
        let key = ahead.until('>', MAX_HEAD_BYTES)?.trim();
        ahead.eat(&[">\n", ">"])?;
        *cursor = ahead;
        let tool = self.rules.tools.iter().find(|tool| tool.name == call.name);
        let types = tool.map(|tool| Types::of(&tool.parameters.keywords, key)).unwrap_or_default();
        self.add_arguments(format!("{}{}: ", if is_first { "{" } else { ", " }, Value::from(key)), deltas);
        self.state = State::Parameter(Parameter::new(types));
        Ok(Outcome::Undecided)
    }

    fn between(&mut self, cursor: &mut Cursor) -> Read<Outcome> {
        if cursor.eat(self.rules.syntax.closers)? {
            self.is_vouched = false;
        } else if cursor.is_at(&["{", xml::FUNCTION])? {
            self.state = State::Opened;
        } else if !cursor.eat(&[",", ";", "]", "}"])? {
            self.state = State::Text;
        }
        Ok(Outcome::Spent)
    }

    fn check_name(&self, name: &str) -> Read<()> {
        let is_offered = self.rules.tools.iter().any(|tool| tool.name == name);
        let may_be_made_up = self.is_vouched && !self.rules.is_restricted && !name.is_empty();
        if is_offered || may_be_made_up { Ok(()) } else { Err(Halt::Malformed) }
    }

    fn announce(&mut self, name: &str, deltas: &mut Vec<Delta>) {
        // Each `RandomState` has new keys.
        let id = format!("call_{:016x}", RandomState::new().hash_one(()));
        deltas.push(Delta::CallStart { id: id.clone(), name: name.to_owned() });
        self.call = Some(ToolCall::new(id, name, ""));
    }

    fn add_arguments(&mut self, json: String, deltas: &mut Vec<Delta>) {
        if let Some(call) = &mut self.call {
            call.arguments.push_str(&json);
            Delta::CallArguments(json).append_to(deltas);
        }
    }

    fn deliver(&mut self, next: State, deltas: &mut Vec<Delta>) -> Outcome {
        deltas.extend(self.call.take().map(Delta::Call));
        self.members.is_delivered = true;
        self.state = next;
        Outcome::Spent
    }
}

/// What a step has shown the held text to be.
enum Outcome {
    Undecided,
    Text,
    /// Part of a call that was delivered, or of what surrounds it.
    Spent,
}
