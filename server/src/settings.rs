//! What the caller decides about a server.

use std::time::Duration;

use halfbyte_core::backend::StepTimeout;

use crate::log::Log;

/// How to serve.
pub struct Settings {
    /// The model's id in the API.
    pub name: String,
    /// More ids that requests may give for it.
    pub aliases: Vec<String>,
    /// Bearer tokens. With none, no request needs one.
    pub api_keys: Vec<String>,
    /// The origins whose pages may call the API. `*` is any.
    pub origins: Vec<String>,
    /// Whether those pages may send cookies.
    pub allows_credentials: bool,
    /// The hosts that images may be fetched from.
    pub media_hosts: Vec<String>,
    /// Whether chat completions stream the arguments of calls, unless a request says otherwise.
    pub streams_tool_calls: bool,
    /// The most tokens in an answer, whatever its request asks.
    pub max_tokens: Option<usize>,
    /// The most tiles to cut an image into, unless its request says.
    pub max_tiles: Option<usize>,
    /// The room for the stored responses of all keys together.
    pub stored_bytes: usize,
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
    pub log: Log,
}

impl Settings {
    /// No keys, no limits beyond the model's own, and a log that goes nowhere.
    pub fn new(name: String) -> Self {
        Self {
            name,
            aliases: Vec::new(),
            api_keys: Vec::new(),
            origins: Vec::new(),
            allows_credentials: false,
            media_hosts: Vec::new(),
            streams_tool_calls: false,
            max_tokens: None,
            max_tiles: None,
            stored_bytes: 256 << 20,
            max_sequences: 4096,
            client_timeout: Duration::from_secs(30),
            step_timeout: StepTimeout::DEFAULT,
            drain_timeout: Duration::from_secs(25),
            logs_routine: false,
            log: |_| {},
        }
    }

    /// Every id of the model.
    pub fn names(&self) -> impl Iterator<Item = &String> {
        [&self.name].into_iter().chain(&self.aliases)
    }
}
