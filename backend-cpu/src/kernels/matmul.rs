//! What every matmul shares: the loops around the microkernel, and the epilogue of bias, SwiGLU and residual add. The
//! same loops are the gemv of decode, bound by memory, and the gemm of prefill, bound by multiplications.
//!
//! Outputs (N) are cut into panels of two vectors. A thread owns a panel and takes it through all rows (M), a tile of
//! rows at a time, so each weight comes from memory once per step and then stays in the nearest cache. There is no
//! split-k.

use std::ops::Range;

use halfbyte_core::weights::{Role, WeightSpec};

use super::math::{load_some, store_some, swiglu};
use super::with_rows;
use crate::isa::Isa;
use crate::pool::{Disjoint, Pool};

/// The multiplications that a thread claims at a time: a microsecond or two of work.
const GRAIN_MULTIPLIES: usize = 1 << 16;

/// Which outputs each panel holds. A gated panel pairs a vector of gates with its vector of up projections.
#[derive(Clone, Copy)]
pub struct Columns {
    lanes: usize,
    gated: bool,
    /// The numbers written for each row.
    width: usize,
}

impl Columns {
    pub fn new<I: Isa>(spec: &WeightSpec) -> Self {
        Self { lanes: I::LANES, gated: spec.role == Role::Gated, width: spec.written_width() }
    }

    pub fn panels(&self) -> usize {
        self.width.div_ceil(if self.gated { self.lanes } else { 2 * self.lanes })
    }

    /// The outputs in one half of a panel. The last panel's may be short or empty.
    #[inline(always)]
    pub fn outputs(&self, panel: usize, half: usize) -> Range<usize> {
        let vector = if self.gated { panel } else { 2 * panel + half };
        let base = if self.gated { half * self.width } else { 0 };
        base + self.width.min(vector * self.lanes)..base + self.width.min((vector + 1) * self.lanes)
    }

    /// The panels that may hold any of `outputs`.
    pub fn panels_of(&self, outputs: &Range<usize>) -> Range<usize> {
        if self.gated {
            0..self.panels()
        } else {
            outputs.start / (2 * self.lanes)..outputs.end.div_ceil(2 * self.lanes)
        }
    }
}

/// Weights paired with the rows that they multiply.
pub trait Matmul<I: Isa>: Sync {
    /// The most rows in a tile.
    const TILE_ROWS: usize;

    fn spec(&self) -> &WeightSpec;

    fn rows(&self) -> usize;

    /// The microkernel: one panel's outputs for `R` rows from `first_row`. Lanes past the last output hold anything.
    fn tile<const R: usize>(&self, isa: I, panel: usize, first_row: usize) -> [[I::Floats; 2]; R];
}

/// Where a matmul's results go, and what happens to them on the way.
pub struct Epilogue<'a> {
    pub bias: Option<&'a [f32]>,
    pub residual: bool,
    /// `[row][written width]`.
    pub output: &'a mut [f32],
}

/// An [`Epilogue`] that threads share.
struct SharedEpilogue<'a> {
    columns: Columns,
    bias: Option<&'a [f32]>,
    residual: bool,
    output: Disjoint<'a, f32>,
}

pub fn matmul<I: Isa, P: Matmul<I>>(isa: I, pool: &mut Pool, operands: &P, epilogue: Epilogue) {
    let rows = operands.rows();
    let columns = Columns::new::<I>(operands.spec());
    if rows == 0 {
        return;
    }
    let Epilogue { bias, residual, output } = epilogue;
    let epilogue = SharedEpilogue { columns, bias, residual, output: Disjoint::new(output) };
    let grain = GRAIN_MULTIPLIES.div_ceil(2 * I::LANES * operands.spec().inputs * rows);
    pool.run(columns.panels(), grain, |panels| {
        for panel in panels {
            for first_row in (0..rows).step_by(P::TILE_ROWS) {
                with_rows!(P::TILE_ROWS.min(rows - first_row), P::TILE_ROWS, |R| {
                    isa.enter(
                        #[inline(always)]
                        || {
                            let tile = operands.tile::<R>(isa, panel, first_row);
                            for row in 0..R {
                                // SAFETY: the pool gives each panel to one thread.
                                unsafe { epilogue.write(isa, panel, first_row + row, tile[row]) };
                            }
                        },
                    )
                });
            }
        }
    });
}

impl SharedEpilogue<'_> {
    /// # Safety
    /// No other thread may write the same panel.
    #[inline(always)]
    unsafe fn write<I: Isa>(&self, isa: I, panel: usize, row: usize, mut halves: [I::Floats; 2]) {
        if let Some(bias) = self.bias {
            for half in 0..2 {
                halves[half] = isa.add(halves[half], load_some(isa, &bias[self.columns.outputs(panel, half)]));
            }
        }
        if self.columns.gated {
            halves[0] = swiglu(isa, halves[0], halves[1]);
        }
        let written_halves = if self.columns.gated { 1 } else { 2 };
        for half in 0..written_halves {
            let outputs = self.columns.outputs(panel, half);
            // SAFETY: panels share no output, and the caller has this one to itself.
            let into = unsafe { self.output.part(row * self.columns.width + outputs.start, outputs.len()) };
            let values = if self.residual { isa.add(halves[half], load_some(isa, into)) } else { halves[half] };
            store_some(isa, into, values);
        }
    }
}
