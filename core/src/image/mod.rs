//! From an image file to the tiles that a vision tower takes.

mod decode;
mod resize;
mod tiling;

pub use decode::{Image, MAX_IMAGE_BYTES, file_in_data_url};
pub(crate) use resize::cubic;
pub use tiling::{Tile, Tiling};

use crate::{Error, Result};

/// The most tiles that one image is cut into, not counting its thumbnail.
pub const MAX_TILES: usize = 64;
/// The most images in a conversation.
pub const MAX_IMAGES: usize = 32;

/// How an image is written in a prompt.
#[derive(Clone, Copy, Debug)]
pub struct Markup {
    /// The token before the image, the placeholder for each of its rows, and the token after.
    pub tokens: [&'static str; 3],
    /// A word that introduces each image, with the image's number in the message.
    pub label: Option<&'static str>,
}

/// Refuses a conversation with too many images.
pub fn check_count(images: usize) -> Result<()> {
    if images > MAX_IMAGES {
        return Err(Error::Request(format!(
            "{images} images is over the limit of {MAX_IMAGES} in a conversation; send fewer"
        )));
    }
    Ok(())
}
