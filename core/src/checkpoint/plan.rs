//! Matches a model's recipes to a folder's tensors, then streams the weights to a backend.

use std::ops::Range;

use super::packed::Packed;
use super::reading::{Reading, Stored, cover};
use super::{Checkpoint, Declared, Method, Part, Recipe, Source, Tensor, Tensors};
use crate::backend::Backend;
use crate::weights::{Bits, Float, Format, Grouping, Role, Slab, WeightId, WeightSpec};
use crate::{Error, Result};

/// Every weight of a model, found and checked but not yet read.
#[derive(Debug, Default)]
pub struct Plan {
    weights: Vec<(WeightSpec, Vec<Reading>)>,
    method: Option<Method>,
    /// Fused weights that are widened to dense because their parts are stored differently.
    widened: usize,
}

impl Plan {
    /// Finds each recipe's tensors. Whether a layer is quantized is read from them; the settings only confirm it.
    pub fn new(recipes: &[Recipe], declared: Option<&Declared>, tensors: &Tensors) -> Result<Self> {
        let mut method = None;
        let plan = Self::build(recipes, |recipe, part| {
            let stored = find(recipe, part, tensors)?;
            if let Stored::Packed(layer) = &stored {
                declared.map_or(Ok(()), |declared| declared.confirm(layer, recipe.stored_inputs))?;
                method = Some(layer.method);
            }
            Ok(stored)
        })?;
        Ok(Self { method, ..plan })
    }

    /// Makes up weights of the shapes and formats that the settings describe, for benchmarks.
    pub fn random(recipes: &[Recipe], checkpoint: &Checkpoint) -> Result<Self> {
        let (mut method, mut seed) = (None, 0);
        let plan = Self::build(recipes, |recipe, Part { name, .. }| {
            let declared = checkpoint.declared.as_ref().filter(|declared| {
                recipe.role.is_projection() && !declared.dense_modules.iter().any(|module| name.contains(module))
            });
            seed += 1;
            let Some(declared) = declared else {
                return Ok(Stored::Random(Format::Dense(checkpoint.config.float), seed));
            };
            let (inputs, group) = (recipe.stored_inputs, declared.group.unwrap_or(recipe.stored_inputs));
            if !inputs.is_multiple_of(group) {
                let problem = format!("groups of {group} do not divide the {inputs} inputs of `{name}`");
                return Err(Error::file("config.json", problem));
            }
            method = Some(declared.method);
            Ok(Stored::Random(Format::Quantized(Grouping { bits: declared.bits, group }), seed))
        })?;
        Ok(Self { method, ..plan })
    }

    fn build(recipes: &[Recipe], mut find: impl FnMut(&Recipe, &Part) -> Result<Stored>) -> Result<Self> {
        let mut plan = Self::default();
        for recipe in recipes {
            let (mut readings, mut outputs) = (Vec::new(), 0);
            for parts in recipe.parts.chunk_by(|one, next| one.name == next.name) {
                let (stored, stored_outputs) = (find(recipe, &parts[0])?, parts[0].stored_outputs);
                let first = outputs;
                let runs = Vec::from_iter(parts.iter().map(|part| {
                    outputs += part.outputs.len();
                    (part.outputs.clone(), outputs - part.outputs.len())
                }));
                // Parts with nothing between them are read together.
                let is_solid = cover(parts.iter().map(|part| &part.outputs)).len() == outputs - first;
                readings.extend(runs.chunks(if is_solid { runs.len() } else { 1 }).map(|runs| Reading {
                    stored: stored.clone(),
                    stored_outputs,
                    runs: runs.to_vec(),
                    inputs: recipe.inputs.clone(),
                }));
            }
            let format = match &Vec::from_iter(readings.iter().map(Reading::format))[..] {
                [first, rest @ ..] if rest.iter().all(|format| format == first) => *first,
                _ => {
                    plan.widened += usize::from(recipe.role.is_projection());
                    Format::Dense(Float::F32)
                }
            };
            plan.weights
                .push((WeightSpec { role: recipe.role, format, outputs, inputs: recipe.inputs.len() }, readings));
        }
        Ok(plan)
    }

    /// Rounds every dense projection to `bits` as it loads. Embeddings and the head keep their precision.
    pub fn round_to(&mut self, bits: Bits) -> Result<()> {
        if let Some(method) = self.method {
            return Err(Error::Request(format!("the model is already {method}; load it without --quantize")));
        }
        // Plain int4 loses too much in groups of 128. int8 is chosen for accuracy, and most of its error comes from
        // rounding activations, whose blocks follow the groups.
        let groups: &[usize] = if bits == Bits::Four { &[64, 32, 16, 8] } else { &[32, 16, 8] };
        for (spec, _) in self.weights.iter_mut().filter(|(spec, _)| spec.role.is_projection()) {
            let group = groups.iter().copied().find(|&group| spec.inputs.is_multiple_of(group));
            spec.format = Format::Quantized(Grouping { bits, group: group.unwrap_or(spec.inputs) });
        }
        self.widened = 0;
        Ok(())
    }

    /// How the quantized layers are stored, if there are any.
    pub fn method(&self) -> Option<Method> {
        self.method
    }

    /// How many fused weights run in f32 because their parts are stored in different formats.
    pub fn widened(&self) -> usize {
        self.widened
    }

    /// The weights as a backend will get them.
    pub fn specs(&self) -> impl Iterator<Item = &WeightSpec> {
        self.weights.iter().map(|(spec, _)| spec)
    }

    /// One of them.
    pub fn spec(&self, id: WeightId) -> WeightSpec {
        self.weights[id.0].0
    }

    /// The tensors that [`Self::upload`] reads, by file, in the order that it starts on them.
    pub fn extents(&self) -> impl Iterator<Item = (&str, Range<u64>)> {
        self.weights.iter().flat_map(|(_, readings)| readings).flat_map(Reading::tensors).map(Tensor::extent)
    }

    /// Reads one weight, a slab at a time.
    pub async fn read(
        &self,
        id: WeightId,
        source: &dyn Source,
        mut deliver: impl AsyncFnMut(Slab) -> Result<()>,
    ) -> Result<()> {
        let (spec, readings) = &self.weights[id.0];
        for reading in readings {
            reading.stream(source, async |slab| deliver(slab.convert(spec.format)).await).await?;
        }
        Ok(())
    }

    /// Reads one dense weight whole, as `[output][input]`.
    pub async fn read_numbers(&self, id: WeightId, source: &dyn Source) -> Result<Vec<f32>> {
        let WeightSpec { outputs, inputs, .. } = self.spec(id);
        let mut numbers = vec![0.0; outputs * inputs];
        let copy = async |slab: Slab| {
            numbers[slab.outputs.start * inputs..slab.outputs.end * inputs].copy_from_slice(&slab.to_f32());
            Ok(())
        };
        self.read(id, source, copy).await?;
        Ok(numbers)
    }

    /// Streams every weight into `backend`.
    pub async fn upload(&self, source: &dyn Source, backend: &mut dyn Backend) -> Result<()> {
        // All first, so that a model which does not fit fails before most of it is downloaded.
        self.specs().enumerate().try_for_each(|(index, spec)| backend.allocate(WeightId(index), spec))?;
        for id in (0..self.weights.len()).map(WeightId) {
            self.read(id, source, async |slab| backend.upload(id, slab).await).await?;
        }
        Ok(())
    }
}

fn find(recipe: &Recipe, Part { name, stored_outputs, .. }: &Part, tensors: &Tensors) -> Result<Stored> {
    let may_be_packed = !matches!(recipe.role, Role::Vector | Role::Table) && !tensors.has(name);
    if let Some(module) = name.strip_suffix(".weight").filter(|_| may_be_packed)
        && let Some(layer) = Packed::find(tensors, module, *stored_outputs, recipe.stored_inputs)?
    {
        return Ok(Stored::Packed(Box::new(layer)));
    }
    let tensor = tensors.get(name)?;
    let float = tensor.float()?;
    tensor.expect_shape(&[*stored_outputs, recipe.stored_inputs][..if recipe.role == Role::Vector { 1 } else { 2 }])?;
    Ok(Stored::Dense(tensor.clone(), float))
}
