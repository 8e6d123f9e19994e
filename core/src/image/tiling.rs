//! Cuts an image into square tiles, in the grid that is nearest to its shape.

use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::Image;
use super::resize::resize;

/// How a model wants its images.
#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    /// Pixels along a tile's side.
    pub side: usize,
    /// Pixels along a patch's side.
    pub patch: usize,
    /// Subtracted from each channel, which runs from 0 to 1.
    pub mean: [f32; 3],
    /// Divides each channel after the mean is subtracted.
    pub deviation: [f32; 3],
    /// The fewest and the most tiles.
    pub tiles: (usize, usize),
    /// Whether the whole image follows as one more tile, where there are several.
    pub thumbnail: bool,
    /// The language model's rows for one tile.
    pub tokens: usize,
}

/// A square of RGB. Clones share its pixels.
#[derive(Clone)]
pub struct Tile {
    /// The key of the pixels in caches. Clients share those, so it must not be possible to forge.
    pub digest: [u8; 32],
    /// The language model's rows for the tile.
    pub tokens: usize,
    pixels: Arc<[u8]>,
}

impl std::fmt::Debug for Tile {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "Tile({:02x?})", &self.digest[..4])
    }
}

impl Tile {
    /// A tile from rows of RGB.
    pub fn new(pixels: Vec<u8>, tokens: usize) -> Self {
        Self { digest: Sha256::digest(&pixels).into(), tokens, pixels: pixels.into() }
    }
}

impl Tiling {
    /// The tiles, row by row. `max_tiles` replaces the model's own limit.
    pub fn cut(&self, Image(image): &Image, max_tiles: Option<usize>) -> Vec<Tile> {
        let side = self.side;
        let size = [image.width() as usize, image.height() as usize];
        let [columns, rows] = self.grid(size, max_tiles.unwrap_or(self.tiles.1));
        let whole = resize(image, size, [columns * side, rows * side]);
        let squares = (0..rows * columns).map(|tile| {
            let first_line = tile / columns * side * columns + tile % columns;
            let lines = whole.chunks(3 * side).skip(first_line).step_by(columns);
            Vec::from_iter(lines.take(side)).concat()
        });
        let thumbnail = (self.thumbnail && rows * columns > 1).then(|| resize(image, size, [side; 2]));
        squares.chain(thumbnail).map(|pixels| Tile::new(pixels, self.tokens)).collect()
    }

    /// The columns and rows nearest to the image's aspect ratio. Of two grids that fit equally, the larger wins if the
    /// image has at least half its pixels.
    fn grid(&self, [width, height]: [usize; 2], max_tiles: usize) -> [usize; 2] {
        let counts = self.tiles.0.min(max_tiles)..=max_tiles;
        let grids = counts.flat_map(|count| {
            (1..=count).filter(move |columns| count % columns == 0).map(move |columns| [columns, count / columns])
        });
        let aspect_error =
            |[columns, rows]: [usize; 2]| (width as f64 / height as f64 - columns as f64 / rows as f64).abs();
        let is_filled = |[columns, rows]: [usize; 2]| 2 * width * height > self.side.pow(2) * columns * rows;
        let better = |best, grid| {
            let wins_tie = aspect_error(grid) == aspect_error(best) && is_filled(grid);
            if aspect_error(grid) < aspect_error(best) || wins_tie { grid } else { best }
        };
        grids.reduce(better).unwrap_or([1, 1])
    }

    /// One patch's normalised numbers, as `[channel][y][x]`. Patches count row by row.
    pub fn patch(&self, tile: &Tile, patch: usize) -> impl Iterator<Item = f32> {
        let size = self.patch;
        let grid = self.side / self.patch;
        (0..3 * size * size).map(move |at| {
            let channel = at / (size * size);
            let y = patch / grid * size + at / size % size;
            let x = patch % grid * size + at % size;
            let intensity = f32::from(tile.pixels[3 * (y * self.side + x) + channel]) / 255.0;
            (intensity - self.mean[channel]) / self.deviation[channel]
        })
    }
}
