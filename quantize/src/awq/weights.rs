//! A layer's weights as they will be saved, and how AWQ's scales are folded into them.

use std::collections::HashMap;

use half::f16;
use halfbyte_core::Result;
use halfbyte_core::backend::Backend;
use halfbyte_core::graph::Linear;
use halfbyte_core::weights::{Float, Floats, Format, Quantized, Slab, SlabData, WeightId, WeightSpec};
use pollster::block_on;

use crate::calibration::{Block, Layer};

pub struct QuantizedLayer {
    /// The projections that have been rounded so far.
    pub matrices: HashMap<WeightId, Quantized>,
    /// What stays dense, as `[output][input]`: vectors, routers and the like.
    pub floats: HashMap<WeightId, Vec<f32>>,
}

impl QuantizedLayer {
    pub fn new(layer: &Layer) -> Result<Self> {
        let ids = layer.recipes().map(|(id, _)| id).filter(|&id| !layer.quantizes(id));
        let floats = ids.map(|id| Ok((id, block_on(layer.plan.read_numbers(id, layer.source))?)));
        Ok(Self { matrices: HashMap::new(), floats: floats.collect::<Result<_>>()? })
    }

    /// Divides a block's normalised input by `scales`. Its dense readers take the scales, as the rounded ones have.
    pub fn divide_input(&mut self, block: &Block, scales: &[f32]) {
        for (norm, reader) in &block.readers {
            self.divide_vector(norm.gains, 0, scales);
            for row in self.floats.get_mut(reader).into_iter().flat_map(|rows| rows.chunks_mut(scales.len())) {
                row.iter_mut().zip(scales).for_each(|(weight, scale)| *weight *= scale);
            }
        }
    }

    pub fn divide_vector(&mut self, id: WeightId, first: usize, scales: &[f32]) {
        let numbers = self.floats.get_mut(&id).expect("vectors stay dense");
        numbers[first..].iter_mut().zip(scales).for_each(|(number, scale)| *number /= scale);
    }

    /// Divides the last outputs of `linear` by `scales`: V is last in its matrix, and so is the up projection.
    pub fn divide_last_outputs(&mut self, linear: &Linear, scales: &[f32]) {
        let first = self.matrices[&linear.weight].outputs - scales.len();
        self.divide_outputs(linear.weight, first, scales);
        if let Some(bias) = linear.bias {
            self.divide_vector(bias, first, scales);
        }
    }

    /// An output's levels do not depend on its size, so only its group scales change.
    pub fn divide_outputs(&mut self, id: WeightId, first: usize, scales: &[f32]) {
        let matrix = self.matrices.get_mut(&id).expect("a matrix is rounded before those that read it");
        for of_group in matrix.scales.chunks_mut(matrix.outputs) {
            for (group_scale, awq_scale) in of_group[first..].iter_mut().zip(scales) {
                *group_scale = f16::from_f32(group_scale.to_f32() / awq_scale);
            }
        }
    }

    /// Replaces the backend's dense weights with these, but for any experts. They are just as they will be read back.
    pub fn upload(&self, layer: &Layer, backend: &mut dyn Backend) -> Result<()> {
        for (id, recipe) in layer.recipes().filter(|(_, recipe)| !recipe.is_stack) {
            let (format, data) = match (self.floats.get(&id), self.matrices.get(&id)) {
                (Some(numbers), _) => {
                    let offset = recipe.affine.map_or(0.0, |affine| affine.offset);
                    let as_saved =
                        Vec::from_iter(numbers.iter().map(|it| f16::from_f32(it - offset).to_f32() + offset));
                    let float = if recipe.affine.is_some() { Float::F32 } else { Float::F16 };
                    (Format::Dense(float), SlabData::Dense(Floats::from_f32(float, &as_saved)))
                }
                (_, Some(matrix)) => (Format::Quantized(matrix.grouping), SlabData::Quantized(matrix.clone())),
                (None, None) => continue,
            };
            let spec = WeightSpec { format, ..layer.plan.spec(id) };
            backend.allocate(id, &spec)?;
            block_on(backend.upload(id, Slab { outputs: 0..spec.outputs, inputs: 0..spec.inputs, data }))?;
        }
        Ok(())
    }
}
