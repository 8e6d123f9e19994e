//! What every matmul shares: the loops around the microkernel, and the epilogue of bias, GLU and residual add. The
//! same loops are the gemv of decode, bound by memory, and the gemm of prefill, bound by multiplications.
//!
//! Outputs (N) are cut into panels of two vectors. A thread owns a panel and takes it through a band of rows (M), a tile
//! at a time, so each weight comes from memory once per band and then stays in the nearest cache. There is no
//! split-k.
//!
//! A weight may be a stack of matrices, one for each expert. Each then meets only its own [`Group`] of rows.

use std::ops::Range;

use halfbyte_core::graph::Glu;
use halfbyte_core::weights::{Role, WeightSpec};

use super::math::{glu, load_some, store_some};
use super::{even_tiles, with_rows};
use crate::isa::Isa;
use crate::pool::{Disjoint, Pool};

/// The multiplications that a thread claims at a time: a microsecond or two of work.
const GRAIN_MULTIPLIES: usize = 1 << 16;
/// A matrix of up to this many outputs, such as a router, has too few panels for the threads. They share its rows too.
const NARROW_OUTPUTS: usize = 256;
/// The rows that a thread takes through a narrow matrix: whole tiles of every height.
const NARROW_GROUP_ROWS: usize = 24;

/// A tall step is cut into bands of at least this many rows, which is enough to hide reading the weights for each. A band
/// fits a core's cache, and mostly stays with the thread that made its rows.
const MIN_BAND_ROWS: usize = 120;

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
        let holding = |base: usize, panel_outputs: usize| {
            (outputs.start - base) / panel_outputs..(outputs.end - base).div_ceil(panel_outputs)
        };
        match self.gated {
            false => holding(0, 2 * self.lanes),
            true if outputs.end <= self.width => holding(0, self.lanes),
            true if outputs.start >= self.width => holding(self.width, self.lanes),
            true => 0..self.panels(),
        }
    }
}

/// Consecutive rows that one matrix of a stack multiplies.
pub struct Group {
    pub matrix: usize,
    pub rows: Range<usize>,
}

/// Which rows meet which part of a weight.
pub struct Grouped {
    /// How many the weight stacks. If there are several, each has whole panels.
    pub matrices: usize,
    /// In the order of their rows, of which no two share one.
    pub groups: Vec<Group>,
}

impl Grouped {
    /// All of `rows` meet all of a weight.
    pub fn plain(spec: &WeightSpec, rows: usize) -> Self {
        let band_rows = rows.div_ceil((rows / MIN_BAND_ROWS).max(1)).max(1);
        let height = if spec.outputs <= NARROW_OUTPUTS { NARROW_GROUP_ROWS } else { band_rows };
        let group = |first: usize| Group { matrix: 0, rows: first..rows.min(first + height) };
        Self { matrices: 1, groups: (0..rows).step_by(height).map(group).collect() }
    }

    pub fn mean_rows(&self) -> usize {
        self.groups.last().map_or(1, |last| last.rows.end.div_ceil(self.groups.len()))
    }
}

/// Which of a panel's tiles this is. Each prefetches its share of the next panel, so memory is busy during all of them.
#[derive(Clone, Copy)]
pub struct Turn {
    pub index: usize,
    pub count: usize,
}

/// Weights paired with the rows that they multiply.
pub trait Matmul<I: Isa>: Sync {
    /// The most rows in a tile.
    const TILE_ROWS: usize;

    /// What all of a panel's tiles share.
    type Panel;

    fn spec(&self) -> &WeightSpec;

    fn panel(&self, isa: I, index: usize) -> Self::Panel;

    /// The microkernel: one panel's outputs for `R` rows from `first_row`. Lanes past the last output hold anything.
    fn tile<const R: usize>(&self, isa: I, panel: &Self::Panel, first_row: usize, turn: Turn) -> [[I::Floats; 2]; R];
}

/// Where a matmul's results go, and what happens to them on the way.
pub struct Epilogue<'a> {
    pub bias: Option<&'a [f32]>,
    pub glu: Glu,
    pub residual: bool,
    /// `[row][one matrix's written width]`.
    pub output: &'a mut [f32],
}

impl<'a> Epilogue<'a> {
    /// Only stores the results, after SwiGLU if the weight is gated.
    pub fn store(output: &'a mut [f32]) -> Self {
        Self { bias: None, glu: Glu::SwiGlu, residual: false, output }
    }
}

/// An [`Epilogue`] that threads share.
struct SharedEpilogue<'a> {
    columns: Columns,
    bias: Option<&'a [f32]>,
    glu: [f32; 2],
    residual: bool,
    output: Disjoint<'a, f32>,
}

pub fn matmul<I: Isa, P: Matmul<I>>(isa: I, pool: &mut Pool, operands: &P, grouped: &Grouped, epilogue: Epilogue) {
    let Grouped { matrices, groups } = grouped;
    if groups.is_empty() {
        return;
    }
    let spec = operands.spec();
    let columns = Columns::new::<I>(&WeightSpec { outputs: spec.outputs / matrices, ..*spec });
    let panels = columns.panels();
    let Epilogue { bias, glu, residual, output } = epilogue;
    let epilogue = SharedEpilogue { columns, bias, glu: glu.coefficients(), residual, output: Disjoint::new(output) };
    let grain = GRAIN_MULTIPLIES.div_ceil(2 * I::LANES * spec.inputs * grouped.mean_rows());
    pool.run(groups.len() * panels, grain, |items| {
        for item in items {
            let Group { matrix, rows } = &groups[item / panels];
            let panel = item % panels;
            let weights = operands.panel(isa, matrix * panels + panel);
            let tiles = even_tiles(rows.len(), P::TILE_ROWS);
            let count = tiles.len();
            for (index, tile_rows) in tiles.enumerate() {
                let first_row = rows.start + tile_rows.start;
                with_rows!(tile_rows.len(), P::TILE_ROWS, |R| {
                    isa.enter(
                        #[inline(always)]
                        || {
                            let tile = operands.tile::<R>(isa, &weights, first_row, Turn { index, count });
                            // SAFETY: the pool gives each panel of a group to one thread, and groups share no row.
                            unsafe { epilogue.write(isa, panel, first_row, tile) };
                        },
                    )
                });
            }
        }
    });
}

impl SharedEpilogue<'_> {
    /// # Safety
    /// No other thread may write the same panel of the same rows.
    #[inline(always)]
    unsafe fn write<I: Isa, const R: usize>(
        &self,
        isa: I,
        panel: usize,
        first_row: usize,
        mut tile: [[I::Floats; 2]; R],
    ) {
        if let Some(bias) = self.bias {
            for half in 0..2 {
                let bias = load_some(isa, &bias[self.columns.outputs(panel, half)]);
                for row in 0..R {
                    tile[row][half] = isa.add(tile[row][half], bias);
                }
            }
        }
        if self.columns.gated {
            for row in 0..R {
                tile[row][0] = glu(isa, self.glu, tile[row][0], tile[row][1]);
            }
        }
        let written_halves = if self.columns.gated { 1 } else { 2 };
        for half in 0..written_halves {
            let outputs = self.columns.outputs(panel, half);
            let first = first_row * self.columns.width + outputs.start;
            let vectors: [_; R] = std::array::from_fn(|row| if half == 0 { tile[row][0] } else { tile[row][1] });
            // SAFETY: panels share no output, and the caller has this one to itself.
            unsafe {
                match outputs.len() == I::LANES {
                    // The same call with a constant count, which leaves only whole loads and stores.
                    true => self.store(isa, first, I::LANES, &vectors),
                    false => self.store_short(isa, first, outputs.len(), &vectors),
                }
            }
        }
    }

    /// Writes `count` lanes of each vector, a row apart.
    ///
    /// # Safety
    /// No other thread may write them.
    #[inline(always)]
    unsafe fn store<I: Isa>(&self, isa: I, first: usize, count: usize, vectors: &[I::Floats]) {
        for (row, &vector) in vectors.iter().enumerate() {
            // SAFETY: the caller has them to itself.
            let into = unsafe { self.output.part(first + row * self.columns.width, count) };
            let values = if self.residual { isa.add(vector, load_some(isa, into)) } else { vector };
            store_some(isa, into, values);
        }
    }

    /// # Safety
    /// As for [`Self::store`].
    #[cold]
    #[inline(never)]
    unsafe fn store_short<I: Isa>(&self, isa: I, first: usize, count: usize, vectors: &[I::Floats]) {
        isa.enter(
            #[inline(always)]
            // SAFETY: the caller has them to itself.
            || unsafe { self.store(isa, first, count, vectors) },
        );
    }
}

#[test]
fn one_experts_slab_of_a_gated_matrix_falls_in_its_own_panels() {
    // Four experts of 64 channels, at 16 lanes.
    let columns = Columns { lanes: 16, gated: true, width: 256 };
    for (outputs, panels) in
        [(64..128, 4..8), (192..256, 12..16), (256..320, 0..4), (330..340, 4..6), (250..260, 0..16)]
    {
        assert_eq!(columns.panels_of(&outputs), panels);
    }
}
