//! Resizes an image and cuts it into tiles, as the model's own processor does.

use std::borrow::Cow;

use super::decode::{Image, refuse};
use super::options::ImageOptions;
use super::resize::Filter;
use super::sizing::{nearest_grid, smart_resize, to_longest_edge, to_whole_tiles};
use super::tile::Tile;
use crate::Result;

/// Qwen's processors refuse a longer strip.
const MAX_ASPECT_RATIO: usize = 200;
const LOW_DETAIL_PIXELS: usize = 512 * 512;

/// How a model wants its images.
#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    /// Which sizes they get.
    pub layout: Layout,
    /// How they are resized.
    pub filter: Filter,
    /// Pixels along a patch's side.
    pub patch: usize,
    /// How often a patch repeats each channel, for a tower that was made for video too.
    pub frames: usize,
    /// Subtracted from each channel, which runs from 0 to 1.
    pub mean: [f32; 3],
    /// Divides each channel after the mean is subtracted.
    pub deviation: [f32; 3],
    /// For an image that has no [`ImageOptions::min_pixels`].
    pub min_pixels: usize,
    /// For an image that has no [`ImageOptions::max_pixels`].
    pub max_pixels: usize,
    /// The language model's rows for a square tile, or the most for a tile of any size.
    pub tokens: usize,
}

/// The ways that an image becomes tiles.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "each variant explains its fields")]
pub enum Layout {
    /// Squares of `side` pixels, in the grid nearest to the image's shape. With a `thumbnail`, the whole image follows
    /// several as one more.
    NearestGrid { side: usize, min_tiles: usize, max_tiles: usize, thumbnail: bool },
    /// The longer side is scaled to `edge`. If it `splits`, squares of `side` pixels cover that, and a thumbnail follows.
    LongestEdge { side: usize, edge: usize, splits: bool },
    /// One tile of about the image's own size, with a token for each square of `cell` pixels.
    AnySize { cell: usize },
}

/// What an image is resized to, once or twice.
pub type Sizes = Vec<[usize; 2]>;

impl Tiling {
    /// Bicubic, with ImageNet's statistics and no bounds on pixels.
    pub fn new(layout: Layout, patch: usize, tokens: usize) -> Self {
        Self {
            layout,
            filter: Filter::Bicubic,
            patch,
            frames: 1,
            mean: [0.485, 0.456, 0.406],
            deviation: [0.229, 0.224, 0.225],
            min_pixels: 0,
            max_pixels: usize::MAX,
            tokens,
        }
    }

    /// The same, with CLIP's statistics.
    pub fn as_clip(self) -> Self {
        let mean = [0.481_454_66, 0.457_827_5, 0.408_210_73];
        Self { mean, deviation: [0.268_629_54, 0.261_302_6, 0.275_777_1], ..self }
    }

    /// The same, with SigLIP's: channels run from −1 to 1.
    pub fn as_siglip(self) -> Self {
        Self { mean: [0.5; 3], deviation: [0.5; 3], ..self }
    }

    /// Whether an image may become several tiles.
    pub fn can_tile(&self) -> bool {
        matches!(self.layout, Layout::NearestGrid { max_tiles: 2.., .. } | Layout::LongestEdge { splits: true, .. })
    }

    /// The patches of the largest tile.
    pub fn max_patches(&self) -> usize {
        match self.layout {
            Layout::NearestGrid { side, .. } | Layout::LongestEdge { side, .. } => (side / self.patch).pow(2),
            Layout::AnySize { cell } => self.tokens * (cell / self.patch).pow(2),
        }
    }

    /// The tiles, row by row.
    pub fn cut(&self, Image { pixels: image, options }: &Image) -> Result<Vec<Tile>> {
        let own_size = [image.width() as usize, image.height() as usize];
        let mut size = own_size;
        let mut pixels = Cow::Borrowed(&image.as_raw()[..]);
        for next in self.sizes(own_size, options)? {
            pixels = self.filter.resize(&pixels, size, next).into();
            size = next;
        }
        let (side, thumbnail_source) = match self.layout {
            Layout::NearestGrid { side, thumbnail, .. } => (side, thumbnail.then_some((&image.as_raw()[..], own_size))),
            Layout::LongestEdge { side, .. } => (side, Some((&pixels[..], size))),
            Layout::AnySize { cell } => {
                let [columns, rows] = size.map(|side| side / cell);
                let mut tile = Tile::new(pixels.into_owned(), size, columns * rows);
                tile.token_columns = Some(columns);
                return Ok(vec![tile]);
            }
        };
        let [columns, rows] = size.map(|length| length / side);
        let mut tiles = Vec::from_iter((0..rows * columns).map(|index| {
            let place @ [column, row] = [index % columns, index / columns];
            let lines = pixels.chunks(3 * side).skip(row * side * columns + column).step_by(columns);
            let mut tile = Tile::new(Vec::from_iter(lines.take(side)).concat(), [side; 2], self.tokens);
            tile.place = (rows * columns > 1).then_some(place);
            tile
        }));
        if let Some((pixels, size)) = thumbnail_source.filter(|_| tiles.len() > 1) {
            tiles.push(Tile::new(self.filter.resize(pixels, size, [side; 2]), [side; 2], self.tokens));
        }
        Ok(tiles)
    }

    /// What an image of `size` is resized to, unless it is beyond a limit.
    pub fn sizes(&self, size: [usize; 2], options: &ImageOptions) -> Result<Sizes> {
        if let Some((min, max)) = options.min_pixels.zip(options.max_pixels).filter(|(min, max)| min > max) {
            return Err(refuse(&format!("has a `min_pixels` of {min}, above its `max_pixels` of {max}")));
        }
        let asked_tiles = options.max_tiles.filter(|_| self.can_tile());
        let is_low = options.low_detail && asked_tiles.is_none();
        let usual_max = if is_low { self.max_pixels.min(self.low_detail_pixels()) } else { self.max_pixels };
        let max_pixels = options.max_pixels.unwrap_or(usual_max.max(options.min_pixels.unwrap_or(0)));
        let min_pixels = options.min_pixels.unwrap_or(self.min_pixels.min(max_pixels));
        let most_tiles = |side: usize, own: usize| asked_tiles.unwrap_or(own).min(max_pixels / side.pow(2)).max(1);
        Ok(match self.layout {
            Layout::NearestGrid { side, min_tiles, max_tiles, .. } => {
                let most = most_tiles(side, max_tiles);
                let fewest = min_tiles.max(min_pixels.div_ceil(side.pow(2))).min(most);
                vec![nearest_grid(size, side, fewest..=most).map(|tiles| tiles * side)]
            }
            Layout::LongestEdge { side, edge, splits: false } => vec![to_longest_edge(size, edge), [side; 2]],
            Layout::LongestEdge { side, edge, splits: true } => {
                let at_edge = |edge: usize| {
                    let scaled = to_longest_edge(size, edge);
                    vec![scaled, to_whole_tiles(scaled, side)]
                };
                let fits = |sizes: &Sizes| (sizes[1][0] / side) * (sizes[1][1] / side) <= most_tiles(side, usize::MAX);
                let edges = (1..=edge.div_ceil(side)).rev().map(|tiles| edge.min(tiles * side));
                edges.map(at_edge).find(fits).unwrap_or_default()
            }
            Layout::AnySize { cell } => {
                let resized = smart_resize(size, cell, min_pixels, max_pixels);
                self.check_any_size(size, resized, cell)?;
                vec![resized]
            }
        })
    }

    fn low_detail_pixels(&self) -> usize {
        if let Layout::AnySize { .. } = self.layout { LOW_DETAIL_PIXELS } else { 0 }
    }

    fn check_any_size(&self, [width, height]: [usize; 2], resized: [usize; 2], cell: usize) -> Result<()> {
        if width.max(height) > MAX_ASPECT_RATIO * width.min(height) {
            return Err(refuse(&format!(
                "has {width} × {height} pixels, and the model's limit is {MAX_ASPECT_RATIO} to 1; crop it or pad it"
            )));
        }
        let limit = self.tokens * cell.pow(2);
        match resized {
            [width, height] if width.saturating_mul(height) > limit => Err(refuse(&format!(
                "would be resized to {width} × {height} pixels, and memory is set aside for {limit}; \
                 ask for fewer, or load the model with a higher --max-pixels"
            ))),
            _ => Ok(()),
        }
    }

    /// The numbers in a patch.
    pub fn patch_width(&self) -> usize {
        3 * self.frames * self.patch.pow(2)
    }

    /// Adds one patch's normalised numbers, as `[channel][frame][y][x]`. Patches count row by row.
    pub fn write_patch(&self, tile: &Tile, patch: usize, numbers: &mut Vec<f32>) {
        let side = self.patch;
        let width = tile.size[0];
        let columns = width / side;
        let corner = (patch / columns * width + patch % columns) * side;
        for channel in (0..3 * self.frames).map(|plane| plane / self.frames) {
            for line in (0..side).map(|y| &tile.pixels.as_chunks::<3>().0[corner + y * width..][..side]) {
                let intensities = line.iter().map(|pixel| f32::from(pixel[channel]) / 255.0);
                numbers.extend(intensities.map(|intensity| (intensity - self.mean[channel]) / self.deviation[channel]));
            }
        }
    }
}
