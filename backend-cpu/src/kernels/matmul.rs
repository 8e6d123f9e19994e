//! What every matrix product shares: how work is cut, and the bias, SwiGLU and residual add that follow it.
//!
//! Outputs are cut into panels of two vectors. A thread takes a panel through all rows, a tile of rows at a time,
//! so each weight comes from memory once per step and then stays in the nearest cache.

use std::ops::Range;

use halfbyte_core::weights::{Role, WeightSpec};

use super::math::{load_some, store_some, swiglu};
use super::with_rows;
use crate::isa::Isa;
use crate::pool::{Disjoint, Pool};

/// Multiplications in one thread's helping: a microsecond or two.
const GRAIN_PRODUCTS: usize = 1 << 16;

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
        let (vector, base) = if self.gated { (panel, half * self.width) } else { (2 * panel + half, 0) };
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

    /// One panel's outputs for `R` rows from `first`. Lanes past the last output hold anything.
    fn tile<const R: usize>(&self, isa: I, panel: usize, first: usize) -> [[I::Floats; 2]; R];
}

/// Where a product's results go, and what happens to them on the way.
pub struct Epilogue<'a> {
    pub bias: Option<&'a [f32]>,
    pub residual: bool,
    /// `[row][written width]`.
    pub output: &'a mut [f32],
}

struct Writer<'a> {
    columns: Columns,
    bias: Option<&'a [f32]>,
    residual: bool,
    output: Disjoint<'a, f32>,
}

pub fn matmul<I: Isa, P: Matmul<I>>(isa: I, pool: &mut Pool, operands: &P, epilogue: Epilogue) {
    let (rows, columns) = (operands.rows(), Columns::new::<I>(operands.spec()));
    if rows == 0 {
        return;
    }
    let Epilogue { bias, residual, output } = epilogue;
    let writer = Writer { columns, bias, residual, output: Disjoint::new(output) };
    let grain = GRAIN_PRODUCTS.div_ceil(2 * I::LANES * operands.spec().inputs * rows);
    pool.run(columns.panels(), grain, |panels| {
        for panel in panels {
            for first in (0..rows).step_by(P::TILE_ROWS) {
                with_rows!(P::TILE_ROWS.min(rows - first), P::TILE_ROWS, |R| {
                    isa.enter(
                        #[inline(always)]
                        || {
                            let tile = operands.tile::<R>(isa, panel, first);
                            for row in 0..R {
                                // SAFETY: the pool gives each panel to one thread.
                                unsafe { writer.write(isa, panel, first + row, tile[row]) };
                            }
                        },
                    )
                });
            }
        }
    });
}

impl Writer<'_> {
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
        for half in 0..if self.columns.gated { 1 } else { 2 } {
            let outputs = self.columns.outputs(panel, half);
            // SAFETY: panels share no output, and the caller has this one to itself.
            let into = unsafe { self.output.part(row * self.columns.width + outputs.start, outputs.len()) };
            let values = if self.residual { isa.add(halves[half], load_some(isa, into)) } else { halves[half] };
            store_some(isa, into, values);
        }
    }
}
