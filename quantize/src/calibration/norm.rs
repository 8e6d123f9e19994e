//! The RMS norm on the host. Backends fuse it into matmuls, where no tap reaches.

use rayon::prelude::*;

/// The rows that a thread takes at a time.
pub const GRAIN_ROWS: usize = 16;

/// It sums by sixteens so that it vectorizes.
pub fn inverse_rms(row: &[f32], epsilon: f32) -> f32 {
    let mut sums = [0.0; 16];
    for numbers in row.chunks(sums.len()) {
        sums.iter_mut().zip(numbers).for_each(|(sum, number)| *sum += number * number);
    }
    (sums.iter().sum::<f32>() / row.len() as f32 + epsilon).sqrt().recip()
}

pub fn normalize(rows: &mut [f32], gains: &[f32], epsilon: f32) {
    rows.par_chunks_mut(gains.len()).with_min_len(GRAIN_ROWS).for_each(|row| {
        let factor = inverse_rms(row, epsilon);
        row.iter_mut().zip(gains).for_each(|(activation, gain)| *activation *= factor * gain);
    });
}
