//! A model that answers many requests at once, for `serve` and `batch`.

use anyhow::{Result, bail};
use clap::Args;
use halfbyte::Model;
use halfbyte::internal::{Feature, Folder, Workload};
use halfbyte_core::chat::{Prompter, call_syntax_names};
use halfbyte_core::load::CacheSize;
use halfbyte_server::Settings;

use super::defaults::{DefaultFlags, Defaults};
use super::{ModelFlags, count};
use crate::console;

/// The tokens in one of lmdeploy's cache blocks.
const BLOCK_TOKENS: usize = 64;

#[derive(Args)]
pub struct ServingFlags {
    /// The model's id in the API [default: MODEL as typed]
    #[arg(long, value_name = "ID")]
    model_name: Option<String>,
    /// vLLM's spelling of --model-name, which takes several
    #[arg(long, value_name = "ID", num_args = 1.., hide = true, conflicts_with = "model_name")]
    served_model_name: Vec<String>,
    /// Hosts that images may be fetched from, each NAME or NAME:PORT [default: none]
    #[arg(long, value_name = "HOST", num_args = 1..)]
    allowed_media_domains: Vec<String>,
    /// Below 1, the KV cache's share of the memory that the weights leave; else its size in blocks of 64 tokens
    #[arg(long, value_name = "SIZE", default_value = "0.8", value_parser = cache_size)]
    cache_max_entry_count: CacheSize,
    /// vLLM's way to size the cache: the share of the free memory for it and the weights together
    #[arg(long, value_name = "SHARE", value_parser = utilization, hide = true, conflicts_with = "cache_max_entry_count")]
    gpu_memory_utilization: Option<CacheSize>,
    /// Sequences in a step [default: by device]
    #[arg(long, value_name = "N", value_parser = count(1024))]
    max_batch_size: Option<usize>,
    /// Tokens in a step [default: by device]
    #[arg(long, value_name = "N", value_parser = count(65_536))]
    max_prefill_token_num: Option<usize>,
    /// The syntax of the model's tool calls, such as hermes [default: as its template shows]
    #[arg(long, value_name = "NAME")]
    tool_call_parser: Option<String>,
    #[command(flatten)]
    pub defaults: DefaultFlags,
    #[command(flatten)]
    pub model: ModelFlags,
}

impl ServingFlags {
    /// Checks the flags, and gives the settings that they decide.
    pub fn settings(&self) -> Result<(Settings, Defaults)> {
        self.model.check()?;
        if !self.allowed_media_domains.is_empty() && !Feature::Hub.is_built_in() {
            bail!("--allowed-media-domains cannot be used: {}", Feature::Hub.missing());
        }
        let defaults = self.defaults.read()?;
        let mut names = self.model_name.iter().chain(&self.served_model_name).cloned();
        let name = names.next().unwrap_or_else(|| self.model.load.model.display().to_string());
        let settings = Settings {
            aliases: names.collect(),
            media_hosts: self.allowed_media_domains.clone(),
            max_tokens: defaults.max_tokens,
            max_tiles: self.defaults.max_dynamic_patch,
            log: console::server_log,
            ..Settings::new(name)
        };
        Ok((settings, defaults))
    }

    /// Loads the model, and says how it runs. The flags decide what `workload` leaves open.
    pub fn load(&self, defaults: Defaults, workload: Workload) -> Result<Model> {
        self.load_folder(self.model.folder()?, defaults, workload)
    }

    /// [`Self::load`], from what [`ModelFlags::folder`] gave.
    pub fn load_folder(&self, mut folder: Folder, defaults: Defaults, workload: Workload) -> Result<Model> {
        let cache = self.gpu_memory_utilization.unwrap_or(self.cache_max_entry_count);
        let workload = Workload {
            shared_cache: Some(cache),
            rows: self.max_prefill_token_num,
            output_rows: self.max_batch_size,
            ..workload
        };
        let sampling = &mut folder.checkpoint.generation.sampling;
        *sampling = defaults.sampling(*sampling);
        let mut model = self.model.load(&folder, workload)?;
        model.prompter_mut().set_default_variables(defaults.template_variables);

        describe_limits(&model, cache);
        if model.summary().check_generates().is_ok() {
            self.choose_call_syntax(model.prompter_mut());
        }
        let can_tile = model.prompter().pictures().is_ok_and(|pictures| pictures.tiling.can_tile());
        if self.defaults.max_dynamic_patch.is_some() && !can_tile {
            console::notice("--max-dynamic-patch changes nothing: the model does not cut images into tiles");
        }
        Ok(model)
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
}

fn describe_limits(model: &Model, cache: CacheSize) {
    let limits = &model.summary().limits;
    let bound = match cache {
        CacheSize::Percent(percent) => {
            format!("at most {percent:.0}% of the memory that the weights leave (--cache-max-entry-count)")
        }
        CacheSize::PercentWithWeights(percent) => {
            format!("with the weights at most {percent:.0}% of the free memory (--gpu-memory-utilization)")
        }
        CacheSize::Tokens(_) => "as asked (--cache-max-entry-count)".into(),
    };
    console::log(format_args!("cache:   {} tokens, {bound}", limits.kv_tokens()));
    console::log(format_args!("batch:   {} sequences and {} tokens a step", limits.output_rows, limits.rows));
}

fn cache_size(text: &str) -> Result<CacheSize, &'static str> {
    match (text.parse::<u32>(), text.parse::<f64>()) {
        (Ok(blocks @ 1..), _) => Ok(CacheSize::Tokens(blocks as usize * BLOCK_TOKENS)),
        (_, Ok(share)) if share > 0.0 && share < 1.0 => Ok(CacheSize::Percent(100.0 * share)),
        _ => Err("it must be a share between 0 and 1, or a whole number of blocks"),
    }
}

fn utilization(text: &str) -> Result<CacheSize, &'static str> {
    let share = text.parse::<f64>().ok().filter(|&share| share > 0.0 && share <= 1.0);
    share.map(|share| CacheSize::PercentWithWeights(100.0 * share)).ok_or("it must be above 0, and at most 1")
}
