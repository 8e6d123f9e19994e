//! What holds for the requests of `serve` and `batch` that do not say.

use std::fs::File;
use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use clap::Args;
use halfbyte::GenerateOptions;
use halfbyte::internal::expand_home;
use halfbyte_core::image::MAX_TILES;
use halfbyte_core::sampling::SamplingParams;
use serde::Deserialize;

use super::json::{Object, merged, object};
use super::{SamplingFlags, Usage, count};
use crate::input;

#[derive(Args)]
#[command(next_help_heading = "Defaults for requests")]
pub struct DefaultFlags {
    #[command(flatten)]
    pub sampling: SamplingFlags,
    /// The most tokens in an answer, whatever its request asks
    #[arg(long, value_name = "N", value_parser = count(u32::MAX.into()))]
    max_tokens: Option<usize>,
    /// InternVL's way to bound an image, in tiles where --max-pixels counts pixels
    #[arg(long, value_name = "N", value_parser = count(MAX_TILES as u64), hide = true)]
    pub max_dynamic_patch: Option<usize>,
    /// Variables for the chat template, such as '{"enable_thinking": false}'
    #[arg(long, value_name = "JSON", value_parser = object)]
    default_chat_template_kwargs: Vec<Object>,
    /// Where sampling starts from: auto (the model), vllm, lmdeploy, or a folder with a generation_config.json
    #[arg(long, value_name = "SOURCE", default_value = "auto", hide = true)]
    generation_config: String,
    /// vLLM's spelling of the sampling flags and --max-tokens
    #[arg(long, value_name = "JSON", value_parser = object, hide = true)]
    override_generation_config: Vec<Object>,
}

/// Those flags, checked.
pub struct Defaults {
    /// What stands in for the model's own sampling.
    start: Option<SamplingParams>,
    /// Each overrules those before it.
    layers: Vec<GenerateOptions>,
    pub max_tokens: Option<usize>,
    pub template_variables: Object,
}

impl DefaultFlags {
    pub fn read(&self) -> Result<Defaults> {
        let template_variables = merged(&self.default_chat_template_kwargs);
        let mut defaults = Defaults { start: None, layers: Vec::new(), max_tokens: None, template_variables };
        let unchanged = SamplingParams { temperature: 1.0, top_k: 0, ..SamplingParams::default() };
        match self.generation_config.as_str() {
            "auto" => {}
            "vllm" => defaults.start = Some(unchanged),
            "lmdeploy" => defaults.start = Some(SamplingParams { temperature: 0.8, top_k: 50, ..unchanged }),
            folder => {
                let path = expand_home(Path::new(folder)).join("generation_config.json");
                let name = path.display().to_string();
                let file =
                    File::open(&path).with_context(|| format!("{name}: cannot be read for --generation-config"))?;
                let settings = object(&input::read_text(&name, file)?).map_err(anyhow::Error::msg);
                defaults.start = Some(unchanged);
                settings.and_then(|settings| defaults.add(settings)).context(name)?;
            }
        }
        let overridden = defaults.add(merged(&self.override_generation_config));
        let left = overridden.map_err(|cause| Usage(format!("--override-generation-config: {cause}")))?;
        if let Some(name) = left.keys().next() {
            bail!(Usage(format!(
                "--override-generation-config: `{name}` is not supported; it takes sampling and `max_new_tokens`"
            )));
        }
        defaults.layers.push(self.sampling.options()?);
        defaults.max_tokens = self.max_tokens.or(defaults.max_tokens);
        Ok(defaults)
    }
}

/// A `generation_config.json`, or vLLM's overrides of one.
#[derive(Deserialize)]
struct GenerationConfig {
    #[serde(flatten)]
    sampling: SamplingFlags,
    do_sample: Option<bool>,
    max_new_tokens: Option<NonZeroUsize>,
    #[serde(flatten)]
    others: Object,
}

impl Defaults {
    /// Returns the settings that it does not know.
    fn add(&mut self, mut settings: Object) -> Result<Object> {
        // vLLM turns top-k off with -1.
        settings.entry("top_k").and_modify(|count| {
            if *count == -1 {
                *count = 0.into();
            }
        });
        let config: GenerationConfig = serde_json::from_value(settings.into())?;
        let mut options = config.sampling.options().map_err(|cause| anyhow!("{cause}"))?;
        options.do_sample = config.do_sample;
        self.layers.push(options);
        self.max_tokens = config.max_new_tokens.map(usize::from).or(self.max_tokens);
        Ok(config.others)
    }

    pub fn sampling(&self, models_own: SamplingParams) -> SamplingParams {
        self.layers.iter().fold(self.start.unwrap_or(models_own), |below, layer| layer.sampling(below))
    }
}
