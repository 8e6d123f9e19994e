//! An image that a message names, before it is loaded.

#[derive(Clone)]
pub struct ImageSource {
    /// Where the request has it, for errors.
    pub field: String,
    pub url: String,
    pub max_tiles: Option<usize>,
}
