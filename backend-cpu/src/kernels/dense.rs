//! The dense microkernel: f16, bf16 and f32 weights times f32 activations. Decode is bound by memory, and prefill by
//! multiply-adds.
//!
//! Weights stay `[output][input]`, padded with zeros to whole vectors, because embedding and rescoring read single
//! rows. Lanes are inputs: a tile is four outputs by up to six rows, each reduced across its lanes at the end.

use std::ops::Range;

use halfbyte_core::Result;
use halfbyte_core::sampling::Candidate;
use halfbyte_core::weights::{Float, Floats, Slab, WeightSpec};

use super::activations::FloatRows;
use super::math::{load_some, store_some};
use super::matmul::{Columns, Epilogue, Grouped, Matmul, Turn, matmul};
use crate::isa::{Isa, MAX_LANES};
use crate::memory::{Arena, Buffer};
use crate::pool::Pool;

/// Outputs in a tile.
pub const TILE_OUTPUTS: usize = 4;
/// How far along its own rows a tile prefetches, if no other is known to follow it.
const PREFETCH_BYTES: usize = 512;

/// Where the weights of the tile after this one are.
#[derive(Clone, Copy)]
pub enum NextTile {
    Adjacent,
    Scattered([usize; TILE_OUTPUTS]),
    Unknown,
}

/// A float type, known at compile time.
pub trait Element: Sync {
    const BYTES: usize;

    /// # Safety
    /// `from` must hold `LANES` elements.
    unsafe fn load<I: Isa>(isa: I, from: *const u8) -> I::Floats;
}

macro_rules! elements {
    ($($name:ident: $bytes:literal, $load:ident;)*) => {$(
        pub struct $name;

        impl Element for $name {
            const BYTES: usize = $bytes;

            #[inline(always)]
            unsafe fn load<I: Isa>(isa: I, from: *const u8) -> I::Floats {
                // SAFETY: the caller vouches for the elements.
                unsafe { isa.$load(from.cast()) }
            }
        }
    )*};
}

elements! {
    F32: 4, load;
    F16: 2, load_f16;
    Bf16: 2, load_bf16;
}

/// Evaluates `$body` with `$E` as the [`Element`] for `$float`.
macro_rules! with_element {
    ($float:expr, |$E:ident| $body:expr) => {
        match $float {
            Float::F32 => {
                type $E = F32;
                $body
            }
            Float::F16 => {
                type $E = F16;
                $body
            }
            Float::Bf16 => {
                type $E = Bf16;
                $body
            }
        }
    };
}

/// A dense matrix.
pub struct Dense {
    pub spec: WeightSpec,
    float: Float,
    bytes: Buffer,
}

impl Dense {
    pub fn row_bytes(spec: &WeightSpec, float: Float) -> usize {
        spec.inputs.next_multiple_of(MAX_LANES) * float.bytes()
    }

    /// Takes `bytes` of memory, which must hold its rows.
    pub fn new(arena: &mut Arena, spec: &WeightSpec, float: Float, bytes: usize) -> Result<Self> {
        Ok(Self { spec: *spec, float, bytes: arena.allocate(bytes)? })
    }

    pub(super) fn into_buffer(self) -> Buffer {
        self.bytes
    }

    pub fn pack(&mut self, slab: &Slab, source: &Floats) {
        let row_bytes = Self::row_bytes(&self.spec, self.float);
        let element_bytes = self.float.bytes();
        let rows = self.bytes[slab.outputs.start * row_bytes..].chunks_exact_mut(row_bytes);
        for (row, numbers) in rows.zip(source.bytes.chunks_exact(slab.inputs.len() * element_bytes)) {
            row[slab.inputs.start * element_bytes..][..numbers.len()].copy_from_slice(numbers);
        }
    }

    #[inline(always)]
    fn row(&self, output: usize) -> &[u8] {
        let row_bytes = Self::row_bytes(&self.spec, self.float);
        &self.bytes[output * row_bytes..][..row_bytes]
    }

    /// Some outputs' weights, each row with its padding.
    pub(super) fn rows(&self, outputs: Range<usize>) -> &[u8] {
        let row_bytes = Self::row_bytes(&self.spec, self.float);
        &self.bytes[outputs.start * row_bytes..outputs.end * row_bytes]
    }

    /// Widens one output's weights.
    pub fn read_row<I: Isa>(&self, isa: I, output: usize, into: &mut [f32]) {
        with_element!(self.float, |E| isa.enter(
            #[inline(always)]
            || {
                for (elements, into) in
                    self.row(output).chunks_exact(I::LANES * E::BYTES).zip(into.chunks_mut(I::LANES))
                {
                    // SAFETY: the chunk has `LANES` elements.
                    store_some(isa, into, unsafe { E::load(isa, elements.as_ptr()) });
                }
            }
        ));
    }

    pub fn matmul<I: Isa>(&self, isa: I, pool: &mut Pool, rows: &FloatRows, grouped: &Grouped, epilogue: Epilogue) {
        with_element!(self.float, |E| {
            matmul(
                isa,
                pool,
                &Operands::<E> { weights: self, rows, element: std::marker::PhantomData },
                grouped,
                epilogue,
            )
        });
    }

    /// Sets candidates' logits for one padded row, bit-equal to what [`Self::matmul`] gives for them.
    pub fn rescore<I: Isa>(&self, isa: I, row: &[f32], candidates: &mut [Candidate]) {
        let Some(last) = candidates.len().checked_sub(1) else { return };
        let tile_from = |candidates: &[Candidate], first: usize| {
            std::array::from_fn(|index| candidates[last.min(first + index)].token.index())
        };
        with_element!(self.float, |E| isa.enter(
            #[inline(always)]
            || {
                for first in (0..=last).step_by(TILE_OUTPUTS) {
                    let next = NextTile::Scattered(tile_from(candidates, first + TILE_OUTPUTS));
                    let [logits] = self.dots::<I, E, 1>(isa, tile_from(candidates, first), [row], next);
                    for (candidate, logit) in candidates[first..].iter_mut().zip(logits) {
                        candidate.logit = logit;
                    }
                }
            }
        ));
    }

    /// The dot product of each row with each output's weights.
    #[inline(always)]
    pub(super) fn dots<I: Isa, E: Element, const R: usize>(
        &self,
        isa: I,
        outputs: [usize; TILE_OUTPUTS],
        rows: [&[f32]; R],
        next: NextTile,
    ) -> [[f32; TILE_OUTPUTS]; R] {
        let length = self.spec.inputs.next_multiple_of(MAX_LANES);
        assert!(E::BYTES == self.float.bytes() && rows.iter().all(|row| row.len() == length));
        let weights = outputs.map(|output| self.row(output).as_ptr());

        let mut acc = [[isa.splat(0.0); TILE_OUTPUTS]; R];
        for at in (0..length / I::LANES).map(|vector| vector * I::LANES) {
            // The next tile's weights are prefetched at the pace that this tile's are used.
            match next {
                NextTile::Adjacent => {
                    let ahead = weights[0].wrapping_add(TILE_OUTPUTS * (length + at) * E::BYTES);
                    for line in 0..(TILE_OUTPUTS * I::LANES * E::BYTES).div_ceil(64) {
                        isa.prefetch(ahead.wrapping_add(64 * line));
                    }
                }
                NextTile::Scattered(outputs) => {
                    for output in outputs {
                        isa.prefetch(self.bytes.as_ptr().wrapping_add((output * length + at) * E::BYTES));
                    }
                }
                NextTile::Unknown => {
                    for own in weights {
                        isa.prefetch(own.wrapping_add(at * E::BYTES + PREFETCH_BYTES));
                    }
                }
            }
            let mut inputs = [isa.splat(0.0); R];
            for row in 0..R {
                // SAFETY: `at + LANES` is within `length`, which every row has.
                inputs[row] = unsafe { isa.load(rows[row].as_ptr().add(at)) };
            }
            for output in 0..TILE_OUTPUTS {
                // SAFETY: every output has `length` elements of this size.
                let weights = unsafe { E::load(isa, weights[output].add(at * E::BYTES)) };
                for row in 0..R {
                    acc[row][output] = isa.mul_add(weights, inputs[row], acc[row][output]);
                }
            }
        }
        let mut dots = [[0.0; TILE_OUTPUTS]; R];
        for row in 0..R {
            for output in 0..TILE_OUTPUTS {
                dots[row][output] = isa.reduce_sum(acc[row][output]);
            }
        }
        dots
    }
}

struct Operands<'a, E> {
    weights: &'a Dense,
    rows: &'a FloatRows,
    element: std::marker::PhantomData<E>,
}

impl<I: Isa, E: Element> Matmul<I> for Operands<'_, E> {
    const TILE_ROWS: usize = I::DENSE_ROWS;

    type Panel = usize;

    fn spec(&self) -> &WeightSpec {
        &self.weights.spec
    }

    fn panel(&self, _: I, index: usize) -> usize {
        index
    }

    #[inline(always)]
    fn tile<const R: usize>(&self, isa: I, &panel: &usize, first_row: usize, _turn: Turn) -> [[I::Floats; 2]; R] {
        let rows = std::array::from_fn(|row| self.rows.row(first_row + row));
        let mut tile = [[isa.splat(0.0); 2]; R];
        for half in 0..2 {
            let outputs = Columns::new::<I>(&self.weights.spec).outputs(panel, half);
            let mut lanes = [[0.0; MAX_LANES]; R];
            for lane in (0..outputs.len()).step_by(TILE_OUTPUTS) {
                let tile_outputs = std::array::from_fn(|index| (outputs.start + lane + index).min(outputs.end - 1));
                let dots = self.weights.dots::<I, E, R>(isa, tile_outputs, rows, NextTile::Adjacent);
                for row in 0..R {
                    lanes[row][lane..][..TILE_OUTPUTS].copy_from_slice(&dots[row]);
                }
            }
            for row in 0..R {
                tile[row][half] = load_some(isa, &lanes[row]);
            }
        }
        tile
    }
}
