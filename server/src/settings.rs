//! What the caller decides about a server.

use std::time::Duration;

/// How to serve.
pub struct Settings {
    /// The model's id in the API.
    pub name: String,
    /// Bearer tokens. With none, no request needs one.
    pub api_keys: Vec<String>,
    /// The origins whose pages may call the API. `*` is any.
    pub origins: Vec<String>,
    /// The hosts that images may be fetched from.
    pub media_hosts: Vec<String>,
    /// Whether chat completions stream the arguments of calls, unless a request says otherwise.
    pub streams_tool_calls: bool,
    /// The most sequences that run or wait.
    pub max_sequences: usize,
    /// How long a client may take over its headers, its body or its linked images, or go without reading.
    pub client_timeout: Duration,
    /// How long a step may take before the engine counts as hung.
    pub step_timeout: Duration,
    /// How long requests get to finish after SIGTERM.
    pub drain_timeout: Duration,
    /// Whether requests that go well are logged too.
    pub logs_routine: bool,
    /// Takes each line of the log.
    pub log: fn(&str),
}
