//! Fits a square table of learned positions to another grid of patches.

/// Resamples a square grid of rows to `side`, as PyTorch's bicubic `interpolate` does without `align_corners`.
pub fn regrid(rows: &[f32], width: usize, side: usize) -> Vec<f32> {
    const SHARPNESS: f32 = -0.75;
    let stored = (rows.len() / width).isqrt();
    let taps = |place: usize| {
        let centre = (place as f32 + 0.5) * stored as f32 / side as f32 - 0.5;
        [-1.0, 0.0, 1.0, 2.0].map(|offset: f32| {
            let at = centre.floor() + offset;
            let distance = (at - centre).abs();
            ((at as usize).min(stored - 1), crate::image::cubic(SHARPNESS.into(), distance.into()) as f32)
        })
    };
    let mut resampled = vec![0.0; side * side * width];
    for (place, row) in resampled.chunks_mut(width).enumerate() {
        for ((y, down), (x, across)) in taps(place / side).into_iter().flat_map(|y| taps(place % side).map(|x| (y, x)))
        {
            row.iter_mut()
                .zip(&rows[(y * stored + x) * width..])
                .for_each(|(sum, number)| *sum += down * across * number);
        }
    }
    resampled
}

/// Adds the row for one of a grid's patches to `numbers`: bilinear, with the corners aligned.
pub fn interpolate(rows: &[f32], width: usize, grid: [usize; 2], patch: usize, numbers: &mut Vec<f32>) {
    let stored = (rows.len() / width).isqrt();
    let taps = |place: usize, length: usize| {
        let centre = (place * (stored - 1)) as f32 / (length - 1).max(1) as f32;
        let before = centre as usize;
        [(before, 1.0 - centre.fract()), ((before + 1).min(stored - 1), centre.fract())]
    };
    let start = numbers.len();
    numbers.resize(start + width, 0.0);
    for (y, down) in taps(patch / grid[0], grid[1]) {
        for (x, across) in taps(patch % grid[0], grid[0]) {
            let terms = &rows[(y * stored + x) * width..];
            numbers[start..].iter_mut().zip(terms).for_each(|(sum, term)| *sum += down * across * term);
        }
    }
}
