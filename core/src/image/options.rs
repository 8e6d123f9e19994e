//! How finely a model is to see one image.

/// How finely a model is to see one image. Start from `default()`, which is what the model's own files say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct ImageOptions {
    /// A smaller image is scaled up to about this many pixels.
    pub min_pixels: Option<usize>,
    /// A larger one is scaled down to this many. A model that cuts tiles takes as many as fit, and at least one.
    pub max_pixels: Option<usize>,
    /// OpenAI's `detail: "low"`: one tile, or as many pixels as 512 × 512. The other options overrule it.
    pub low_detail: bool,
    /// Replaces the model's own limit on tiles, not counting a thumbnail.
    #[doc(hidden)]
    pub max_tiles: Option<usize>,
}

impl ImageOptions {
    /// These options, and those of `usual` where they say nothing.
    #[doc(hidden)]
    pub fn or(self, usual: Self) -> Self {
        if self.low_detail {
            return self;
        }
        Self {
            min_pixels: self.min_pixels.or(usual.min_pixels),
            max_pixels: self.max_pixels.or(usual.max_pixels),
            low_detail: usual.low_detail,
            max_tiles: self.max_tiles.or(usual.max_tiles),
        }
    }
}
