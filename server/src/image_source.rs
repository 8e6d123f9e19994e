//! An image that a message names, before it is loaded.

use halfbyte::ImageOptions;

#[derive(Clone)]
pub struct ImageSource {
    /// Where the request has it, for errors.
    pub field: String,
    pub url: String,
    pub options: ImageOptions,
}
