//! `halfbyte serve`: OpenAI's and Anthropic's APIs, under the flag names of lmdeploy.

use std::net::TcpListener;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use halfbyte::internal::Workload;
use halfbyte_server::{Server, Settings};

use crate::console::{self, Style};
use crate::flags::{ServingFlags, Usage, count};
use crate::foreign::{ForServe, ForeignFlags};

#[derive(clap::Args)]
#[command(mut_arg("seed", |seed| seed.hide(true)))]
pub struct Serve {
    /// The address to listen on; 0.0.0.0 is every interface
    #[arg(
        long,
        visible_alias = "server-name",
        alias = "server_name",
        value_name = "ADDRESS",
        default_value = "127.0.0.1"
    )]
    host: String,
    /// 0 picks a free one
    #[arg(long, visible_alias = "server-port", alias = "server_port", default_value = "23333")]
    port: u16,
    /// Bearer tokens, one of which every API request must send
    #[arg(long, value_name = "KEY", num_args = 1.., value_delimiter = ' ', env = "HALFBYTE_API_KEYS", hide_env_values = true)]
    api_keys: Option<Vec<String>>,
    /// Origins whose pages may call the API, or '*' [default: none]
    #[arg(long, value_name = "ORIGIN", num_args = 1.., value_parser = origin)]
    allow_origins: Vec<String>,
    /// Let those pages send cookies, for a proxy in front that wants them
    #[arg(long, hide = true)]
    allow_credentials: bool,
    /// Sequences that run or wait; more get a 429
    #[arg(long, value_name = "N", default_value = "4096", value_parser = count(65_536))]
    max_concurrent_requests: usize,
    /// In chat completions, stream a call's arguments as they are written
    #[arg(long)]
    stream_tool_calls: bool,
    /// Above info, only failed requests are logged
    #[arg(long, value_name = "LEVEL", default_value = "info", ignore_case = true,
        value_parser = ["debug", "info", "warn", "warning", "error", "critical"])]
    log_level: String,
    /// json writes each line of the log as an object
    #[arg(long, value_name = "FORMAT", default_value = "text", value_parser = ["text", "json"], ignore_case = true)]
    log_format: String,
    /// Seconds that a client may take over its headers, body or linked images, or go without reading
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    client_timeout: Duration,
    /// Seconds after which a step counts as hung, and the server exits
    #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = seconds)]
    step_timeout: Duration,
    /// Seconds that requests get to finish after SIGTERM
    #[arg(long, value_name = "SECONDS", default_value = "25", value_parser = seconds)]
    drain_timeout: Duration,
    #[command(flatten)]
    serving: ServingFlags,
    #[command(flatten)]
    foreign: ForeignFlags<ForServe>,
}

impl Serve {
    pub fn execute(self) -> Result<()> {
        halfbyte_server::limit_arenas();
        if self.log_format.eq_ignore_ascii_case("json") {
            console::set_style(Style::Json);
        }
        self.foreign.check()?;
        if self.serving.defaults.sampling.seed.is_some() {
            console::notice("--seed changes nothing: each request has its own `seed`, or gets a new one");
        }
        let api_keys = self.api_keys()?;
        let (settings, defaults) = self.serving.settings()?;
        // The port is bound first, so that one in use is not found out after a long load.
        let listener = TcpListener::bind((self.host.trim_matches(['[', ']']), self.port))
            .with_context(|| format!("cannot listen on {}:{}; change --host or --port", self.host, self.port))?;
        if api_keys.is_empty() && !listener.local_addr()?.ip().is_loopback() {
            console::notice("anyone who can reach this port can use the model; --api-keys prevents that");
        }
        let settings = Settings {
            api_keys,
            origins: self.allow_origins,
            allows_credentials: self.allow_credentials,
            streams_tool_calls: self.stream_tool_calls,
            max_sequences: self.max_concurrent_requests,
            client_timeout: self.client_timeout,
            step_timeout: self.step_timeout,
            drain_timeout: self.drain_timeout,
            logs_routine: ["debug", "info"].iter().any(|level| self.log_level.eq_ignore_ascii_case(level)),
            ..settings
        };
        let server = Server::listen(listener, settings)?;
        let workload = Workload { step_timeout: Some(self.step_timeout), ..Workload::default() };
        Ok(server.serve(self.serving.load(defaults, workload)?)?)
    }

    fn api_keys(&self) -> Result<Vec<String>> {
        let keys =
            Vec::from_iter(self.api_keys.iter().flatten().flat_map(|keys| keys.split_whitespace()).map(String::from));
        // An unset shell variable must not open the server to all.
        let problem = "--api-keys or HALFBYTE_API_KEYS is empty; give a key, or leave both out";
        ensure!(self.api_keys.is_none() || !keys.is_empty(), Usage(problem.into()));
        if keys.is_empty() && std::env::var_os("VLLM_API_KEY").is_some() {
            console::notice("VLLM_API_KEY is not read, so no request needs a key; set HALFBYTE_API_KEYS");
        }
        Ok(keys)
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=1e6).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("it must be from 0.001 to 1000000")
}

fn origin(text: &str) -> Result<String, &'static str> {
    let origin = text.trim_end_matches('/');
    let is_origin = origin == "*" || origin.split_once("://").is_some_and(|(_, host)| !host.contains('/'));
    is_origin.then(|| origin.into()).ok_or("it must be like https://example.com, or *")
}
