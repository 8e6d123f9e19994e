//! How each family of models writes its tool calls.

use serde_json::{Map, Value};

/// The tags of [`Body::Xml`].
pub mod xml {
    pub const FUNCTION: &str = "<function=";
    pub const FUNCTION_END: &str = "</function>";
    pub const PARAMETER: &str = "<parameter=";
    pub const PARAMETER_END: &str = "</parameter>";
}

/// One call, without what surrounds it. The parser reads every kind in any syntax, since models mix them up.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Body {
    /// `{"name": "f", KEY: {…}}`, with this key.
    Json(&'static str),
    /// The name, this separator, and the arguments.
    Named(&'static str),
    /// A tag for the function, and in it one for each argument, whose strings are bare.
    Xml,
}

/// How a model is shown its tools, if its template leaves them out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Offer {
    /// The family has no way, so the first message gets a note in words.
    Note,
    /// Between these tags, at the end of the system message.
    InSystem([&'static str; 2]),
    /// In a message of this role, after the system's.
    Turn(&'static str),
}

#[derive(Debug, PartialEq)]
pub struct Syntax {
    /// Ours, and then vLLM's and lmdeploy's. Generations of one family share theirs.
    pub names: &'static [&'static str],
    /// What the family writes before, between and after its calls.
    pub frame: [&'static str; 3],
    pub body: Body,
    /// Whether it was trained on several calls in one answer.
    pub is_parallel: bool,
    /// What may start calls.
    pub openers: &'static [&'static str],
    /// Whether an answer that starts with JSON may be calls, with no opener.
    pub may_be_bare: bool,
    /// What may end them.
    pub closers: &'static [&'static str],
    /// The parts of all these that may be single tokens.
    pub tags: &'static [&'static str],
    /// Tokens that give the family away, where its templates write no calls.
    pub telltales: &'static [&'static str],
    pub offer: Offer,
    /// The role of a result, if the template writes no calls and the family has its own.
    pub result_role: Option<&'static str>,
    /// The one length of call ids that its templates take.
    pub id_length: Option<usize>,
}

/// For a model with no syntax of its own, whose calls only a grammar can bring about.
pub const PLAIN_JSON: Syntax = Syntax {
    names: &["json"],
    frame: ["", "\n", ""],
    body: Body::Json("arguments"),
    is_parallel: false,
    openers: &[],
    may_be_bare: true,
    closers: &[],
    tags: &[],
    telltales: &[],
    offer: Offer::Note,
    result_role: None,
    id_length: None,
};

const TAGGED: Syntax = Syntax { is_parallel: true, may_be_bare: false, ..PLAIN_JSON };

const HERMES: Syntax = Syntax {
    names: &["hermes", "qwen", "qwen2d5", "qwen3", "granite4"],
    frame: ["<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"],
    openers: &["<tool_call>"],
    closers: &["</tool_call>"],
    tags: &["<tool_call>", "</tool_call>"],
    ..TAGGED
};

const MISTRAL: Syntax = Syntax {
    names: &["mistral"],
    frame: ["[TOOL_CALLS][", ", ", "]"],
    openers: &["[TOOL_CALLS]"],
    tags: &["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
    id_length: Some(9),
    ..TAGGED
};

/// Where two fit a model, the first wins.
pub static SYNTAXES: [Syntax; 10] = [
    HERMES,
    Syntax {
        names: &["qwen3_xml", "qwen3_coder", "qwen3coder"],
        body: Body::Xml,
        // Qwen3-Coder often leaves out the outer tag.
        openers: &["<tool_call>", xml::FUNCTION],
        ..HERMES
    },
    MISTRAL,
    Syntax { frame: ["[TOOL_CALLS] [", ", ", "]"], ..MISTRAL },
    Syntax { frame: ["[TOOL_CALLS]", "[TOOL_CALLS]", ""], body: Body::Named("[ARGS]"), ..MISTRAL },
    Syntax {
        names: &["internlm", "internlm2"],
        frame: ["<|action_start|><|plugin|>\n", "<|action_end|><|action_start|><|plugin|>\n", "<|action_end|>"],
        body: Body::Json("parameters"),
        is_parallel: false,
        openers: &["<|action_start|>", "<|plugin|>"],
        closers: &["<|action_end|>"],
        tags: &["<|action_start|>", "<|plugin|>", "<|action_end|>"],
        telltales: &["<|action_start|>", "<|plugin|>"],
        offer: Offer::Turn("system name=<|plugin|>"),
        result_role: Some("environment name=<|plugin|>"),
        ..TAGGED
    },
    Syntax {
        names: &["phi4_mini_json"],
        frame: ["<|tool_call|>[", ", ", "]<|/tool_call|>"],
        openers: &["<|tool_call|>", "functools"],
        may_be_bare: true,
        closers: &["<|/tool_call|>"],
        tags: &["<|tool_call|>", "<|/tool_call|>"],
        telltales: &["<|tool|>", "<|/tool_call|>"],
        offer: Offer::InSystem(["<|tool|>", "<|/tool|>"]),
        ..TAGGED
    },
    Syntax {
        names: &["granite"],
        frame: ["<|tool_call|>[", ", ", "]"],
        // Granite 3.1 spells the second in ordinary tokens.
        openers: &["<|tool_call|>", "<tool_call>"],
        closers: &["</tool_call>"],
        tags: &["<|tool_call|>"],
        telltales: &["<|tool_call|>"],
        ..TAGGED
    },
    Syntax {
        names: &["llama3_json", "llama3", "llama4_json"],
        frame: ["", "; ", ""],
        body: Body::Json("parameters"),
        openers: &["<|python_tag|>"],
        tags: &["<|python_tag|>"],
        ..PLAIN_JSON
    },
    PLAIN_JSON,
];

impl Syntax {
    /// Whether its calls have nothing before them.
    pub fn is_bare(&self) -> bool {
        self.frame[0].is_empty()
    }

    /// What it writes from its first tag to a call's arguments.
    pub fn start_of_call(&self, name: &str) -> String {
        let head = match self.body {
            Body::Json(key) => format!("{{\"name\": {}, \"{key}\": ", Value::from(name)),
            Body::Named(_) => name.to_owned(),
            Body::Xml => format!("{}{name}>", xml::FUNCTION),
        };
        [self.frame[0], &head].concat()
    }

    /// Calls as the model would have written them.
    pub fn write<'a>(&self, calls: impl IntoIterator<Item = (&'a str, Map<String, Value>)>) -> String {
        let [before, between, after] = self.frame;
        let bodies = calls.into_iter().map(|(name, arguments)| match self.body {
            Body::Json(key) => format!("{{\"name\": {}, \"{key}\": {}}}", Value::from(name), spaced(&arguments.into())),
            Body::Named(separator) => format!("{name}{separator}{}", spaced(&arguments.into())),
            Body::Xml => {
                let parameters = String::from_iter(arguments.iter().map(|(key, value)| {
                    let value = value.as_str().map_or_else(|| spaced(value), str::to_owned);
                    format!("{}{key}>\n{value}\n{}\n", xml::PARAMETER, xml::PARAMETER_END)
                }));
                format!("{}{name}>\n{parameters}{}", xml::FUNCTION, xml::FUNCTION_END)
            }
        });
        [before, &Vec::from_iter(bodies).join(between), after].concat()
    }
}

/// JSON with Python's spaces, which is what models were trained on.
pub fn spaced(value: &Value) -> String {
    match value {
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(spaced)).join(", ")),
        Value::Object(members) => {
            let members = members.iter().map(|(key, value)| format!("{}: {}", Value::from(&key[..]), spaced(value)));
            format!("{{{}}}", Vec::from_iter(members).join(", "))
        }
        _ => value.to_string(),
    }
}
