//! How tokens are drawn.

use anyhow::Result;
use clap::Args;
use halfbyte::GenerateOptions;
use halfbyte_core::sampling::SamplingParams;

use super::Usage;

#[derive(Args, serde::Deserialize)]
pub struct SamplingFlags {
    /// 0 always takes the best token [default, as for the next four: the model's generation_config.json]
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Keep this many of the best tokens; 0 keeps all
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Keep the fewest best tokens whose probabilities reach this sum
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f32>,
    /// Drop tokens less than this share as likely as the best
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    min_p: Option<f32>,
    /// Divide the logits of tokens in the prompt or the answer; 1 is off
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    repetition_penalty: Option<f32>,
    /// Subtract once from the logits of tokens in the answer
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// Subtract for each time that a token is in the answer
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,
    /// The same seed gives the same answer [default: a new one]
    #[arg(long, value_name = "N")]
    #[serde(skip)]
    pub seed: Option<u64>,
}

impl SamplingFlags {
    pub fn options(&self) -> Result<GenerateOptions> {
        let mut options = GenerateOptions::default();
        options.temperature = self.temperature;
        options.top_k = self.top_k;
        options.top_p = self.top_p;
        options.min_p = self.min_p;
        options.repetition_penalty = self.repetition_penalty;
        options.presence_penalty = self.presence_penalty;
        options.frequency_penalty = self.frequency_penalty;
        options.seed = self.seed;
        options.sampling(SamplingParams::default()).check().map_err(Usage)?;
        Ok(options)
    }
}
