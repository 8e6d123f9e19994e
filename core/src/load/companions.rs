//! What may be loaded beside a model: LoRA adapters, and a drafter.

use super::drafter::DraftPlan;
use super::found::Found;
use super::{LoadPlan, Weights, no_weights};
use crate::checkpoint::Source;
use crate::models::{Adapter, AdapterTables, Blueprint, Checkpoint, Shard};
use crate::{Error, Result};

/// The folders to load beside a model's.
#[derive(Default)]
pub struct Companions<'a> {
    /// PEFT's folders with their names, in the order of their [`crate::graph::AdapterId`]s.
    pub adapters: Vec<(String, &'a dyn Source)>,
    /// Only the first rank loads it.
    pub drafter: Option<DraftSource<'a>>,
}

/// Where a drafter's weights are.
#[derive(Clone, Copy)]
pub enum DraftSource<'a> {
    /// In another model's folder. The caller has checked that it has the same tokenizer.
    Model(&'a dyn Source, &'a Checkpoint),
    /// In the model's own, as an MTP head.
    Mtp,
}

impl<'a> LoadPlan<'a> {
    /// [`Self::of_rank`], with `companions` checked against the model. A folder with no weights is an error.
    pub async fn with_companions(
        source: &'a dyn Source,
        checkpoint: &'a Checkpoint,
        weights: Weights,
        shard: &Shard,
        companions: Companions<'a>,
    ) -> Result<Self> {
        let found = Found::new(source, checkpoint, weights).await?.ok_or_else(|| no_weights(source))?;
        let config = &found.saved.config;
        if companions.drafter.is_some() && !config.has_head {
            return Err(Error::file(
                source.name(),
                "is an embedding model, and needs no drafts; leave out --draft-model",
            ));
        }
        let mut blueprint = match companions.drafter {
            Some(DraftSource::Mtp) => Blueprint::tapping_hidden_states(config, config.own_context(), shard),
            _ => Blueprint::of_rank(config, config.own_context(), shard),
        };
        let mut names = Vec::new();
        let mut adapters = Vec::new();
        for (name, folder) in companions.adapters {
            if names.contains(&name) {
                return Err(Error::Request(format!("two adapters are called `{name}`; give each its own name")));
            }
            names.push(name);
            adapters.push(Adapter::open(folder, config).await?);
        }
        let adapter_tables = AdapterTables::attach(&mut blueprint, &adapters);
        let model = found.model(blueprint).await?;
        let drafter = match companions.drafter.filter(|_| shard.rank == 0) {
            Some(DraftSource::Model(source, checkpoint)) => {
                Some(DraftPlan::of_model(source, checkpoint, weights, config.vocabulary).await?)
            }
            Some(DraftSource::Mtp) => Some(DraftPlan::of_mtp_head(&found, &model.blueprint.graph).await?),
            None => None,
        };
        Ok(Self { adapters: names, adapter_tables, drafter: drafter.map(Box::new), ..model })
    }
}
