//! A folder whose tensors' headers have been read, and the plans that are made of it.

use super::{LoadPlan, Weights};
use crate::Result;
use crate::checkpoint::{QuantizationConfig, Recipe, Source, Tensors, WeightPlan};
use crate::kv::KvFormat;
use crate::models::{AdapterTables, Blueprint, Checkpoint, Comparison, Config, Saved};

pub(super) struct Found<'a> {
    pub source: &'a dyn Source,
    declared: Option<&'a QuantizationConfig>,
    /// `None` for made-up weights.
    pub tensors: Option<Tensors>,
    pub saved: Saved,
}

impl<'a> Found<'a> {
    /// `None` if stored weights are wanted and the folder has none.
    pub async fn new(source: &'a dyn Source, checkpoint: &'a Checkpoint, weights: Weights) -> Result<Option<Self>> {
        let (tensors, saved) = match weights {
            Weights::Random => (None, Saved { config: checkpoint.config.clone(), notices: Vec::new() }),
            Weights::Stored => match checkpoint.tensors(source, Comparison::Samples).await? {
                Some((tensors, saved)) => (Some(tensors), saved),
                None => return Ok(None),
            },
        };
        Ok(Some(Self { source, declared: checkpoint.declared.as_ref(), tensors, saved }))
    }

    /// The plan for a blueprint of the folder's model, with notices of all that was found.
    pub async fn model(&self, blueprint: Blueprint) -> Result<LoadPlan<'a>> {
        let mut model = self.part(self.saved.config.clone(), blueprint).await?;
        model.notices.clone_from(&self.saved.notices);
        if let (Some(method), None) = (self.declared.and_then(QuantizationConfig::method), model.plan.method()) {
            model.notices.push(format!("the settings say {method}, but every tensor is dense; loading them as dense"));
        }
        if let Err(reason) = &model.config.embedding {
            model.notices.push(format!("the model generates text, but gives no embeddings: {reason}"));
        }
        Ok(model)
    }

    /// The plan for a blueprint of any of its tensors.
    pub async fn part(&self, config: Config, mut blueprint: Blueprint) -> Result<LoadPlan<'a>> {
        let mut plan = self.weights(&blueprint.recipes).await?;
        let constants = self.weights(blueprint.tower.as_ref().map_or(&[], |tower| &tower.constants)).await?;
        plan.adapt(&mut blueprint.graph);
        if let Some(tower) = &mut blueprint.tower {
            plan.adapt(&mut tower.graph);
        }
        Ok(LoadPlan {
            source: self.source,
            config,
            blueprint,
            plan,
            constants,
            adapters: Vec::new(),
            adapter_tables: AdapterTables::default(),
            drafter: None,
            kv_format: KvFormat::F16,
            notices: Vec::new(),
        })
    }

    async fn weights(&self, recipes: &[Recipe]) -> Result<WeightPlan> {
        match &self.tensors {
            Some(tensors) => WeightPlan::new(recipes, self.declared, tensors, self.source).await,
            None => WeightPlan::random(recipes, self.declared, self.saved.config.float),
        }
    }
}
