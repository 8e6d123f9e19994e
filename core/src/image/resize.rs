//! Bicubic resizing that gives Pillow's very bytes, since models were trained on those: weights in fixed point, across
//! first and then down, rounded to bytes in between.

const FRACTION_BITS: u32 = 22;
const HALF: i32 = 1 << (FRACTION_BITS - 1);

/// Keys' cubic convolution kernel.
pub fn cubic(sharpness: f64, distance: f64) -> f64 {
    match distance.abs() {
        x @ ..1.0 => ((sharpness + 2.0) * x - (sharpness + 3.0)) * x * x + 1.0,
        x @ ..2.0 => (((x - 5.0) * x + 8.0) * x - 4.0) * sharpness,
        _ => 0.0,
    }
}

/// Resizes rows of RGB from one width and height to another.
pub fn resize(pixels: &[u8], [width, height]: [usize; 2], [new_width, new_height]: [usize; 2]) -> Vec<u8> {
    let horizontal = filters(width, new_width);
    let mut narrowed = Vec::with_capacity(3 * new_width * height);
    for row in pixels.chunks(3 * width) {
        for (first, weights) in &horizontal {
            let mut sums = [HALF; 3];
            for (pixel, weight) in row.as_chunks::<3>().0[*first..].iter().zip(weights) {
                sums = [0, 1, 2].map(|channel| sums[channel] + i32::from(pixel[channel]) * weight);
            }
            narrowed.extend(sums.map(to_byte));
        }
    }
    let mut resized = Vec::with_capacity(3 * new_width * new_height);
    for (first, weights) in filters(height, new_height) {
        let mut sums = vec![HALF; 3 * new_width];
        for (row, weight) in narrowed.chunks(3 * new_width).skip(first).zip(weights) {
            for (sum, &level) in sums.iter_mut().zip(row) {
                *sum += i32::from(level) * weight;
            }
        }
        resized.extend(sums.into_iter().map(to_byte));
    }
    resized
}

/// For each new pixel, the first old one that it draws on and the weights from there. Shrinking widens the filter.
fn filters(old: usize, new: usize) -> Vec<(usize, Vec<i32>)> {
    let scale = old as f64 / new as f64;
    let filter_scale = scale.max(1.0);
    let filter = |pixel: usize| {
        let centre = (pixel as f64 + 0.5) * scale;
        let support =
            (centre - 2.0 * filter_scale + 0.5) as usize..old.min((centre + 2.0 * filter_scale + 0.5) as usize);
        let weights =
            Vec::from_iter(support.clone().map(|at| cubic(-0.5, (at as f64 - centre + 0.5) * filter_scale.recip())));
        let total: f64 = weights.iter().sum();
        (support.start, weights.iter().map(|weight| (weight / total * f64::from(2 * HALF)).round() as i32).collect())
    };
    (0..new).map(filter).collect()
}

fn to_byte(sum: i32) -> u8 {
    (sum >> FRACTION_BITS).clamp(0, 255) as u8
}
