//! The tensors that a layer is saved as, and which outputs of the engine's fused weights each one holds.

use std::collections::BTreeMap;
use std::ops::Range;

use halfbyte_core::Result;
use halfbyte_core::checkpoint::{Recipe, Tensor};
use halfbyte_core::models::Blueprint;
use halfbyte_core::weights::WeightId;
use safetensors::Dtype;

use super::shard::Entry;
use crate::job::Job;
use crate::settings::context;

/// A tensor under its dense name. It is one of the source's, or one expert's part of a stack.
pub struct SavedTensor<'a> {
    pub name: String,
    /// The source's tensor that it comes from.
    pub origin: &'a Tensor,
    /// Its first row there.
    pub first_row: usize,
    pub outputs: usize,
    /// 1 for a vector.
    pub inputs: usize,
    pub is_quantized: bool,
    /// What the engine adds to a vector's numbers as they load.
    pub offset: f32,
    runs: Vec<Run>,
}

/// Some of a tensor's outputs, and where they are in a fused weight.
struct Run {
    outputs: Range<usize>,
    weight: WeightId,
    first_fused: usize,
}

impl<'a> SavedTensor<'a> {
    /// In the order of their names.
    pub fn of_layer(job: &'a Job, layer: usize) -> Result<Vec<Self>> {
        let [stored, saved] =
            [job.config(), &job.saved_config].map(|config| Blueprint::layer(config, context(config), layer).recipes);
        let mut tensors = BTreeMap::new();
        for (weight, (stored, saved)) in (0..).map(WeightId).zip(stored.iter().zip(&saved)) {
            let stored_parts = first_outputs(stored);
            for (part, first_fused) in saved.parts.iter().zip(first_outputs(saved)) {
                let holder = stored_parts.partition_point(|&first| first <= first_fused) - 1;
                let stored_row = stored.parts[holder].outputs.start + first_fused - stored_parts[holder];
                let tensor = Self {
                    name: part.name.clone(),
                    origin: job.tensors.get(&stored.parts[holder].name)?,
                    first_row: stored_row - part.outputs.start,
                    outputs: part.stored_outputs,
                    inputs: saved.stored_inputs,
                    is_quantized: !saved.stays_dense,
                    offset: saved.affine.map_or(0.0, |affine| affine.offset),
                    runs: Vec::new(),
                };
                let run = Run { outputs: part.outputs.clone(), weight, first_fused };
                tensors.entry(&part.name).or_insert(tensor).runs.push(run);
            }
        }
        Ok(tensors.into_values().collect())
    }

    /// The name of the module that it is the weight of.
    pub fn module(&self) -> &str {
        self.name.strip_suffix(".weight").unwrap_or(&self.name)
    }

    /// What compressed-tensors saves beside a packed matrix.
    pub fn shape_entry(&self) -> Entry<'a> {
        let shape = [self.outputs as i64, self.inputs as i64];
        Entry::new(format!("{}_shape", self.name), Dtype::I64, &[2], move |file| file.write(&shape))
    }

    /// For each of its outputs, a fused weight and that one's output.
    pub fn fused_outputs(&self) -> Vec<(WeightId, usize)> {
        let mut fused = vec![(WeightId(0), 0); self.outputs];
        for Run { outputs, weight, first_fused } in &self.runs {
            fused[outputs.clone()].iter_mut().zip(*first_fused..).for_each(|(own, output)| *own = (*weight, output));
        }
        fused
    }
}

/// The fused output at which each part starts.
fn first_outputs(recipe: &Recipe) -> Vec<usize> {
    recipe.parts.iter().scan(0, |next, part| Some(std::mem::replace(next, *next + part.outputs.len()))).collect()
}
