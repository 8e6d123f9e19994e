//! The root of the package's `images` module: the image decoders, which only a question with an image needs.

#![cfg(target_arch = "wasm32")]

use halfbyte_core::image::Image;
use js_sys::Uint8Array;
use wasm_bindgen::prelude::*;

/// The file in a `data:` URL, or throws the reason why not as a string.
#[wasm_bindgen(js_name = fileInDataUrl)]
pub fn file_in_data_url(url: &str) -> Result<Uint8Array, String> {
    let file = halfbyte_core::image::file_in_data_url(url).map_err(|error| error.to_string())?;
    Ok(file.as_slice().into())
}

/// An image that is upright and opaque.
#[wasm_bindgen]
pub struct Decoded(Image);

#[wasm_bindgen]
impl Decoded {
    /// Decodes a file, or throws the reason why not as a string.
    #[wasm_bindgen(constructor)]
    pub fn new(file: &[u8]) -> Result<Decoded, String> {
        Image::decode(file).map(Self).map_err(|error| error.to_string())
    }

    /// The pixels in a row.
    pub fn width(&self) -> u32 {
        self.0.as_rgb().0
    }

    /// Three bytes to a pixel, row by row.
    pub fn rgb(&self) -> Uint8Array {
        self.0.as_rgb().1.into()
    }
}
