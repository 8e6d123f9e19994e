//! What a step's ops share: the weights, looked up by id, and the matmul for each kind of them.

use std::collections::HashMap;

use halfbyte_core::graph::{Function, Norm};
use halfbyte_core::weights::WeightId;
use halfbyte_core::{Error, Result};

use crate::isa::Isa;
use crate::kernels::activations::{ByteRows, FloatRows};
use crate::kernels::map;
use crate::kernels::math::RmsNorm;
use crate::kernels::matmul::Epilogue;
use crate::kernels::panels::Panels;
use crate::pool::Pool;
use crate::weight::Weight;

pub fn misused(id: WeightId) -> Error {
    Error::Backend(format!("{id:?} is missing, or not the kind of weight that its op needs"))
}

#[derive(Clone, Copy)]
pub struct Weights<'a>(pub &'a HashMap<WeightId, Weight>);

impl<'a> Weights<'a> {
    pub fn get(self, id: WeightId) -> Result<&'a Weight> {
        self.0.get(&id).ok_or_else(|| misused(id))
    }

    pub fn vector(self, id: WeightId) -> Result<&'a [f32]> {
        if let Weight::Vector(numbers) = self.get(id)? { Ok(numbers) } else { Err(misused(id)) }
    }

    /// With the rows that it skips.
    pub fn function(self, function: Function) -> Result<(map::Function<'a>, usize)> {
        let function = match function {
            Function::LayerNorm { gains, bias, epsilon } => {
                map::Function::LayerNorm(RmsNorm { gains: self.vector(gains)?, epsilon }, self.vector(bias)?)
            }
            Function::AddNormed(_) | Function::Gate | Function::Glu(_) => {
                return Err(Error::Backend(format!("no kernel for {}", function.name())));
            }
            Function::Gelu => map::Function::Gelu,
            Function::Add { gains } => map::Function::Add(gains.map(|gains| self.vector(gains)).transpose()?),
            Function::Copy { skip, column } => return Ok((map::Function::Copy(column), skip)),
            Function::Permute { order } => map::Function::Permute(self.vector(order)?),
        };
        Ok((function, 0))
    }

    pub fn norm(self, norm: Option<Norm>) -> Result<Option<RmsNorm<'a>>> {
        norm.map(|Norm { gains, epsilon }| Ok(RmsNorm { gains: self.vector(gains)?, epsilon })).transpose()
    }
}

/// What matmuls need, for one step.
pub struct Run<'a, I> {
    pub isa: I,
    pub pool: &'a mut Pool,
    pub weights: Weights<'a>,
    pub floats: &'a mut FloatRows,
    pub bytes: &'a mut ByteRows,
}

impl<I: Isa> Run<'_, I> {
    pub fn matmul(&mut self, rows: &[&[f32]], norm: Option<Norm>, weight: WeightId, epilogue: Epilogue) -> Result<()> {
        match self.weights.get(weight)? {
            Weight::Dense(dense, _) => {
                self.normalize(rows, norm, dense.spec.inputs)?;
                dense.matmul(self.isa, self.pool, self.floats, epilogue);
            }
            Weight::Quantized(panels) => self.matmul_quantized(rows, self.weights.norm(norm)?, panels, epilogue),
            Weight::Vector(_) => return Err(misused(weight)),
        }
        Ok(())
    }

    /// Leaves `rows` in `self.floats`, through the norm if there is one.
    pub fn normalize(&mut self, rows: &[&[f32]], norm: Option<Norm>, width: usize) -> Result<()> {
        self.floats.fill(self.isa, self.pool, self.weights.norm(norm)?, rows, width);
        Ok(())
    }

    fn matmul_quantized(&mut self, rows: &[&[f32]], norm: Option<RmsNorm>, panels: &Panels, epilogue: Epilogue) {
        if norm.is_some() {
            self.floats.fill(self.isa, self.pool, norm, rows, panels.spec.inputs);
            let normalized: Vec<_> = (0..rows.len()).map(|row| self.floats.row(row)).collect();
            self.bytes.fill(self.isa, self.pool, &normalized, panels.layout.blocking);
        } else {
            self.bytes.fill(self.isa, self.pool, rows, panels.layout.blocking);
        }
        panels.matmul(self.isa, self.pool, self.bytes, epilogue);
    }
}
