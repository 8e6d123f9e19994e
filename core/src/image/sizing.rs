//! The size that each family's processor resizes an image to. Sizes are `[width, height]`, and the arithmetic is in
//! upstream's order, so that every rounding falls the same way.

use std::ops::RangeInclusive;

/// InternVL's columns and rows of tiles: those nearest to the image's aspect ratio. Of two grids that fit equally, the
/// larger wins if the image has at least half its pixels.
pub fn nearest_grid([width, height]: [usize; 2], side: usize, counts: RangeInclusive<usize>) -> [usize; 2] {
    let grids = counts.flat_map(|count| {
        (1..=count).filter(move |columns| count % columns == 0).map(move |columns| [columns, count / columns])
    });
    let aspect_error =
        |[columns, rows]: [usize; 2]| (width as f64 / height as f64 - columns as f64 / rows as f64).abs();
    let is_filled = |[columns, rows]: [usize; 2]| 2 * width * height > side.pow(2) * columns * rows;
    let better = |best, grid| {
        let wins_tie = aspect_error(grid) == aspect_error(best) && is_filled(grid);
        if aspect_error(grid) < aspect_error(best) || wins_tie { grid } else { best }
    };
    grids.reduce(better).unwrap_or([1, 1])
}

/// Qwen's `smart_resize`: whole cells, as near to the image's own size as the range of pixels allows.
pub fn smart_resize(size: [usize; 2], cell: usize, min_pixels: usize, max_pixels: usize) -> [usize; 2] {
    let cell_side = cell as f64;
    let pixels = size[0] as f64 * size[1] as f64;
    let rounded = size.map(|side| (side as f64 / cell_side).round_ties_even());
    let rounded_pixels = rounded[0] * rounded[1] * cell_side * cell_side;
    let cells = if rounded_pixels > max_pixels as f64 {
        let shrink = (pixels / max_pixels as f64).sqrt();
        size.map(|side| (side as f64 / shrink / cell_side).floor())
    } else if rounded_pixels < min_pixels as f64 {
        let stretch = (min_pixels as f64 / pixels).sqrt();
        size.map(|side| (side as f64 * stretch / cell_side).ceil())
    } else {
        rounded
    };
    cells.map(|cells| (cells as usize).max(1).saturating_mul(cell))
}

/// SmolVLM's first size, whose longer side is `edge` and whose other is even.
pub fn to_longest_edge(size: [usize; 2], edge: usize) -> [usize; 2] {
    with_longer_side(size, edge).map(|side| if side == edge { side } else { side.next_multiple_of(2).clamp(1, edge) })
}

/// SmolVLM's second size, in whole tiles.
pub fn to_whole_tiles(size @ [width, height]: [usize; 2], side: usize) -> [usize; 2] {
    with_longer_side(size, width.max(height).next_multiple_of(side)).map(|length| length.max(1).next_multiple_of(side))
}

fn with_longer_side([width, height]: [usize; 2], length: usize) -> [usize; 2] {
    let aspect = width as f64 / height as f64;
    if width >= height {
        [length, (length as f64 / aspect) as usize]
    } else {
        [(length as f64 * aspect) as usize, length]
    }
}
