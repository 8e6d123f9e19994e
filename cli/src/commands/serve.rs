//! `halfbyte serve`: OpenAI's API, under the flag names of lmdeploy.

use std::fs::File;
use std::net::TcpListener;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use halfbyte::Model;
use halfbyte::internal::{Feature, Folder, Workload, check_built_in};
use halfbyte_core::chat::{Prompter, call_syntax_names};
use halfbyte_core::checkpoint::Document;
use halfbyte_core::load::CacheSize;
use halfbyte_server::Settings;

use crate::flags::{HubFlags, LoadFlags, Usage, count};
use crate::foreign::{ForServe, ForeignFlags};
use crate::{console, input};

/// The tokens in one of lmdeploy's cache blocks.
const BLOCK_TOKENS: usize = 64;

#[derive(clap::Args)]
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
    /// The model's id in the API [default: MODEL as typed]
    #[arg(long, value_name = "ID")]
    model_name: Option<String>,
    /// Bearer tokens, one of which every API request must send
    #[arg(long, value_name = "KEY", num_args = 1.., value_delimiter = ' ', env = "HALFBYTE_API_KEYS", hide_env_values = true)]
    api_keys: Option<Vec<String>>,
    /// Origins whose pages may call the API, or '*' [default: none]
    #[arg(long, value_name = "ORIGIN", num_args = 1.., value_parser = origin)]
    allow_origins: Vec<String>,
    /// Hosts that images may be fetched from, each NAME or NAME:PORT [default: none]
    #[arg(long, value_name = "HOST", num_args = 1..)]
    allowed_media_domains: Vec<String>,
    /// Below 1, the KV cache's share of the memory that the weights leave; else its size in blocks of 64 tokens
    #[arg(long, value_name = "SIZE", default_value = "0.8", value_parser = cache_size)]
    cache_max_entry_count: CacheSize,
    /// Sequences in a step [default: by device]
    #[arg(long, value_name = "N", value_parser = count(1024))]
    max_batch_size: Option<usize>,
    /// Tokens in a step [default: by device]
    #[arg(long, value_name = "N", value_parser = count(65_536))]
    max_prefill_token_num: Option<usize>,
    /// Sequences that run or wait; more get a 429
    #[arg(long, value_name = "N", default_value = "4096", value_parser = count(65_536))]
    max_concurrent_requests: usize,
    /// Launch CUDA kernels one by one, without CUDA graphs
    #[arg(long)]
    eager_mode: bool,
    /// A Jinja file to use in place of the model's chat template
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// The syntax of the model's tool calls, such as hermes [default: as its template shows]
    #[arg(long, value_name = "NAME")]
    tool_call_parser: Option<String>,
    /// In chat completions, stream a call's arguments as they are written
    #[arg(long)]
    stream_tool_calls: bool,
    #[command(flatten)]
    hub: HubFlags,
    /// Stretch the context by dynamic NTK with this factor; 0 is off
    #[arg(long, value_name = "X", default_value = "0")]
    rope_scaling_factor: f64,
    /// Above info, only failed requests are logged
    #[arg(long, value_name = "LEVEL", default_value = "info", ignore_case = true,
        value_parser = ["debug", "info", "warn", "warning", "error", "critical"])]
    log_level: String,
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
    load: LoadFlags,
    #[command(flatten)]
    foreign: ForeignFlags<ForServe>,
}

impl Serve {
    pub fn execute(self) -> Result<()> {
        halfbyte_server::limit_arenas();
        self.foreign.check()?;
        let mut options = self.load.options()?;
        options.eager = self.eager_mode;
        let api_keys = self.api_keys()?;
        check_built_in(&options)?;
        if !self.allowed_media_domains.is_empty() && !Feature::Hub.is_built_in() {
            bail!("--allowed-media-domains cannot be used: {}", Feature::Hub.missing());
        }
        // The port is bound first, so that one in use is not found out after a long load.
        let listener = TcpListener::bind((self.host.trim_matches(['[', ']']), self.port))
            .with_context(|| format!("cannot listen on {}:{}; change --host or --port", self.host, self.port))?;
        let workload = Workload {
            shared_cache: Some(self.cache_max_entry_count),
            rows: self.max_prefill_token_num,
            output_rows: self.max_batch_size,
            step_timeout: Some(self.step_timeout),
            ..Workload::default()
        };
        let mut model = Model::from_folder(&self.folder()?, &options, workload, console::reporter())?;

        if self.eager_mode && model.backend() != "cuda" {
            console::notice("--eager-mode changes nothing: only CUDA records graphs");
        }
        self.describe(&model);
        if model.summary().check_generates().is_ok() {
            self.choose_call_syntax(model.prompter_mut());
        }
        if api_keys.is_empty() && !listener.local_addr()?.ip().is_loopback() {
            console::notice("anyone who can reach this port can use the model; --api-keys prevents that");
        }
        let logs_routine = ["debug", "info"].iter().any(|level| self.log_level.eq_ignore_ascii_case(level));
        let settings = Settings {
            name: self.model_name.unwrap_or_else(|| self.load.model.display().to_string()),
            api_keys,
            origins: self.allow_origins,
            media_hosts: self.allowed_media_domains,
            streams_tool_calls: self.stream_tool_calls,
            max_sequences: self.max_concurrent_requests,
            client_timeout: self.client_timeout,
            step_timeout: self.step_timeout,
            drain_timeout: self.drain_timeout,
            logs_routine,
            log: |line| console::log(line),
        };
        Ok(halfbyte_server::serve(listener, model, settings)?)
    }

    fn api_keys(&self) -> Result<Vec<String>> {
        let keys =
            Vec::from_iter(self.api_keys.iter().flatten().flat_map(|keys| keys.split_whitespace()).map(String::from));
        // An unset shell variable must not open the server to all.
        let problem = "--api-keys or HALFBYTE_API_KEYS is empty; give a key, or leave both out";
        ensure!(self.api_keys.is_none() || !keys.is_empty(), Usage(problem.into()));
        Ok(keys)
    }

    fn folder(&self) -> Result<Folder> {
        let factor = self.rope_scaling_factor;
        ensure!(
            factor == 0.0 || (1.0..=1024.0).contains(&factor),
            Usage("--rope-scaling-factor must be 0, or from 1 to 1024".into())
        );
        let chat_template = self.chat_template.as_ref().map(|path| {
            let name = path.display().to_string();
            let file = File::open(path).with_context(|| format!("{name}: --chat-template must be a Jinja file"))?;
            let text = input::read_text(&name, file)?;
            ensure!(text.contains("messages"), "{name}: does not use `messages`; --chat-template must be a Jinja file");
            Ok(Document::new(name, text.into_bytes())?)
        });
        let chat_template = chat_template.transpose()?;

        let mut folder = self.hub.open(self.load.model.clone())?;
        folder.chat_template = chat_template;
        if factor > 0.0 {
            for attention in folder.checkpoint.config.attentions_mut() {
                attention.rope.scale_dynamically(factor);
            }
        }
        Ok(folder)
    }

    fn choose_call_syntax(&self, prompter: &mut Prompter) {
        let is_overruled = self.tool_call_parser.as_ref().is_some_and(|name| prompter.use_call_syntax(name));
        if let Some(name) = self.tool_call_parser.as_ref().filter(|_| !is_overruled) {
            let known = call_syntax_names().join(", ");
            console::notice(format_args!("--tool-call-parser {name} changes nothing: it is none of {known}"));
        }
        let source = if is_overruled { "as asked" } else { "as the template and tokens show" };
        match prompter.call_syntax() {
            Some(syntax) => console::log(format_args!("tools:   {syntax}, {source} (--tool-call-parser)")),
            None if prompter.can_chat() => console::log(
                "tools:   only forced calls: the template shows no syntax that we read (--tool-call-parser)",
            ),
            None => {}
        }
    }

    fn describe(&self, model: &Model) {
        let limits = &model.summary().limits;
        console::describe(model.summary());
        let bound = match self.cache_max_entry_count {
            CacheSize::Percent(percent) => format!("at most {percent:.0}% of the memory that the weights leave"),
            CacheSize::Tokens(_) => "as asked".into(),
        };
        console::log(format_args!("cache:   {} tokens, {bound} (--cache-max-entry-count)", limits.kv_tokens()));
        console::log(format_args!("batch:   {} sequences and {} tokens a step", limits.output_rows, limits.rows));
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=1e6).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("it must be from 0.001 to 1000000")
}

fn cache_size(text: &str) -> Result<CacheSize, &'static str> {
    match (text.parse::<u32>(), text.parse::<f64>()) {
        (Ok(blocks @ 1..), _) => Ok(CacheSize::Tokens(blocks as usize * BLOCK_TOKENS)),
        (_, Ok(share)) if share > 0.0 && share < 1.0 => Ok(CacheSize::Percent(100.0 * share)),
        _ => Err("it must be a share between 0 and 1, or a whole number of blocks"),
    }
}

fn origin(text: &str) -> Result<String, &'static str> {
    let origin = text.trim_end_matches('/');
    let is_origin = origin == "*" || origin.split_once("://").is_some_and(|(_, host)| !host.contains('/'));
    is_origin.then(|| origin.into()).ok_or("it must be like https://example.com, or *")
}
