//! From an image file to the tiles that a vision tower takes.

mod decode;
mod markup;
mod options;
mod resize;
mod sizing;
mod tile;
mod tiling;

pub use decode::{Image, MAX_IMAGE_BYTES, check_size, file_in_data_url};
pub use markup::{Markup, Placement};
pub use options::ImageOptions;
pub use resize::Filter;
pub(crate) use resize::cubic;
pub use tile::Tile;
pub use tiling::{Layout, Tiling};

use crate::{Error, Result};

/// The most tiles that one image is cut into, not counting its thumbnail.
pub const MAX_TILES: usize = 64;
/// The most that `min_pixels` and `max_pixels` may be.
pub const MAX_SETTABLE_PIXELS: usize = 1 << 30;
/// The most images in a conversation.
pub const MAX_IMAGES: usize = 32;

/// Refuses a conversation with too many images.
pub fn check_count(images: usize) -> Result<()> {
    if images > MAX_IMAGES {
        return Err(Error::Request(format!(
            "{images} images is over the limit of {MAX_IMAGES} in a conversation; send fewer"
        )));
    }
    Ok(())
}
