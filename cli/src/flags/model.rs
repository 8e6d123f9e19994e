//! A model that is to answer: where it comes from, and what the user changes in its settings.

use anyhow::{Context, Result, ensure};
use clap::Args;
use halfbyte::Model;
use halfbyte::internal::{Folder, Workload, check_built_in};
use halfbyte_core::models::Checkpoint;

use super::json::{Object, merged, object};
use super::speculation::SpeculationFlags;
use super::{HubFlags, LoadFlags, Usage};
use crate::{chat_template, console};

#[derive(Args)]
pub struct ModelFlags {
    #[command(flatten)]
    pub load: LoadFlags,
    #[command(flatten)]
    hub: HubFlags,
    #[command(flatten)]
    speculation: SpeculationFlags,
    /// Jinja or lmdeploy's JSON, to use in place of the model's chat template
    #[arg(long, value_name = "FILE")]
    chat_template: Option<String>,
    /// JSON to merge into config.json, such as a rope_scaling
    #[arg(long, value_name = "JSON", value_parser = object, hide = true)]
    hf_overrides: Vec<Object>,
    /// Stretch the context by dynamic NTK with this factor; 0 is off
    #[arg(long, value_name = "X", default_value = "0", hide = true)]
    rope_scaling_factor: f64,
    /// Launch CUDA kernels one by one, without CUDA graphs
    #[arg(long, hide = true)]
    eager_mode: bool,
}

impl ModelFlags {
    /// Refuses what is wrong with any model, so it can come before anything slow.
    pub fn check(&self) -> Result<()> {
        let factor = self.rope_scaling_factor;
        ensure!(
            factor == 0.0 || (1.0..=1024.0).contains(&factor),
            Usage("--rope-scaling-factor must be 0, or from 1 to 1024".into())
        );
        Ok(check_built_in(&self.load.options()?)?)
    }

    /// Finds or downloads the model, and changes its settings as asked.
    pub fn folder(&self) -> Result<Folder> {
        self.check()?;
        self.speculation.show_notices();
        let template = self.chat_template.as_deref().map(chat_template::Choice::read).transpose()?;
        let mut folder = self.hub.open(self.load.model.clone())?;
        if !self.hf_overrides.is_empty() {
            override_config(&mut folder, &merged(&self.hf_overrides))?;
        }
        if self.rope_scaling_factor > 0.0 {
            for attention in folder.checkpoint.config.attentions_mut() {
                attention.rope.scale_dynamically(self.rope_scaling_factor);
            }
        }
        if let Some(template) = template {
            template.apply(&mut folder)?;
        }
        Ok(folder)
    }

    /// Loads the weights, and says how they run.
    pub fn load(&self, folder: &Folder, workload: Workload) -> Result<Model> {
        let mut options = self.load.options()?;
        options.eager = self.eager_mode;
        options.drafter = options.drafter.or(self.speculation.drafter().unwrap_or_default());
        let options = self.hub.download_drafter(&options)?;
        let model = Model::from_folder(folder, &options, workload, console::reporter())?;
        if self.eager_mode && model.backend() != "cuda" {
            console::notice("--eager-mode changes nothing: only CUDA records graphs");
        }
        console::describe(model.summary());
        Ok(model)
    }
}

fn override_config(folder: &mut Folder, overrides: &Object) -> Result<()> {
    let overridden = pollster::block_on(Checkpoint::open_overridden(folder.source(), overrides));
    let mut overridden = overridden.context("with --hf-overrides")?;
    overridden.config.embedding = folder.checkpoint.config.embedding.clone();
    // A config holds trait objects, which have no `==`.
    if format!("{overridden:?}") == format!("{:?}", folder.checkpoint) {
        console::notice("--hf-overrides changes nothing: those settings are the model's own, or are not read there");
    }
    folder.checkpoint = overridden;
    Ok(())
}
