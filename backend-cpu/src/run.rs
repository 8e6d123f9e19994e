//! What a step's ops share: the weights, looked up by id, and the matmul for each kind of them.

use std::collections::HashMap;

use halfbyte_core::graph::{Attention, Function, Graph, Norm, Op};
use halfbyte_core::weights::{Float, Format, WeightId, WeightSpec};
use halfbyte_core::{Error, Result};

use crate::isa::Isa;
use crate::kernels::activations::{ByteRows, FloatRows};
use crate::kernels::dense::Dense;
use crate::kernels::full_attention::Levels;
use crate::kernels::map;
use crate::kernels::math::RmsNorm;
use crate::kernels::matmul::{Epilogue, Grouped};
use crate::kernels::panels::Blocking;
use crate::kernels::shorts::ShortRows;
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

    pub fn f16_table(self, id: WeightId) -> Result<&'a Dense> {
        match self.get(id)? {
            Weight::Dense(table, _) if table.spec.format == Format::Dense(Float::F16) => Ok(table),
            _ => Err(misused(id)),
        }
    }

    /// With the rows that it skips.
    pub fn function(self, function: Function) -> Result<(map::Function<'a>, usize)> {
        let function = match function {
            Function::LayerNorm { gains, bias, epsilon } => {
                map::Function::LayerNorm(RmsNorm { gains: self.vector(gains)?, epsilon }, self.vector(bias)?)
            }
            Function::AddNormed(norm) => map::Function::AddNormed(self.rms_norm(norm)?),
            Function::Gate => map::Function::Gate,
            Function::Glu(glu) => map::Function::Glu(glu),
            Function::RmsNorm(norm) => map::Function::RmsNorm(self.rms_norm(norm)?),
            Function::Gelu => map::Function::Gelu,
            Function::FastGelu(kind) => map::Function::FastGelu(kind),
            Function::Add { gains } => map::Function::Add(gains.map(|gains| self.vector(gains)).transpose()?),
            Function::Copy { skip, column } => return Ok((map::Function::Copy(column), skip)),
            Function::Permute { order } => map::Function::Permute(self.vector(order)?),
        };
        Ok((function, 0))
    }

    /// What `op` rounds its operands to, if it does.
    pub fn levels<I: Isa>(self, graph: &Graph, op: &Attention) -> Option<Levels> {
        let is_quantized =
            |op: &Op| matches!(op, Op::Linear(op) if matches!(self.get(op.weight), Ok(Weight::Quantized(_))));
        Levels::of::<I>(graph, op, || graph.ops.iter().any(is_quantized))
    }

    pub fn rms_norm(self, Norm { gains, epsilon }: Norm) -> Result<RmsNorm<'a>> {
        Ok(RmsNorm { gains: self.vector(gains)?, epsilon })
    }

    pub fn norm(self, norm: Option<Norm>) -> Result<Option<RmsNorm<'a>>> {
        norm.map(|norm| self.rms_norm(norm)).transpose()
    }
}

/// What matmuls need, for one step.
pub struct Run<'a, I> {
    pub isa: I,
    pub pool: &'a mut Pool,
    pub weights: Weights<'a>,
    pub floats: &'a mut FloatRows,
    pub bytes: &'a mut ByteRows,
    pub shorts: &'a mut ShortRows,
}

impl<I: Isa> Run<'_, I> {
    pub fn matmul(&mut self, rows: &[&[f32]], norm: Option<Norm>, weight: WeightId, epilogue: Epilogue) -> Result<()> {
        let spec = self.prepare(rows, None, norm, weight)?;
        self.multiply(weight, &Grouped::plain(&spec, rows.len()), epilogue)
    }

    /// Leaves `rows`, or those of them that `picks` names, in the form that `weight` multiplies. Returns its spec.
    pub fn prepare(
        &mut self,
        rows: &[&[f32]],
        picks: Option<&[usize]>,
        norm: Option<Norm>,
        weight: WeightId,
    ) -> Result<WeightSpec> {
        match self.weights.get(weight)? {
            Weight::Dense(dense, _) => {
                let picked = picks.map(|picks| pick(rows, picks));
                self.normalize(picked.as_deref().unwrap_or(rows), norm, dense.spec.inputs)?;
                Ok(dense.spec)
            }
            Weight::Quantized(panels) => {
                self.quantize(rows, norm, panels.spec.inputs, panels.layout.blocking)?;
                if let Some(picks) = picks {
                    self.bytes.gather(self.pool, picks);
                }
                Ok(panels.spec)
            }
            Weight::Shorts(panels) if I::MULTIPLIES_SHORTS && picks.is_none() => {
                let mut rows = rows.to_vec();
                if norm.is_some() {
                    self.normalize(&rows, norm, panels.spec.inputs)?;
                    rows = (0..rows.len()).map(|row| self.floats.row(row)).collect();
                }
                self.shorts.fill(self.isa, self.pool, &rows, panels.spec.inputs);
                Ok(panels.spec)
            }
            Weight::Vector(_) | Weight::Shorts(_) => Err(misused(weight)),
        }
    }

    /// Multiplies what [`Self::prepare`] left for the same weight.
    pub fn multiply(&mut self, weight: WeightId, grouped: &Grouped, epilogue: Epilogue) -> Result<()> {
        match self.weights.get(weight)? {
            Weight::Dense(dense, _) => dense.matmul(self.isa, self.pool, self.floats, grouped, epilogue),
            Weight::Quantized(panels) => panels.matmul(self.isa, self.pool, self.bytes, grouped, epilogue),
            Weight::Shorts(panels) => panels.matmul(self.isa, self.pool, self.shorts, grouped, epilogue),
            Weight::Vector(_) => return Err(misused(weight)),
        }
        Ok(())
    }

    /// Leaves `rows` in `self.floats`, through the norm if there is one.
    pub fn normalize(&mut self, rows: &[&[f32]], norm: Option<Norm>, width: usize) -> Result<()> {
        self.floats.fill(self.isa, self.pool, self.weights.norm(norm)?, rows, width);
        Ok(())
    }

    /// The same for `self.bytes`.
    fn quantize(&mut self, rows: &[&[f32]], norm: Option<Norm>, width: usize, blocking: Blocking) -> Result<()> {
        if norm.is_some() {
            self.normalize(rows, norm, width)?;
            let normalized: Vec<_> = (0..rows.len()).map(|row| self.floats.row(row)).collect();
            self.bytes.fill(self.isa, self.pool, &normalized, blocking);
        } else {
            self.bytes.fill(self.isa, self.pool, rows, blocking);
        }
        Ok(())
    }
}

pub fn pick<'a>(rows: &[&'a [f32]], indices: &[usize]) -> Vec<&'a [f32]> {
    indices.iter().map(|&index| rows[index]).collect()
}
