//! A quantized layer as plain numbers, and its tensors in each layout.

use half::f16;
use halfbyte_core::random::Random;
use safetensors::Dtype;

use crate::Tensor;

/// How a layer is quantized.
#[derive(Clone, Copy, Debug)]
pub struct Scheme {
    /// 4 or 8.
    pub bits: usize,
    /// Inputs per group, or -1 for all of them.
    pub group: i32,
    /// Whether every zero point is the middle level.
    pub is_symmetric: bool,
    /// Whether the groups are scattered over the inputs.
    pub has_act_order: bool,
}

type Matrix<T> = Vec<Vec<T>>;
type Parts = Vec<(&'static str, Tensor)>;

/// Weights of `(level - zero) * scale`. Each matrix has a row for each output.
pub struct Layer {
    /// How it was rounded.
    pub scheme: Scheme,
    levels: Matrix<u32>,
    scales: Matrix<f32>,
    zeros: Matrix<u32>,
    group_of: Vec<u32>,
}

impl Layer {
    /// Rounds to the nearest level. `order` seeds any act-order.
    pub fn round(weights: &Tensor, scheme: Scheme, order: u64) -> Self {
        let inputs = weights.shape[1];
        let size = usize::try_from(scheme.group).unwrap_or(inputs);
        let mut group_of = Vec::from_iter((0..inputs).map(|input| (input / size) as u32));
        let mut random = Random::new(order);
        for last in (1..inputs).filter(|_| scheme.has_act_order) {
            group_of.swap(last, random.below(last + 1));
        }
        let top = ((1 << scheme.bits) - 1) as f32;
        let mut layer = Self { scheme, levels: Vec::new(), scales: Vec::new(), zeros: Vec::new(), group_of };
        for (output, row) in weights.floats().chunks(inputs).enumerate() {
            let fit = |group: usize| {
                let members = row.iter().zip(&layer.group_of).filter(|(_, own)| **own as usize == group);
                let (low, high) =
                    members.fold((0f32, 0f32), |(low, high), (&weight, _)| (low.min(weight), high.max(weight)));
                let (low, high) = if scheme.is_symmetric { (low.min(-high), high.max(-low)) } else { (low, high) };
                let scale = f16::from_f32((high - low).max(1e-3) / top).to_f32();
                // A zero point of 0 is rare, and is where tools differ.
                let zero = if output == 2 && group == 0 { 0.0 } else { (-low / scale).round().min(top) };
                (scale, if scheme.is_symmetric { 1 << (scheme.bits - 1) } else { zero as u32 })
            };
            let (scales, zeros): (Vec<f32>, Vec<u32>) = (0..inputs.div_ceil(size)).map(fit).unzip();
            let level = |(weight, &group): (&f32, &u32)| {
                (weight / scales[group as usize] + zeros[group as usize] as f32).round().clamp(0.0, top) as u32
            };
            layer.levels.push(row.iter().zip(&layer.group_of).map(level).collect());
            layer.scales.push(scales);
            layer.zeros.push(zeros);
        }
        layer
    }

    /// The weights in f32.
    pub fn dense(&self) -> Tensor {
        let mut weights = Vec::new();
        for ((levels, scales), zeros) in self.levels.iter().zip(&self.scales).zip(&self.zeros) {
            let weight =
                |(&level, &group): (&u32, &u32)| (level as f32 - zeros[group as usize] as f32) * scales[group as usize];
            weights.extend(levels.iter().zip(&self.group_of).map(weight));
        }
        Tensor::f32(&[self.levels.len(), self.group_of.len()], &weights)
    }

    /// AWQ's GEMM layout.
    pub fn awq_gemm(&self) -> Parts {
        let interleaved = |matrix: &Matrix<u32>| {
            let mix =
                |row: Vec<u32>| row.chunks(8).flat_map(|eight| [0, 2, 4, 6, 1, 3, 5, 7].map(|at| eight[at])).collect();
            integers(&pack(&flip(matrix).into_iter().map(mix).collect(), 4, 32), Dtype::I32)
        };
        vec![
            ("qweight", interleaved(&self.levels)),
            ("qzeros", interleaved(&self.zeros)),
            ("scales", halves(&flip(&self.scales))),
        ]
    }

    /// AWQ's GEMV layout.
    pub fn awq_gemv(&self) -> Parts {
        let size = self.group_of.len() / self.scales[0].len();
        let padded = self.scales[0].len().next_multiple_of(8 * (128 / size).max(1));
        vec![
            ("qweight", integers(&pack(&self.levels, 4, 32), Dtype::I32)),
            ("qzeros", integers(&pack(&widened(&self.zeros, padded), 4, 32), Dtype::I32)),
            ("scales", halves(&widened(&self.scales, padded))),
        ]
    }

    /// GPTQ's layout in words of type `word`, with `less` taken from each zero point, or with borrows from whole words.
    pub fn gptq(&self, word: Dtype, less: u32, borrows: bool) -> Parts {
        let bits = self.scheme.bits;
        let top = (1 << bits) - 1;
        let zeros = if borrows {
            map(&pack(&flip(&self.zeros), bits, word.bitsize()), |word| word.wrapping_sub(less * (u32::MAX / top)))
        } else {
            pack(&map(&flip(&self.zeros), |zero| zero.wrapping_sub(less) & top), bits, word.bitsize())
        };
        vec![
            ("qweight", integers(&flip(&pack(&self.levels, bits, word.bitsize())), word)),
            ("qzeros", integers(&zeros, word)),
            ("scales", halves(&flip(&self.scales))),
            ("g_idx", self.g_idx()),
        ]
    }

    /// compressed-tensors' layouts, with levels and zero points either packed or as signed bytes.
    pub fn compressed(&self, packs_levels: bool, packs_zeros: bool) -> Parts {
        let bits = self.scheme.bits;
        let signed = |matrix| integers(&map(matrix, |level: u32| level.wrapping_sub(1 << (bits - 1))), Dtype::I8);
        let mut parts = vec![("weight_scale", halves(&self.scales))];
        if packs_levels {
            let shape = [self.levels.len() as i64, self.group_of.len() as i64];
            parts.push(("weight_packed", integers(&pack(&self.levels, bits, 32), Dtype::I32)));
            parts.push((
                "weight_shape",
                Tensor { dtype: Dtype::I64, shape: vec![2], bytes: bytemuck::cast_slice(&shape).into() },
            ));
        } else {
            parts.push(("weight", signed(&self.levels)));
        }
        let packed_zeros = || integers(&flip(&pack(&flip(&self.zeros), bits, 32)), Dtype::I32);
        let zeros = if packs_zeros { packed_zeros() } else { signed(&self.zeros) };
        parts.extend((!self.scheme.is_symmetric).then_some(("weight_zero_point", zeros)));
        parts.extend(self.scheme.has_act_order.then(|| ("weight_g_idx", self.g_idx())));
        parts
    }

    fn g_idx(&self) -> Tensor {
        Tensor { shape: vec![self.group_of.len()], ..integers(&vec![self.group_of.clone()], Dtype::I32) }
    }
}

fn map(matrix: &Matrix<u32>, change: impl Fn(u32) -> u32) -> Matrix<u32> {
    matrix.iter().map(|row| row.iter().copied().map(&change).collect()).collect()
}

fn flip<T: Copy>(matrix: &Matrix<T>) -> Matrix<T> {
    (0..matrix[0].len()).map(|column| matrix.iter().map(|row| row[column]).collect()).collect()
}

fn widened<T: Copy + Default>(matrix: &Matrix<T>, width: usize) -> Matrix<T> {
    matrix.iter().map(|row| (0..width).map(|column| row.get(column).copied().unwrap_or_default()).collect()).collect()
}

/// Packs each row into words, the first number in the lowest bits.
fn pack(matrix: &Matrix<u32>, bits: usize, word_bits: usize) -> Matrix<u32> {
    let word = |numbers: &[u32]| numbers.iter().enumerate().map(|(index, number)| number << (index * bits)).sum();
    matrix.iter().map(|row| row.chunks(word_bits / bits).map(word).collect()).collect()
}

fn integers(matrix: &Matrix<u32>, dtype: Dtype) -> Tensor {
    let bytes = matrix.iter().flatten().flat_map(|word| word.to_le_bytes().into_iter().take(dtype.bitsize() / 8));
    Tensor { dtype, shape: vec![matrix.len(), matrix[0].len()], bytes: bytes.collect() }
}

fn halves(matrix: &Matrix<f32>) -> Tensor {
    let bytes = matrix.iter().flatten().flat_map(|&number| f16::from_f32(number).to_le_bytes());
    Tensor { dtype: Dtype::F16, shape: vec![matrix.len(), matrix[0].len()], bytes: bytes.collect() }
}
