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
    let mut resampled = Vec::with_capacity(side * side * width);
    for place in 0..side * side {
        push_blend(rows, width, [taps(place / side), taps(place % side)], &mut resampled);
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
    push_blend(rows, width, [taps(patch / grid[0], grid[1]), taps(patch % grid[0], grid[0])], numbers);
}

/// Adds one row to `numbers`: the weighted sum of a square grid's, by their places and weights down and across.
fn push_blend<const N: usize>(rows: &[f32], width: usize, taps: [[(usize, f32); N]; 2], numbers: &mut Vec<f32>) {
    let stored = (rows.len() / width).isqrt();
    let start = numbers.len();
    numbers.resize(start + width, 0.0);
    for (y, down) in taps[0] {
        for (x, across) in taps[1] {
            let terms = &rows[(y * stored + x) * width..];
            numbers[start..].iter_mut().zip(terms).for_each(|(sum, term)| *sum += down * across * term);
        }
    }
}
