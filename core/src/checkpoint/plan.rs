//! Matches a model's recipes to a folder's tensors, then streams the weights to a backend.

use std::ops::Range;

use super::awq::AwqLayer;
use super::tensors::Tensor;
use super::{Checkpoint, Source, Tensors};
use crate::backend::Backend;
use crate::random::Random;
use crate::weights::{Bits, Float, Floats, Format, Grouping, Quantized, Role, Slab, SlabData, WeightId, WeightSpec};
use crate::{Error, Result};

/// Weights in a slab, unless one row or one row of groups is larger. Small enough to stay in a CPU's cache.
const SLAB_WEIGHTS: usize = 1 << 20;

/// Where a weight comes from. Its index among a model's recipes is its [`WeightId`].
#[derive(Clone, Debug)]
pub struct Recipe {
    /// How ops read it.
    pub role: Role,
    /// Its inputs: 1 for a vector.
    pub inputs: usize,
    /// The tensors whose outputs it joins, in order.
    pub parts: Vec<Part>,
}

/// One tensor of a [`Recipe`].
#[derive(Clone, Debug)]
pub struct Part {
    /// The tensor's name when it is dense.
    pub name: String,
    /// Its outputs.
    pub outputs: usize,
}

#[derive(Debug)]
enum Stored {
    Dense(Tensor, Float),
    Awq(Box<AwqLayer>),
    Random(Format),
}

/// Which outputs of a weight each stored tensor gives.
type Parts = Vec<(Range<usize>, Stored)>;

/// Every weight of a model, found and checked but not yet read.
#[derive(Debug, Default)]
pub struct Plan {
    weights: Vec<(WeightSpec, Parts)>,
    /// The group sizes of the stored AWQ layers.
    awq_groups: std::collections::BTreeSet<usize>,
    /// Fused weights that are widened to dense because their parts are stored differently.
    widened: usize,
}

impl Plan {
    /// Finds each recipe's tensors. Whether a layer is quantized is read from them; the settings only confirm it.
    pub fn new(recipes: &[Recipe], checkpoint: &Checkpoint, tensors: &Tensors) -> Result<Self> {
        Self::build(recipes, |recipe, Part { name, outputs }| {
            let module = name.strip_suffix(".weight").filter(|_| !matches!(recipe.role, Role::Vector | Role::Table));
            let quantized = |module: &&str| ["qweight", "qzeros"].iter().any(|x| tensors.has(&format!("{module}.{x}")));
            if let Some(module) = module.filter(quantized).filter(|module| !module.ends_with("embed_tokens")) {
                let layer = AwqLayer::find(tensors, module, *outputs, recipe.inputs)?;
                let claimed = checkpoint.declared.as_ref().map(|declared| declared.group.unwrap_or(recipe.inputs));
                let found = layer.grouping.group;
                return match claimed.filter(|&claimed| claimed != found) {
                    Some(claimed) => Err(layer.error(format!("has groups of {found}, but the settings say {claimed}"))),
                    None => Ok(Stored::Awq(Box::new(layer))),
                };
            }
            let tensor = tensors.get(name)?;
            let float = tensor.float()?;
            tensor.expect_shape(&[*outputs, recipe.inputs][..if recipe.role == Role::Vector { 1 } else { 2 }])?;
            Ok(Stored::Dense(tensor.clone(), float))
        })
    }

    /// Makes up weights of the shapes and formats that the settings describe, for benchmarks.
    pub fn random(recipes: &[Recipe], checkpoint: &Checkpoint) -> Result<Self> {
        Self::build(recipes, |recipe, Part { name, .. }| {
            let declared = checkpoint.declared.as_ref().filter(|declared| {
                is_projection(recipe.role) && !declared.dense_modules.iter().any(|module| name.contains(module))
            });
            match declared.map(|declared| declared.group.unwrap_or(recipe.inputs)) {
                None => Ok(Stored::Random(Format::Dense(checkpoint.config.float))),
                Some(group) if recipe.inputs.is_multiple_of(group) => {
                    Ok(Stored::Random(Format::Quantized(Grouping { bits: Bits::Four, group })))
                }
                Some(group) => {
                    let problem = format!("groups of {group} do not divide the {} inputs of `{name}`", recipe.inputs);
                    Err(Error::file("config.json", problem))
                }
            }
        })
    }

    fn build(recipes: &[Recipe], mut find: impl FnMut(&Recipe, &Part) -> Result<Stored>) -> Result<Self> {
        let mut plan = Self::default();
        for recipe in recipes {
            let (mut parts, mut outputs) = (Vec::new(), 0);
            for part in &recipe.parts {
                parts.push((outputs..outputs + part.outputs, find(recipe, part)?));
                outputs += part.outputs;
            }
            let formats: Vec<Format> = parts.iter().map(|(_, stored)| stored.format()).collect();
            let groups = formats.iter().filter_map(|format| match format {
                Format::Quantized(grouping) => Some(grouping.group),
                Format::Dense(_) => None,
            });
            plan.awq_groups.extend(groups);
            let format = match formats[..] {
                [first, ..] if formats.iter().all(|&format| format == first) => first,
                _ => {
                    plan.widened += usize::from(is_projection(recipe.role));
                    Format::Dense(Float::F32)
                }
            };
            plan.weights.push((WeightSpec { role: recipe.role, format, outputs, inputs: recipe.inputs }, parts));
        }
        Ok(plan)
    }

    /// Rounds every dense projection to `bits` as it loads. Embeddings and the head keep their precision.
    pub fn round_to(&mut self, bits: Bits) -> Result<()> {
        if self.is_awq() {
            return Err(Error::Request("the model is already AWQ int4; load it without --quantize".into()));
        }
        // Plain int4 loses too much in groups of 128. int8 is chosen for accuracy, and most of its error comes from
        // rounding activations, whose blocks follow the groups.
        let groups: &[usize] = if bits == Bits::Four { &[64, 32, 16, 8] } else { &[32, 16, 8] };
        for (spec, _) in self.weights.iter_mut().filter(|(spec, _)| is_projection(spec.role)) {
            let group = groups.iter().copied().find(|&group| spec.inputs.is_multiple_of(group));
            spec.format = Format::Quantized(Grouping { bits, group: group.unwrap_or(spec.inputs) });
        }
        self.widened = 0;
        Ok(())
    }

    /// Whether any layer is stored as AWQ.
    pub fn is_awq(&self) -> bool {
        !self.awq_groups.is_empty()
    }

    /// The group sizes that stored AWQ layers have.
    pub fn awq_groups(&self) -> impl Iterator<Item = usize> {
        self.awq_groups.iter().copied()
    }

    /// How many fused weights run in f32 because their parts are stored in different formats.
    pub fn widened(&self) -> usize {
        self.widened
    }

    /// The weights as a backend will get them.
    pub fn specs(&self) -> impl Iterator<Item = &WeightSpec> {
        self.weights.iter().map(|(spec, _)| spec)
    }

    /// The stored bytes that [`Self::upload`] reads, by file, in the order that it starts on them.
    pub fn extents(&self) -> impl Iterator<Item = (&str, Range<u64>)> {
        let tensors = self.weights.iter().flat_map(|(_, parts)| parts).flat_map(|(_, stored)| match stored {
            Stored::Dense(tensor, _) => vec![tensor],
            Stored::Awq(layer) => layer.tensors().into(),
            Stored::Random(_) => Vec::new(),
        });
        tensors.map(Tensor::extent)
    }

    /// Streams every weight into `backend`, a slab at a time.
    pub async fn upload(&self, source: &dyn Source, backend: &mut dyn Backend) -> Result<()> {
        let mut random = Random::new(0);
        // All first, so that a model which does not fit fails before most of it is downloaded.
        self.specs().enumerate().try_for_each(|(index, spec)| backend.allocate(WeightId(index), spec))?;
        for (index, (spec, parts)) in self.weights.iter().enumerate() {
            for (place, stored) in parts {
                for (outputs, inputs) in cut(stored.format(), place.len(), spec.inputs) {
                    let data = match stored {
                        Stored::Dense(tensor, _) => SlabData::Dense(tensor.read_floats(source, outputs.clone()).await?),
                        Stored::Awq(layer) => SlabData::Quantized(layer.read(source, inputs.clone()).await?),
                        Stored::Random(format) => make_up(*format, spec, outputs.len(), inputs.len(), &mut random),
                    };
                    let outputs = place.start + outputs.start..place.start + outputs.end;
                    backend.upload(WeightId(index), Slab { outputs, inputs, data }.convert(spec.format)).await?;
                }
            }
        }
        Ok(())
    }
}

impl Stored {
    fn format(&self) -> Format {
        match self {
            Self::Dense(_, float) => Format::Dense(*float),
            Self::Awq(layer) => Format::Quantized(layer.grouping),
            Self::Random(format) => *format,
        }
    }
}

fn is_projection(role: Role) -> bool {
    matches!(role, Role::Projection | Role::Gated)
}

/// Cuts a matrix into slabs along the dimension that is contiguous in its file.
fn cut(format: Format, outputs: usize, inputs: usize) -> Vec<(Range<usize>, Range<usize>)> {
    let pieces = |length: usize, unit: usize, across: usize| {
        let stride = (SLAB_WEIGHTS / across / unit).max(1) * unit;
        (0..length).step_by(stride).map(move |start| start..length.min(start + stride))
    };
    match format {
        Format::Dense(_) => pieces(outputs, 1, inputs).map(|outputs| (outputs, 0..inputs)).collect(),
        Format::Quantized(grouping) => {
            pieces(inputs, whole_words(grouping.group), outputs).map(|inputs| (0..outputs, inputs)).collect()
        }
    }
}

/// The fewest whole groups that fill whole words, in inputs.
fn whole_words(group: usize) -> usize {
    group << 3u32.saturating_sub(group.trailing_zeros())
}

fn make_up(format: Format, spec: &WeightSpec, outputs: usize, inputs: usize, random: &mut Random) -> SlabData {
    // Sized so that activations neither vanish nor overflow from layer to layer.
    let magnitude = (spec.inputs as f32).sqrt().recip();
    match format {
        Format::Dense(float) => {
            let numbers: Vec<f32> = (0..outputs * inputs).map(|_| random.between(-magnitude, magnitude)).collect();
            SlabData::Dense(Floats::from_f32(float, &numbers))
        }
        Format::Quantized(grouping) => {
            SlabData::Quantized(Quantized::random(grouping, outputs, inputs, magnitude, random))
        }
    }
}
