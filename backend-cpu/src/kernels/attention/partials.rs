//! The running softmax: what some queries have gathered from some keys.

use crate::isa::{Isa, MAX_LANES};
use crate::kernels::activations::Line;
use crate::kernels::math::{exp, load_some, store_some};

/// One query's softmax over some keys.
#[derive(Clone, Copy)]
pub struct Softmax {
    /// The greatest score. It is finite even with no keys, so that merging needs no special case.
    pub row_max: f32,
    /// The sum of the probs, in which the greatest is 1.
    pub row_sum: f32,
}

#[derive(Default)]
pub struct Partials {
    pub scale: f32,
    /// `head_dim`, up to whole pairs of vectors.
    pub width: usize,
    pub softmaxes: Vec<Softmax>,
    /// `[query][width]`: the values, weighted by the probs.
    sums: Vec<Line>,
    /// Scratch for merging: what each query's own sums and the later ones are multiplied by.
    factors: Vec<[f32; 2]>,
}

impl Partials {
    /// Starts over, with queries that have seen no key. `scale` is the softmax's.
    pub fn reset<I: Isa>(&mut self, queries: usize, head_dim: usize, scale: f32) {
        self.scale = scale;
        self.width = head_dim.next_multiple_of(2 * I::LANES);
        self.softmaxes.clear();
        self.softmaxes.resize(queries, Softmax { row_max: f32::MIN, row_sum: 0.0 });
        self.sums.clear();
        self.sums.resize((queries * self.width).div_ceil(MAX_LANES), bytemuck::Zeroable::zeroed());
    }

    #[inline(always)]
    pub fn sums(&mut self) -> &mut [f32] {
        bytemuck::cast_slice_mut(&mut self.sums)
    }

    /// Adds what the queries from `first` on have gathered from `later` keys.
    pub fn merge<I: Isa>(&mut self, isa: I, first: usize, later: &Self) {
        let width = self.width;
        let softmaxes = &mut self.softmaxes[first..][..later.softmaxes.len()];
        let sums = bytemuck::cast_slice_mut::<_, f32>(&mut self.sums)[first * width..].chunks_exact_mut(width);
        let later_sums = bytemuck::cast_slice::<_, f32>(&later.sums).chunks_exact(width);
        self.factors.clear();
        for (own, other) in softmaxes.iter_mut().zip(&later.softmaxes) {
            let row_max = own.row_max.max(other.row_max);
            self.factors.push([own.row_max, other.row_max].map(|greatest| (greatest - row_max) * self.scale));
            own.row_max = row_max;
        }
        self.factors.resize(softmaxes.len().next_multiple_of(I::LANES), [0.0; 2]);
        isa.enter(
            #[inline(always)]
            || {
                for powers in self.factors.as_flattened_mut().chunks_exact_mut(I::LANES) {
                    store_some(isa, powers, exp(isa, load_some(isa, powers)));
                }
                let queries = softmaxes.iter_mut().zip(&later.softmaxes).zip(sums.zip(later_sums));
                for (((own, other), (sums, later_sums)), &[of_own, of_other]) in queries.zip(&self.factors) {
                    own.row_sum = own.row_sum * of_own + other.row_sum * of_other;
                    for (sums, later) in sums.chunks_exact_mut(I::LANES).zip(later_sums.chunks_exact(I::LANES)) {
                        let added = isa.mul(load_some(isa, later), isa.splat(of_other));
                        store_some(isa, sums, isa.mul_add(load_some(isa, sums), isa.splat(of_own), added));
                    }
                }
            },
        );
    }

    /// Writes each query's result.
    pub fn finish<'a, I: Isa>(&self, isa: I, outputs: impl Iterator<Item = &'a mut [f32]>) {
        let sums = bytemuck::cast_slice::<_, f32>(&self.sums).chunks_exact(self.width);
        isa.enter(
            #[inline(always)]
            || {
                for (output, (sums, softmax)) in outputs.zip(sums.zip(&self.softmaxes)) {
                    let inverse_sum = isa.splat(softmax.row_sum.recip());
                    for (output, sums) in output.chunks_mut(I::LANES).zip(sums.chunks_exact(I::LANES)) {
                        store_some(isa, output, isa.mul(load_some(isa, sums), inverse_sum));
                    }
                }
            },
        );
    }
}
